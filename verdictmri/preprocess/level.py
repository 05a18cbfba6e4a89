"""Taking the pull of a prior out of a region's level, and nothing out of its detail.

Where the signal says little, a network or a posterior mean leans on its prior, the more so the lower the SNR. The
pooled signal of a voxel's like neighbours has too little noise for that. So each voxel gets the estimate from that
signal, plus its own deviation from the mean of those neighbours' plain estimates.
"""

import numpy as np
import torch

from verdictmri.models.equation import within_bounds
from verdictmri.models.signal_model import SignalModel

Maps = dict[str, np.ndarray]
_FEW_VOXELS = 4  # the pooled estimate of so few is hardly better than a plain one, so it counts half


def carried_moments(model: SignalModel, plain: Maps, chunk: slice) -> np.ndarray:
    """What is averaged along with the signal: each plain estimate, its square and its cube: (voxels, 3 × free)."""
    values = np.stack([plain[name][chunk] for name in model.free])
    return np.concatenate([values, values * values, values * values * values]).T


def with_level(model: SignalModel, plain: Maps, pooled: Maps, local_moments: np.ndarray, counts: np.ndarray) -> Maps:
    """The scalars and their SDs. `local_moments` are the means of `carried_moments` over `counts` voxels."""
    means, squares, cubes = np.split(np.ascontiguousarray(local_moments.T), 3)
    variances = (squares - means**2).clip(min=1e-12)
    # Estimates near a bound are skewed. Studies take a region's mean or its median, so neither is favoured.
    skews = ((cubes - 3 * means * variances - means**2 * means) / (variances * np.sqrt(variances))).clip(-2, 2)
    medians = means - skews * np.sqrt(variances) / 6
    trust = counts**2 / (counts**2 + _FEW_VOXELS**2)
    values, maps = {name: torch.from_numpy(plain[name]) for name in model.scalars}, {}
    for name, centre, variance in zip(model.free, (means + medians) / 2, variances, strict=True):
        level = np.where(np.isfinite(pooled[name]), trust * (pooled[name] - centre), 0)
        values[name] = torch.from_numpy(plain[name] + level)
        if f"{name}sd" in plain:
            # The deviation that a voxel keeps is as uncertain as its like neighbours differ.
            spread = np.sqrt(pooled[f"{name}sd"] ** 2 + variance)
            maps[f"{name}sd"] = np.where(np.isfinite(spread), spread, plain[f"{name}sd"])
    fractions = torch.stack([values[name] for name in model.fractions]).clamp_min_(1e-9)
    if unmapped := [n for n, name in enumerate(model.fractions) if name not in model.bounds]:
        fractions[unmapped[0]] = (fractions[unmapped[0]] + 1 - fractions.sum(0)).clamp_min(1e-9)
    values |= dict(zip(model.fractions, fractions / fractions.sum(0), strict=True))
    return maps | {name: value.numpy() for name, value in within_bounds(model, values).items()}
