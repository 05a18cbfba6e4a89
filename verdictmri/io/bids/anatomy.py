"""The anatomical image that maps are shown over."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import SeriesFiles
from verdictmri.io.bids.names import entities_of
from verdictmri.io.masks import same_space
from verdictmri.io.nifti import Grid, ImageFile
from verdictmri.runtime import log

_SUFFIXES = ("T2w", "FLAIR", "T1w")  # the most like a b0 first
_SAMPLE = 20_000


class Anatomical(NamedTuple):
    path: Path
    kind: str
    values: np.ndarray
    grid: Grid

    def at(self, grid: Grid, mask: np.ndarray) -> np.ndarray:
        """Its values at some of the mask's voxels; 0 where it does not reach."""
        from scipy.ndimage import map_coordinates

        voxels = np.argwhere(mask)
        voxels, matrix = voxels[:: len(voxels) // _SAMPLE + 1], np.linalg.inv(self.grid.affine) @ grid.affine
        return map_coordinates(self.values, matrix[:3, :3] @ voxels.T + matrix[:3, 3:], order=0, mode="grid-constant")


def read_anatomy(series: SeriesFiles, scan: Mapping[str, str], grid: Grid, mask: np.ndarray) -> Anatomical | None:
    """One of the series' own session that covers most of the mask. Another day's would not line up."""
    folder = series.image.parent.parent / "anat"
    for suffix in () if series.is_loose else _SUFFIXES:
        for path in sorted(folder.glob(f"sub-*_{suffix}.nii*")):
            if (entities := entities_of(path)).get("part", "mag") != "mag" or not same_space(entities, scan):
                continue
            try:
                image = ImageFile.open(path)
                found = Anatomical(path, suffix, image.read(np.array([0]))[..., 0], image.grid)
            except InputError as error:
                log.info("Notice: not shown. %s", error)
                continue
            if np.mean(found.at(grid, mask) > 0) > 0.5:
                return found
    return None


def window_for(values: np.ndarray) -> float:
    """The value to show as white."""
    values = values[np.isfinite(values) & (values > 0)]
    return float(np.quantile(values, 0.995)) if len(values) else 1.0
