"""Diffusion inside an impermeable sphere, in the Gaussian phase approximation.

Murday and Cotts (1968), "Self-diffusion coefficient of liquid lithium", doi:10.1063/1.1668160,
give the series for square pulses, and Stepišnik (1993), "Time-dependent self-diffusion by NMR spin-echo", for any
waveform.
"""

from functools import cache, lru_cache

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.acquisition.waveforms import Waveform
from verdictmri.models.parameters import RADIUS, RESTRICTED_DIFFUSIVITY, Value
from verdictmri.models.shapes.base import Shape, Table, Weighting

_ROOTS = 100
_LEAST_ATTENUATION = 0.01  # that a scan could tell from none


@cache
def _roots() -> np.ndarray:
    """The first roots of j₁′, that is of (x² − 2) sin x + 2x cos x, by Newton's method."""
    x = np.pi * np.arange(1, _ROOTS + 1)
    x -= 2.5 / x
    for _ in range(8):
        x -= ((x**2 - 2) * np.sin(x) + 2 * x * np.cos(x)) / (x**2 * np.cos(x))
    return x


def restriction(rate: np.ndarray, protocol: Protocol) -> np.ndarray:
    """The apparent diffusivity over the true one, from D/R² (n, 1) in 1/ms to (n, volumes).

    With μ the roots of j₁′, mode m decays at the rate k = μ²D/R², and has the weight 2/(μ² − 2). The weights sum to 1.
    """
    # A b0 may have no timings. Any will do for it.
    pulses = np.nan_to_num(protocol.timings[:2], nan=10.0)
    shapes = np.nan_to_num([protocol.cycles, protocol.rise_ms])
    distinct, of_volume = np.unique(np.vstack([pulses, shapes]), axis=1, return_inverse=True)
    rates = tuple(rate[:, 0].tolist())
    return np.stack([_restriction(Waveform(*column), rates) for column in distinct.T.tolist()], axis=1)[:, of_volume]


@lru_cache(maxsize=1024)
def _restriction(waveform: Waveform, rates: tuple[float, ...]) -> np.ndarray:
    return waveform.response(np.outer(rates, _roots() ** 2)) @ (2 / (_roots() ** 2 - 2))


def signal(volume: Weighting, radius: Value, diffusivity: Value) -> Value:
    return (-volume.b * diffusivity * volume.tabulated(diffusivity / radius**2)).exp()


def smallest_radius(protocol: Protocol, diffusivity: float) -> float:
    """In µm: the radius at which a sphere of this diffusivity, in µm²/ms, loses 1% of its signal in the best shell."""
    radii = np.geomspace(0.1, 30, 30)
    attenuation = (protocol.b * diffusivity * restriction(diffusivity / radii[:, None] ** 2, protocol)).max(axis=1)
    return float(np.exp(np.interp(np.log(_LEAST_ATTENUATION), np.log(attenuation), np.log(radii))))


SPHERE = Shape(
    "sphere",
    {"radius": RADIUS, "diffusivity": RESTRICTED_DIFFUSIVITY},
    signal,
    Table(restriction, (1e-6, 300.0)),
    is_restricted=True,
)
