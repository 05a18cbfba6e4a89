"""The numbers of each recipe: how much is simulated, and how the optimiser runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from verdictmri.networks.architectures.base import body_class, complete_settings
from verdictmri.networks.recipe import Recipe

HELD_OUT_SHARE = 0.2
_LONG_PROTOCOL = 900  # volumes; a longer one gets fewer samples, which limits the time spent simulating
_FINE_TUNING_STEPS = 1000
_ROUNDS, _WARM_UP_SHARE = 20, 0.03


@dataclass(frozen=True)
class Plan:
    """Training runs in rounds. After each it is validated, logged, and can be resumed."""

    rounds: int
    steps_per_round: int
    batch: int
    learning_rate: Callable[[float], float]  # of the rounds done, with their fraction
    weight_decay: float
    betas: tuple[float, float]
    validated: int | None  # how many of the held-out samples; None for all
    patience: int | None = None  # stop after so many rounds without gain, and keep the best weights
    decoupled: bool = True  # weight decay as in AdamW, rather than added to the gradient


def network_settings(recipe: Recipe) -> dict[str, Any]:
    departures = {} if recipe.is_paper else body_class(recipe.architecture).tuning.settings
    return complete_settings(recipe.architecture, departures | recipe.settings)


def sample_count(recipe: Recipe, volumes: int) -> int:
    """With those that are held out."""
    if recipe.samples or recipe.is_paper:
        return recipe.samples or 1_000_000
    tuning = body_class(recipe.architecture).tuning
    per_step = tuning.samples_per_step * _LONG_PROTOCOL // max(volumes, _LONG_PROTOCOL)
    return max(2000, min((recipe.steps or tuning.steps) * per_step, 10_000_000))


def plan_for(recipe: Recipe, training_samples: int) -> Plan:
    if recipe.is_paper:
        return Plan(recipe.epochs or 400, training_samples // 16, 16, warm_restarts, 1e-4, (0.9, 0.999), None, 40)
    tuning = body_class(recipe.architecture).tuning
    steps = math.ceil(recipe.epochs * training_samples / tuning.batch) if recipe.epochs else recipe.steps
    return quick_plan(steps or tuning.steps, tuning.batch, tuning.learning_rate)


def self_supervised_plan(recipe: Recipe, training_samples: int) -> Plan:
    if not recipe.learns_from_scans:
        return quick_plan(_FINE_TUNING_STEPS, batch=256, peak=5e-4)
    if not recipe.is_paper:
        return plan_for(recipe, training_samples)
    steps, rounds = math.ceil(training_samples / 128), recipe.epochs or 1000
    if recipe.architecture == "ivim-net":
        return Plan(rounds, steps, 128, lambda _: 1e-3, 0, (0.9, 0.999), None, patience=10)
    return Plan(rounds, min(steps, 1024), 128, lambda _: 5e-3, 1e-4, (0.9, 0.999), None, patience=4, decoupled=False)


def quick_plan(steps: int, batch: int, peak: float) -> Plan:
    """A short warm-up, then a linear fall to zero."""
    rounds = min(_ROUNDS, math.ceil(steps / 50))

    def learning_rate(done: float) -> float:
        return peak * min(done / rounds / _WARM_UP_SHARE, 1 - done / rounds)

    return Plan(rounds, math.ceil(steps / rounds), batch, learning_rate, 0.02, (0.9, 0.99), validated=4000)


def warm_restarts(epochs: float) -> float:
    """The paper's: five epochs of warm-up, then cosines over 15, 30, 60 … epochs."""
    peak, floor, warm_up, first = 3e-4, 1e-6, 5, 15
    if epochs < warm_up:
        return peak * epochs / warm_up
    periods = (epochs - warm_up) / first + 1
    phase = periods / 2 ** math.floor(math.log2(periods)) - 1
    return floor + (peak - floor) * (1 + math.cos(math.pi * phase)) / 2
