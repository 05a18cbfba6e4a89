"""One exponential, by linear least squares on the log of every volume, as scanners compute it."""

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.base import Fitter
from verdictmri.fitting.misfit import Misfit, goodness_of_fit, has_dropouts
from verdictmri.models.equation import Values
from verdictmri.models.noise import NoiseLevels
from verdictmri.models.normalisation import Voxels
from verdictmri.models.scaling import log_linear_groups
from verdictmri.models.signal_model import SignalModel


class LogLinearFitter(Fitter):
    """ln S = ln S0 − b·ADC, with an S0 for each series and echo time. The map `s0` is that of the shortest."""

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        super().__init__(model, protocol, like)
        groups = log_linear_groups(model, protocol)
        self._volumes = np.concatenate(groups).tolist()
        self._members = like.new_tensor(np.stack([np.isin(self._volumes, group) for group in groups]))
        self._b = like.new_tensor(protocol.b[self._volumes])

    def __call__(self, raw: Tensor, levels: NoiseLevels, judge: bool) -> tuple[Values, Tensor]:
        return self.fused(self._fitted, raw, levels)

    def _fitted(self, raw: Tensor, levels: NoiseLevels) -> tuple[Values, Tensor]:
        levels = levels.with_gains()
        raw, sigma = raw[:, self._volumes], levels.scatter[:, self._volumes]
        # A value rounded to zero has no logarithm, and is left out.
        used = (raw > 0).to(raw.dtype)
        log_signal = torch.where(raw > 0, raw, 1).log()
        counts = used @ self._members.T
        mean_b, mean_log = (used * self._b) @ self._members.T / counts, log_signal @ self._members.T / counts
        centred_b = used * (self._b - mean_b @ self._members)
        spread = centred_b.square().sum(1)
        adc = -(centred_b * (log_signal - mean_log @ self._members)).sum(1) / spread
        s0 = (mean_log + adc[:, None] * mean_b).exp()
        scale = s0 @ self._members
        measured, predicted, noise = raw / scale, torch.exp(-adc[:, None] * self._b), sigma / scale
        floor = noise if levels.floor is None else levels.floor[:, self._volumes] / scale
        chi2 = Misfit(Voxels(measured, noise, floor, noise), predicted).chi2()
        misfit = goodness_of_fit(chi2, len(self._volumes), len(self._members) + 1)
        # With the b0 or a whole shell gone, what is left may span no range of b.
        usable = (spread > 0.01 * self._b.var()) & ~has_dropouts(measured, predicted, noise)
        return {"s0": s0[:, 0], self.model.free[0]: adc} | misfit, usable & chi2.isfinite()
