"""The scatter of each series, from the tissue itself: it needs no background and no repeated b0.

Within a shell, among repeated b0s, or along many b-values, some combinations of the volumes cancel the signal and
leave the noise. Signal that leaks through can only raise an estimate, so the lowest precise one is the best.
"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.special import chdtr, chdtri

from verdictmri.acquisition.echoes import echo_labels
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.models.rice import variance_share
from verdictmri.voxel_table import VoxelTable

_KEPT_SHARE = 0.75  # the rest, the voxels that scatter most, may be edges, vessels or artefacts
_NEIGHBOUR = 2  # not 1: scanners often interpolate images to twice the acquired size
_ENOUGH_VOXELS = 50
_FULL_ORDER = 4  # a polynomial of this order in the direction leaves next to no signal behind


class _Estimate(NamedTuple):
    sigma: float
    freedom: float
    doubt: float  # relative

    @property
    def upper(self) -> float:
        return self.sigma * (1 + self.doubt)


def volume_groups(protocol: Protocol) -> list[np.ndarray]:
    """Series by series, the volumes of each shell, and the b0s of each echo time."""
    labels, groups = echo_labels(protocol), []
    for series in range(protocol.series_count):
        own = protocol.series == series
        groups += [shell.volumes[own[shell.volumes]] for shell in protocol.shells]
        groups += [np.flatnonzero(own & protocol.is_b0 & (labels == label)) for label in np.unique(labels[own])]
    return [volumes for volumes in groups if len(volumes)]


def least_weighted(b: np.ndarray, series: np.ndarray, chosen: int) -> int:
    """The place of the lowest b in the chosen series; `b` and `series` are per volume, or per group of volumes."""
    return int(np.argmin(np.where(series == chosen, b, np.inf)))


def estimate_scatter(
    table: VoxelTable,
    protocol: Protocol,
    sample: np.ndarray,
    inside: np.ndarray,
    gain: np.ndarray | None = None,
    floor_ratio: np.ndarray | None = None,
) -> np.ndarray:
    """The scatter of each volume, in the image's units, from the rows `sample`.

    Of their neighbours, only those that are `inside` are read. The scatter is taken to be the row's `gain` times the
    series' floor, over the volume's `floor_ratio`. A series that holds only b0s gets the highest floor.
    """
    voxels, groups = _Sample(table, sample, inside, gain), volume_groups(protocol)
    rows, ratio = voxels.rows, np.ones(len(protocol)) if floor_ratio is None else floor_ratio

    def of_series(series: int) -> float:
        own = protocol.series == series
        # A single b0 shows no noise, and nor do b0s that were all set to 1.
        sets = [v for v in groups if own[v[0]] and (not protocol.is_b0[v[0]] or np.ptp(rows[:, v], axis=1).any())]
        cancelling = [contrasts(protocol.bvecs[volumes]) for volumes in sets]
        # b0s alone will not do: they also carry pulsation, and are sometimes copies of one another.
        well_sampled = any(
            order >= _FULL_ORDER and protocol.bvals[v[0]] for v, (_, order) in zip(sets, cancelling, strict=True)
        )
        estimates = []
        for volumes, (matrix, order) in zip(sets, cancelling, strict=True):
            if order >= _FULL_ORDER or not well_sampled:
                ways = voxels.residuals(volumes, matrix, leaky=order < _FULL_ORDER)
                found = (_estimate(residuals * ratio[volumes].mean(), level) for residuals, level in ways)
                estimates += sorted(found, key=lambda estimate: estimate.upper)[:1]
        for volumes in [] if well_sampled else _decays(protocol, own):
            if (matrix := _decay_contrasts(protocol.stated_bvals[volumes])).size:
                scale = np.linalg.norm(matrix / ratio[volumes, None], axis=0)
                estimates.append(_estimate(rows[:, volumes] @ (matrix / scale), rows[:, volumes].mean(axis=1)))
        if not estimates:
            raise InputError(
                f"The noise level cannot be estimated from {len(rows)} voxels with one volume per shell. Give sigma."
            )
        return _pool(estimates)

    weighted = np.unique(protocol.series[~protocol.is_b0]).tolist()
    found = table.each(of_series, weighted)
    sigma = np.full(protocol.series_count, max(found, default=0.0))
    sigma[weighted] = found
    return sigma[protocol.series] / ratio


def even_polynomials(directions: np.ndarray, order: int) -> np.ndarray:
    """(directions, terms): a constant, and each product of `order` components. For unit vectors they span all lower."""
    return np.column_stack([np.ones(len(directions)), directions[:, _components(order)].prod(axis=2)])


@cache
def _components(order: int) -> np.ndarray:
    return np.array(list(combinations_with_replacement(range(3), order)), int)


def contrasts(directions: np.ndarray) -> tuple[np.ndarray, int]:
    """Orthonormal combinations of the volumes that cancel every even polynomial of the direction, and its order."""
    for order in (8, 6, 4, 2, 0):
        basis, strengths, _ = np.linalg.svd(even_polynomials(directions, order))
        matrix = basis[:, (strengths > 1e-6 * strengths[0]).sum() :]
        if matrix.shape[1] >= len(directions) / 4:
            break
    return matrix, order


def _decays(protocol: Protocol, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of the chosen volumes that differ only in b, each with the b0s of its echo time."""
    labels = echo_labels(protocol)
    kinds = np.unique(np.nan_to_num([labels, *protocol.settings]), axis=1, return_inverse=True)[1]
    for kind in np.unique(kinds[chosen & ~protocol.is_b0]):
        label = labels[kinds == kind][0]
        yield np.flatnonzero(chosen & (labels == label) & ((kinds == kind) | protocol.is_b0))


