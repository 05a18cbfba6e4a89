"""Starting points for least squares: axes from a tensor fit and a matched filter, scalars from a dictionary.

The cost has several minima, because a large cell can pass for slow extracellular water and the reverse, and because a
faint, very anisotropic compartment can point anywhere. So each voxel gets one start for each kind of minimum.
"""

import torch
from torch import Tensor

from verdictmri.fitting.dictionary import Dictionary
from verdictmri.fitting.objective import Objective, Targets
from verdictmri.physics.axes import frame_around
from verdictmri.physics.normalisation import Voxels
from verdictmri.physics.presets import spread_directions
from verdictmri.physics.protocol import Protocol
from verdictmri.physics.shell_summary import Orientation, ShellSummary

# For each coordinate, bands of grid values. One band of each makes a region, and each region gives a start.
_GRID = {
    "radius": ((0.05, 0.15, 0.23, 0.3), (0.37, 0.44, 0.51, 0.58), (0.66, 0.75, 0.86, 0.99)),
    "dic": ((0.1, 0.45, 0.72, 0.98),),
    "dpar": ((0.01, 0.05, 0.11), (0.19, 0.28, 0.39), (0.53, 0.72, 0.98)),
    "dtra": ((0.02, 0.25, 0.55, 0.85),),
}
_STICK_GRID = _GRID | {"dpar": ((0.98,),), "dtra": ((0.01, 0.2, 0.5),)}
_STICK_DIRECTIONS = 128


class Starts:
    def __init__(self, objective: Objective, protocol: Protocol, like: Tensor) -> None:
        self._objective = objective
        self._shells = ShellSummary(protocol, like)
        self._orientation = Orientation(protocol, like) if objective.coordinates.model.has_axis else None
        self._dictionary = Dictionary(objective, _GRID, self._summarise, like)
        if self._orientation:
            self._stick_dictionary = Dictionary(objective, _STICK_GRID, self._summarise, like)
            self._stick_axes = like.new_tensor(spread_directions(_STICK_DIRECTIONS))
            stick = like.new_zeros(_STICK_DIRECTIONS, objective.coordinates.model.unknowns)
            stick[:, [1, objective.coordinates.index("dpar")]] = 1
            stick[:, objective.coordinates.index("dtra")] = 0.1
            signals = objective.equation(objective.coordinates.values(stick, frame_around(self._stick_axes)))
            self._sticks = self._centred(signals).T.contiguous()

    def __call__(self, voxels: Voxels) -> tuple[Targets, Tensor]:
        """What to fit, and the starting points (voxels, starts, unknowns), the most promising first."""
        floor, weight = self._objective.floor_and_weight(voxels)
        signal = (voxels.signal**2 - floor**2).clamp_min(0).sqrt()
        weight2 = weight**2
        axis = floor.new_tensor([0, 0, 1]).expand(len(floor), 3)
        if self._orientation:
            axis = self._orientation.axis(voxels.signal, self._shells.mean(voxels.noise))
        frames = frame_around(axis)
        points = self._dictionary.search(*self._summarise(signal, axis, weight2))
        if self._orientation:
            match = (self._centred(voxels.signal) * weight2) @ self._sticks * (weight2 @ self._sticks**2).rsqrt()
            stick_axis = self._stick_axes[match.argmax(1)]
            stick = self._stick_dictionary.search(*self._summarise(signal, stick_axis, weight2))[:, :1]
            front, side, up = (frames * stick_axis[:, None]).sum(2).T[..., None]
            stick[..., -2], stick[..., -1] = torch.atan2(side, front), up.clamp(-1, 1).asin()
            points = torch.cat([points[:, :1], stick, points[:, 1:]], dim=1)
        return Targets(voxels.signal, floor, weight, frames), points

    def _centred(self, signal: Tensor) -> Tensor:
        return signal - self._shells.mean(signal) @ self._shells.members

    def _summarise(self, signal: Tensor, axis: Tensor, weight2: Tensor) -> tuple[Tensor, Tensor]:
        """Each shell's mean and its slope around the axis, and what an error in each adds to the cost."""
        mean, weights = self._shells.mean(signal), weight2 @ self._shells.members.T
        if not self._orientation:
            return mean, weights
        profile = self._orientation.profile(signal, mean, axis)
        summary = torch.cat([mean, profile.slope / profile.u_spread], dim=1)
        return summary, torch.cat([weights, weights * profile.u_spread**2], dim=1)
