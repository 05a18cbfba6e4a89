"""Small square patches from all over the slices, each reduced to the level and the scatter of every shell."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from verdictmri.acquisition.protocol import Protocol
from verdictmri.preprocess.noise.scatter import contrasts, least_weighted, volume_groups
from verdictmri.voxel_table import VoxelTable, slice_axis

SIDE = 6  # voxels
_FEWEST, _MOST, _MOST_VALUES = 40, 2000, 3_000_000
_MOST_CONTRASTS = 4
_EDGE = 2.8
_DENOISED_SHARE = 0.45  # of the variance that is left in fine differences; white noise leaves all
_LEAST_CORRELATION, _MOST_OVERSAMPLING = 0.2, 3.0


class Group(NamedTuple):
    """The volumes of one series that are one shell, or the b0s of one echo time."""

    volumes: np.ndarray
    series: int
    b: float


@dataclass(frozen=True)
class Patches:
    groups: list[Group]
    places: np.ndarray  # (patches, axes), in voxels
    is_tissue: np.ndarray  # (patches,)
    level: np.ndarray  # (patches, groups): the mean value
    power: np.ndarray  # (patches, groups): the variance of the noise, and of any signal that leaks in
    freedom: np.ndarray  # (patches, groups): the degrees of freedom of each power
    contrast: np.ndarray  # (patches, groups): the variance of the signal within the patch, over its squared level
    cancels_signal: np.ndarray  # (groups,): whether the power comes from differences within each voxel
    is_denoised: bool
    oversampling: np.ndarray  # (axes,): stored voxels per acquired voxel
    has_negatives: bool


def read_patches(table: VoxelTable, protocol: Protocol, usable: np.ndarray, is_bright: np.ndarray) -> Patches | None:
    """Patches whose rows are all `usable`; None if the signals are no image, or have too few."""
    if len(table.grid) not in (2, 3) or not protocol.shells:
        return None
    plane = np.delete(np.arange(3), slice_axis(table.grid) if len(table.grid) == 3 else 2)
    numbers = np.moveaxis(table.unflatten(np.arange(len(table))), plane, (0, 1))
    if min(numbers.shape[:2]) < 2 * SIDE:
        return None
    # Trace images have only the differences between neighbours, so all of those are needed.
    is_sparse = len(max(protocol.shells, key=lambda shell: shell.b).volumes) == 1
    step = SIDE - 2 if is_sparse else SIDE
    tiles = sliding_window_view(numbers, (SIDE, SIDE), (0, 1))[::step, ::step]
    rows = tiles.reshape(-1, SIDE * SIDE)
    rows = rows[usable[rows].all(axis=1)]
    is_tissue = is_bright[rows].mean(axis=1) > 0.5
    # Air, which may be most of the image, gets a third of the places.
    most, random = (
        min(_MOST * (4 if is_sparse else 1), _MOST_VALUES // (SIDE * SIDE * len(protocol))),
        np.random.default_rng(0),
    )
    dim = random.permutation(np.flatnonzero(~is_tissue))[: most // 3]
    chosen = np.sort(np.r_[dim, random.permutation(np.flatnonzero(is_tissue))[: most - len(dim)]])
    values = table.rows(rows[chosen].T.ravel()).T.reshape(len(protocol), SIDE, SIDE, -1)
    whole = np.isfinite(values).all(axis=(0, 1, 2)) & (np.abs(values) < 1e15).all(axis=(0, 1, 2))
    values, chosen = values.compress(whole, axis=3), chosen[whole]
    if is_tissue[chosen].sum() < _FEWEST:
        return None

    groups = [Group(v, int(protocol.series[v[0]]), float(protocol.bvals[v[0]])) for v in volume_groups(protocol)]
    residuals = []  # each is (combinations, SIDE, SIDE, patches)
    for group in groups:
        matrix = contrasts(protocol.bvecs[group.volumes])[0][:, :_MOST_CONTRASTS].astype(np.float32)
        own = values[group.volumes]
        residuals.append(np.tensordot(matrix.T, own, 1) if matrix.size else own)
    weighted = [own for own, group in zip(residuals, groups, strict=True) if group.b]
    oversampling = np.ones(len(table.grid))
    oversampling[plane] = [
        _oversampling(weighted[:: len(weighted) // 6 + 1], axis, is_tissue[chosen]) for axis in (1, 2)
    ]

    by_b = np.argsort([-group.b for group in groups], kind="stable")
    is_noise = _without_edges(values[[groups[number].volumes[0] for number in by_b[:: len(by_b) // 12 + 1]]])
    measured = [
        _power(own, len(group.volumes) > 1, is_noise, is_tissue[chosen])
        for own, group in zip(residuals, groups, strict=True)
    ]
    power, freedom, cancels_signal = (np.array(column) for column in zip(*measured, strict=True))
    means = values.mean(axis=(1, 2), dtype=float)
    corners = np.transpose(np.unravel_index(rows[chosen, 0], table.grid, order=table.order)).astype(float)
    corners[:, plane] += (SIDE - 1) / 2
    level = np.stack([means[group.volumes].mean(axis=0) for group in groups], axis=1)
    spread = np.stack([values[group.volumes].mean(axis=0).var(axis=(0, 1)) for group in groups], axis=1)
    counts = np.array([len(group.volumes) for group in groups])
    return Patches(
        groups,
        corners,
        is_tissue[chosen],
        level,
        power.T,
        freedom.T / oversampling.prod(),
        (spread - power.T / counts) / (level**2 + 1e-30),
        cancels_signal,
        _is_denoised(values, groups, level, is_tissue[chosen]),
        oversampling,
        bool((values[groups[by_b[0]].volumes] < 0).mean() > 0.002),
    )


def _differences(values: np.ndarray, axis: int, step: int) -> np.ndarray:
    """Between voxels so many apart, scaled so that independent noise keeps its variance."""
    values = values.swapaxes(0, axis)
    return ((values[step:] - values[:-step]) * np.float32(0.5**0.5)).swapaxes(0, axis)


def _mean_square(values: np.ndarray) -> np.ndarray:
    return np.square(values).mean(axis=(0, 1, 2)).astype(float) + 1e-30


def _fine(values: np.ndarray) -> np.ndarray:
    """Differences along both axes cancel anisotropy or anatomy, as far as these are smooth."""
    return _differences(_differences(values, 1, 2), 2, 2)


def _without_edges(images: np.ndarray) -> np.ndarray:
    """Which of the fine differences hold only noise, (rows, columns, patches). An edge shows in several images."""
    squares = np.square(_fine(images))
    squares /= np.median(squares[..., ::5].reshape(len(images), -1), axis=1)[:, None, None, None] + 1e-30
    mean = squares.mean(axis=0)
    # Each patch has its own level of noise. It is taken from the quietest differences, and cannot be far from the rest.
    quiet = np.sort(mean.reshape(-1, mean.shape[2]), axis=0)[3]
    return mean <= _EDGE * np.minimum(quiet, 2.5 * np.median(quiet))


def _is_denoised(values: np.ndarray, groups: list[Group], level: np.ndarray, is_tissue: np.ndarray) -> bool:
    """Whether the noise in the air, where the highest shell is as bright as the b0, has been smoothed away."""
    b, series = np.array([group.b for group in groups]), np.array([group.series for group in groups])
    top = int(b.argmax())
    b0 = least_weighted(b, series, series[top])
    if (air := ~is_tissue & (level[:, b0] < 1.25 * level[:, top])).sum() < _FEWEST / 4:
        return False
    shell = values[groups[top].volumes][..., air]
    centred = shell - shell.mean(axis=0) if len(shell) > 1 else shell - shell.mean(axis=(1, 2), keepdims=True)
    return bool(np.median(_mean_square(_fine(centred)) / _mean_square(centred)) < _DENOISED_SHARE)


def _oversampling(residuals: list[np.ndarray], axis: int, is_tissue: np.ndarray) -> float:
    """Zero-filling by a factor k gives adjacent voxels' noise the correlation sinc(1/k)."""
    correlations = []
    for own in residuals:
        fine = _differences(own.compress(is_tissue, axis=3)[..., ::3], 3 - axis, 2)  # rid of smooth signal
        near, *far = (_mean_square(_differences(fine, axis, step)) for step in (1, 2, 3))
        correlations.append(1 - np.median(near / np.mean(far, axis=0)))
    if (correlation := np.quantile(correlations, 0.75)) < _LEAST_CORRELATION:
        return 1.0
    factors = np.linspace(1, _MOST_OVERSAMPLING, 41)
    expected = 1 - (1 - np.sinc(1 / factors)) / (1 - (np.sinc(2 / factors) + np.sinc(3 / factors)) / 2)
    return float(np.interp(correlation, expected, factors))


def _power(
    residuals: np.ndarray, are_contrasts: bool, is_noise: np.ndarray, is_tissue: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each patch's noise variance and number of independent values, and whether contrasts cancel the signal."""
    fine, direct = np.square(_fine(residuals)).mean(axis=0), _mean_square(residuals)
    if are_contrasts and np.mean((fine.mean(axis=(0, 1)) / direct)[is_tissue].clip(max=4)) > 0.88:
        return direct, np.full(len(direct), len(residuals) * SIDE * SIDE), True
    count = is_noise.sum(axis=(0, 1))
    # Neighbouring differences share voxels, so two count as one.
    return (
        (fine * is_noise).sum(axis=(0, 1), dtype=float) / count.clip(min=1) + 1e-30,
        len(residuals) * count / 2,
        False,
    )
