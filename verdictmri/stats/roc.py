"""How well one value tells two groups apart."""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import rankdata

_Z = 1.959964


def roc(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    """The chance that a exceeds b, its 95% interval, and the threshold with the largest Youden index.

    The interval is that of DeLong et al. (1988), "Comparing the areas under two or more correlated receiver operating
    characteristic curves". Sensitivity is the share of a above the threshold, or below it if the AUC is under ½.
    """
    ranks = rankdata(np.r_[a, b])
    # For each value, the share of the other group below it.
    below_a, below_b = (ranks[: len(a)] - rankdata(a)) / len(b), (ranks[len(a) :] - rankdata(b)) / len(a)
    auc, low, high = float(below_a.mean()), np.nan, np.nan
    if min(len(a), len(b)) > 1:
        reach = _Z * np.sqrt(below_a.var(ddof=1) / len(a) + below_b.var(ddof=1) / len(b))
        if auc in (0, 1):
            reach = 1 - _lowest_auc_of_a_perfect_split(len(a), len(b))
        low, high = max(auc - reach, 0.0), min(auc + reach, 1.0)
    return {"auc": auc, "auc_low": low, "auc_high": high} | _best_threshold(a, b, 1 if auc >= 0.5 else -1)


def _lowest_auc_of_a_perfect_split(count_a: int, count_b: int) -> float:
    """DeLong's interval has no width there. This is the score interval with Hanley and McNeil's variance."""

    def gap(auc: float) -> float:
        others = ((count_a + count_b) / 2 - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc))
        return 1 - auc - _Z * np.sqrt(auc * (1 - auc) * (1 + others) / count_a / count_b)

    return float(brentq(gap, 1e-9, 1 - 1e-12))


def _best_threshold(a: np.ndarray, b: np.ndarray, sign: int) -> dict[str, float]:
    values = np.unique(np.r_[a, b])
    if len(values) < 2:
        return dict.fromkeys(("threshold", "sensitivity", "specificity"), np.nan)
    thresholds = (values[:-1, None] + values[1:, None]) / 2
    sensitivity, specificity = (sign * a > sign * thresholds).mean(axis=1), (sign * b < sign * thresholds).mean(axis=1)
    best = int(np.argmax((sensitivity + specificity).round(12)))
    return {"threshold": thresholds[best, 0], "sensitivity": sensitivity[best], "specificity": specificity[best]}
