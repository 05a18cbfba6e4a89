"""nibabel images as the arguments of `fit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.errors import InputError
from verdictmri.io.drawings import Drawing, covered
from verdictmri.io.nifti import Grid


def as_arrays(
    signals: Any, mask: Any, sigma: Any, voxel_size: Sequence[float] | None
) -> tuple[Any, Any, Any, Sequence[float] | None]:
    """A mask image is placed on the grid of a signals image. Beside an array, it must have the same shape."""
    grid = Grid.of(signals) if _is_image(signals) else None
    if grid:
        signals = signals.get_fdata(caching="unchanged", dtype=np.float32)
        voxel_size = grid.voxel_size.tolist() if voxel_size is None else voxel_size
    if _is_image(mask):
        drawing = Drawing(Path(mask.get_filename() or "mask"), _volume(mask).astype(np.float32), Grid.of(mask))
        mask = covered(drawing.inside(), drawing.voxels_from(grid), grid.shape) if grid else drawing.inside()
    if _is_image(sigma):
        if grid and not grid.matches(Grid.of(sigma)):
            raise InputError("sigma is not on the grid of the signals. Resample it.")
        sigma = _volume(sigma)
    return signals, mask, sigma, voxel_size


def _is_image(given: object) -> bool:
    return hasattr(given, "dataobj")


def _volume(image: Any) -> np.ndarray:
    if np.prod(image.shape[3:]) != 1:
        raise InputError(f"An image of shape {image.shape} was given where one volume is needed.")
    return np.nan_to_num(np.asarray(image.dataobj)).reshape(image.shape[:3])
