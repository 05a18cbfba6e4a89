"""Masks that users give."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from verdictmri.errors import InputError, listing
from verdictmri.io.bids.names import contradicts, entities_of, name_of, suffix_and_extension
from verdictmri.io.drawings import EXTENSIONS, Drawing, covered
from verdictmri.io.nifti import Grid

_NATIVE_SPACES = (None, "dwi", "orig", "scanner")


def same_space(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """A template's coordinates are not the scanner's, so the affines would not line up images of different spaces."""
    spaces = {first.get("space"), second.get("space")}
    return len(spaces) == 1 or spaces <= set(_NATIVE_SPACES)


def drawings_for(root: Path, scan: Mapping[str, str], suffix: str) -> Iterator[Path]:
    """The images with this suffix, in `root` or the participant's folder there, of the scan with these entities."""
    participant = f"sub-{scan['sub']}"
    for path in sorted([*(root / participant).rglob("sub-*"), *root.glob(f"{participant}_*")]):
        entities, (own_suffix, extension) = entities_of(path), suffix_and_extension(path)
        is_of_scan = same_space(entities, scan) and not contradicts(entities, _identifying(scan))
        if is_of_scan and re.fullmatch(rf"{suffix}(\.nii)? ?(\(\d+\)|-\d+)(\.nii)?(\.gz)?", own_suffix + extension):
            raise InputError(f"{path}: is named as a browser names a second download. Keep one, without the number.")
        if own_suffix == suffix and extension in EXTENSIONS and is_of_scan:
            yield path


def find_mask(source: Path, scan: Mapping[str, str]) -> Path:
    """`source` itself or, if it is a derivatives folder, the mask in it of the scan with these entities."""
    if not source.is_dir():
        named = entities_of(source)
        visit = {key: scan[key] for key in ("sub", "ses") if key in scan}
        if contradicts(named, visit) or (named.keys() & {"sub", "space"} and not same_space(named, scan)):
            raise InputError(
                f"{source}: by its name, this mask is of another participant, session or space than {name_of(scan)}. "
                "Give a derivatives folder with a mask for each, or choose with --participant-label."
            )
        return source
    folder = source / f"sub-{scan['sub']}"
    if not (candidates := list(drawings_for(source, scan, "mask"))):
        raise InputError(f"{folder}: has no {name_of(scan)}*_mask image in the scan's space. Add it, or name a file.")

    def rank(path: Path) -> tuple[bool, bool, bool, int]:
        entities = entities_of(path)
        shared = len(entities.keys() & scan.keys())
        return "model" not in entities, "label" not in entities, path.parent.name == "dwi", shared

    best = [path for path in candidates if rank(path) == max(map(rank, candidates))]
    if len(best) > 1:
        raise InputError(
            f"{folder}: has several masks for {name_of(scan)}: {listing(p.name for p in best)}. Name one file."
        )
    return best[0]


def require_own_mask(source: Path, participants: list[str]) -> None:
    """A single file can serve several participants only in a space that they share."""
    if len(participants) > 1 and source.is_file() and not entities_of(source).keys() & {"sub", "space"}:
        raise InputError(
            f"{source}: is one mask, but there are {len(participants)} participants ({listing(participants)}). Choose "
            "its own with --participant-label, or give a derivatives folder with a mask for each."
        )


def read_mask(path: Path, grid: Grid) -> np.ndarray:
    """The grid's voxels of which the mask covers at least half."""
    drawing = Drawing.read(path)
    if not (inside := drawing.inside()).any():
        raise InputError(f"{path}: the mask is empty. Mark the voxels to fit with 1.")
    if not (mask := covered(inside, drawing.voxels_from(grid), grid.shape)).any():
        raise InputError(
            f"{path}: the mask lies outside the image, or covers half of no voxel. Give one in the scan's space."
        )
    return mask


def _identifying(scan: Mapping[str, str]) -> dict[str, str]:
    """A mask's `desc` says what it is a mask of, and its space is compared apart."""
    return {key: value for key, value in scan.items() if key not in ("desc", "space")}
