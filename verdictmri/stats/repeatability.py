"""Agreement between repeated measurements."""

import numpy as np


def within_subject_cv(first: np.ndarray, second: np.ndarray) -> float:
    """wCV = √(mean of (x₁ − x₂)² / (2 · pair mean²)). A pair of zeros agrees."""
    mean = (first + second) / 2
    return float(np.sqrt(np.mean(np.square((first - second) / np.where(mean == 0, 1, mean)) / 2)))
