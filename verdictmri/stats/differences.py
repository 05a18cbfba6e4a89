"""Differences between two groups."""

import numpy as np
from scipy import stats

ALPHA = 0.05


def compare(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    """The two-sided Mann–Whitney test, and effect sizes of a minus b. Glass's Δ takes b as the control."""
    test, gap = stats.mannwhitneyu(a, b), a.mean(dtype=float) - b.mean(dtype=float)
    squares_a, squares_b = (values.var(dtype=float) * len(values) for values in (a, b))
    with np.errstate(divide="ignore", invalid="ignore"):
        return (
            {
                "p": float(test.pvalue),
                "p_holm": np.nan,
                "cohen_d": gap / np.sqrt((squares_a + squares_b) / (len(a) + len(b) - 2)),
                "glass_delta": gap / np.sqrt(squares_b / (len(b) - 1)),
                # U counts the pairs in which a is larger, and half of the ties, so no pair need be formed.
                "cliff_delta": 2 * float(test.statistic) / len(a) / len(b) - 1,
            }
            | _quartiles(a, "a")
            | _quartiles(b, "b")
        )


def _quartiles(values: np.ndarray, side: str) -> dict[str, float]:
    names = (f"{name}_{side}" for name in ("median", "q25", "q75"))
    return dict(zip(names, np.percentile(values, [50, 25, 75]).tolist(), strict=True))


def holm(p: np.ndarray) -> np.ndarray:
    """Adjusted p-values. One that is NaN stays so, and does not count."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def outlying(values: np.ndarray, least_gap: float) -> np.ndarray:
    """Which lie above the median by 3.5 robust SDs, and by `least_gap`."""
    if np.isfinite(values).sum() < 3:
        return np.zeros(len(values), bool)
    spread = stats.median_abs_deviation(values[np.isfinite(values)], scale="normal")
    return values - np.nanmedian(values) > max(3.5 * spread, least_gap)


def paired_change(later: np.ndarray, earlier: np.ndarray) -> dict[str, float]:
    """The mean of later minus earlier with its 95% t-interval, and Wilcoxon's signed-rank test."""
    gaps = later.astype(float) - earlier
    reach = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps) if len(gaps) > 1 else np.nan
    change = {"change": gaps.mean(), "change_low": gaps.mean() - reach, "change_high": gaps.mean() + reach}
    p = float(stats.wilcoxon(gaps).pvalue) if gaps.any() and len(gaps) > 1 else 1.0
    return {"mean_a": later.mean(), "mean_b": earlier.mean()} | change | {"p": p}


def least_p(count_a: int, count_b: int) -> float:
    """What the Mann–Whitney test gives for two groups that do not overlap at all."""
    return float(stats.mannwhitneyu(np.arange(count_a) + count_b, np.arange(count_b)).pvalue)
