"""The mean and variance of a Rician magnitude. Plain arithmetic, so that arrays, tensors and compiled code share it.

A magnitude of signal S and floor σ has the mean M = σ√(π/2) L½(−S²/2σ²). Write M² = S² + gσ²: then g falls from π/2
without signal to 1 far above the floor, and the variance is (2 − g)σ². The polynomials here give M to 0.0013σ.
"""

from math import pi, sqrt
from typing import Any

MEAN_OF_NOISE = sqrt(pi / 2)  # the magnitude without any signal, over the floor


def lift_of_signal[Numbers: Any](signal2: Numbers, floor2: Numbers) -> Numbers:
    """g, from the squares of the signal and of the floor, which must not both be 0."""
    # In place where the type allows, since every voxel of every fit passes through here.
    total = 0.2 * signal2
    total += floor2
    nearness = floor2 / total
    lift = 0.60513 * nearness
    lift -= 0.0311
    lift *= nearness
    lift += 1
    return lift


def lift_of_magnitude[Numbers: Any](magnitude2: Numbers, floor2: Numbers) -> Numbers:
    """g, from the squares of the mean magnitude and of the floor."""
    u = (pi / 2 * floor2 / (magnitude2 + 1e-30)).clip(max=1)
    return u * (u * (u * (0.6803 * u - 1.80411) + 1.45155) + 0.2421) + 1


def variance_share[Numbers: Any](magnitude: Numbers, floor: Numbers) -> Numbers:
    """A magnitude's variance over the square of the scatter: 0.43 at the floor, and 1 far above it."""
    return 2 - lift_of_magnitude(magnitude**2, floor**2)
