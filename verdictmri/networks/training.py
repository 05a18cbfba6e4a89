"""Supervised training on simulated signals."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import reproducible
from verdictmri.errors import InputError
from verdictmri.models.equation import Values
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.architectures.base import body_class
from verdictmri.networks.checkpoints import Checkpoint, Round
from verdictmri.networks.features import FEATURES_VERSION
from verdictmri.networks.gradients import Gradients, as_fused_code, by_autograd
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.loop import optimise, seeded
from verdictmri.networks.network import Network
from verdictmri.networks.plans import HELD_OUT_SHARE, Plan, network_settings, plan_for, quick_plan, sample_count
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.regressor import Regressor
from verdictmri.networks.training_set import training_set
from verdictmri.runtime import chunks
from verdictmri.simulation.paper_targets import PaperTargets
from verdictmri.simulation.training_signals import paper_signals

_SAMPLES_AT_A_TIME = 8192
# Real tissue is not exactly the model, and a network that never saw such signals answers wildly to them. So a fifth of
# each batch is disturbed, by up to these standard deviations: in units of S0, and in units of each input's own spread.
_DISTURBED_SHARE, _DISTURBANCE_IN_S0, _DISTURBANCE_IN_SPREAD = 0.2, 0.1, 0.35
_SPREAD_STEPS = 3000
_FEWEST_TO_FUSE = 190_000  # samples, over all steps
_MAX_VALUES = 2**30  # samples × features


class Progress(NamedTuple):
    """Where training keeps its checkpoint, and logs its learning curve."""

    folder: Path
    curve: Path | None = None
    keep: bool = False  # the checkpoint, once training is done


def train(
    model: SignalModel, protocol: Protocol, recipe: Recipe, device: torch.device, progress: Progress | None = None
) -> tuple[Network, list[Round]]:
    """A network for the protocol, on the CPU, and its learning curve."""
    identity = ProtocolIdentity.of(protocol, model)
    network_settings(recipe)  # refused before anything is simulated
    samples = _checked_count(recipe, len(identity.protocol(False)), 6 * len(identity.shells))
    decisive = [FEATURES_VERSION, model, identity, recipe, body_class(recipe.architecture).tuning, device.type]
    checkpoint = progress and Checkpoint.of(progress.folder, decisive, progress.curve)
    # One thread: the weights then do not depend on --nprocs, and most networks are too small to gain from more.
    with reproducible(), seeded(device, recipe.seed):
        generator = torch.Generator(device).manual_seed(recipe.seed)
        features, values = training_set(model, identity, samples, generator, paper_prior=recipe.is_paper)
        targets = torch.stack([values[name] for name in model.scalars], dim=1)
        if recipe.is_paper:
            targets = PaperTargets(model, with_angles=False).targets(values)
        regressor, curve = _fit_regressor(features, targets, recipe, checkpoint, disturbed=not recipe.is_paper)
        network = Network(model, identity, recipe, regressor).to(device)
        held_out = int(HELD_OUT_SHARE * samples)
        _fit_spread(
            network, regressor.whiten(features[:held_out]), {name: values[name][:held_out] for name in model.free}
        )
    if checkpoint and progress and not progress.keep:
        checkpoint.path.unlink(missing_ok=True)
    return network.cpu().eval().requires_grad_(False), curve


def train_on_paper_data(
    model: SignalModel, protocol: Protocol, recipe: Recipe, device: torch.device, snr: float, progress: Progress
) -> tuple[Regressor, list[Round]]:
    """From every volume to the paper's targets. Only for comparisons: it knows one pose and half of all axes."""
    network_settings(recipe)
    samples, targets = _checked_count(recipe, len(protocol), len(protocol)), PaperTargets(model)
    decisive = [model, protocol.digest, snr, recipe, body_class(recipe.architecture).tuning, device.type]
    checkpoint = Checkpoint.of(progress.folder, decisive, progress.curve)
    with reproducible(), seeded(device, recipe.seed):
        generator = torch.Generator(device).manual_seed(recipe.seed)
        truth = targets.sample(samples, generator)
        signals = truth.new_empty(samples, len(protocol))
        for chunk in chunks(samples, _SAMPLES_AT_A_TIME):
            signals[chunk] = paper_signals(model, protocol, targets.values(truth[chunk]), snr, generator)
        return _fit_regressor(signals, truth, recipe, checkpoint, disturbed=False)


