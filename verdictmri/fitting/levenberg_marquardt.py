"""Bounded Levenberg–Marquardt for many voxels at once."""

import torch
from torch import Tensor

from verdictmri.fitting.objective import Objective, Targets
from verdictmri.runtime import chunks

# Voxels × volumes linearised at a time: on a CPU the Jacobian should stay in cache.
_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
_MAX_STEPS = 80
_TOLERANCE = 2e-4  # converged when a step promises less than this share of the cost
_OPTIMISM = 1.5  # a trailing descent is credited with this many times what its next step promises
_MARGIN = 3e-3  # and goes on only if it would then lead by this share of the cost


def minimise(objective: Objective, targets: Targets, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Descend from all starts, (voxels, starts, unknowns), and return each voxel's best point and its cost.

    A descent is dropped from the batch once it has converged, or has no prospect of beating another of its voxel.
    """
    voxels, per_voxel, _ = starts.shape
    points = starts.flatten(0, 1)
    low, high = points.new_tensor(objective.coordinates.low), points.new_tensor(objective.coordinates.high)
    final_points, final_costs = points.clone(), points.new_empty(len(points))
    active = torch.arange(len(points), device=points.device)
    products = _products(objective, targets, points, active // per_voxel)
    # The coordinates share a scale, so one damping serves all. It is a share of the cost: a step across the whole
    # box must pay for itself, and the damping fades where the data can be fitted exactly.
    damping = torch.full_like(final_costs, 0.1)
    for steps in range(_MAX_STEPS + 1):
        cost = products[:, -1, -1]
        final_points[active], final_costs[active] = points, cost
        step, promised = _bounded_step(products, damping * cost, low - points, high - points)
        prospect = promised.abs() * (1 + damping)
        best = final_costs.view(voxels, per_voxel).amin(1)[active // per_voxel]
        # The tolerance eases with time, so that a few voxels crawling along a flat valley do not hold up the batch.
        unconverged = (prospect > _TOLERANCE * (1 + (steps / 10) ** 2) * cost) & (damping < 1e3)
        contending = (cost == best) | (cost - _OPTIMISM * prospect < best * (1 - _MARGIN))
        going = (unconverged & contending).nonzero()[:, 0]
        if not len(going) or steps == _MAX_STEPS:
            break
        active, points, products, damping, step, promised = (
            part.index_select(0, going) for part in (active, points, products, damping, step, promised)
        )
        trial = (points + step).clamp(low, high)
        trial_products = _products(objective, targets, trial, active // per_voxel)
        gained = products[:, -1, -1] - trial_products[:, -1, -1]
        better = gained > 0
        points = torch.where(better[:, None], trial, points)
        products = torch.where(better[:, None, None], trial_products, products)
        agreement = (gained / promised.abs()).clamp(0, 1)
        damping = damping * torch.where(better, (1 - (2 * agreement - 1) ** 3).clamp_min(0.2), 6.0)
    costs, winners = final_costs.view(voxels, per_voxel).nan_to_num(torch.inf).min(1)
    return final_points.view_as(starts)[torch.arange(voxels, device=starts.device), winners], costs


def _products(objective: Objective, targets: Targets, points: Tensor, voxel_of: Tensor) -> Tensor:
    """[J r]ᵀ[J r]: JᵀJ, the gradient Jᵀr in the last column, and the cost in the corner."""
    size = points.shape[1] + 1
    products = points.new_empty(len(points), size, size)
    for block in chunks(len(points), max(1, _BLOCK_ELEMENTS[points.device.type] // objective.equation.volumes)):
        rows = objective.linearised(points[block], targets.take(voxel_of[block])).transpose(0, 1)
        torch.bmm(rows, rows.mT, out=products[block])
    return products


def _bounded_step(products: Tensor, damping: Tensor, room_below: Tensor, room_above: Tensor) -> tuple[Tensor, Tensor]:
    """A damped Gauss–Newton step within the box, and the fall in cost that it promises."""
    curvature, gradient = products[:, :-1, :-1], products[:, :-1, -1].contiguous()
    damped = curvature.clone()
    diagonal = damped.diagonal(dim1=1, dim2=2)
    # The factor covers rounding in JᵀJ, which could otherwise leave it indefinite.
    diagonal.mul_(1 + 4 * torch.finfo(damped.dtype).eps).add_(damping[:, None] + 1e-20)
    pinned = ((room_below >= 0) & (gradient > 0)) | ((room_above <= 0) & (gradient < 0))
    step = _solve_free(damped, -gradient, pinned)
    # A step cut short at a wall would leave the valley floor: pin what hit the wall, and solve again for the rest.
    rows = torch.arange(len(step), device=step.device)
    for _ in range(2):
        clipped = step[rows].clamp(room_below[rows], room_above[rows])
        hit = clipped != step[rows]
        again = hit.any(1).nonzero()[:, 0]
        rows, pinned = rows[again], (pinned | hit)[again]
        moved, matrix = clipped[again] * pinned, damped.index_select(0, rows)
        step[rows] = moved + _solve_free(matrix, -gradient[rows] - (matrix * moved[:, None]).sum(2), pinned)
    step = step.clamp(room_below, room_above)
    return step, -(step * (2 * gradient + (curvature * step[:, None]).sum(2))).sum(1)


def _solve_free(matrix: Tensor, right: Tensor, pinned: Tensor) -> Tensor:
    """Solve for the coordinates that are not pinned; the others get 0."""
    free = (~pinned).to(matrix.dtype)
    reduced = matrix * free[:, None] * free[:, :, None]
    reduced.diagonal(dim1=1, dim2=2).add_(1 - free)
    return torch.linalg.solve_ex(reduced, right * free).result.nan_to_num_(0, 0, 0)
