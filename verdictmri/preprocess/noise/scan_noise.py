"""One scan's noise, from what the user gives and what the images show."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.preprocess.foreground import Baselines
from verdictmri.preprocess.noise.patches import Patches, read_patches
from verdictmri.preprocess.noise.scatter import estimate_scatter, least_weighted
from verdictmri.preprocess.noise.survey import Survey, survey
from verdictmri.voxel_table import VoxelTable

if TYPE_CHECKING:
    from verdictmri.models.noise import NoiseLevels


@dataclass(frozen=True)
class GivenNoise:
    """In the units of the image."""

    sigma: tuple[float, ...] = ()  # the scatter of all series, or of each
    image: np.ndarray | None = None  # the scatter of a b0, on the grid
    floor: float | None = None


@dataclass(frozen=True)
class ScanNoise:
    """Levels are per volume, in the units of the image, where the gain is 1."""

    scatter: np.ndarray
    floor: np.ndarray | None = None  # None for plain Rician noise, whose floor is its scatter
    gain: np.ndarray | None = None  # per row; None if the noise is even
    oversampling: np.ndarray | None = None  # per axis, the stored voxels per acquired voxel
    is_floor_assumed: bool = False  # nothing showed it or stated it
    is_floor_in_doubt: bool = False  # and the images seem averaged

    @property
    def rician_floor(self) -> np.ndarray:
        """Per volume, the σ of the Rician mean, also for plain noise."""
        return self.scatter if self.floor is None else self.floor

    @property
    def highest(self) -> np.ndarray:
        """Per volume, the level that a signal must stand out of."""
        return self.scatter if self.floor is None else np.maximum(self.scatter, self.floor)

    def require_floor(self) -> None:
        """Any fit but a line through the logarithms would take a floor that it does not know of for small cells."""
        if self.is_floor_in_doubt:
            raise InputError(
                "The images seem to be averaged magnitudes, but hold no air or empty tissue that shows their noise "
                "floor. Give the uncropped images, NumberOfAverages in the sidecars, a protocol with `averages`, or "
                "the noise floor. If they are not averaged, give sigma."
            )

    def select(self, volumes: np.ndarray) -> "ScanNoise":
        return replace(self, scatter=self.scatter[volumes], floor=None if self.floor is None else self.floor[volumes])

    def gain_of(self, rows: np.ndarray | slice) -> np.ndarray | np.float32:
        return np.float32(1) if self.gain is None else self.gain[rows]

    def at(self, rows: np.ndarray) -> "NoiseLevels":
        import torch

        from verdictmri.models.noise import NoiseLevels

        def shared(levels: np.ndarray) -> "torch.Tensor":
            return torch.from_numpy(levels.astype(np.float32))[None]

        gain = None if self.gain is None else torch.from_numpy(self.gain[rows])
        return NoiseLevels(shared(self.scatter), None if self.floor is None else shared(self.floor), gain, gain)

    def of_series(self, protocol: Protocol) -> np.ndarray:
        """The scatter of the least weighted volume of each series."""
        return np.array(
            [self.scatter[least_weighted(protocol.bvals, protocol.series, n)] for n in range(protocol.series_count)]
        )

    def sigma_map(self, protocol: Protocol, rows: np.ndarray) -> np.ndarray:
        """The scatter of the first series' b0."""
        return np.full(len(rows), self.of_series(protocol)[0], np.float32) * self.gain_of(rows)

    def describe(self, protocol: Protocol, rows: np.ndarray) -> dict[str, Any]:
        """For sidecars. `rows` are the fitted voxels."""
        gains = [1.0, 1.0] if self.gain is None else np.quantile(self.gain[rows], [0.05, 0.95])
        return {
            "NoiseSigma": [float(f"{sigma:.5g}") for sigma in self.of_series(protocol)],
            "NoiseGainRange": [round(float(gain), 2) for gain in gains],
            "Oversampling": None if self.oversampling is None else self.oversampling.round(1).tolist(),
        }


