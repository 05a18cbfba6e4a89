"""A linear fit: minimise ‖Ax − y‖² + λ‖x‖² with x ≥ 0, over a dictionary with columns of unit length.

It follows Bonet-Carne et al. (2019), "VERDICT-AMICO: Ultrafast fitting algorithm for non-invasive prostate
microstructure characterization".
"""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.base import CompartmentFitter
from verdictmri.fitting.small_systems import solve_positive
from verdictmri.fusion.fused import Fusion
from verdictmri.models.equation import SignalEquation, Values
from verdictmri.models.normalisation import Voxels
from verdictmri.models.parameters import RADIUS
from verdictmri.models.scaling import Scaling
from verdictmri.models.signal_model import SignalModel

REGULARISATION = 1e-3
RADII, OTHER_VALUES = 17, 6  # atoms for each free parameter, evenly between its bounds
_MAX_STEPS, _STEPS_AT_A_TIME = 400, 2
_SHORTENING = 0.3


class AmicoFitter(CompartmentFitter):
    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        super().__init__(model, protocol, like)
        self.is_loose = True  # the mean of a compartment's atoms only stands for their mixture
        exact = like.double()
        equation, atoms = SignalEquation(model, self.normaliser.weighted, exact), []
        self._grids: list[Values] = []  # for each compartment, the parameters of each of its atoms
        for compartment in model.compartments:
            own = [model[name] for name in dict.fromkeys(compartment.parameter_names) if name in model.scalars]
            counts = [1 if not p.is_free else RADII if p.kind is RADIUS else OTHER_VALUES for p in own]
            points = list(product(*(np.linspace(p.low, p.high, n) for p, n in zip(own, counts, strict=True))))
            grid = {p.name: exact.new_tensor([point[n] for point in points]) for n, p in enumerate(own)}
            is_absent = model[compartment.fraction].high == 0
            atoms.append(equation.of_compartment(compartment, grid).expand(len(points), -1)[: 0 if is_absent else None])
            self._grids.append(grid)
        self._sizes = [len(part) for part in atoms]
        # The b0 rows are 1 in every atom and average 1 in the data, so one row of their combined weight stands for all.
        b0s = len({volume for echo in Scaling.of(model, protocol).echoes for volume in echo.b0s})
        dictionary = torch.nn.functional.pad(torch.cat(atoms), (0, 1), value=b0s**0.5).T
        self._lengths = dictionary.norm(dim=0)[:, None]
        # Only the data's part in the span of the atoms matters, and that has about as many dimensions as shells.
        basis, strengths, _ = torch.linalg.svd(dictionary / self._lengths.T, full_matrices=False)
        basis = basis[:, strengths > 1e-6]
        self._ridge = NonnegativeRidge(basis.T @ dictionary / self._lengths.T, self.fused)
        self._project, self._b0_part = basis[:-1].T, basis[-1, :, None] * b0s**0.5

    def estimate(self, voxels: Voxels) -> Values:
        return self.fused(self._parameters, self._ridge.residual(self.fused(self._projected, voxels)))

    def _projected(self, voxels: Voxels) -> Tensor:
        return torch.addmm(self._b0_part, self._project, voxels.as_plain().signal.T.double()).T

    def _parameters(self, residual: Tensor) -> Values:
        weights = self._ridge.solution(residual) / self._lengths
        values, total = {}, weights.sum(0)
        for compartment, grid, own in zip(
            self.model.compartments, self._grids, weights.split(self._sizes), strict=True
        ):
            values[compartment.fraction] = own.sum(0) / total
            for name, of_atoms in grid.items():
                # An empty compartment gets the middle of the range.
                weighted = (of_atoms[: len(own), None] * own).sum(0)
                values[name] = (weighted + 1e-30 * of_atoms.mean()) / (own.sum(0) + 1e-30)
        return {name: value.to(self.like.dtype) for name, value in values.items()}


class NonnegativeRidge:
    """Finds the exact x for atoms (rows, atoms).

    The residual u = y − Ax gives x = max(Aᵀu, 0) / λ, and minimises a convex, piecewise quadratic function of few
    variables. Newton's method on that ends once a step stays on its piece.
    """

    def __init__(self, atoms: Tensor, fused: Fusion) -> None:
        self._scaled, self._fused, rows = atoms / REGULARISATION**0.5, fused, len(atoms)
        # The function's curvature is the identity plus aaᵀ for each atom in use. Half of that matrix gives it all.
        i, j = torch.triu_indices(rows, rows, device=atoms.device)
        self._outer, self._identity = self._scaled[i] * self._scaled[j], (i == j).to(atoms)[:, None]
        self._entries = i.new_empty(rows, rows)
        self._entries[i, j] = self._entries[j, i] = torch.arange(len(i), device=atoms.device)
        self._without_signs = torch.linalg.inv(self._curvature(atoms.new_ones(atoms.shape[1], 1))[..., 0])

    def residual(self, data: Tensor) -> Tensor:
        """u, for data (voxels, rows)."""
        result, step = (self._without_signs @ data.T).T, torch.ones_like(data[:, 0])
        residual, active = result, torch.arange(len(data), device=data.device)
        for _ in range(_MAX_STEPS // _STEPS_AT_A_TIME):
            residual, step, is_done = self._fused(self._some_steps, data, residual, step)
            result.T.scatter_(1, active.expand_as(residual.T), residual.T)
            if not len(going := (~is_done).nonzero()[:, 0]):
                break
            active, data, residual, step = (_of_voxels(part, going) for part in (active, data, residual, step))
        return result

    def solution(self, residual: Tensor) -> Tensor:
        """x, (atoms, voxels)."""
        return (self._scaled.T @ residual.T).clamp_min_(0) / REGULARISATION**0.5

    def _some_steps(self, data: Tensor, residual: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`step` is the share of Newton's step to try next. Full steps could cycle, so one that climbs is shortened."""
        data, residual = data.T, residual.T
        cost, piece = self._cost(residual, data)
        for _ in range(_STEPS_AT_A_TIME):
            lowest = solve_positive(self._curvature(piece), data)
            trial = torch.lerp(residual, lowest, step)
            new_cost, new_piece = self._cost(trial, data)
            is_done = (step == 1) & ((new_piece - piece).abs_().sum(0) == 0)
            climbs = (new_cost > cost) & ~is_done
            residual, cost, piece = (
                torch.where(climbs, old, new) for old, new in ((residual, trial), (cost, new_cost), (piece, new_piece))
            )
            step = torch.where(climbs, _SHORTENING * step, 1)
        return residual.T, step, is_done

    def _curvature(self, piece: Tensor) -> Tensor:
        return torch.addmm(self._identity, self._outer, piece)[self._entries]

    def _cost(self, residual: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """Twice the function, and its piece: 1 for each atom in use."""
        pull = (self._scaled.T @ residual).clamp_min_(0)
        return (residual * (residual - 2 * data)).sum(0) + pull.square().sum(0), pull.sign_()


def _of_voxels(tensor: Tensor, voxels: Tensor) -> Tensor:
    """As `tensor[voxels]`, and faster where the voxels lie next to one another in memory."""
    by_row = tensor.movedim(0, -1)
    return by_row.gather(-1, voxels.expand(*by_row.shape[:-1], -1)).movedim(-1, 0)
