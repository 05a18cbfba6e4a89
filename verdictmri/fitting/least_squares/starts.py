"""Starting points from the model's own description: scalars from a grid, and axes from the data.

The cost has several minima, because a large cell can pass for slow free water and the reverse, and because a faint,
very anisotropic compartment can point anywhere. So the grid is cut into regions, and each gives a start.
"""

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.presets import spread_directions
from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.compiled.lanes import new_rows
from verdictmri.fitting.compiled.store import compile_function
from verdictmri.fitting.least_squares.coordinates import Coordinates
from verdictmri.fitting.least_squares.grid_search import BLOCK, SEARCH, in_blocks, search
from verdictmri.fitting.least_squares.problem import Targets
from verdictmri.fitting.least_squares.solver import Workspace
from verdictmri.models.equation import SignalEquation
from verdictmri.models.shell_summary import Orientation, ShellSummary

# By the number of free scalars: the points of the grid, and the bands that the two most telling scalars are cut into.
_GRIDS = {0: (1, ()), 1: (12, (1,)), 2: (96, (3, 1)), 3: (128, (3, 2))}
_LARGEST_GRID = (256, (3, 2))
# Without an axis to tell them apart, three compartments that each have a free scalar can swap their roles.
_GRID_FOR_SWAPS = (512, (3, 3, 2))
_USUAL_STARTS = 5
_TRIAL_AXES = 64
_TYPICAL_AXIS = (0.8, 0.48, 0.36)  # along none of the usual gradient directions


