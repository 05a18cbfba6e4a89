"""Which voxels hold tissue. All tissue is kept: there is no brain extraction."""

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.voxel_table import VoxelTable

LOWEST_SNR = 2.0  # pure noise has a root mean square of 1.41
_SAMPLE_VOXELS, _SAMPLE_VALUES = 4000, 2_000_000
_GHOST_LEVEL = 0.02  # of the bright tissue
_SMALL_HOLE = 27  # voxels


class Baselines:
    """For each echo time of each series, the mean of its b0s or, without any, of its least weighted volumes."""

    def __init__(self, table: VoxelTable, protocol: Protocol, inside: np.ndarray) -> None:
        """Only the rows that are `inside` set any level."""
        self._table, self._protocol, self._inside = table, protocol, inside
        self._echoes = find_echoes(protocol)
        self._volumes = []
        for echo in self._echoes:
            b = protocol.bvals[echo.volumes]
            self._volumes.append(echo.b0s if len(echo.b0s) else echo.volumes[b == b.min()])
        self.images = table.means(*self._volumes)
        self.images[~(np.isfinite(self.images) & (self.images > 0))] = 0
        self._gains = self.images.mean(axis=1, dtype=float, where=inside).clip(min=1e-30)
        with np.errstate(over="ignore", invalid="ignore"):
            self.brightness = (1 / self._gains).astype(np.float32) @ self.images
        if not self.brightness[inside].any():
            raise InputError("No voxel has a positive b0 signal. Give the raw magnitude images.")
        self._bright = np.quantile(self.brightness[inside & (self.brightness > 0)], 0.99)

    @property
    def is_bright(self) -> np.ndarray:
        return self.brightness > self._bright / 4

    def sample(self) -> np.ndarray:
        """Rows of some bright voxels. Each is drawn by its place, so one bad voxel does not change the rest."""
        bright = self.is_bright & self._inside
        share = min(_SAMPLE_VOXELS, _SAMPLE_VALUES / len(self._protocol)) / max(bright.sum(), 1)
        return np.flatnonzero(bright & (np.random.default_rng(0).random(len(bright), np.float32) < share))

    def snr(self, echo: int, levels: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """Of one echo in each row, over a noise level for each volume, times a gain for each row."""
        noise = np.float32(max(levels[self._volumes[echo]].mean(), 1e-6 * self._gains[echo]))
        with np.errstate(over="ignore"):
            snr = self.images[echo] / noise
            return snr if gain is None else np.divide(snr, gain, out=snr)

    def overall_snr(self, levels: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """The root mean square over the echoes."""
        total = np.zeros(len(self._table), np.float32)
        with np.errstate(over="ignore"):
            for echo in range(len(self.images)):
                total += np.square(self.snr(echo, levels, gain))
        return np.sqrt(total / len(self.images))

    def foreground(self, levels: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """A mask on the grid. Blank voxels within tissue belong to it, so that they are reported as not fitted."""
        from scipy import ndimage

        threshold = LOWEST_SNR * (1 + 1 / np.sqrt(len(self._echoes)))
        # Tissue is brightest at the shortest echo time. Signal only at later ones has come in by motion.
        first = self.snr(int(np.argmin([self._protocol.te_ms[echo.volumes[0]] for echo in self._echoes])), levels, gain)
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