def _checked_count(recipe: Recipe, volumes: int, features: int) -> int:
    if (samples := sample_count(recipe, volumes)) * features > _MAX_VALUES:
        raise InputError(
            f"{samples:,} samples are too many for this protocol. Give at most {_MAX_VALUES // features:,}."
        )
    return samples


def _fit_regressor(
    features: Tensor, targets: Tensor, recipe: Recipe, checkpoint: Checkpoint | None, disturbed: bool
) -> tuple[Regressor, list[Round]]:
    """The first of the samples are held out."""
    held_out, (samples, width) = int(HELD_OUT_SHARE * len(features)), features.shape
    plan = plan_for(recipe, samples - held_out)
    kept = width if recipe.is_paper else min(width, body_class(recipe.architecture).tuning.components)
    regressor = Regressor(recipe.architecture, network_settings(recipe), width, kept, targets.shape[1])
    regressor.to(features.device).calibrate(features[held_out:][:100_000], targets[held_out:], not recipe.is_paper)
    inputs, targets = features.new_empty(samples, kept), (targets - regressor.target_mean) / regressor.target_scale
    for chunk in chunks(samples, _SAMPLES_AT_A_TIME):
        inputs[chunk] = regressor.whiten(features[chunk])
    sizes = _disturbance_sizes(regressor, plan.batch * disturbed)
    validated = slice(min(held_out, plan.validated or held_out))

    gradients = _gradients(regressor, regressor.body.loss, plan, regressor.body.is_plain_dense, inputs, targets)

    def of_batch(batch: Tensor) -> Any:
        batch = batch + held_out
        return gradients(_disturb(inputs.index_select(0, batch), sizes), targets.index_select(0, batch))

    def validation_loss() -> Tensor:
        return (regressor.standardised(inputs[validated]) - targets[validated]).square().mean()

    title = f"Training {recipe.network}"
    curve = optimise(regressor, of_batch, validation_loss, samples - held_out, plan, recipe.seed, title, checkpoint)
    return regressor, curve


def _fit_spread(network: Network, inputs: Tensor, truth: Values) -> None:
    """Maximise the Gaussian likelihood of the errors on held-out samples. Its optimum makes error / SD have RMS 1."""
    # The last quarter stays undisturbed and unseen, to set the overall scale.
    seen = 3 * len(inputs) // 4
    values, evidence = network.estimate(_disturb(inputs, _disturbance_sizes(network.regressor, seen)))
    errors = torch.stack([values[name] - truth[name] for name in truth], dim=1)
    network.spread_scale.copy_(errors.square().mean(0).sqrt())
    squares = (errors / network.spread_scale).square()

    def loss(evidence: Tensor, squares: Tensor) -> Tensor:
        log_spread = network.log_spread(evidence)
        return (log_spread + squares * (-2 * log_spread).exp() / 2).mean(1)

    plan = quick_plan(min(_SPREAD_STEPS, seen // 10), batch=512, peak=1e-2)
    gradients = _gradients(network.spread, loss, plan, True, evidence, squares)
    optimise(
        network.spread,
        lambda batch: gradients(evidence.index_select(0, batch), squares.index_select(0, batch)),
        lambda: loss(evidence[seen:][:4000], squares[seen:][:4000]).mean(),
        seen,
        plan,
        network.recipe.seed,
        "Its SD",
    )
    network.spread_scale.mul_((squares[seen:] * (-2 * network.log_spread(evidence[seen:])).exp()).mean(0).sqrt())


def _gradients(module: nn.Module, loss: Callable[..., Tensor], plan: Plan, is_dense: bool, *data: Tensor) -> Gradients:
    if is_dense and data[0].is_cpu and plan.rounds * plan.steps_per_round * plan.batch >= _FEWEST_TO_FUSE:
        return as_fused_code(module, loss, *(part.new_zeros(plan.batch, part.shape[1]) for part in data))
    return by_autograd(module, loss)


def _disturbance_sizes(regressor: Regressor, count: int) -> Tensor:
    largest = _DISTURBANCE_IN_S0 * regressor.whitening.norm(dim=0) + _DISTURBANCE_IN_SPREAD
    return torch.linspace(0, 1, int(_DISTURBED_SHARE * count), device=largest.device)[:, None] * largest


def _disturb(inputs: Tensor, sizes: Tensor) -> Tensor:
    """The first rows, in place."""
    inputs[: len(sizes)].addcmul_(torch.randn_like(sizes), sizes)
    return inputs
