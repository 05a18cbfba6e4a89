"""A network with all that is needed to use it: its scaling, its signal model and its protocol."""

from importlib import import_module

import torch
from torch import Tensor, nn

from verdictmri.errors import InputError, listing
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.recipe import ARCHITECTURES, Recipe
from verdictmri.physics.equation import Values
from verdictmri.physics.models import SignalModel
from verdictmri.physics.protocol import Protocol

_MAX_COMPONENTS = 64


class Network(nn.Module):
    """Features in, the model's scalars out."""

    feature_mean: Tensor
    whitening: Tensor
    target_mean: Tensor
    target_scale: Tensor

    def __init__(
        self, model: SignalModel, identity: ProtocolIdentity, recipe: Recipe, features: int, **sizes: int
    ) -> None:
        super().__init__()
        self.model, self.identity, self.recipe = model, identity, recipe
        components = min(features, _MAX_COMPONENTS)
        module = import_module(f"verdictmri.networks.{recipe.architecture}")
        self.body = getattr(module, ARCHITECTURES[recipe.architecture])(components, len(model.scalars), **sizes)
        self.register_buffer("feature_mean", torch.zeros(features))
        self.register_buffer("whitening", torch.zeros(features, components))
        self.register_buffer("target_mean", torch.zeros(len(model.scalars)))
        self.register_buffer("target_scale", torch.ones(len(model.scalars)))

    def calibrate(self, features: Tensor, targets: Tensor) -> None:
        """Choose the scaling from training data. Shells are so alike that training is slow without whitening."""
        variances, directions = torch.linalg.eigh(torch.cov(features.double().T))
        # The added variance keeps directions that hardly vary in training from being blown up in real data.
        whitening = directions / (variances + 0.05**2).sqrt()
        self.feature_mean.copy_(features.mean(0))
        self.whitening.copy_(whitening[:, -self.whitening.shape[1] :])
        self.target_mean.copy_(targets.mean(0))
        self.target_scale.copy_(targets.std(0))

    def whiten(self, features: Tensor) -> Tensor:
        return (features - self.feature_mean) @ self.whitening

    def forward(self, features: Tensor) -> Values:
        """The estimates, brought within the model's bounds."""
        outputs = torch.addcmul(self.target_mean, self.body(self.whiten(features)), self.target_scale).T.contiguous()
        fractions = outputs[: len(self.model.fractions)].clamp_min(0)
        values = dict(zip(self.model.fractions, fractions / fractions.sum(0), strict=True))
        for p, output in zip(self.model.parameters, outputs[len(fractions) :], strict=True):
            unit = values[p.share_of] if p.share_of else 1.0
            values[p.name] = (output / unit).clamp(p.low, p.high) * unit
        return values

    def mismatches(self, model: SignalModel, protocol: Protocol) -> list[str]:
        if model.name != self.model.name:
            return [f"the network is for {self.model.name}, and the signal model chosen is {model.name}"]
        return self.identity.differences(ProtocolIdentity.of(protocol, model))

    def require_match(self, model: SignalModel, protocol: Protocol) -> None:
        if found := self.mismatches(model, protocol):
            raise InputError(
                f"These weights are for other data: {listing(found, 6)}. Leave out --weights to train a network "
                "for this protocol."
            )
