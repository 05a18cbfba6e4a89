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
from verdictmri.fitting.small_systems import columns, solve_positive
from verdictmri.models.equation import SignalEquation, Values
from verdictmri.models.normalisation import Voxels
from verdictmri.models.parameters import RADIUS
from verdictmri.models.scaling import Scaling
from verdictmri.models.signal_model import SignalModel

REGULARISATION = 1e-3
RADII, OTHER_VALUES = 17, 6  # atoms for each free parameter, evenly between its bounds
_MAX_STEPS = 200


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
        self._atoms = basis.T @ dictionary / self._lengths.T
        self._project, self._b0_part = basis[:-1].T, basis[-1, :, None] * b0s**0.5

    def chunk_size(self) -> int:
        return super().chunk_size() * (1 if self.like.is_cuda else 2)

    def estimate(self, voxels: Voxels) -> Values:
        data = torch.addmm(self._b0_part, self._project, voxels.as_plain().signal.T.double())
        weights = nonnegative_ridge(self._atoms, data) / self._lengths
        values, total = {}, weights.sum(0)
        for compartment, grid, own in zip(
            self.model.compartments, self._grids, weights.split(self._sizes), strict=True
        ):
            values[compartment.fraction] = own.sum(0) / total
            for name, of_atoms in grid.items():
                # An empty compartment gets the middle of the range.
                values[name] = (of_atoms[: len(own)] @ own + 1e-30 * of_atoms.mean()) / (own.sum(0) + 1e-30)
        return {name: value.to(self.like.dtype) for name, value in values.items()}


def nonnegative_ridge(atoms: Tensor, data: Tensor) -> Tensor:
    """The exact x, (atoms, voxels), for atoms (rows, atoms) and data (rows, voxels).

    The residual u = y − Ax gives x = max(Aᵀu, 0) / λ, and minimises a convex, piecewise quadratic function of few
    variables. Newton's method on that ends once a step stays on its piece.
    """
    scaled = atoms / REGULARISATION**0.5
    rows = len(atoms)
    outer, identity = (scaled[:, None] * scaled).flatten(0, 1), torch.eye(rows).to(data).view(-1, 1)

    def cost(residual: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Twice the function, and its piece: 1 for each atom in use."""
        pull = (scaled.T @ residual).clamp_min_(0)
        return (residual * (residual - 2 * target)).sum(0) + pull.square().sum(0), pull.sign_()

    residual = torch.linalg.solve(outer.sum(1).view(rows, rows) + identity.view(rows, rows), data)
    result, active = torch.empty_like(data), torch.arange(data.shape[1], device=data.device)
    before, piece = cost(residual, data)
    for _ in range(_MAX_STEPS):
        trial = solve_positive(torch.addmm(identity, outer, piece).view(rows, rows, -1), data)
        result.scatter_(1, active.expand_as(trial), trial)
        after, new_piece = cost(trial, data)
        if not len(going := (new_piece - piece).abs_().sum(0).nonzero()[:, 0]):
            break
        active, data, residual, trial, before, after, piece = (
            columns(part, going) for part in (active, data, residual, trial, before, after, new_piece)
        )
        # Full steps could cycle: shorten those that do not descend.
        worse = (after > before).nonzero()[:, 0]
        for _ in range(20):
            if not len(worse):
                break
            trial[:, worse] = shorter = torch.lerp(residual[:, worse], trial[:, worse], 0.3)
            after[worse], piece[:, worse] = cost(shorter, data[:, worse])
            worse = worse[after[worse] > before[worse]]
        residual, before = trial, after
    return (atoms.T @ result).clamp_min_(0) / REGULARISATION
