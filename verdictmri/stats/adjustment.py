"""A difference between two groups that allows for covariates, by ordinary least squares."""

from collections.abc import Sequence

import numpy as np


def adjusted_effect(values: np.ndarray, is_a: np.ndarray, covariates: Sequence[np.ndarray]) -> dict[str, float]:
    """a minus b, with its 95% interval. A covariate of text is a set of categories.

    All is NaN if the covariates give the group away, or leave no freedom.
    """
    from statsmodels.regression.linear_model import OLS  # late, since it is slow to load

    columns = [np.ones(len(values))]
    for covariate in covariates:
        if covariate.dtype.kind == "f":
            columns.append((covariate - covariate.mean()) / (covariate.std() or 1))
        else:
            columns += [covariate == category for category in np.unique(covariate)[1:]]
    others = np.column_stack(columns).astype(float)
    design = np.column_stack([is_a, others])
    if not np.linalg.matrix_rank(others) < np.linalg.matrix_rank(design) < len(values) or not np.ptp(values):
        return dict.fromkeys(("effect", "effect_low", "effect_high", "p"), np.nan)
    # Covariates may repeat one another, as a scanner does its site. Only what they span matters.
    basis = np.linalg.svd(others, full_matrices=False)[0][:, : np.linalg.matrix_rank(others)]
    fit = OLS(values.astype(float), np.column_stack([is_a, basis])).fit()
    low, high = fit.conf_int()[0]
    return {"effect": fit.params[0], "effect_low": low, "effect_high": high, "p": fit.pvalues[0]}
