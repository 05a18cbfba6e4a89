"""From options to a fitter, with the network or the priors that it needs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import choose_device
from verdictmri.errors import InputError, listing
from verdictmri.fitting.amico import AmicoFitter
from verdictmri.fitting.base import CompartmentFitter, Fitter
from verdictmri.fitting.bayes.priors import FEWEST_VOXELS, Priors
from verdictmri.fitting.log_linear import LogLinearFitter
from verdictmri.fitting.neural import NetworkFitter
from verdictmri.fitting.options import FitOptions
from verdictmri.models.noise import NoiseModel
from verdictmri.models.normalisation import Voxels
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.self_supervision import Sample, pooled, train_on_study
from verdictmri.networks.store import find_or_make, find_or_train
from verdictmri.networks.weights import Weights
from verdictmri.runtime import log, without_garbage_collection

Learned = Weights | Priors
Study = Callable[[SignalModel], list[Sample]]  # called only if something must be learned from it
SourceCheck = Callable[[dict[str, str]], bool]

_VOXELS_FOR_PRIORS = 5000


def with_network_of_weights(options: FitOptions) -> FitOptions:
    """A weights file decides which network it is, and so what the maps are called."""
    if not options.weights:
        return options
    recipe = Weights.read(options.weights).network.recipe
    if options.network not in (None, recipe.architecture, recipe.network):
        raise InputError(f"{options.weights}: holds a {recipe.network}, not a {options.network}. Leave out the model.")
    return replace(options, network=recipe.network, self_supervised=options.self_supervised or recipe.self_supervised)


def choose_learned(
    options: FitOptions,
    model: SignalModel,
    protocol: Protocol,
    study: Study,
    kept: Path | None = None,
    is_current: SourceCheck | None = None,
) -> Learned | None:
    """What the method needs, if anything. What is learned from a study is looked for, and put, in the folder `kept`.

    With `is_current`, what was learned from series that have changed since is learned again.
    """

    def is_fresh(learned: Learned) -> bool:
        return is_current is None or is_current(learned.sources)

    if options.method == "dl":
        return _weights(options, model, protocol, study, kept, is_fresh)
    if options.method != "bayes" or not model.fits_s0:
        return None
    if options.priors:
        _require_match(priors := Priors.read(options.priors), options.priors, model, protocol)
        return priors

    def first_pass() -> Priors:
        return learn_priors(model, protocol, pooled(study(model)), options.threads)

    return find_or_make(
        [kept] if kept else [],
        f"bayes_{model.name}",
        Priors.read,
        lambda p: not p.mismatches(model, protocol) and is_fresh(p),
        first_pass,
    )


def learn_priors(model: SignalModel, protocol: Protocol, sample: Sample, threads: int = 1) -> Priors:
    fitter = _compiled_fitter(FitOptions("bayes"), model, protocol, None)
    estimates = fitter.estimate_all(Voxels(*(part[:_VOXELS_FOR_PRIORS] for part in sample.voxels)), threads)
    priors = Priors.fitted_to(
        {name: values.numpy() for name, values in estimates.items()}, model, protocol, sample.sources
    )
    if not priors.distributions:
        log.warning("The priors stay uniform: at least %d voxels are needed to learn them.", FEWEST_VOXELS)
    return priors


def _weights(
    options: FitOptions,
    model: SignalModel,
    protocol: Protocol,
    study: Study,
    kept: Path | None,
    is_fresh: Callable[[Learned], bool],
) -> Weights:
    recipe, device, start = options.recipe, choose_device(options.device), None
    if options.weights:
        _require_match(start := Weights.read(options.weights), options.weights, model, protocol)
        if start.network.recipe.self_supervised or not recipe.self_supervised:
            return start
        recipe = replace(start.network.recipe, seed=options.seed, self_supervised=True, start=start.sha256)
    elif not recipe.self_supervised:
        return find_or_train(model, protocol, recipe, device, kept)

    def learn() -> Weights:
        supervised = replace(recipe, self_supervised=False)
        first = start or (None if recipe.learns_from_scans else find_or_train(model, protocol, supervised, device))
        return Weights.of(
            train_on_study(model, protocol, recipe, device, study(model), first.network if first else None)[0]
        )

    # Never the shared cache: this network holds what it learned of one study's patients.
    name = f"{recipe.architecture}_{model.name}"
    return find_or_make(
        [kept] if kept else [], name, Weights.read, lambda w: w.serves(recipe, model, protocol) and is_fresh(w), learn
    )


def _require_match(learned: Learned, path: Path, model: SignalModel, protocol: Protocol) -> None:
    if found := learned.mismatches(model, protocol):
        raise InputError(f"{path}: is for other data: {listing(found, 6)}. Without this file, one is made for these.")


def make_fitter(options: FitOptions, model: SignalModel, protocol: Protocol, learned: Learned | None) -> Fitter:
    if options.method in ("nlls", "bayes") and not model.is_log_linear:
        if options.device != "auto":
            choose_device(options.device)
        return _compiled_fitter(options, model, protocol, learned if isinstance(learned, Priors) else None)
    like = torch.zeros((), dtype=torch.float32, device=choose_device(options.device))
    if isinstance(learned, Weights):
        return NetworkFitter(model, protocol, like, learned.network)
    return (AmicoFitter if options.method == "amico" else LogLinearFitter)(model, protocol, like)


@without_garbage_collection()
def _compiled_fitter(
    options: FitOptions, model: SignalModel, protocol: Protocol, priors: Priors | None
) -> CompartmentFitter:
    """They run on the CPU, and are imported late, since no other fitter needs Numba."""
    if options.method == "bayes":
        from verdictmri.fitting.bayes import means, modes

        return modes.PosteriorModes(model, protocol, priors) if model.fits_s0 else means.PosteriorMeans(model, protocol)
    from verdictmri.fitting.least_squares import fitters

    kind = fitters.ScipyLeastSquares if options.solver == "scipy" else fitters.BatchedLeastSquares
    return kind(model, protocol, NoiseModel(options.noise_model))
