"""Posterior means for signals that are divided by their b0s, under uniform priors."""

import numpy as np
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.bayes.grid import GridPosterior, Marginal, mean_and_sd
from verdictmri.models.equation import Values
from verdictmri.models.noise import SMALLEST_NOISE, with_floor_of_scatter, without_floor
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel


class PosteriorMeans(GridPosterior):
    """Uniform priors, and a Gaussian likelihood for each shell's mean. Estimates are posterior means."""

    def __init__(self, model: SignalModel, protocol: Protocol) -> None:
        super().__init__(model, protocol)
        self.passes = [(n, n, n) for n in ((8, 12, 20) if all(self._free) else (16, 24, 32))]

    def data(self, voxels: Voxels) -> tuple[Tensor, Tensor, Tensor]:
        shells = self._shells
        magnitude, scatter, floor, b0_noise = (shells.mean(part) for part in voxels)
        if not voxels.is_plain:
            magnitude, noise = with_floor_of_scatter(magnitude, scatter, floor)
        signal, noise = without_floor(magnitude, scatter), scatter if voxels.is_plain else noise
        # The b0 that a shell is divided by adds its own noise.
        b0s = shells.mean(self.normaliser.b0_counts[None])
        variance = noise.clamp_min(SMALLEST_NOISE) ** 2 / shells.members.sum(1)
        variance += (signal * b0_noise.clamp_min(SMALLEST_NOISE)) ** 2 / b0s
        return signal - self.form.offset.float(), variance.rsqrt(), signal.new_zeros(len(signal))

    def log_priors(self) -> np.ndarray:
        """Uniform in each value, unless the model puts it on a log scale."""
        scalars = (None, self.form.first.parameter, self.form.second.parameter)
        return np.array([[bool(p and p.searched_in_log and not p.on_log_scale), 0, 0] for p in scalars])

    def summarise(self, marginals: list[Marginal]) -> Values:
        _, c, mass, m, m2 = marginals[0]
        if not self.form.steady:
            m = m2 = mass  # the two fractions fill the voxel
        first, second = self.form.first, self.form.second
        statistics = {
            first.compartment.fraction: _from_moments(m * (1 - c), m2 * (1 - c) ** 2),
            second.compartment.fraction: _from_moments(m * c, m2 * c**2),
        }
        if self.form.steady:
            statistics[self.form.steady.fraction] = _from_moments(mass - m, mass - 2 * m + m2)
        for atom, marginal in zip((first, second), marginals[1:], strict=True):
            if atom.parameter:
                statistics[atom.parameter.name] = mean_and_sd(marginal)
        return {
            name + end: value for name, pair in statistics.items() for end, value in zip(("", "sd"), pair, strict=True)
        }


def _from_moments(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and an SD, which is no less than what single precision can tell."""
    mean = first.sum(1).clamp_(0, 1)
    return mean, (second.sum(1) - mean**2).clamp_min_(1e-7).sqrt_()
