"""Axes: unit vectors for which n and −n are the same."""

import math

import torch
from torch import Tensor

# A symmetric 3×3 matrix is stored as xx, yy, zz, xy, xz, yz; the last three each stand for two entries.
QUADRATIC_MULTIPLICITY = (1.0, 1.0, 1.0, 2.0, 2.0, 2.0)


def quadratic_terms(vectors: Tensor) -> Tensor:
    """vvᵀ: (..., 3) to (..., 6)."""
    x, y, z = vectors.unbind(-1)
    return torch.stack([x * x, y * y, z * z, x * y, x * z, y * z], dim=-1)


def principal_axis(tensors: Tensor, either_sign: bool = False) -> Tensor:
    """The eigenvector of the largest eigenvalue, (voxels, 6) to (voxels, 3), in closed form: `eigh` is far slower.

    With `either_sign`, it is that of the eigenvalue furthest from the mean, whether above or below.
    """
    xx, yy, zz, xy, xz, yz = tensors.T.to(torch.float64, memory_format=torch.contiguous_format)
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    size = ((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6).sqrt().clamp_min(1e-60)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    if either_sign:
        sign = torch.ones_like(determinant).copysign(determinant)
        xx, yy, zz, xy, xz, yz, determinant = (sign * entry for entry in (xx, yy, zz, xy, xz, yz, determinant))
    # Just above the eigenvalue, so that the adjugate below does not vanish where two eigenvalues are equal.
    largest = size * (2 * torch.cos((determinant / (2 * size**3)).clamp(-1, 1).acos() / 3) + 1e-6)
    xx, yy, zz = xx - largest, yy - largest, zz - largest
    # Every column of the adjugate lies along the eigenvector; that with the largest diagonal entry is most exact.
    a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    ab, ac, bc = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    column = torch.where(b > c, torch.stack([ab, b, bc]), torch.stack([ac, bc, c]))
    column = torch.where((a > b) & (a > c), torch.stack([a, ab, ac]), column)
    return (column / (column * column).sum(0).sqrt()).T.to(tensors.dtype, memory_format=torch.contiguous_format)


def axis_maps(axis: Tensor) -> dict[str, Tensor]:
    """The axis in the upper half space, and its angles: n = (sin φ cos θ, sin φ sin θ, cos φ)."""
    axis = torch.where(axis[:, 2:] < 0, -axis, axis)
    x, y, z = axis.unbind(-1)
    theta = torch.atan2(y, x)
    return {
        "theta": torch.where(theta <= -math.pi, math.pi, theta),
        "phi": torch.atan2((x * x + y * y).sqrt(), z),
        "axis": axis,
    }