def measure_noise(
    table: VoxelTable,
    protocol: Protocol,
    baselines: Baselines,
    sample: np.ndarray,
    inside: np.ndarray,
    given: GivenNoise,
) -> ScanNoise:
    """`sample` has some bright rows that are `inside`. Only a floor is looked for beyond those, where the air is."""
    if len(given.sigma) not in (0, 1, protocol.series_count):
        raise InputError(
            f"sigma has {len(given.sigma)} values for {protocol.series_count} series. Give one, or one each."
        )
    if given.sigma and not any(given.sigma):
        return ScanNoise(np.zeros(len(protocol)), None if not given.floor else np.full(len(protocol), given.floor))
    is_certain = bool(np.isfinite(protocol.averages[~protocol.is_b0]).all())
    ratio = _floor_over_scatter(protocol, protocol.averages if is_certain else protocol.likely_averages)

    def surveyed(rows: np.ndarray) -> tuple[Patches | None, Survey | None]:
        if not (patches := read_patches(table, protocol, rows, baselines.is_bright)):
            return None, None
        stated = None if ratio is None else np.array([ratio[group.volumes].mean() for group in patches.groups])
        return patches, survey(patches, table.grid, stated, is_certain)

    usable = baselines.brightness > 0
    patches, found = surveyed(usable)
    is_in_doubt = bool(found and found.is_floor_in_doubt)
    is_floor_known = is_certain or given.floor is not None or bool(found and found.is_floor_known)
    if patches and found and found.floor is None and not patches.is_denoised and not inside[usable].all():
        patches, found = surveyed(usable & inside)
    gain = None if not found or found.gain is None else table.flatten(found.gain)
    oversampling = patches.oversampling if patches else None
    if patches and found and (found.floor is not None or patches.is_denoised):
        floor = None if found.floor is None else _per_volume(patches, found.floor)
        noise = ScanNoise(_per_volume(patches, found.scatter), floor, gain, oversampling)
    else:
        ratio = ratio if is_certain else None
        scatter = np.ones(len(protocol))
        if not given.sigma and given.image is None:
            scatter = estimate_scatter(table, protocol, sample, inside, gain, ratio)
        noise = ScanNoise(scatter, None if ratio is None else scatter * ratio, gain, oversampling)
    noise = _overridden(noise, protocol, table, sample, given, ratio if is_certain else None)
    is_stated = is_floor_known or bool(given.sigma) or given.image is not None
    return replace(noise, is_floor_assumed=not is_floor_known, is_floor_in_doubt=is_in_doubt and not is_stated)


def _floor_over_scatter(protocol: Protocol, averages: np.ndarray) -> np.ndarray | None:
    """Per volume, if magnitudes were averaged. A trace image holds three directions."""
    if not (averages > 1).any():
        return None
    counts = {volume: len(shell.volumes) for shell in protocol.shells for volume in shell.volumes}
    is_trace = np.array([counts.get(volume) == 1 for volume in range(len(protocol))]) & ~protocol.bvecs.any(axis=1)
    return np.sqrt(np.nan_to_num(averages, nan=np.nanmin(averages)).clip(min=1) * np.where(is_trace, 3, 1))


def _per_volume(patches: Patches, of_groups: np.ndarray) -> np.ndarray:
    levels = np.zeros(sum(len(group.volumes) for group in patches.groups))
    for group, level in zip(patches.groups, of_groups, strict=True):
        levels[group.volumes] = level
    return levels


def _overridden(
    noise: ScanNoise,
    protocol: Protocol,
    table: VoxelTable,
    sample: np.ndarray,
    given: GivenNoise,
    ratio: np.ndarray | None,
) -> ScanNoise:
    """A given σ is that of the b0s. The shells keep their scatter relative to it, and a measured floor stays."""
    sigma, gain = given.sigma, None
    if given.image is not None:
        image = table.flatten(given.image).astype(np.float32)
        sigma = (float(np.median(image[sample])),)
        if not sigma[0] > 0:
            raise InputError(
                "The sigma image is 0 or missing in most of the tissue. Give the noise's SD in each voxel."
            )
        gain = np.where(np.isfinite(image) & (image > 0), image / np.float32(sigma[0]), np.float32(1))
    if sigma:
        relative = noise.scatter if ratio is None else 1 / ratio
        b0s = [least_weighted(protocol.bvals, protocol.series, series) for series in protocol.series]
        scatter = np.resize(sigma, protocol.series_count)[protocol.series] * relative / relative[b0s]
        floor = noise.floor if ratio is None else scatter * ratio
        if gain is None and ratio is None and floor is not None:
            gain = noise.gain
        noise = ScanNoise(scatter, floor, gain, noise.oversampling)
    if given.floor is not None:
        noise = replace(noise, floor=np.full(len(protocol), given.floor))
    return noise
