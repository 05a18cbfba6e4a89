"""Noisy signals of random tissue, normalised as patient data are."""

import math

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.equation import SignalEquation, Values
from verdictmri.models.noise import NoiseLevels, add_noise, add_rician_noise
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


def simulate_voxels(
    model: SignalModel, protocol: Protocol, values: Values, generator: torch.Generator, snr: float | None = None
) -> tuple[Voxels, Protocol]:
    """Normalised voxels, and their protocol. Without `snr`, noise levels vary and are not known exactly."""
    like = values[model.fractions[0]]
    count = len(like)

    def uniform() -> Tensor:
        return torch.rand(count, generator=generator, device=like.device)

    def log_uniform(low: float, high: float) -> Tensor:
        return low * (uniform() * math.log(high / low)).exp()

    def varied(spread: Tensor | float, of: np.ndarray) -> Tensor:
        """A random factor for each volume, which is the same where `of` is."""
        factors = (torch.randn(count, of.max() + 1, generator=generator, device=like.device) * spread).exp()
        return factors[:, torch.tensor(of, device=like.device)]

    clean = relaxed_signal(model, protocol, values, log_uniform(*T2_RANGE_MS))
    normaliser = Normaliser(model, protocol, like)
    if snr:
        levels = NoiseLevels(like.new_full((1, len(protocol)), 1 / snr))
        return normaliser(add_rician_noise(clean, 1 / snr, generator), levels), normaliser.weighted

    level = ((uniform() > NOISE_FREE_SHARE) / log_uniform(*SNR_RANGE))[:, None]
    floor = level * varied(SERIES_NOISE_SPREAD * uniform()[:, None] ** 2, protocol.series)
    # Averaging and pooling lower the scatter alone, and by a different factor in each shell and in the b0s.
    kind = uniform()[:, None]
    is_averaged, is_real = kind < AVERAGED_SHARE, kind > 1 - REAL_VALUED_SHARE
    shell_of = np.zeros(len(protocol), int)
    for number, shell in enumerate(protocol.shells, start=1):
        shell_of[shell.volumes] = number
    root_averages = log_uniform(1, MOST_AVERAGES)[:, None].sqrt() * varied(
        SHELL_NOISE_SPREAD * uniform()[:, None], shell_of
    )
    scatter = torch.where(is_averaged, floor / root_averages.clamp_min(1), floor)
    floor = floor * ~is_real
    signal = add_noise(clean, scatter, floor, generator)
    signal[:, protocol.is_b0] = signal[:, protocol.is_b0].abs()  # one with a negative b0 is never fitted
    error = varied(SIGMA_ERROR, protocol.series)
    floor_error = torch.where(is_averaged, varied(FLOOR_ERROR, protocol.series), error)
    return normaliser(signal, NoiseLevels(scatter * error, floor * floor_error)), normaliser.weighted


def paper_signals(
    model: SignalModel, protocol: Protocol, values: Values, snr: float, generator: torch.Generator
) -> Tensor:
    """Every volume, as in the benchmark paper: S0 is exactly 1 and there is no T2 decay."""
    return add_rician_noise(SignalEquation(model, protocol, values[model.fractions[0]])(values), 1 / snr, generator)
