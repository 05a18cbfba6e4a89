"""Posterior means for signals that are divided by their b0s, under uniform priors."""

import math

import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.bayes.grid import Axis, GridPosterior, Moments, mean_and_sd
from verdictmri.models.equation import Values
from verdictmri.models.noise import SMALLEST_NOISE, with_floor_of_scatter, without_floor
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel


class PosteriorMeans(GridPosterior):
    """Uniform priors, and a Gaussian likelihood for each shell's mean. Estimates are posterior means."""

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        super().__init__(model, protocol, like)
        self.passes = (8, 12, 20) if all(self._free) else (16, 24, 32)

    def data(self, voxels: Voxels) -> tuple[Tensor, Tensor, Tensor]:
        shells = self.form.shells
        magnitude, scatter, floor, b0_noise = (shells.mean(part) for part in voxels)
        if not voxels.is_plain:
            magnitude, noise = with_floor_of_scatter(magnitude, scatter, floor)
        signal, noise = without_floor(magnitude, scatter), scatter if voxels.is_plain else noise
        # The b0 that a shell is divided by adds its own noise.
        b0s = shells.mean(self.normaliser.b0_counts.double()[None])
        variance = noise.clamp_min(SMALLEST_NOISE) ** 2 / shells.members.sum(1)
        variance += (signal * b0_noise.clamp_min(SMALLEST_NOISE)) ** 2 / b0s
        return signal - self.form.offset, 1 / variance, signal.new_zeros(len(signal))

    def log_priors(self, values: list[Tensor]) -> list[Tensor]:
        """Uniform in each value, unless the model puts it on a log scale."""
        densities = [0 * value for value in values]
        for number, parameter in enumerate((self.form.first.parameter, self.form.second.parameter), start=1):
            if parameter and parameter.searched_in_log and not parameter.on_log_scale:
                densities[number] = values[number].log()
        return densities

    def integrate(
        self, moments: Moments, total: Tensor, shares: Tensor, share_weights: Tensor, pair_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        low, high = self.form.scale_bounds
        found = []
        for block in self.blocks(shares, pair_weights):
            c, (data, data_slope, norm, slope, bend) = shares[block], (part[block] for part in moments)
            precision = (norm + c * (2 * slope + c * bend)).clamp_min(1e-2)
            centre = (data + c * data_slope) / precision
            log_area, first, second, third = _truncated_normal(centre, precision.rsqrt(), min(low, high - 1e-4), high)
            # Fractions uniform over the simplex have a density proportional to m.
            log_mass = precision * centre**2 / 2 + log_area + first.log() + share_weights[block] + pair_weights[block]
            mass = log_mass.flatten(1).softmax(1).view_as(log_mass)
            powers = torch.stack([(mass * moment / first).sum(2) for moment in (second, third)], dim=1)
            found.append((mass.sum(2), mass.sum(1), powers))
        by_share, by_pair, powers = map(torch.cat, zip(*found, strict=True))
        return by_share, by_pair, powers

    def summarise(self, axes: list[Axis], values: list[Tensor], masses: list[Tensor], extra: Tensor) -> Values:
        """`extra` holds the probability of each c times the mean of m there, and times that of m²."""
        (m, m2), c = extra.unbind(1), values[0]
        if not self.form.steady:
            m = m2 = masses[0]  # the two fractions fill the voxel
        first, second = self.form.first, self.form.second
        statistics = {
            first.compartment.fraction: mean_and_sd(1, m * (1 - c), m2 * (1 - c) ** 2),
            second.compartment.fraction: mean_and_sd(1, m * c, m2 * c**2),
        }
        if self.form.steady:
            statistics[self.form.steady.fraction] = mean_and_sd(1, masses[0] - m, masses[0] - 2 * m + m2)
        for atom, value, mass in zip((first, second), values[1:], masses[1:], strict=True):
            if atom.parameter:
                statistics[atom.parameter.name] = mean_and_sd(mass, value, value**2)
        return {
            name + end: value for name, pair in statistics.items() for end, value in zip(("", "sd"), pair, strict=True)
        }


def _truncated_normal(centre: Tensor, sd: Tensor, low: float, high: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """ln of the area of exp(−z²/2) between the bounds, up to a constant, and the first three moments there."""
    below, above = (low - centre) / sd, (high - centre) / sd
    # Mirrored into the lower tail, where the normal distribution function keeps its precision.
    near, far = (torch.special.log_ndtr(z) for z in (torch.minimum(above, -below), torch.minimum(below, -above)))
    log_area = near + (-(far - near).expm1()).log()
    at_low, at_high = (sd * (-z * z / 2 - log_area).exp() / math.sqrt(2 * math.pi) for z in (below, above))
    first = (centre + at_low - at_high).clamp(max(low, 1e-9), high)
    second = centre * first + sd**2 + low * at_low - high * at_high
    third = centre * second + 2 * sd**2 * first + low**2 * at_low - high**2 * at_high
    second = second.clamp(first**2, high * first)
    return log_area + sd.log(), first, second, third.clamp(second**2 / first, high * second)
