"""Training on a study's own voxels, with the loss on the signal that the estimates predict."""

import math
from collections.abc import Mapping
from copy import deepcopy
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import overriding, reproducible
from verdictmri.models.equation import SignalEquation
from verdictmri.models.noise import SMALLEST_NOISE, add_rician_noise, expected_magnitude
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.architectures.ivim_net import OUTPUTS, IvimNet
from verdictmri.networks.checkpoints import Round
from verdictmri.networks.gradients import by_autograd
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.loop import optimise, seeded
from verdictmri.networks.network import Network
from verdictmri.networks.plans import HELD_OUT_SHARE, network_settings, self_supervised_plan
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.regressor import Regressor
from verdictmri.simulation.priors import sample_parameters

_SIMULATED_SHARE = 0.3


class Sample(NamedTuple):
    """Normalised voxels of one scan, in random order, and their protocol."""

    voxels: Voxels
    protocol: Protocol
    sources: Mapping[str, str] = {}  # the checksum of each series that they came from, by its path in the dataset


def pooled(samples: list[Sample]) -> Sample:
    """For isotropic models, to which scans of one protocol are alike."""
    voxels = Voxels(*(torch.cat(parts) for parts in zip(*(sample.voxels for sample in samples), strict=True)))
    if all(sample.voxels.is_plain for sample in samples):
        voxels = Voxels.plain(voxels.signal, voxels.noise)
    order = torch.randperm(len(voxels.signal), generator=torch.Generator().manual_seed(0))
    sources = {name: checksum for sample in samples for name, checksum in sample.sources.items()}
    return Sample(voxels.map(itemgetter(order)), samples[0].protocol, sources)


def train_on_study(
    model: SignalModel,
    protocol: Protocol,
    recipe: Recipe,
    device: torch.device,
    samples: list[Sample],
    start: Network | None,
) -> tuple[Network, list[Round]]:
    """Go on from the simulation-trained network `start` or, for one that learns from scans alone, from nothing."""
    sources = {name: checksum for sample in samples for name, checksum in sample.sources.items()}
    samples = samples if model.has_axis else [pooled(samples)]
    if recipe.learns_from_scans and not recipe.is_paper:
        samples = [pooled([*samples, _any_tissue(model, samples[0])])]
    with reproducible(), seeded(device, recipe.seed):
        if start:
            regressor = deepcopy(start.regressor).requires_grad_(True)
        else:
            shells = len(samples[0].protocol.shells)
            regressor = Regressor(recipe.architecture, network_settings(recipe), shells, shells, OUTPUTS)
        network = Network(
            model, ProtocolIdentity.of(protocol, model), recipe, regressor, sources, not start or start.knows_floor
        ).to(device)
        scans = [_Scan(network, Voxels(*(part.to(device) for part in s.voxels)), s.protocol) for s in samples]
        if isinstance(regressor.body, IvimNet):
            _scale(regressor, regressor.body, scans[0].features, recipe)
        # The paper's first network holds nothing out.
        share = HELD_OUT_SHARE * (not recipe.is_paper or recipe.architecture != "ivim-net")
        count = max(len(scan.features) for scan in scans)
        plan = self_supervised_plan(recipe, count - int(share * count))

        def batch_loss(batch: Tensor) -> Tensor:
            if start:
                regressor.eval()  # batch statistics and dropout stay as they were learned
            scan = scans[int(batch[0]) % len(scans)]
            held_out = int(share * len(scan.features))
            return scan.loss(held_out + batch % (len(scan.features) - held_out))

        def validation_loss() -> Tensor:
            ends = [int(share * len(scan.features)) or len(scan.features) for scan in scans]
            return torch.stack(
                [s.loss(slice(min(n, plan.validated or n))) for s, n in zip(scans, ends, strict=True)]
            ).mean()

        with overriding(torch.backends.cudnn, "enabled", False):  # whose recurrent layers have no gradient in that mode
            title = f"Training {recipe.network} on the study"
            gradients = by_autograd(network, batch_loss)
            curve = optimise(network, gradients, validation_loss, count - int(share * count), plan, recipe.seed, title)
    return network.cpu(), curve


def _any_tissue(model: SignalModel, study: Sample) -> Sample:
    """Simulated voxels with the study's noise levels. Without them, a rare lesion is drawn towards common tissue."""
    generator, noise = torch.Generator().manual_seed(0), study.voxels.noise
    noise = noise[: math.ceil(_SIMULATED_SHARE * len(noise))]
    values = sample_parameters(model, len(noise), generator)
    slow, fast = model.compartments
    for name, power in ((fast.fraction, 4), (slow.arguments["diffusivity"], 1.5)):  # real tissue lies low in these
        low, high = model.extremes(name)
        values[name] = low + (high - low) * torch.rand(len(noise), generator=generator) ** power
    signal = SignalEquation(model, study.protocol, noise)(values | {slow.fraction: 1 - values[fast.fraction]})
    return Sample(Voxels.plain(add_rician_noise(signal, noise, generator), noise), study.protocol)


class _Scan:
    def __init__(self, network: Network, voxels: Voxels, protocol: Protocol) -> None:
        self._network, self._voxels = network, voxels.as_plain() if network.recipe.learns_from_scans else voxels
        self._features = network.features(protocol, voxels.signal)
        self.features, self._axis = self._features(voxels)
        self._equation = SignalEquation(network.model, protocol, voxels.signal)

    def loss(self, rows: Tensor | slice) -> Tensor:
        signal, noise, floor, _ = self._voxels.map(itemgetter(rows))
        features, recipe = self.features[rows], self._network.recipe
        if recipe.learns_from_scans and not recipe.is_paper and self._network.training:
            # Adding noise to the input and taking the same from the target leaves the two with independent noise.
            # Then following the noise no longer pays, and the network learns what tissue the study holds.
            added = torch.randn_like(signal).mul_(noise)
            features, signal = self._features(Voxels.plain(signal + added, noise))[0], signal - added
        values = self._network(features) | ({} if self._axis is None else {"axis": self._axis[rows]})
        predicted = self._equation.scaled(values, signal)
        if recipe.learns_from_scans:
            return (predicted - signal).square().mean()
        # As in least squares, but each voxel counts the same, and one that is far off counts less.
        weight = noise.clamp_min(SMALLEST_NOISE) ** -2
        misfit = ((expected_magnitude(predicted, floor.clamp_min(1e-6)) - signal).square() * weight).mean(1)
        return misfit.log1p().mean()


def _scale(regressor: Regressor, body: IvimNet, signals: Tensor, recipe: Recipe) -> None:
    """The paper's networks take the normalised signals as they are."""
    if recipe.is_paper:
        regressor.whitening.copy_(torch.eye(signals.shape[1]))
    else:
        regressor.calibrate(signals.repeat(2, 1), signals.new_zeros(2, OUTPUTS), decorrelate=True)
    scale, shift = signals.new_tensor(body.paper_scaling if recipe.is_paper else body.scaling)
    regressor.target_scale.copy_(scale)
    regressor.target_mean.copy_(shift)
