"""Each voxel's nearest neighbours, among some of the voxels of an image."""

import numpy as np
import torch
from torch import Tensor

from verdictmri.voxel_table import VoxelTable

_REACH = 6  # the most steps along an axis


class Neighbours:
    """The nearest voxels in millimetres, as places in `rows`, which must be sorted; `len(rows)` where there is none."""

    def __init__(self, table: VoxelTable, rows: np.ndarray, voxel_size: np.ndarray, stride: np.ndarray) -> None:
        """`stride` is the step along each axis, in voxels."""
        steps = np.minimum(np.subtract(table.grid, 1) // stride, _REACH)
        offsets, reach = (np.indices(2 * steps + 1).reshape(len(steps), -1).T - steps) * stride, steps * stride
        distances = np.linalg.norm(offsets * voxel_size / voxel_size.min(), axis=1).round(3)
        order = np.argsort(distances, kind="stable")
        place = np.full(len(table), len(rows), np.int32)
        place[rows] = np.arange(len(rows), dtype=np.int32)
        padded = np.pad(table.unflatten(place), np.c_[reach, reach], constant_values=len(rows))
        padded = np.asarray(padded, order=table.order)
        lookup = padded.ravel(table.order)
        self._distances, self._lookup = distances[order], torch.from_numpy(lookup)
        index = np.int32 if len(lookup) < 2**31 else np.int64
        self._centres = torch.from_numpy(np.flatnonzero(lookup < len(rows)).astype(index))
        self._steps = torch.from_numpy((offsets[order] @ padded.strides // padded.itemsize).astype(index))

    def distances(self, least: int) -> np.ndarray:
        """Of the voxel and at least so many others, nearest first. All ties are taken, for symmetry."""
        return self._distances[self._distances <= self._distances[: least + 1][-1]]

    def of(self, chunk: slice, least: int) -> Tensor:
        """(voxels, neighbours), in the order of `distances`."""
        places = self._centres[chunk, None] + self._steps[: len(self.distances(least))]
        return self._lookup.index_select(0, places.flatten()).view(places.shape)  # faster than indexing

    def around(self, chunk: slice, least: int) -> slice:
        """The places within which all of those lie."""
        reach, centres = int(self._steps[: len(self.distances(least))].max()), self._centres.numpy()
        ends = centres.searchsorted([centres[chunk][0] - reach, centres[chunk][-1] + reach + 1])
        return slice(*ends.tolist())
