"""What a supervised network learns from: simulated voxels, over the variants of a protocol that share a network."""

import math
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fusion.fused import Fusion
from verdictmri.models.equation import Values
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.features import Features
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.runtime import chunks
from verdictmri.simulation.paper_targets import PaperTargets
from verdictmri.simulation.priors import sample_parameters
from verdictmri.simulation.training_signals import AnyNoise, Draws

_POSES = 16  # sets of slightly turned directions, for a model with an axis
_TURN_RADIANS = 0.06  # the largest standard deviation, per axis, of the turn given to each direction
_SAMPLES_AT_A_TIME, _USUAL_VOLUMES = 2000, 160


def training_set(
    model: SignalModel, identity: ProtocolIdentity, samples: int, generator: torch.Generator, paper_prior: bool = False
) -> tuple[Tensor, Values]:
    """Features (samples, features) and true parameters."""
    values = sample_parameters(model, samples, generator)
    if paper_prior:
        scalars = PaperTargets(model, with_angles=False)
        values |= scalars.values(scalars.sample(samples, generator))
    like = values[model.fractions[0]]
    protocols = _protocols(model, identity, generator.initial_seed())
    variants = [_Variant(model, protocol, like) for protocol in protocols]
    # A voxel of a very long protocol is as much work as several.
    length = math.ceil(len(protocols[0]) / _USUAL_VOLUMES)
    fused = Fusion(length * samples // len(variants) if like.is_cpu else 0)
    features = None
    parts = chunks(samples, min(_SAMPLES_AT_A_TIME // length, samples // _POSES))
    for chunk, variant in zip(parts, cycle(variants)):
        tissue = {name: value[chunk] for name, value in values.items()}
        found = fused(variant, tissue, variant.scanner.draw(chunk.stop - chunk.start, generator))
        features = like.new_empty(samples, found.shape[1]) if features is None else features
        features[chunk] = found
    assert features is not None
    return features, values


def _protocols(model: SignalModel, identity: ProtocolIdentity, seed: int) -> list[Protocol]:
    """As one series and as a series for each shell, in turn."""
    layouts = [identity.protocol(series_per_shell) for series_per_shell in (False, not model.fits_s0)]
    if not model.has_axis:
        return layouts
    random, poses = np.random.default_rng(seed), []
    for turn, protocol in zip(np.linspace(0, _TURN_RADIANS, _POSES), cycle(layouts)):
        turned = protocol.bvecs + random.normal(0, turn, protocol.bvecs.shape)
        poses.append(replace(protocol, bvecs=turned / np.linalg.norm(turned, axis=1, keepdims=True).clip(min=1e-30)))
    return poses


class _Variant:
    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        self.scanner = AnyNoise(model, protocol, like)
        self._features = Features(model, self.scanner.normaliser.weighted, like)

    def __call__(self, values: Values, draws: Draws) -> Tensor:
        return self._features(self.scanner(values, draws))[0]
