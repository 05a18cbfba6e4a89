"""Bounded Levenberg–Marquardt for many voxels at once. Voxels are on the last axis."""

from typing import Protocol

import torch
from torch import Tensor

from verdictmri.fitting.small_systems import columns, solve_positive

_MAX_STEPS = 80
_TOLERANCE = 2e-4  # converged when a step promises less than this share of the cost
_OPTIMISM = 1.5  # a trailing descent is credited with this many times what its next step promises
_MARGIN = 3e-3  # and goes on only if it would then lead by this share of the cost


class Problem(Protocol):
    """A sum of squares for each of some voxels, over a box. Points are (unknowns, n), each for one of `voxels`."""

    low: list[float]
    high: list[float]

    def residuals(self, points: Tensor, voxels: Tensor) -> Tensor:
        """(n, measurements). `voxels` may be a single one, for all points."""

    def products(self, points: Tensor, voxels: Tensor) -> Tensor:
        """[J r]ᵀ[J r], (unknowns + 1, unknowns + 1, n): JᵀJ, the gradient Jᵀr at the side, the cost in the corner."""


def minimise(problem: Problem, voxels: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Descend from all starts, (unknowns, voxels, starts), and return each voxel's best point and its cost.

    A descent is dropped from the batch once it has converged, or has no prospect of beating another of its voxel.
    """
    _, count, per_voxel = starts.shape
    low, high = (starts.new_tensor(bound)[:, None] for bound in (problem.low, problem.high))
    points, voxels = starts.flatten(1).clamp(low, high), voxels.repeat_interleave(per_voxel)
    final_points, final_costs = points.clone(), points.new_empty(len(voxels))
    active = torch.arange(len(voxels), device=points.device)
    products = problem.products(points, voxels)
    # The coordinates share a scale, so one damping serves all. It is a share of the cost: a step across the whole
    # box must pay for itself, and the damping fades where the data can be fitted exactly.
    damping = torch.full_like(final_costs, 0.1)
    for steps in range(_MAX_STEPS + 1):
        cost = products[-1, -1]
        final_points.scatter_(1, active.expand_as(points), points)
        final_costs.scatter_(0, active, cost)
        step, promised = _bounded_step(products, damping * cost, low - points, high - points)
        prospect = promised.abs() * (1 + damping)
        # The tolerance eases with time, so that a few voxels crawling along a flat valley do not hold up the batch.
        going = (prospect > _TOLERANCE * (1 + (steps / 10) ** 2) * cost) & (damping < 1e3)
        if per_voxel > 1:
            best = final_costs.view(count, per_voxel).amin(1)[active // per_voxel]
            going &= (cost == best) | (cost - _OPTIMISM * prospect < best * (1 - _MARGIN))
        if not len(going := going.nonzero()[:, 0]) or steps == _MAX_STEPS:
            break
        active, voxels, before, cost, damping, step, promised = (
            columns(part, going) for part in (active, voxels, points, cost, damping, step, promised)
        )
        points, earlier = (before + step).clamp(low, high), products
        products = problem.products(points, voxels)
        gained = cost - products[-1, -1]
        worse = (~(gained > 0)).nonzero()[:, 0]
        points[:, worse], products[..., worse] = before[:, worse], columns(earlier, going[worse])
        agreement = (gained / promised.abs()).clamp(0, 1)
        damping = damping * (1 - (2 * agreement - 1) ** 3).clamp_min(0.2).index_fill_(0, worse, 6.0)
    costs, winners = final_costs.view(count, per_voxel).nan_to_num(torch.inf).min(1)
    return columns(final_points, torch.arange(count, device=starts.device) * per_voxel + winners), costs


def _bounded_step(products: Tensor, damping: Tensor, room_below: Tensor, room_above: Tensor) -> tuple[Tensor, Tensor]:
    """A damped Gauss–Newton step within the box, and the fall in cost that it promises."""
    curvature, gradient = products[:-1, :-1], products[:-1, -1]
    damped = curvature.clone(memory_format=torch.contiguous_format)
    # The factor covers rounding in JᵀJ, which could otherwise leave it indefinite.
    _diagonal(damped).mul_(1 + 8 * torch.finfo(damped.dtype).eps).add_(damping + 1e-20)
    # 1 for a coordinate with room to move downhill, else 0. Masks are numbers here: arithmetic on them is faster.
    free = (
        (room_below.clamp_min(-1) * gradient.clamp_min(0) + room_above.clamp_max(1) * gradient.clamp_max(0))
        .sign_()
        .neg_()
    )
    step = _solve_free(damped, -gradient, free)
    # A step cut short at a wall would leave the valley floor: pin what hit the wall, and solve again for the rest.
    rows = torch.arange(step.shape[1], device=step.device)
    parts, latest = (damped, gradient, room_below, room_above), step
    for _ in range(2):
        clipped = latest.clamp(*parts[2:])
        hit = (clipped - latest).abs_().sign_()
        if not len(again := hit.sum(0).nonzero()[:, 0]):
            break
        rows, free, clipped = rows[again], columns(free * (1 - hit), again), columns(clipped, again)
        matrix, slope, below, above = (columns(part, again) for part in parts)
        moved, parts = clipped * (1 - free), (matrix, slope, below, above)
        step[:, rows] = latest = moved + _solve_free(matrix, -slope - (matrix * moved).sum(1), free)
    step = step.clamp(room_below, room_above)
    return step, -(step * (2 * gradient + (curvature * step).sum(1))).sum(0)


def _solve_free(matrix: Tensor, right: Tensor, free: Tensor) -> Tensor:
    """Solve for the coordinates that are free; the others get 0."""
    reduced = (matrix * free).mul_(free[:, None])
    _diagonal(reduced).add_(1 - free)
    return solve_positive(reduced, right * free).nan_to_num(0, 0, 0)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal().T
