"""Many small linear systems at once."""

import torch
from torch import Tensor


def solve_positive(matrix: Tensor, right: Tensor) -> Tensor:
    """For positive definite matrices (k, k, voxels) and right sides (k, voxels).

    Elimination with the voxels last is a few long array operations, and several times faster than `linalg.solve`.
    """
    system = torch.cat([matrix, right[:, None]], dim=1)
    for pivot in range(len(system)):
        row = system[pivot, pivot + 1 :]
        below = row[:-1, None].clone()
        row.mul_(system[pivot, pivot].reciprocal())
        system[pivot + 1 :, pivot + 1 :].addcmul_(below, row, value=-1)
    solution = system[:, -1]
    for pivot in range(len(system) - 1, 0, -1):
        solution[:pivot].addcmul_(system[:pivot, pivot], solution[pivot], value=-1)
    return solution