class Starts:
    def __init__(self, coordinates: Coordinates, protocol: Protocol) -> None:
        """`protocol` is that of the targets."""
        like, model = torch.zeros(()), coordinates.model
        self._coordinates, self._model, self._equation = coordinates, model, SignalEquation(model, protocol, like)
        self._shells, self._search = ShellSummary(protocol, like), compile_function(search, SEARCH)
        self._orientation = Orientation(protocol, like, model.may_be_oblate) if model.has_axis else None
        self._may_swap = not model.has_axis and sum(bool(model.free_in(one)) for one in model.compartments) > 2
        self._grid, self._region_ends = self._lay_out_grid()
        self.usual = len(self._region_ends) if self._may_swap else _USUAL_STARTS  # how many every voxel tries

        typical_axes = like.new_tensor(_TYPICAL_AXIS).expand(self._grid.shape[1], 3)
        signals = self._signals(self._grid, typical_axes)
        atoms = torch.stack([self._summary(own, typical_axes)[0] for own in signals]).permute(2, 0, 1)
        if not model.fits_s0:
            atoms[:, :-1] -= atoms[:, -1:]
        first, second = torch.tril_indices(len(signals), len(signals))
        self._atoms, self._overlaps = (in_blocks(part.numpy()) for part in (atoms, atoms[:, first] * atoms[:, second]))

        if model.has_axis:
            # The most anisotropic signal that the model can make, around each of some axes.
            strengths = torch.stack([self._anisotropic_part(own).square().sum(1) for own in signals])
            compartment, point = divmod(int(strengths.argmax()), strengths.shape[1])
            self._trial_axes = like.new_tensor(spread_directions(_TRIAL_AXES))
            self._sharpest = self._grid[:, point, None]
            sharpest = self._signals(self._sharpest.expand(-1, _TRIAL_AXES), self._trial_axes)[compartment]
            self._filters = self._anisotropic_part(sharpest)
            self._filter_power = self._filters.square() @ self._shells.members.T
            own = {parameter.name for parameter in model.free_in(model.compartments[compartment])}
            self._is_sharpened = torch.tensor([p.name in own for p in coordinates.scalars], dtype=torch.bool)[:, None]

    def __call__(self, targets: Targets) -> Tensor:
        """(unknowns, starts, voxels), the most promising first."""
        # √(M² − σ²) takes off the floor well enough for a start.
        signal = targets.signal.square().addcmul_(targets.floor, targets.floor, value=-1).clamp_min_(0).sqrt_()
        weight2 = targets.weight.square()
        axis = None
        if self._orientation:
            axis = self._orientation.axis(targets.signal.T, self._shells.mean(targets.weight.T).reciprocal())
        summary, weights = self._summary(signal.T, axis, weight2)
        compartments = len(self._model.compartments)
        found = signal.new_empty(compartments + 2, len(self._region_ends), signal.shape[1])
        work = Workspace.of(len(summary), compartments + 2)
        moments = new_rows(BLOCK * compartments * (compartments + 3) // 2)
        weighted = (summary * weights).contiguous().numpy()
        sum_to_one = not self._model.fits_s0
        self._search(
            weighted,
            weights.contiguous().numpy(),
            self._atoms,
            self._overlaps,
            self._region_ends,
            sum_to_one,
            work,
            moments,
            found.numpy(),
        )
        if len(self._region_ends) > 1:
            found = found.gather(1, found[-1].argsort(dim=0, stable=True).expand_as(found))
        amounts, points = found[:-2].clamp_min(0), found[-2].long()
        positions = self._grid.index_select(1, points.flatten()).view(-1, *points.shape)
        starts = self._coordinates.points(amounts, positions, None if axis is None else axis.T[:, None])
        if axis is None:
            return starts
        return torch.cat(
            [starts[:, :1], self._along_best_filter(targets, weight2, amounts[:, 0], positions[:, 0]), starts[:, 1:]],
            dim=1,
        )

    def _along_best_filter(self, targets: Targets, weight2: Tensor, amounts: Tensor, positions: Tensor) -> Tensor:
        """The best start again, but as anisotropic as can be, around the axis that a matched filter finds."""
        strength = self._filter_power @ self._shells.mean(weight2.T).T
        match = (self._filters @ (targets.signal * weight2)).mul_(strength.rsqrt_())
        best = torch.from_numpy(match.numpy().argmax(axis=0))
        positions = torch.where(self._is_sharpened, self._sharpest, positions)
        return self._coordinates.points(amounts, positions, self._trial_axes[best].T)[:, None]

    def _lay_out_grid(self) -> tuple[Tensor, np.ndarray]:
        """Positions (free scalars, points), region after region, and where each region ends."""
        scalars = len(self._coordinates.scalars)
        size, bands = _GRID_FOR_SWAPS if self._may_swap and scalars > 2 else _GRIDS.get(scalars, _LARGEST_GRID)
        if not scalars:
            return torch.zeros(0, 1), np.array([1])
        grid = torch.linspace(0.02, 0.98, size)[None] if scalars == 1 else _evenly_spread(scalars, size)
        axes = grid.new_tensor(_TYPICAL_AXIS).expand(size, 3)
        signals, effects = self._signals(grid, axes), []
        for number in range(scalars):
            mirrored = torch.where(torch.arange(scalars)[:, None] == number, 1 - grid, grid)
            effects.append(float((self._signals(mirrored, axes) - signals).square().sum()))
        regions = torch.zeros(size, dtype=torch.long)
        for number, count in zip(np.argsort(effects)[::-1], bands, strict=False):
            regions = regions * count + (grid[number] * count).long()
        return grid[:, regions.argsort(stable=True)], np.cumsum(regions.unique(return_counts=True)[1].numpy())

    def _signals(self, positions: Tensor, axes: Tensor) -> Tensor:
        """Of each compartment alone, (compartments, points, measurements)."""
        amounts = torch.ones(len(self._model.compartments), len(axes))
        values = self._coordinates.arrays(
            self._coordinates.points(amounts, positions, axes.T if self._model.has_axis else None)
        )
        return torch.stack([self._equation.if_alone(one, values) for one in self._model.compartments])

    def _anisotropic_part(self, signal: Tensor) -> Tensor:
        return signal - (self._shells.members.T @ self._shells.mean(signal).T).T

    def _summary(self, signal: Tensor, axis: Tensor | None, weight2: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each shell's mean and any slope around the axis, and what an error in each costs: both (rows, voxels)."""
        mean = self._shells.mean(signal)
        weights = torch.ones_like(mean.T) if weight2 is None else self._shells.members @ weight2
        if not self._orientation or axis is None:
            return mean.T, weights
        profile = self._orientation.profile(signal, mean, axis)
        return torch.cat([mean.T, (profile.slope / profile.u_spread).T]), torch.cat(
            [weights, weights * profile.u_spread.T**2]
        )


def _evenly_spread(dimensions: int, count: int) -> Tensor:
    """Sobol's points in the unit cube, (dimensions, count)."""
    return torch.quasirandom.SobolEngine(dimensions).draw(count, dtype=torch.float32).T + 0.5 / count
