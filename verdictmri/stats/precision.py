"""How precisely a protocol can give a tissue's parameters, from the Fisher information of its magnitudes."""

from collections.abc import Mapping

import numpy as np
import torch

from verdictmri.acquisition.presets import spread_directions
from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.equation import SignalEquation
from verdictmri.models.noise import expected_magnitude
from verdictmri.models.rice import variance_share
from verdictmri.models.scaling import shared_s0s
from verdictmri.models.signal_model import SignalModel

_AXES = 12  # a tissue may point anywhere, so variances are averaged over so many
_STEP = 1e-5  # of a parameter's range
# No SD can pass half the range of its bounds. So much prior keeps a hopeless parameter from spoiling the others.
_BOUNDS_PRECISION = 4.0


class Sensitivity:
    """The slopes of a tissue's signal by all that is unknown: its parameters, any axis, and the S0 of each echo."""

    def __init__(self, model: SignalModel, protocol: Protocol, tissue: Mapping[str, float]) -> None:
        """`tissue` has a value for each of the model's scalars."""
        self.model, self.protocol = model, protocol
        self.ranges = np.array([np.ptp(model.extremes(name)) for name in model.free])
        directions = self._directions(tissue)
        # From the unknowns, in units of their ranges, to the parameters that have a map.
        self._to_maps = np.array([[direction.get(name, 0.0) for direction in directions] for name in model.free])
        # With relaxation, the signal is taken as it is: a b0 for each echo then makes up for any division by it.
        undivided = model.undivided()
        equation = SignalEquation(undivided, protocol, torch.zeros((), dtype=torch.float64))
        axes = torch.tensor(spread_directions(_AXES if model.has_axis else 1))

        def signal(change: Mapping[str, float], axis: torch.Tensor = axes) -> np.ndarray:
            values = {
                name: axes.new_full((len(axes),), tissue[name] + _STEP * change.get(name, 0)) for name in model.scalars
            }
            return equation(values | {"axis": torch.nn.functional.normalize(axis)}).numpy()

        self.signal = signal({})  # S/S0, (axes, volumes)
        self.unweighted = np.ones(len(protocol))  # the same at b = 0
        if model.has_relaxation:
            b0s = Protocol(np.zeros(len(protocol)), te_ms=protocol.te_ms, tr_ms=protocol.tr_ms)
            values = {name: axes.new_full((1,), tissue[name]) for name in model.scalars} | {"axis": axes[:1]}
            self.unweighted = SignalEquation(undivided, b0s, axes)(values)[0].numpy()
        slopes = [signal(direction) - self.signal for direction in directions]
        if model.has_axis:
            across = torch.linalg.svd(axes[:, None]).Vh
            slopes += [signal({}, axes + _STEP * across[:, row]) - self.signal for row in (1, 2)]
        self.is_used, echo_of = shared_s0s(model, protocol)
        scales = [self.signal * (echo_of == echo) for echo in np.unique(echo_of)]
        self._slopes = np.stack([*(slope / _STEP for slope in slopes), *scales], axis=2)  # (axes, volumes, unknowns)

    def _directions(self, tissue: Mapping[str, float]) -> list[dict[str, float]]:
        """Ways to change the tissue by a whole range, each away from the nearer bound. Fractions keep their sum."""
        first, *others = (p.name for p in self.model.fraction_parameters if p.is_free)
        directions = [{name: 1.0, first: -1.0} for name in others]
        for name in (p.name for p in self.model.parameters if p.is_free):
            low, high = self.model.extremes(name)
            directions.append({name: high - low if tissue[name] < (low + high) / 2 else low - high})
        return directions

    def relaxed_s0(self, delay_ms: np.ndarray, t2_ms: float) -> np.ndarray:
        """Per volume, such that the b0 at the shortest echo time is 1. `t2_ms` serves a model without its own."""
        has_t2 = any(compartment.t2 for compartment in self.model.compartments)
        return np.exp(-delay_ms / (np.inf if has_t2 else t2_ms)) / self.unweighted[delay_ms.argmin()]

    def scores(self, s0: np.ndarray, scatter: np.ndarray, floor: np.ndarray) -> np.ndarray:
        """The slopes of each magnitude in units of its SD, (axes, volumes, unknowns). The arguments are per volume."""
        signal, floor = torch.from_numpy(s0 * self.signal), floor.clip(min=1e-9 * s0.max())
        magnitude, higher = (expected_magnitude(signal * k, torch.from_numpy(floor)).numpy() for k in (1, 1 + _STEP))
        passed_on = (higher - magnitude) / (_STEP * signal.numpy() + 1e-300)  # less of a change shows near the floor
        weights = s0 * passed_on / (scatter * np.sqrt(variance_share(magnitude, floor))) * self.is_used
        return self._slopes * weights[..., None]

    def deviations(self, information: np.ndarray) -> np.ndarray:
        """The SD of each free parameter, (..., parameters), from (..., axes, unknowns, unknowns)."""
        count = self._to_maps.shape[1]
        bounds = np.where(np.arange(information.shape[-1]) < count, _BOUNDS_PRECISION, 1e-6)
        covariance = np.linalg.inv(information + np.diag(bounds))[..., :count, :count]
        return np.sqrt(np.einsum("pi,...ij,pj->...p", self._to_maps, covariance, self._to_maps).mean(axis=-2))


def information_of(scores: np.ndarray) -> np.ndarray:
    return scores.swapaxes(1, 2) @ scores
