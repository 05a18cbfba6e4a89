"""Non-linear least squares: the batched solver, and scipy's as the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verdictmri.fitting import levenberg_marquardt
from verdictmri.fitting.base import VerdictFitter
from verdictmri.fitting.objective import Objective
from verdictmri.fitting.starts import Starts
from verdictmri.physics.equation import Values
from verdictmri.physics.models import SignalModel
from verdictmri.physics.normalisation import Voxels
from verdictmri.physics.protocol import Protocol
from verdictmri.voxel_table import VoxelTable

_FIRST_STARTS = 4


class LeastSquares(VerdictFitter):
    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor, noise_model: str) -> None:
        super().__init__(model, protocol, like)
        self.objective = Objective(self.equation, noise_model)
        self.starts = Starts(self.objective, self.normaliser.weighted, like)


class BatchedLeastSquares(LeastSquares):
    chunk_elements = {"cpu": 2**20, "cuda": 2**25}  # noqa: RUF012

    def estimate(self, voxels: Voxels) -> Values:
        targets, starts = self.starts(voxels)
        points, costs = levenberg_marquardt.minimise(self.objective, targets, starts[:, :_FIRST_STARTS])
        # A cost that noise cannot account for hints at a better minimum elsewhere: try the remaining starts there.
        explained = 2 * (voxels.noise * targets.weight).square().sum(1) + 1e-11 * targets.weight.square().sum(1)
        doubtful = (costs > explained).nonzero()[:, 0]
        if len(doubtful) and starts.shape[1] > _FIRST_STARTS:
            more = torch.cat([points[doubtful, None], starts[doubtful, _FIRST_STARTS:]], dim=1)
            points[doubtful] = levenberg_marquardt.minimise(self.objective, targets.take(doubtful), more)[0]
        return self.objective.coordinates.values(points, targets.frames)


class ScipyLeastSquares(LeastSquares):
    """Runs on the CPU in float64. scipy holds the interpreter lock, so each thread hands its chunk to a process."""

    _run: Callable[..., Any] = staticmethod(lambda work, *arguments: work(*arguments))

    def chunk_size(self) -> int:
        return 32

    def fit(
        self, table: VoxelTable, voxels: np.ndarray, sigma: np.ndarray, names: Sequence[str], nprocs: int
    ) -> dict[str, np.ndarray]:
        if nprocs == 1 or len(voxels) <= self.chunk_size():
            return super().fit(table, voxels, sigma, names, 1)
        # Unlike the standard library's pools, loky does not need a `__main__` guard in the user's script.
        from loky import ProcessPoolExecutor

        with ProcessPoolExecutor(nprocs, env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}) as pool:
            self._run = lambda *call: pool.submit(*call).result()
            try:
                return super().fit(table, voxels, sigma, names, nprocs)
            finally:
                del self._run

    def estimate(self, voxels: Voxels) -> Values:
        from verdictmri.fitting.scipy_solver import minimise

        targets, starts = self.starts(voxels)
        points = self._run(minimise, self.objective, targets, starts)
        return self.objective.coordinates.values(points, targets.frames)
