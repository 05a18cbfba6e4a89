"""A region's own fit: least squares on its mean magnitudes, with an interval.

The mean has next to no noise, so no prior is needed, but it keeps the whole noise floor. The region's voxels share the
model's scalars. They differ in brightness, noise and axis, so the expected mean is taken over a sample of them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.least_squares.coordinates import Coordinates
from verdictmri.models.equation import SignalEquation, cellularity
from verdictmri.models.noise import SMALLEST_NOISE, expected_magnitude
from verdictmri.models.rice import variance_share
from verdictmri.models.scaling import shared_s0s
from verdictmri.models.signal_model import SignalModel

_TRIED_POINTS, _DESCENTS = 128, 2
_STEP = 1e-6
_FLOOR_ERROR = 0.012  # the estimated floor's relative SD: once for the whole scan, and once more for each series
_BOUNDS_PRECISION = 4.0  # keeps an SD under half of its range
_Z = 1.96


class Region(NamedTuple):
    mean: np.ndarray  # (volumes,): the magnitudes, in the image's units
    scatter: np.ndarray  # (volumes,): of that mean, far above the floor
    floor: np.ndarray  # (volumes,): where the noise's gain is 1
    # Of a sample of its voxels, each (sample,) or (sample, 3).
    brightness: np.ndarray  # with a mean of 1
    gain: np.ndarray
    axis: np.ndarray


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float


def fit_region(
    model: SignalModel, protocol: Protocol, region: Region, near: Mapping[str, float]
) -> dict[str, Estimate]:
    """By the name of each free scalar, and of any cellularity. One descent starts from the scalars `near`."""
    from scipy.optimize import least_squares

    problem = _Problem(model, protocol, region)
    bounds = problem.low, problem.high
    found = [
        least_squares(problem.residual, start, problem.jacobian, bounds, x_scale="jac")
        for start in problem.starts(near)
    ]
    best = min(found, key=lambda result: result.cost).x
    values, covariance = problem.scalars(problem.around(best)), problem.covariance(best)
    estimates = {}
    for name, own in values.items():
        slopes = (own[1:] - own[0]) / problem.steps(best)
        reach = _Z * np.sqrt(slopes @ covariance @ slopes)
        low, high = model.extremes(name) if name in model.free else (0, np.inf)
        estimates[name] = Estimate(float(own[0]), float(max(own[0] - reach, low)), float(min(own[0] + reach, high)))
    return estimates


class _Problem:
    """A point has the solver's coordinates of the scalars, and then the logarithm of each echo's S0."""

    def __init__(self, model: SignalModel, protocol: Protocol, region: Region) -> None:
        is_used, labels = shared_s0s(model, protocol)
        self._model, self._protocol = model, protocol.select(is_used)
        self._echo_of = np.unique(labels[is_used], return_inverse=True)[1]
        self._equation = SignalEquation(model.undivided(), self._protocol, torch.zeros((), dtype=torch.float64))
        self._coordinates = Coordinates(model)
        self._count = len(self._coordinates) - model.fits_s0 - 2 * model.has_axis
        echoes = self._echo_of.max() + 1
        self.low = np.r_[self._coordinates.low[: self._count], np.full(echoes, -np.inf)]
        self.high = np.r_[self._coordinates.high[: self._count], np.full(echoes, np.inf)]

        # A model of each shell's mean is compared with that alone.
        self._average = np.eye(len(self._protocol))
        for shell in self._protocol.shells if model.is_powder_average else ():
            self._average[np.ix_(shell.volumes, shell.volumes)] = 1 / len(shell.volumes)
        self._mean, self._sample = region.mean[is_used], region
        self._floors = np.outer(region.gain, region.floor[is_used]).clip(min=1e-9 * self._mean.max())
        noise = region.scatter[is_used] * np.sqrt(variance_share(self._mean, self._floors.mean(axis=0)))
        self._noise = noise.clip(min=SMALLEST_NOISE / 10 * self._mean.max())

    def _values(self, points: np.ndarray) -> dict[str, torch.Tensor]:
        unused = np.zeros((len(points), len(self._coordinates) - self._count))
        return self._coordinates.arrays(torch.from_numpy(np.hstack([points[:, : self._count], unused]).T))

    def _attenuations(self, points: np.ndarray) -> np.ndarray:
        """(points, sample, volumes), with one for the whole sample if there is no axis."""
        values, count = self._values(points), len(self._sample.axis) if self._model.has_axis else 1
        values = {name: values[name].repeat_interleave(count) for name in self._model.scalars}
        values["axis"] = torch.from_numpy(np.tile(self._sample.axis[:count], (len(points), 1)))
        return self._equation(values).numpy().reshape(len(points), count, -1)

    def residuals(self, points: np.ndarray, floor_factor: np.ndarray | float = 1.0) -> np.ndarray:
        s0 = np.exp(points[:, self._count :])[:, None, self._echo_of] * self._sample.brightness[:, None]
        signal, floor = torch.from_numpy(s0 * self._attenuations(points)), torch.from_numpy(self._floors * floor_factor)
        return (expected_magnitude(signal, floor).mean(1).numpy() - self._mean) @ self._average / self._noise

    def residual(self, point: np.ndarray) -> np.ndarray:
        return self.residuals(point[None])[0]

    def steps(self, point: np.ndarray) -> np.ndarray:
        return np.where(point > 0.5, -_STEP, _STEP)

    def around(self, point: np.ndarray) -> np.ndarray:
        """The point, and a step along each coordinate."""
        return np.vstack([point, point + np.diag(self.steps(point))])

    def jacobian(self, point: np.ndarray) -> np.ndarray:
        rows = self.residuals(self.around(point))
        return (rows[1:] - rows[0]).T / self.steps(point)

    def starts(self, near: Mapping[str, float]) -> np.ndarray:
        """That near the given scalars, and the best of some points all over the bounds."""
        cube = torch.quasirandom.SobolEngine(self._count).draw(_TRIED_POINTS, dtype=torch.float64).numpy()
        low, high = self.low[: self._count], self.high[: self._count]
        points = low + (0.02 + 0.96 * np.vstack([self._position_of(near), cube])) * (high - low)
        signals, members = self._attenuations(points).mean(axis=1), np.eye(self._echo_of.max() + 1)[self._echo_of]
        s0 = (signals * self._mean) @ members / (signals**2 @ members + 1e-300)
        points = np.hstack([points, np.log(s0.clip(min=1e-30))])
        costs = np.square(self.residuals(points[1:])).sum(axis=1)
        return np.vstack([points[0], points[1:][costs.argsort()[:_DESCENTS]]])

    def _position_of(self, near: Mapping[str, float]) -> np.ndarray:
        known, positions = self._model.with_constants(near), []
        for parameter in self._coordinates.scalars:
            value = known[parameter.name] / (known[parameter.share_of] if parameter.share_of else 1)
            grid = torch.linspace(0, 1, 101)
            positions.append(np.interp(value, parameter.at(grid), grid))
        amounts = torch.tensor([float(near.get(name, 0.5)) for name in self._model.fractions])
        return (
            self._coordinates.points(amounts, torch.tensor(positions).float(), None).numpy()[: self._count].clip(0, 1)
        )

    def scalars(self, points: np.ndarray) -> dict[str, np.ndarray]:
        values = self._values(points)
        found = {name: values[name].numpy() for name in self._model.free}
        return found | ({"cellularity": cellularity(self._model, values, 0).numpy()} if self._model.cells else {})

    def covariance(self, point: np.ndarray) -> np.ndarray:
        """From the noise and the floor's error. It grows with any misfit that those two leave unexplained."""
        jacobian, residual, series = self.jacobian(point), self.residual(point), self._protocol.series
        changes = [np.ones(len(series)), *(series == one for one in np.unique(series))]
        by_floor = np.array(
            [self.residuals(point[None], 1 + _FLOOR_ERROR * change)[0] - residual for change in changes]
        )
        errors = np.eye(len(residual)) + by_floor.T @ by_floor
        freedom = max(round(self._average.trace()) - len(point), 1)
        errors *= max(1, residual @ np.linalg.solve(errors, residual) / freedom)
        prior = np.diag(np.where(np.arange(len(point)) < self._count, _BOUNDS_PRECISION, 1e-9))
        inverse = np.linalg.inv(jacobian.T @ jacobian + prior)
        return inverse @ (jacobian.T @ errors @ jacobian + prior) @ inverse
