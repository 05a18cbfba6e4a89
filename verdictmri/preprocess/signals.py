"""Raw signals made ready to fit: their noise level, and which voxels stand out of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.large_arrays import copy_volumes
from verdictmri.preprocess.dropouts import Dropout, find_dropouts, intact_volumes, without_dropouts
from verdictmri.preprocess.foreground import LOWEST_SNR, Baselines, baseline_volumes
from verdictmri.preprocess.labels import (
    require_no_blank_volume,
    require_tissue_only,
    require_true_labels,
    saturated_voxels,
)
from verdictmri.preprocess.noise.scan_noise import GivenNoise, ScanNoise, measure_noise
from verdictmri.runtime import one_blas_thread
from verdictmri.voxel_table import VoxelTable


@dataclass(frozen=True)
class Signals:
    table: VoxelTable
    protocol: Protocol
    noise: ScanNoise
    baselines: Baselines
    saturated: np.ndarray  # per row
    names: Sequence[str]  # where each volume came from, for messages
    dropouts: Sequence[Dropout] = ()  # which the table no longer holds
    lowest_snr: float = LOWEST_SNR  # of the voxels that are fitted

    @classmethod
    @one_blas_thread()
    def of(
        cls,
        data: np.ndarray,
        protocol: Protocol,
        given: GivenNoise | ScanNoise | None = None,
        mask: np.ndarray | None = None,
        names: Sequence[str] = (),
        is_image: bool = True,
        threads: int = 1,
    ) -> "Signals":
        """Check the images against their labels, and measure their noise, within the mask if there is one.

        `data` is (..., volumes). What is not `given` of the noise is estimated.
        Only an image has slices that can drop out.
        """
        table = VoxelTable(data, threads)
        names = names or [f"Volume {number} (from 0)" for number in range(len(protocol))]
        inside = np.ones(len(table), bool) if mask is None else table.flatten(mask)
        if not inside.any():
            raise InputError("The mask is empty. Mark the voxels to fit.")
        b0s = table.volumes(*baseline_volumes(protocol))
        saturated = saturated_voxels(table, b0s, inside)
        baselines = Baselines(table, protocol, b0s, inside & ~saturated)
        sample = baselines.sample()
        rows = table.rows(sample)
        require_no_blank_volume(rows, names)
        whole = np.isfinite(rows).all(axis=1) & baselines.images[:, sample].all(axis=0)
        if not whole.any():
            raise InputError("No voxel has signal in every volume. Look for a volume or series that is blank or NaN.")
        if mask is None:
            require_tissue_only(rows[whole], protocol)
        require_true_labels(rows[whole], protocol, names)
        if isinstance(given, ScanNoise):
            return cls(table, protocol, given, baselines, saturated, names)
        inside = inside & ~saturated
        given = given or GivenNoise()
        noise = measure_noise(table, protocol, baselines, sample[whole], inside, given)
        if dropouts := find_dropouts(table, protocol, noise, baselines.is_bright & inside) if is_image else []:
            table = VoxelTable(without_dropouts(data, protocol, dropouts), threads)
            baselines = Baselines(table, protocol, table.volumes(*baseline_volumes(protocol)), inside)
            # Neither a volume that dropped out nor its replacement has the noise of its shell.
            kept, stand_ins = intact_volumes(protocol, dropouts)
            intact = VoxelTable(copy_volumes(data, kept), threads)
            noise = measure_noise(intact, protocol.select(kept), baselines, sample[whole], inside, given)
            noise = noise.select(stand_ins)
        return cls(table, protocol, noise, baselines, saturated, names, dropouts)

    def foreground(self) -> np.ndarray:
        """The default mask, on the grid."""
        return self.baselines.foreground(self.noise.highest, self.noise.gain) | self.table.unflatten(self.saturated)

    def fittable(self, mask: np.ndarray) -> np.ndarray:
        """Rows in the mask that hold more than noise. The rest would get plausible values from nothing."""
        rows = np.flatnonzero(
            self.table.flatten(mask)
            & ~self.saturated
            & (self.baselines.overall_snr(self.noise.highest, self.noise.gain) > self.lowest_snr)
        )
        if not len(rows):
            raise InputError(
                f"No voxel in the mask has a b0 above {LOWEST_SNR:g} times the noise level of "
                f"{self.noise.highest.max():.3g}. Check the mask, and that sigma is in the units of the image."
            )
        return rows
