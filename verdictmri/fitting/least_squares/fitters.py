"""The two least-squares fitters. They share the cost, the starts and the SDs, and run on the CPU."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from multiprocessing import current_process
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import reproducible
from verdictmri.fitting.base import CompartmentFitter, Source
from verdictmri.fitting.compiled.lanes import new_rows
from verdictmri.fitting.compiled.store import compile_function
from verdictmri.fitting.least_squares.coordinates import Coordinates
from verdictmri.fitting.least_squares.deviations import DEVIATIONS, deviations
from verdictmri.fitting.least_squares.linearisation import Linearisation
from verdictmri.fitting.least_squares.problem import Measurements, Targets
from verdictmri.fitting.least_squares.solver import DESCEND, Workspace, descend
from verdictmri.fitting.least_squares.starts import Starts
from verdictmri.models.equation import SignalEquation, Values, within_bounds
from verdictmri.models.noise import NoiseModel
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel

_ROUNDING = 1e-12  # of each squared weight: a cost so small is not worth chasing in float32


class LeastSquares(CompartmentFitter):
    def __init__(self, model: SignalModel, protocol: Protocol, noise_model: NoiseModel) -> None:
        super().__init__(model, protocol, torch.zeros((), dtype=torch.float32))
        self.noise_model, self.coordinates = noise_model, Coordinates(model)
        self.minimises_misfit = noise_model.name == "rician"
        self.measurements = Measurements(model, self.normaliser)
        self.linearisation = Linearisation(model, self.measurements, self.coordinates)
        with reproducible():
            self._starts = Starts(self.coordinates, self.measurements.protocol)
        self._deviations = compile_function(deviations, DEVIATIONS)

    @abstractmethod
    def minimise(self, targets: Targets, starts: Tensor) -> Tensor:
        """From starts (unknowns, starts, voxels) to the best points (unknowns, voxels)."""

    def estimate(self, voxels: Voxels) -> Values:
        targets = Targets(*(part.movedim(0, -1).contiguous() for part in self.fused(self._targets, voxels)))
        points = self.minimise(targets, self._starts(targets))
        values, at_points = self.fused(self._values, points.T)
        return values | dict(zip(self.model.deviations, self._sds(targets, at_points.T.contiguous()), strict=True))

    def _targets(self, voxels: Voxels) -> Targets:
        """As (voxels, measurements), since fused code takes and gives the voxels first. `estimate` turns them back."""
        return Targets(*(part.movedim(-1, 0) for part in self.measurements.targets(voxels, self.noise_model)))

    def _values(self, points: Tensor) -> tuple[Values, Tensor]:
        """From (voxels, unknowns): the parameters, and the points at which to take their SDs."""
        values = within_bounds(self.model, self.coordinates.arrays(points.T))  # against rounding
        return values, self.coordinates.with_idle_shares_halved(points.T).T

    def _sds(self, targets: Targets, points: Tensor) -> Tensor:
        (unknowns, voxels), measurements, echoes = points.shape, len(targets.signal), self.measurements.echoes
        found = points.new_empty(len(self.model.free), voxels)
        self._deviations(
            self.linearisation.function,
            self.linearisation.constants,
            *(part.numpy() for part in (*targets[:5], points)),
            echoes,
            Workspace.of(measurements, unknowns),
            new_rows(2 * measurements),
            new_rows(int(echoes.max()) + 1),
            found.numpy(),
        )
        return found


class BatchedLeastSquares(LeastSquares):
    def __init__(self, model: SignalModel, protocol: Protocol, noise_model: NoiseModel) -> None:
        super().__init__(model, protocol, noise_model)
        self._descend = compile_function(descend, DESCEND)

    def minimise(self, targets: Targets, starts: Tensor) -> Tensor:
        unknowns, _, voxels = starts.shape
        rounding = _ROUNDING * targets.weight[0].square() * len(targets.weight)
        # Twice what noise alone would cost.
        noise_cost = 2 * targets.scatter.square().sum(0) + targets.unexplained_cost + 10 * rounding
        points = starts.new_full((unknowns, voxels), torch.nan)
        self._descend(
            self.linearisation.function,
            self.linearisation.constants,
            *(part.numpy() for part in (*targets[:3], targets.unexplained_cost + rounding, starts)),
            self._starts.usual,
            noise_cost.numpy(),
            np.array([self.coordinates.low, self.coordinates.high], np.float32),
            Workspace.of(len(targets.signal), unknowns),
            points.numpy(),
        )
        return points


class ScipyLeastSquares(LeastSquares):
    """scipy holds the interpreter lock, so each thread hands its chunk to a process."""

    _run: Callable[..., Any] = staticmethod(lambda work, *arguments: work(*arguments))

    def __init__(self, model: SignalModel, protocol: Protocol, noise_model: NoiseModel) -> None:
        super().__init__(model, protocol, noise_model)
        self._exact = SignalEquation(model, self.measurements.protocol, self.like.double())

    def chunk_size(self) -> int:
        return 32

    def fit(
        self, source: Source, names: Sequence[str], nprocs: int, judged: Source | None = None
    ) -> dict[str, np.ndarray]:
        # A Dask worker is a daemon, which may start no process.
        if nprocs == 1 or len(source) <= self.chunk_size() or current_process().daemon:
            return super().fit(source, names, 1, judged)
        # Unlike the standard library's pools, loky does not need a `__main__` guard in the user's script.
        from loky import ProcessPoolExecutor

        with ProcessPoolExecutor(nprocs, env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}) as pool:
            self._run = lambda *call: pool.submit(*call).result()
            try:
                return super().fit(source, names, nprocs, judged)
            finally:
                del self._run

    def minimise(self, targets: Targets, starts: Tensor) -> Tensor:
        from verdictmri.fitting.least_squares.scipy_solver import minimise

        return self._run(minimise, self._exact, self.coordinates, targets, starts).float()
