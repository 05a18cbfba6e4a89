"""The reference solver: `scipy.optimize.least_squares`, one voxel at a time.

It works in float64 and differentiates numerically, so it checks the batched solver's derivatives as well as its search.
"""

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from verdictmri.fitting.objective import Objective, Targets

_DIFFERENCE_STEP = 1e-7


@torch.inference_mode()
def minimise(objective: Objective, targets: Targets, starts: Tensor) -> Tensor:
    """Descend from each voxel's best start; `starts` is (voxels, starts, unknowns)."""
    voxels = torch.arange(len(starts))[:, None]
    return torch.stack([_one_voxel(objective, targets.take(voxel), starts[voxel][0]) for voxel in voxels])


def _one_voxel(objective: Objective, target: Targets, starts: Tensor) -> Tensor:
    def residuals(points: np.ndarray) -> np.ndarray:
        return objective.residuals(torch.from_numpy(points), target).numpy()

    def jacobian(point: np.ndarray) -> np.ndarray:
        # All differences in one call, which costs no more than one of them.
        steps = np.where(point > 0.5, -_DIFFERENCE_STEP, _DIFFERENCE_STEP)
        rows = residuals(np.vstack([point, point + np.diag(steps)]))
        return (rows[1:] - rows[0]).T / steps

    start = starts.numpy()[np.square(residuals(starts.numpy())).sum(1).argmin()]
    bounds = (objective.coordinates.low, objective.coordinates.high)
    return torch.from_numpy(least_squares(lambda point: residuals(point[None])[0], start, jacobian, bounds).x)
