"""Agreement between repeated measurements."""

import numpy as np


def within_subject_cv(first: np.ndarray, second: np.ndarray) -> float:
    """wCV = √(mean of (x₁ − x₂)² / (2 · pair mean²)). A pair of zeros agrees."""
    mean = (first + second) / 2
    return float(np.sqrt(np.mean(np.square((first - second) / np.where(mean == 0, 1, mean)) / 2)))


def agreement(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Bland and Altman's bias (first minus second) and 95% limits, and ICC(2,1), for absolute agreement."""
    gaps, count = first.astype(float) - second, len(first)
    if count < 2:
        return {"bias": gaps.mean(), "loa_low": np.nan, "loa_high": np.nan, "icc": np.nan}
    bias, sd = gaps.mean(), gaps.std(ddof=1)
    subjects, raters, error = (first + second).var(ddof=1, dtype=float) / 2, count * bias**2 / 2, sd**2 / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        icc = (subjects - error) / (subjects + error + 2 * (raters - error) / count)
    return {"bias": bias, "loa_low": bias - 1.96 * sd, "loa_high": bias + 1.96 * sd, "icc": icc}


def repeatability(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    within_subject_sd = float(np.sqrt(np.mean(np.square(first - second) / 2)))
    return {"wcv": within_subject_cv(first, second), "rc": 2.77 * within_subject_sd} | agreement(first, second)


def compare_repeatability(pairs_a: np.ndarray, pairs_b: np.ndarray) -> dict[str, float]:
    """Wilcoxon's signed-rank test of two fitters' wCV in each subject. Both are (subjects, 2)."""
    from scipy.stats import wilcoxon

    each_a, each_b = (np.array([within_subject_cv(*pair) for pair in pairs]) for pairs in (pairs_a, pairs_b))
    p = float(wilcoxon(each_a, each_b).pvalue) if (each_a != each_b).any() else 1.0
    return {"wcv_a": within_subject_cv(*pairs_a.T), "wcv_b": within_subject_cv(*pairs_b.T), "p": p}
