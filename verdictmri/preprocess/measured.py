"""Voxels for a fitter, as they were measured."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verdictmri.models.noise import NoiseLevels
from verdictmri.preprocess.signals import Signals


@dataclass(frozen=True)
class Measured:
    """A `fitting.base.Source` of these rows of the signals."""

    signals: Signals
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def slabs(self) -> Iterator[slice]:
        yield slice(0, len(self))

    def __call__(self, chunk: slice) -> tuple[Tensor, NoiseLevels]:
        rows = self.rows[chunk]
        return torch.from_numpy(self.signals.table.rows_to_read(rows)), self.signals.noise.at(rows)
