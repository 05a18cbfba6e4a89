"""Whether a protocol's b-values, directions and timings are possible on a scanner."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from verdictmri.acquisition.units import b_per_squared_gradient
from verdictmri.acquisition.waveforms import waveform_faults
from verdictmri.errors import InputError, listing

HIGHEST_B = 200_000.0  # s/mm²; several times what is used on fixed tissue
STRONGEST_GRADIENT = 1500.0  # mT/m, above the inserts of small-animal scanners
MAX_VOLUMES = 10_000
_UNIT_LENGTH_TOLERANCE = 0.05


def per_volume(name: str, values: ArrayLike, count: int) -> np.ndarray:
    values = np.asarray(values)
    if values.shape not in ((), (count,)):
        raise InputError(f"{name} has {values.size} values for {count} volumes. Give one value, or one per volume.")
    return np.broadcast_to(values, (count,)).copy()


def checked_bvals(bvals: ArrayLike) -> np.ndarray:
    b = np.array(bvals, dtype=float)
    if b.ndim != 1 or not 0 < len(b) <= MAX_VOLUMES:
        raise InputError(f"The b-values have shape {b.shape}. Give a list of 1 to {MAX_VOLUMES}, one per volume.")
    bad = ~np.isfinite(b) | (b < 0)
    if bad.any():
        raise InputError(f"{_volumes(bad)} b = {listing(b[bad])}. b-values are finite, not negative, and in s/mm².")
    if (bad := b > HIGHEST_B).any():
        raise InputError(
            f"{_volumes(bad)} b = {listing(f'{value:.10g}' for value in b[bad])}, above the limit of {HIGHEST_B:,.0f}. "
            "Give b in s/mm²: divide values in s/m² by a million, and take off a vendor's offset of 10⁹."
        )
    return b


def unit_directions(bvecs: ArrayLike | None, b: np.ndarray, is_weighted: np.ndarray) -> np.ndarray:
    directions = np.zeros((len(b), 3)) if bvecs is None else np.array(bvecs, dtype=float)
    if directions.shape != (len(b), 3):
        raise InputError(f"The directions have shape {directions.shape}, but {len(b)} b-values need ({len(b)}, 3).")
    is_weighted_b0 = is_weighted & (np.abs(np.linalg.norm(directions, axis=1) - 1) <= _UNIT_LENGTH_TOLERANCE)
    directions[(b == 0) & ~is_weighted_b0] = 0
    length = np.linalg.norm(directions, axis=1)
    bad = ~((length == 0) | (np.abs(length - 1) <= _UNIT_LENGTH_TOLERANCE))
    if bad.any():
        raise InputError(
            f"{_volumes(bad)} directions of length {listing(np.round(length[bad], 3))}. Directions must be unit "
            "vectors; if their length stands for a lower b-value, multiply b by its square and rescale them."
        )
    return directions / np.where(length == 0, 1, length)[:, None]


def timing_problems(
    b: np.ndarray, small: np.ndarray, big: np.ndarray, te: np.ndarray, cycles: np.ndarray, rise: np.ndarray
) -> list[str]:
    with np.errstate(all="ignore"):
        strength = 1000 * np.sqrt(b / b_per_squared_gradient(small, big))
        total = small + big
    timings = np.stack([small, big, te])
    weighted = b > 0
    checks: list[tuple[Any, str]] = [
        (((timings <= 0) | (timings >= 1000)).any(axis=0), "Timings must lie between 0 and 1000 ms."),
        (weighted & (small > big), "δ cannot exceed Δ: are the two swapped?"),
        (weighted & (total > te + 0.01), "δ + Δ cannot exceed TE: check all three and their units."),
        (
            strength > STRONGEST_GRADIENT,
            f"That needs a gradient of {np.fmax.reduce(strength):.0f} mT/m, and no scanner passes "
            f"{STRONGEST_GRADIENT:.0f}: check δ, Δ, b and their units.",
        ),
    ]
    for bad, remedy in checks + waveform_faults(small, cycles, rise):
        if bad.any():
            i = np.flatnonzero(bad)[0]
            return [f"{_volumes(bad)} δ {small[i]:g} ms, Δ {big[i]:g} ms, TE {te[i]:g} ms at b = {b[i]:g}. {remedy}"]
    return []


def _volumes(chosen: np.ndarray) -> str:
    numbers = np.flatnonzero(chosen)
    return f"Volume {numbers[0]} (from 0) has" if len(numbers) == 1 else f"Volumes {listing(numbers)} (from 0) have"
