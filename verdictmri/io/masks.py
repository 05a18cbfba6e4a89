"""Masks that users give."""

from pathlib import Path

import numpy as np

from verdictmri.errors import InputError, listing
from verdictmri.io.discovery import entities_of
from verdictmri.io.nifti import Grid, ImageFile
from verdictmri.io.scans import Scan


def find_mask(source: Path, scan: Scan) -> Path:
    """`source` itself or, if it is a derivatives folder, the scan's mask in it."""
    if not source.is_dir():
        return source
    own = scan.series[0].files.entities

    def fits(path: Path) -> bool:
        entities = entities_of(path)
        same_scan = all(entities.get(key, value) == value for key, value in scan.entities.items())
        # A template's coordinates are not the scanner's, so the affines would not line such a mask up.
        native = entities.get("space") in (None, "dwi", "orig", "scanner", own.get("space"))
        return same_scan and native and path.name.endswith(("_mask.nii", "_mask.nii.gz"))

    folder = source / f"sub-{scan.entities['sub']}"
    candidates = sorted(filter(fits, folder.rglob("sub-*_mask.nii*")))
    if not candidates:
        raise InputError(
            f"{folder}: has no {scan.name}*_mask.nii[.gz] in the scan's own space. Add it, or name a file."
        )

    def rank(path: Path) -> tuple[bool, bool, bool, int]:
        entities = entities_of(path)
        shared = len(entities.keys() & scan.entities.keys())
        return "model" not in entities, "label" not in entities, path.parent.name == "dwi", shared

    best = [path for path in candidates if rank(path) == max(map(rank, candidates))]
    if len(best) > 1:
        raise InputError(
            f"{folder}: has several masks for {scan.name}: {listing(p.name for p in best)}. Name one file."
        )
    return best[0]


def read_mask(path: Path, grid: Grid) -> np.ndarray:
    """Positive voxels, resampled onto the grid through the affines."""
    from scipy.ndimage import affine_transform

    image = ImageFile.open(path)
    if image.volumes != 1:
        raise InputError(f"{path}: has {image.volumes} volumes. A mask has one.")
    mask = image.read()[..., 0] > 0
    if not mask.any():
        raise InputError(f"{path}: the mask is empty. Mark the voxels to fit with 1.")
    if not image.grid.matches(grid):
        to_mask = np.linalg.inv(image.grid.affine) @ grid.affine
        mask = (
            affine_transform(mask.view(np.uint8), to_mask, output_shape=grid.shape, order=0, mode="grid-constant") > 0
        )
    if not mask.any():
        raise InputError(f"{path}: the mask lies outside the image. Give one in the same space as the scan.")
    return mask
