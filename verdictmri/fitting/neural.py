"""Fitting with a trained network."""

from copy import deepcopy

from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.base import CompartmentFitter
from verdictmri.models.equation import Values
from verdictmri.models.noise import NoiseLevels
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.network import Network


class NetworkFitter(CompartmentFitter):
    fused_values = 1_500_000  # it needs no array for the whole chunk but its signals

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor, network: Network) -> None:
        super().__init__(model, protocol, like)
        self._features = network.features(self.normaliser.weighted, like)
        self._network = deepcopy(network).to(like.device)

    def __call__(self, raw: Tensor, levels: NoiseLevels, judge: bool) -> tuple[Values, Tensor]:
        """A network has no branches, so all from the signals to the maps is one piece of code."""
        return self.fused(super().__call__, raw, levels, judge)

    def estimate(self, voxels: Voxels) -> Values:
        features, axis = self._features(voxels)
        return self._network(features) | ({} if axis is None else {"axis": axis})
