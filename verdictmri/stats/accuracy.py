"""Accuracy against a known truth, with bootstrap intervals."""

from collections.abc import Mapping, Sequence

import numpy as np

from verdictmri.runtime import chunks

RESAMPLES = 1000
HIGHER_IS_BETTER = {"r2": True, "rmse": False, "mae": False, "mse": False, "pearson": True}

# For each metric, its value on the test set followed by that on each resample.
Scores = dict[str, np.ndarray]


class Bootstrap:
    """One set of resamples of the test voxels. Every model is scored on the same set, so differences are paired."""

    def __init__(self, voxels: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.counts = np.ones((RESAMPLES + 1, voxels), np.uint8)
        for row in self.counts[1:]:
            row[:] = np.bincount(random.integers(voxels, size=voxels), minlength=voxels)

    def scores(self, truth: np.ndarray, estimate: np.ndarray, chosen: np.ndarray | None = None) -> Scores:
        """A metric that is undefined, such as the correlation of a constant, is NaN."""
        error = estimate.astype(float) - truth
        x, y = truth - truth.mean(dtype=float), estimate - estimate.mean(dtype=float)
        terms = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y, error**2, np.abs(error)], axis=1)
        if chosen is not None:
            terms[~chosen] = 0
        sums = np.concatenate([self.counts[block] @ terms for block in chunks(len(self.counts), 32)]).T
        with np.errstate(divide="ignore", invalid="ignore"):
            _, x, y, xx, yy, xy, mse, mae = sums / sums[0]
            pearson = (xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))
            return {"r2": 1 - mse / (xx - x * x), "rmse": np.sqrt(mse), "mae": mae, "mse": mse, "pearson": pearson}


def mean_scores(scores: Sequence[Scores], ranges: Sequence[float]) -> Scores:
    """The mean over parameters. Errors are taken as shares of each parameter's range, since their units differ."""
    powers = {"r2": 0, "rmse": 1, "mae": 1, "mse": 2, "pearson": 0}
    return {
        metric: np.mean([one[metric] / span**power for one, span in zip(scores, ranges, strict=True)], axis=0)
        for metric, power in powers.items()
    }


def with_interval(name: str, resampled: np.ndarray) -> dict[str, float]:
    """The value and its 95% percentile interval."""
    with np.errstate(invalid="ignore"):
        low, high = np.percentile(resampled[1:], [2.5, 97.5])
    return {name: float(resampled[0]), f"{name}_low": float(low), f"{name}_high": float(high)}


def paired_p(differences: np.ndarray) -> float:
    """Two-sided: twice the share of resamples on the rarer side of zero. It cannot fall below 2 / 1001."""
    rarer = min((differences[1:] <= 0).sum(), (differences[1:] >= 0).sum())
    return min(1.0, 2 * float(rarer + 1) / len(differences)) if np.isfinite(differences).all() else np.nan


def ranks(scores: Mapping[str, Scores]) -> dict[str, np.ndarray]:
    """For each metric, the rank of each model: 1 is best, ties share their mean, and NaN comes last."""
    from scipy.stats import rankdata

    def badness(metric: str) -> np.ndarray:
        values = np.array([one[metric][0] for one in scores.values()])
        return np.nan_to_num(-values if HIGHER_IS_BETTER[metric] else values, nan=np.inf)

    return {metric: rankdata(badness(metric)) for metric in HIGHER_IS_BETTER}
