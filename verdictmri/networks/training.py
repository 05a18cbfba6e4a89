"""Supervised training on simulated signals. The number of steps is fixed, so a seed decides the weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from verdictmri.networks.features import Features
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.network import Network
from verdictmri.networks.recipe import Recipe
from verdictmri.physics.models import SignalModel
from verdictmri.physics.protocol import Protocol
from verdictmri.runtime import progress, single_threaded
from verdictmri.simulation.training_signals import simulate_voxels

_BATCH = 384
_LEARNING_RATE = 6e-3
_WEIGHT_DECAY = 0.02
_WARM_UP_SHARE = 0.03
_SAMPLES_PER_STEP = 80
_VOLUMES_PER_STEP = 27_000  # limits the time spent simulating a very long protocol
_SAMPLES_PER_POSE = 2048
_TURN_RADIANS = 0.06  # the largest standard deviation, per axis, of the turn given to each direction
# Real tissue is not exactly the model, and a network that never saw such signals answers wildly to them. So a fifth of
# each batch is disturbed, by up to these standard deviations: in units of S0, and in units of each input's own spread.
_DISTURBED = _BATCH // 5
_DISTURBANCE_IN_S0, _DISTURBANCE_IN_SPREAD = 0.1, 0.35


def train(model: SignalModel, protocol: Protocol, recipe: Recipe, device: torch.device) -> Network:
    """Train for the protocol and return the network on the CPU."""
    identity = ProtocolIdentity.of(protocol, model)
    generator = torch.Generator(device).manual_seed(recipe.seed)
    samples = recipe.steps * min(_SAMPLES_PER_STEP, _VOLUMES_PER_STEP // len(identity.protocol(False)))
    # One thread: the network is too small to gain from more, and the weights then do not depend on --nprocs.
    with single_threaded(), progress(f"Training {recipe.architecture} for {model.name}", recipe.steps) as advance:
        features, targets = training_set(model, identity, samples, generator)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            network = Network(model, identity, recipe, features.shape[1]).to(device)
        network.calibrate(features[:100_000], targets)
        inputs, targets = network.whiten(features), (targets - network.target_mean) / network.target_scale
        optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True)
        largest = _DISTURBANCE_IN_S0 * network.whitening.norm(dim=0) + _DISTURBANCE_IN_SPREAD
        disturbance = torch.linspace(0, 1, _DISTURBED, device=device)[:, None] * largest
        for step in range(recipe.steps):
            done = (step + 0.5) / recipe.steps
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(done / _WARM_UP_SHARE, 1 - done)
            batch = torch.randint(len(inputs), (_BATCH,), generator=generator, device=device)
            seen = inputs.index_select(0, batch)
            seen[:_DISTURBED].addcmul_(torch.randn(disturbance.shape, generator=generator, device=device), disturbance)
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(network.body(seen), targets[batch]).backward()
            optimiser.step()
            advance(1)
    return network.cpu().eval().requires_grad_(False)


def training_set(
    model: SignalModel, identity: ProtocolIdentity, samples: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Features and true scalars of at least `samples` voxels, over the variants of a protocol that share a network."""
    layouts = [identity.protocol(series_per_shell) for series_per_shell in (False, True)]
    random = np.random.default_rng(generator.initial_seed())
    features, targets = [], []
    for pose in range(-(-samples // _SAMPLES_PER_POSE)):
        protocol = layouts[pose % 2]
        if model.has_axis:
            turned = protocol.bvecs + random.normal(0, random.uniform(0, _TURN_RADIANS), protocol.bvecs.shape)
            protocol = replace(protocol, bvecs=turned / np.linalg.norm(turned, axis=1, keepdims=True))
        values, voxels, weighted = simulate_voxels(model, protocol, _SAMPLES_PER_POSE, generator)
        features.append(Features(model, weighted, voxels.signal)(voxels)[0])
        targets.append(torch.stack([values[name] for name in model.scalars], dim=1))
    return torch.cat(features), torch.cat(targets)
