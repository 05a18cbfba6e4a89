"""The reference solver: `scipy.optimize.least_squares`, one voxel at a time.

It works in float64 and differentiates numerically, so it checks the batched solver's derivatives as well as its search.
"""

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from verdictmri.fitting.levenberg_marquardt import Problem

_DIFFERENCE_STEP = 1e-7


@torch.inference_mode()
def minimise(problem: Problem, starts: Tensor) -> Tensor:
    """Descend from each voxel's best start; `starts` is (unknowns, voxels, starts)."""
    return torch.stack([_one_voxel(problem, torch.tensor([n]), own.T) for n, own in enumerate(starts.unbind(1))], dim=1)


def _one_voxel(problem: Problem, voxel: Tensor, starts: Tensor) -> Tensor:
    low, high = np.array([problem.low, problem.high])
    free = low < high  # scipy cannot hold a coordinate still

    def whole(points: np.ndarray) -> Tensor:
        filled = np.tile(low, (len(points), 1))
        filled[:, free] = points
        return torch.from_numpy(filled)

    def residuals(points: np.ndarray) -> np.ndarray:
        return problem.residuals(whole(points).T, voxel).numpy()

    def jacobian(point: np.ndarray) -> np.ndarray:
        # All differences in one call, which costs no more than one of them.
        steps = np.where(point > 0.5, -_DIFFERENCE_STEP, _DIFFERENCE_STEP)
        rows = residuals(np.vstack([point, point + np.diag(steps)]))
        return (rows[1:] - rows[0]).T / steps

    candidates = starts.numpy().clip(low, high)[:, free]
    start = candidates[np.square(residuals(candidates)).sum(1).argmin()]
    found = least_squares(lambda point: residuals(point[None])[0], start, jacobian, (low[free], high[free]))
    return whole(found.x[None])[0]
