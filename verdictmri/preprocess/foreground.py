"""Which voxels hold tissue. All tissue is kept: there is no brain extraction."""

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.voxel_table import Volumes, VoxelTable

LOWEST_SNR = 2.0  # pure noise has a root mean square of 1.41
_SAMPLE_VOXELS, _SAMPLE_VALUES = 4000, 2_000_000
_GHOST_LEVEL = 0.02  # of the bright tissue
_SMALL_HOLE = 27  # voxels


def baseline_volumes(protocol: Protocol) -> list[np.ndarray]:
    """For each echo time of each series, its b0s or, without any, its least weighted volumes."""
    found = []
    for echo in find_echoes(protocol):
        b = protocol.bvals[echo.volumes]
        found.append(echo.b0s if len(echo.b0s) else echo.volumes[b == b.min()])
    return found


class Baselines:
    """The mean of each group of `baseline_volumes`."""

    def __init__(self, table: VoxelTable, protocol: Protocol, b0s: list[Volumes], inside: np.ndarray) -> None:
        """`b0s` holds those volumes. Only the rows that are `inside` set any level."""
        self._table, self._protocol, self._inside = table, protocol, inside
        self._volumes, self.images = baseline_volumes(protocol), table.means(b0s)

        def cleaned_totals(rows: slice) -> np.ndarray:
            images = self.images[:, rows]
            images[~((images > 0) & (images < np.inf))] = 0
            return (images * inside[rows]).sum(axis=1, dtype=float)

        self._gains = (sum(table.in_parts(cleaned_totals)) / np.maximum(inside.sum(), 1)).clip(min=1e-30)
        with np.errstate(over="ignore", invalid="ignore"):
            self.brightness = (1 / self._gains).astype(np.float32) @ self.images
        if not len(lit := self.brightness[inside & (self.brightness > 0)]):
            raise InputError("No voxel has a positive b0 signal. Give the raw magnitude images.")
        self._bright = np.quantile(lit, 0.99, overwrite_input=True)

    @property
    def is_bright(self) -> np.ndarray:
        return self.brightness > self._bright / 4

    def sample(self) -> np.ndarray:
        """Rows of some bright voxels. Each is drawn by its place, so one bad voxel does not change the rest."""
        bright = self.is_bright & self._inside
        share = min(_SAMPLE_VOXELS, _SAMPLE_VALUES / len(self._protocol)) / max(bright.sum(), 1)
        return np.flatnonzero(bright & (np.random.default_rng(0).random(len(bright), np.float32) < share))

    def snr(self, echo: int, levels: np.ndarray, gain: np.ndarray | None, rows: slice = slice(None)) -> np.ndarray:
        """Of one echo in each row, over a noise level for each volume, times a gain for each row."""
        noise = np.float32(max(levels[self._volumes[echo]].mean(), 1e-6 * self._gains[echo]))
        with np.errstate(over="ignore"):
            snr = self.images[echo, rows] / noise
            return snr if gain is None else np.divide(snr, gain[rows], out=snr)

    def overall_snr(self, levels: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """The root mean square over the echoes."""
        echoes = range(len(self.images))

        def of_rows(rows: slice) -> np.ndarray:
            return np.sqrt(sum(np.square(self.snr(echo, levels, gain, rows)) for echo in echoes) / len(echoes))

        return np.concatenate(self._table.in_parts(of_rows))

    def foreground(self, levels: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """A mask on the grid. Blank voxels within tissue belong to it, so that they are reported as not fitted."""
        from scipy import ndimage

        threshold = LOWEST_SNR * (1 + 1 / np.sqrt(len(self.images)))
        # Tissue is brightest at the shortest echo time. Signal only at later ones has come in by motion.
        first = self.snr(int(np.argmin([self._protocol.te_ms[volumes[0]] for volumes in self._volumes])), levels, gain)
        above_noise = (self.overall_snr(levels, gain) > threshold) & ((first > threshold) | (first == 0))
        tissue = self._table.unflatten(above_noise & (self.brightness > _GHOST_LEVEL * self._bright))
        blank = self._table.unflatten(self.brightness == 0)
        if not blank.any():
            return tissue
        regions, _ = ndimage.label(blank)
        sizes = np.bincount(regions.ravel())
        touching = np.bincount(regions[ndimage.binary_dilation(tissue)], minlength=len(sizes)) > 0
        background = ndimage.binary_dilation(~tissue & ~blank)
        in_background = np.bincount(regions[background], minlength=len(sizes)) > 0
        small = touching & ~in_background & (sizes <= min(_SMALL_HOLE, tissue.sum()))
        return tissue | (blank & (small[regions] | ndimage.binary_fill_holes(tissue)))
