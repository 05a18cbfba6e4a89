"""The shape of the diffusion gradients in time: two equal lobes of length δ whose starts lie Δ apart."""

from math import factorial
from typing import NamedTuple

import numpy as np

from verdictmri.errors import InputError, listing

MAX_CYCLES = 32
_PIECES_PER_CYCLE = 64  # a cosine as straight pieces; the spectrum is then right to 1e-5
_PULSED, _OSCILLATING = ("pgse", "pulsed"), ("cosine", "cos", "trapezoid-cosine")


def cycles_of(waveform: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """0 for a pulse, and NaN where neither column says. An empty waveform follows from its cycles."""
    names = np.char.lower(np.char.strip(waveform.astype(str)))
    if len(unknown := np.setdiff1d(names, ["", *_PULSED, *_OSCILLATING])):
        raise InputError(f"The waveform {listing(map(repr, unknown.tolist()))} cannot be fitted. Give pgse or cosine.")
    is_pulsed = np.isin(names, _PULSED)
    if (is_pulsed & (cycles > 0)).any():
        raise InputError("A pgse waveform has cycles above 0. Give it none, or call it cosine.")
    # A cosine without cycles is harmless in a b0, and `waveform_faults` finds it elsewhere.
    return np.select([is_pulsed, np.isin(names, _OSCILLATING) & ~(cycles > 0)], [0, -1], cycles)


def waveform_faults(small_delta: np.ndarray, cycles: np.ndarray, rise: np.ndarray) -> list[tuple[np.ndarray, str]]:
    """Which volumes have each fault, and its remedy. Times are in ms."""
    cycles, rise = np.nan_to_num(cycles, posinf=-1), np.nan_to_num(rise)
    is_whole = (cycles == cycles.round()) & (cycles >= 0) & (cycles <= MAX_CYCLES)
    ramps = np.where(cycles > 0, 6 * cycles + 1, 2) * rise
    return [
        (~is_whole, f"A cosine waveform needs its cycles in each lobe: a whole number from 1 to {MAX_CYCLES}."),
        ((rise < 0) | (ramps > small_delta + 1e-6), "The ramps do not fit into δ: check the rise time and its unit."),
    ]


class Waveform(NamedTuple):
    """Times are in ms. With no cycles, a lobe is a pulse. With a rise time, it is made of trapezoids."""

    small_delta: float
    big_delta: float
    cycles: float
    rise: float

    def lobe(self) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of its straight pieces, and the gradient at their ends, over its peak. It is symmetric."""
        cycles, rise = int(self.cycles), self.rise
        if not cycles:
            lengths, levels = [rise, self.small_delta - 2 * rise, rise], [0.0, 1.0, 1.0, 0.0]
        elif not rise:
            pieces = cycles * _PIECES_PER_CYCLE
            return np.full(pieces, self.small_delta / pieces), np.cos(np.linspace(0, 2 * np.pi * cycles, pieces + 1))
        else:
            plateau = (self.small_delta - (6 * cycles + 1) * rise) / (4 * cycles)
            swings = [2 * rise, 2 * plateau + rise] * (2 * cycles - 1) + [2 * rise]
            lengths, levels = [rise, plateau, *swings, plateau, rise], [0, 1, 1, *[-1, -1, 1, 1] * cycles, 0]
        return np.array(lengths).clip(min=0), np.array(levels, float)

    def squared_moment(self) -> float:
        """∫ q² dt with q = ∫ G dt, in ms³. Times γ²G², it is b."""
        lengths, levels = self.lobe()
        starts = np.cumsum(np.r_[0, lengths * (levels[:-1] + levels[1:]) / 2])
        nodes, weights = np.polynomial.legendre.leggauss(3)  # exact, since q is a parabola on each piece
        along = (nodes[:, None] + 1) / 2
        q = starts[:-1] + lengths * (levels[:-1] * along + np.diff(levels) * along**2 / 2)
        return float(weights @ q**2 @ lengths + (self.big_delta - self.small_delta) * starts[-1] ** 2)

    def response(self, rate: np.ndarray) -> np.ndarray:
        """How much of free diffusion shows of a mode that decays at this rate k, in 1/ms: 1 if slow, 0 if fast.

        It is ∬ G(t) G(t′) exp(−k|t − t′|) dt dt′ / (2k ∫ q² dt), with the second lobe reversed. The inner integral,
        `memory`, is carried from piece to piece, and both are exact on each.
        """
        lengths, levels = self.lobe()
        phis = {length: _phi_functions(rate * length) for length in set(lengths[lengths > 0])}
        memory, half = np.zeros_like(rate), np.zeros_like(rate)
        for length, start, change in zip(lengths, levels, np.diff(levels), strict=False):
            if not length:
                continue
            decay, phi1, phi2, phi3, phi4 = phis[length]
            half += length * memory * (start * phi1 + change * (phi1 - phi2))
            half += length**2 * (start * (start + change) * phi2 + change**2 * (phi3 - phi4))
            memory = memory * decay + length * (start * phi1 + change * phi2)
        between_lobes = memory**2 * np.exp(-rate * (self.big_delta - self.small_delta))
        return (2 * half - between_lobes) / (rate * self.squared_moment())


def _phi_functions(z: np.ndarray) -> list[np.ndarray]:
    """φ₀ to φ₄ of −z: φ₀ = e^(−z), and φₙ₊₁ = (1/n! − φₙ)/z. That cancels for small z, where it is run backwards."""
    large, small = z.clip(min=0.5), z.clip(max=0.5)
    upwards, downwards = [np.exp(-large)], [np.zeros_like(z)]
    for n in range(4):
        upwards.append((1 / factorial(n) - upwards[-1]) / large)
    for n in range(15, -1, -1):
        downwards.insert(0, 1 / factorial(n) - small * downwards[0])
    return [np.where(z < 0.5, down, up) for down, up in zip(downwards, upwards, strict=False)]