def _decay_contrasts(b: np.ndarray) -> np.ndarray:
    """Orthonormal combinations that cancel any sum of exponentials in b. Only many b-values leave some."""
    if len(np.unique(b)) < 8:
        return np.zeros((len(b), 0))
    basis, strengths, _ = np.linalg.svd(np.exp(-np.outer(b / 1000, np.geomspace(0.1, 300, 40))))
    return basis[:, (strengths > 1e-3 * strengths[0]).sum() :]


class _Sample:
    """Some voxels, and a neighbour of each, with the gain divided out. A volume's values lie together in memory."""

    def __init__(self, table: VoxelTable, sample: np.ndarray, inside: np.ndarray, gain: np.ndarray | None) -> None:
        self._table, self._sample, self._inside = table, sample, inside
        self._gain = None if gain is None else gain[sample, None]
        self.rows = self._read(sample)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        values = self._table.rows(rows).astype(float, order="F")
        return values if self._gain is None else np.divide(values, self._gain, out=values)

    @cached_property
    def _neighbours(self) -> np.ndarray:
        beside = np.minimum(self._sample + _NEIGHBOUR, len(self._table) - 1)
        values = self._read(beside)
        values[~self._inside[beside]] = np.nan
        return values

    @cached_property
    def _products(self) -> np.ndarray:
        """The normal matrix of a regression on the volumes, (volumes, volumes)."""
        return self.rows.T @ self.rows

    def residuals(
        self, volumes: np.ndarray, matrix: np.ndarray, leaky: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ways to leave mostly noise: residuals (voxels, k) of variance σ², and each voxel's mean magnitude.

        Both are in the image's units. `matrix` is the `contrasts` of the volumes, (volumes, k). If those are `leaky`,
        they leave some anisotropy behind.
        """
        own, has_contrasts = self.rows[:, volumes], bool(matrix.size)
        matrix = matrix if has_contrasts else np.eye(len(volumes))
        residuals, level = own @ matrix, own.mean(axis=1)
        if has_contrasts:
            yield residuals, level
        if not leaky:
            return
        # Anisotropy, or with one volume the anatomy, is much the same two voxels away.
        near = self._neighbours[:, volumes]
        paired = np.flatnonzero(np.isfinite(near).all(axis=1) & (near > 0).any(axis=1))
        if len(paired) >= _ENOUGH_VOXELS:
            yield (residuals - near @ matrix).take(paired, axis=0) / np.sqrt(2), (level + near.mean(axis=1))[paired] / 2
        # It also shows in the other volumes, whose noise is independent.
        if len(level) >= _ENOUGH_VOXELS / 3:
            yield self._regressed_out(volumes, matrix, residuals), level

    def _regressed_out(self, volumes: np.ndarray, matrix: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """What is left of the residuals (voxels, k) after a linear regression on all other volumes.

        Each regressor also takes a degree of freedom from the noise, so the rest is scaled back to the variance σ².
        """
        voxels, others = len(self.rows), np.delete(np.arange(self.rows.shape[1]), volumes)
        regressors = min(len(others), voxels // 2)
        if regressors < len(others):  # so many would fit the noise too, so their principal components stand in
            without_gain = self.rows[:, others] / np.linalg.norm(self.rows[:, others], axis=0).clip(min=1e-300)
            components = np.linalg.svd(without_gain, full_matrices=False)[0][:, :regressors]
            explained = components @ (components.T @ residuals)
        else:
            weights, products = np.zeros((self.rows.shape[1], matrix.shape[1])), self._products[others]
            weights[others] = np.linalg.lstsq(products[:, others], products[:, volumes] @ matrix, rcond=1e-12)[0]
            explained = self.rows @ weights
        return (residuals - explained) / np.sqrt(1 - regressors / voxels)


def _estimate(residuals: np.ndarray, level: np.ndarray) -> _Estimate:
    voxels, k = residuals.shape
    power = np.einsum("vk,vk->v", residuals, residuals)
    kept = voxels if voxels < _ENOUGH_VOXELS else int(_KEPT_SHARE * voxels)
    # The mean of the lowest share of a χ² distribution with k degrees of freedom.
    expected = k * chdtr(k + 2, chdtri(k, 1 - kept / voxels)) * voxels / kept
    rician_variance_ratio, sigma = np.ones(voxels), 0.0
    for _ in range(4):
        sigma = np.sqrt(np.partition(power / rician_variance_ratio, kept - 1)[:kept].mean() / expected)
        if sigma == 0:
            break
        rician_variance_ratio = variance_share(level, np.asarray(sigma))
    return _Estimate(sigma, voxels * k, 2 / np.sqrt(voxels * k) + 0.3 * (1 - rician_variance_ratio.mean()))


def _pool(estimates: list[_Estimate]) -> float:
    """Combine the estimates that agree with the best. An exact 0 means copied volumes, unless all say so."""
    estimates = [estimate for estimate in estimates if estimate.sigma > 0] or estimates
    ceiling = min(estimate.upper for estimate in estimates)
    agreeing = [e for e in estimates if e.sigma <= ceiling * (1 + 2 / np.sqrt(e.freedom))]
    return float(np.sqrt(np.average([e.sigma**2 for e in agreeing], weights=[e.freedom for e in agreeing])))
