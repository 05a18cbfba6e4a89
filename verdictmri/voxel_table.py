"""An array of shape (..., volumes), seen as one row per voxel without copying it."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from verdictmri.large_arrays import is_on_disk, release
from verdictmri.runtime import chunks, equal_chunks, in_threads

_VALUES_AT_A_TIME, _ROWS_AT_A_TIME = 2**23, 2**17
_TURNED_AT_A_TIME = 2**16  # values, which must stay in the processor's cache meanwhile

Volumes = list[np.ndarray]  # each has a value for each row


class VoxelTable:
    """Rows follow the array's own memory order, which for NIfTI data is Fortran's."""

    def __init__(self, signals: np.ndarray, threads: int = 1) -> None:
        """`threads` is how many may work on it at once. No result depends on that."""
        self.grid, self.threads = signals.shape[:-1], threads
        self.order: Literal["C", "F"] = "F" if np.isfortran(signals) else "C"
        self.data = signals.reshape(-1, signals.shape[-1], order=self.order)

    def __len__(self) -> int:
        return len(self.data)

    def rows(self, voxels: np.ndarray) -> np.ndarray:
        """A float32 copy of these rows, in the array's own memory order."""
        if self.order == "C":
            return self.data.take(voxels, axis=0).astype(np.float32, copy=False)
        by_volume = self.data.T
        if not (is_on_disk(self.data) and len(voxels)):
            return by_volume.take(voxels, axis=1).T.astype(np.float32, copy=False)
        found = np.empty((len(by_volume), len(voxels)), np.float32)
        # Rows from all over the image bring whole volumes into memory.
        for some in chunks(len(by_volume), max(1, _VALUES_AT_A_TIME // (int(np.ptp(voxels)) + 1))):
            found[some] = by_volume[some].take(voxels, axis=1)
            release(self.data)
        return found.T

    def rows_to_read(self, voxels: np.ndarray) -> np.ndarray:
        """The same, but without a copy if they lie together. They must not be changed."""
        is_run = len(voxels) and voxels[-1] - voxels[0] == len(voxels) - 1 and (np.diff(voxels) == 1).all()
        if is_run and self.data.dtype == np.float32 and self.data.flags.writeable and self.data.flags.c_contiguous:
            return self.data[voxels[0] : voxels[-1] + 1]
        return self.rows(voxels)

    def each[Item, Result](self, work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        """`map` in the table's threads, for work that reads a part of it."""

        def do(item: Item) -> Result:
            with np.errstate(invalid="ignore", over="ignore"):  # a voxel may hold anything
                result = work(item)
            release(self.data)
            return result

        return list(in_threads(do, items, self.threads))

    def in_parts[Result](self, work: Callable[[slice], Result]) -> list[Result]:
        """The same for all rows, some at a time."""
        return self.each(work, equal_chunks(len(self), _ROWS_AT_A_TIME))

    def volumes(self, *groups: np.ndarray) -> list[Volumes]:
        """For each group of numbers, those volumes, each in one piece of memory. They must not be changed."""
        if self.order == "F":
            return [[self.data[:, number] for number in group] for group in groups]
        numbers = np.unique(np.concatenate(groups))
        turned = np.empty((len(numbers), len(self)), self.data.dtype)

        def turn(rows: slice) -> None:
            for some in chunks(rows, max(16, _TURNED_AT_A_TIME // len(numbers))):
                turned[:, some] = self.data[some].take(numbers, axis=1).T

        self.in_parts(turn)
        return [[turned[place] for place in numbers.searchsorted(group)] for group in groups]

    def means(self, groups: list[Volumes]) -> np.ndarray:
        """Of each group: float32, (groups, rows)."""
        means = np.zeros((len(groups), len(self)), np.float32)

        def average(rows: slice) -> None:
            for mean, volumes in zip(means[:, rows], groups, strict=True):
                for volume in volumes:
                    mean += volume[rows]
                mean /= len(volumes)

        self.in_parts(average)
        return means

    def mean(self, numbers: np.ndarray) -> np.ndarray:
        """Of these volumes, for each row."""
        return self.means(self.volumes(numbers))[0]

    def flatten(self, image: np.ndarray) -> np.ndarray:
        """A value for each row; or several, if the image has more axes than the grid."""
        return image.reshape(len(self), *image.shape[len(self.grid) :], order=self.order)

    def unflatten(self, per_voxel: np.ndarray) -> np.ndarray:
        return per_voxel.reshape(self.grid + per_voxel.shape[1:], order=self.order)


def slice_axis(shape: tuple[int, ...]) -> int:
    """That with the fewest voxels; of equals, the last."""
    return int(np.argsort(np.negative(shape), kind="stable")[-1])
