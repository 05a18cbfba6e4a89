"""From options to a fitter."""

from pathlib import Path

import torch

from verdictmri.errors import InputError, blaming
from verdictmri.fitting.adc import LogLinearFitter
from verdictmri.fitting.base import Fitter
from verdictmri.fitting.neural import NetworkFitter
from verdictmri.fitting.nlls import BatchedLeastSquares, ScipyLeastSquares
from verdictmri.fitting.options import FitOptions
from verdictmri.networks.store import find_or_train
from verdictmri.networks.weights import Weights
from verdictmri.physics.models import SignalModel
from verdictmri.physics.protocol import Protocol
from verdictmri.runtime import choose_device


def choose_weights(
    options: FitOptions, model: SignalModel, protocol: Protocol, study: Path | None = None
) -> Weights | None:
    """The network that the method needs, if any. It is trained if neither the folder `study` nor the cache has it."""
    if options.method != "dl":
        return None
    if not options.weights:
        return find_or_train(model, protocol, options.recipe, choose_device(options.device), study)
    weights = given_weights(options.weights, options)
    with blaming(options.weights):
        weights.network.require_match(model, protocol)
    return weights


def given_weights(path: Path, options: FitOptions) -> Weights:
    weights = Weights.read(path)
    recipe = weights.network.recipe
    if options.model not in (None, recipe.architecture, recipe.network):
        raise InputError(f"{path}: holds a {recipe.network}, but the model chosen is {options.model}. Leave that out.")
    return weights


def make_fitter(options: FitOptions, model: SignalModel, protocol: Protocol, weights: Weights | None) -> Fitter:
    like = torch.zeros((), dtype=torch.float32, device=choose_device(options.device))
    if weights:
        return NetworkFitter(model, protocol, like, weights.network)
    if not model.is_verdict:
        return LogLinearFitter(model, protocol, like)
    if options.solver == "scipy":
        return ScipyLeastSquares(model, protocol, like.cpu().double(), options.noise_model)
    return BatchedLeastSquares(model, protocol, like, options.noise_model)
