"""The anatomical image that maps are shown over."""

from pathlib import Path

import numpy as np

from verdictmri.errors import InputError
from verdictmri.io.bids.names import entities_of
from verdictmri.io.bids.scans import Scan
from verdictmri.io.masks import same_space
from verdictmri.io.nifti import Grid, ImageFile, resampled
from verdictmri.runtime import log

_SUFFIXES = ("T2w", "FLAIR", "T1w")  # the most like a b0 first


def read_anatomy(scan: Scan, grid: Grid, mask: np.ndarray) -> tuple[Path, np.ndarray] | None:
    """One of the scan's own session that covers most of the mask, on the grid. Another day's would not line up."""
    if scan.is_loose:
        return None
    folder = scan.series[0].files.image.parent.parent / "anat"
    for path in (path for suffix in _SUFFIXES for path in sorted(folder.glob(f"sub-*_{suffix}.nii*"))):
        if (entities := entities_of(path)).get("part", "mag") != "mag" or not same_space(entities, scan.entities):
            continue
        try:
            image = ImageFile.open(path)
            values = resampled(image.read(np.array([0]))[..., 0], image.grid, grid, order=1, outside=np.nan)
        except InputError as error:
            log.info("Notice: not shown in the report. %s", error)
            continue
        if np.mean(values[mask] > 0) > 0.5:
            return path, values
    return None
