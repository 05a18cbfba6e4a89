"""Two exponentials with S0 and the noise level integrated out, and priors learned from the study.

It follows Koopman et al. (2021), "Repeatability of IVIM biomarkers from diffusion-weighted MRI in head and neck:
Bayesian probability versus neural network".
"""

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.bayes.grid import GridPosterior, Marginal, mean_and_sd
from verdictmri.fitting.bayes.priors import Priors
from verdictmri.models.equation import Values
from verdictmri.models.noise import SMALLEST_NOISE
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel


class PosteriorModes(GridPosterior):
    """The likelihood is SSE^(−N/2) over the N volumes, and estimates are the modes of the marginals."""

    def __init__(self, model: SignalModel, protocol: Protocol, priors: Priors | None) -> None:
        super().__init__(model, protocol)
        self._priors = priors
        self._scalars = [
            model[self.form.second.compartment.fraction],
            self.form.first.parameter,
            self.form.second.parameter,
        ]
        # Early passes only place the nodes. The fast diffusivity has the widest posterior, and needs the fewest.
        self.passes = [(10, 9, 6), (14, 10, 8), (16, 12, 10), (22, 18, 20)]
        if not all(self._free):
            self.passes = [(nodes, nodes, nodes) for nodes in (24, 32, 32, 48)]

    def data(self, voxels: Voxels) -> tuple[Tensor, Tensor, Tensor]:
        signal, members = voxels.as_plain().signal, self._shells.members
        means = self._shells.mean(signal)
        scatter = (signal - means @ members).square().sum(1) + self.equation.volumes * (SMALLEST_NOISE / 10) ** 2
        return means, members.sum(1).sqrt().expand_as(means), scatter

    def log_priors(self) -> np.ndarray:
        factors = self._priors.log_density_factors() if self._priors else np.zeros((3, 3))
        # The density by position is that by value times the slope of the value, which on a log scale is the value.
        factors[1:, 0] += [bool(parameter and parameter.searched_in_log) for parameter in self._scalars[1:]]
        return factors

    def summarise(self, marginals: list[Marginal]) -> Values:
        result = {}
        for parameter, marginal in zip(self._scalars, marginals, strict=True):
            if parameter:
                density = marginal.mass / marginal.widths.clamp_min(1e-9)
                density /= marginal.values if parameter.searched_in_log else 1
                result[parameter.name] = _mode(marginal.values, density).clamp(parameter.low, parameter.high)
                result[f"{parameter.name}sd"] = mean_and_sd(marginal)[1]
        slow, fast = self.model.fractions
        return result | {slow: 1 - result[fast], f"{slow}sd": result[f"{fast}sd"]}


def _mode(values: Tensor, density: Tensor) -> Tensor:
    """The top of the parabola through the log density at the highest node and its neighbours.

    It lies past the end if the density rises to there.
    """
    if values.shape[1] == 1:
        return values[:, 0]
    near = density.max(1, keepdim=True).indices.clamp(1, values.shape[1] - 2) + torch.arange(-1, 2)[:, None]
    x, y = values.gather(1, near), density.gather(1, near).log_()
    slopes, middles = y.diff(dim=1) / x.diff(dim=1).clamp_min(1e-9), (x[:, 1:] + x[:, :-1]) / 2
    bend = (slopes.diff(dim=1) / middles.diff(dim=1).clamp_min(1e-9))[:, 0].clamp_max(-1e-12)
    return middles[:, 0] - slopes[:, 0] / bend
