"""Noisy signals of random tissue, normalised as patient data are."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.equation import SignalEquation, Values
from verdictmri.models.noise import NoiseLevels, add_rician_noise, with_noise
from verdictmri.models.normalisation import Normaliser, Voxels
from verdictmri.models.signal_model import SignalModel

SNR_RANGE = (6.0, 250.0)  # of the b0 at the shortest echo time
NOISE_FREE_SHARE = 0.08
T2_RANGE_MS = (35.0, 400.0)
SERIES_NOISE_SPREAD = 0.4  # series differ in their number of averages
SIGMA_ERROR, FLOOR_ERROR = 0.1, 0.015  # the noise levels of patient data are estimates
AVERAGED_SHARE, REAL_VALUED_SHARE = 0.5, 0.03
MOST_AVERAGES = 1500  # of excitations and pooled voxels together
SHELL_NOISE_SPREAD = 0.5


def relaxed_signal(
    model: SignalModel, protocol: Protocol, values: Values, t2_ms: Tensor, volumes: np.ndarray | None = None
) -> Tensor:
    """Signals (voxels, volumes) of all or some volumes, over the b0 at the protocol's shortest echo time.

    They decay with the model's own T2s or, if it has none, with `t2_ms`; but not where echo times are unknown.
    """
    chosen, shortest = protocol if volumes is None else protocol.select(volumes), np.fmin.reduce(protocol.te_ms)
    if model.has_relaxation:
        undivided = model.undivided()
        first = Protocol([0], te_ms=shortest, tr_ms=protocol.tr_ms[np.nan_to_num(protocol.te_ms).argmin()])
        signal = SignalEquation(undivided, chosen, t2_ms)(values) / SignalEquation(undivided, first, t2_ms)(values)
    else:
        signal = SignalEquation(model, chosen, t2_ms)(values)
    if any(compartment.t2 for compartment in model.compartments):
        return signal
    delay = t2_ms.new_tensor(np.nan_to_num(chosen.te_ms - shortest))
    return signal * (-delay[:, None] / t2_ms).exp().T


def voxels_at_snr(
    model: SignalModel, protocol: Protocol, values: Values, generator: torch.Generator, snr: float
) -> Voxels:
    """Normalised, with plain Rician noise of a known level."""
    like = values[model.fractions[0]]
    t2_ms = _log_uniform(torch.rand(len(like), generator=generator, device=like.device), *T2_RANGE_MS)
    signal = add_rician_noise(relaxed_signal(model, protocol, values, t2_ms), 1 / snr, generator)
    return Normaliser(model, protocol, like)(signal, NoiseLevels(like.new_full((1, len(protocol)), 1 / snr)))


class Draws(NamedTuple):
    """All that is random about some voxels' scans, so that the rest is plain arithmetic. The voxels come first."""

    uniform: Tensor  # 7 for each voxel, from 0 to 1; the others are standard normal
    of_series: Tensor  # 3 for each series
    of_shells: Tensor  # for the b0s, and for each shell
    of_volumes: Tensor  # 2 for each volume


class AnyNoise:
    """Normalised voxels whose noise levels vary, and are not known exactly."""

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        self._model, self._protocol, self.normaliser = model, protocol, Normaliser(model, protocol, like)
        shell_of = np.zeros(len(protocol), int)
        for number, shell in enumerate(protocol.shells, start=1):
            shell_of[shell.volumes] = number
        self._shell_of, self._series_of, self._is_b0 = (
            torch.tensor(per_volume, device=like.device) for per_volume in (shell_of, protocol.series, protocol.is_b0)
        )

    def draw(self, count: int, generator: torch.Generator) -> Draws:
        protocol, device = self._protocol, generator.device
        shapes = (3, protocol.series_count), (1 + len(protocol.shells),), (2, len(protocol))
        normal = (torch.randn(*shape, count, generator=generator, device=device).movedim(-1, 0) for shape in shapes)
        return Draws(torch.rand(7, count, generator=generator, device=device).T, *normal)

    def __call__(self, values: Values, draws: Draws) -> Voxels:
        t2, is_noisy, snr, series_spread, kind, averages, shell_spread = draws.uniform[:, :, None].unbind(1)
        of_level, of_sigma, of_floor = draws.of_series.unbind(1)

        def by_series(log_factors: Tensor) -> Tensor:
            return log_factors.exp()[:, self._series_of]

        clean = relaxed_signal(self._model, self._protocol, values, _log_uniform(t2[:, 0], *T2_RANGE_MS))
        level = (is_noisy > NOISE_FREE_SHARE) / _log_uniform(snr, *SNR_RANGE)
        floor = level * by_series(SERIES_NOISE_SPREAD * series_spread**2 * of_level)
        # Averaging and pooling lower the scatter alone, and by a different factor in each shell and in the b0s.
        is_averaged, is_real = kind < AVERAGED_SHARE, kind > 1 - REAL_VALUED_SHARE
        by_shell = (SHELL_NOISE_SPREAD * shell_spread * draws.of_shells).exp()[:, self._shell_of]
        root_averages = _log_uniform(averages, 1, MOST_AVERAGES).sqrt() * by_shell
        scatter = torch.where(is_averaged, floor / root_averages.clamp_min(1), floor)
        floor = floor * ~is_real
        signal = with_noise(clean, scatter, floor, *draws.of_volumes.unbind(1))
        signal = torch.where(self._is_b0, signal.abs(), signal)  # a voxel with a negative b0 is never fitted
        error = by_series(SIGMA_ERROR * of_sigma)
        floor_error = torch.where(is_averaged, by_series(FLOOR_ERROR * of_floor), error)
        return self.normaliser(signal, NoiseLevels(scatter * error, floor * floor_error))


def _log_uniform(uniform: Tensor, low: float, high: float) -> Tensor:
    return low * (uniform * math.log(high / low)).exp()


def paper_signals(
    model: SignalModel, protocol: Protocol, values: Values, snr: float, generator: torch.Generator
) -> Tensor:
    """Every volume, as in the benchmark paper: S0 is exactly 1 and there is no T2 decay."""
    return add_rician_noise(SignalEquation(model, protocol, values[model.fractions[0]])(values), 1 / snr, generator)
