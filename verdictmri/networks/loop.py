"""The training loop of every network. The number of steps is fixed, so a seed decides the weights."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from verdictmri.devices import overriding
from verdictmri.errors import InputError
from verdictmri.networks.checkpoints import Checkpoint, Round, State
from verdictmri.networks.gradients import Gradients
from verdictmri.networks.plans import Plan
from verdictmri.runtime import log, progress


@contextmanager
def seeded(device: torch.device, *seeds: int) -> Iterator[None]:
    """Seed what layers draw from, and leave the caller's random numbers as they were."""
    with (
        torch.random.fork_rng(devices=[device] * (device.type == "cuda")),
        overriding(torch.backends.cudnn, "deterministic", True),
        overriding(torch.backends.cudnn, "benchmark", False),
    ):
        seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class _Adam:
    """Around torch's kernel. Its optimiser takes seconds to load, and starts any GPU even to train on the CPU."""

    def __init__(self, parameters: list[nn.Parameter], plan: Plan, saved: dict[int, dict[str, Tensor]]) -> None:
        self._parameters, self._plan, self.moments = parameters, plan, {}
        for number, own in enumerate(parameters):
            fresh = {"exp_avg": torch.zeros_like(own), "exp_avg_sq": torch.zeros_like(own), "step": own.new_zeros(())}
            moments = fresh | saved.get(number, {})
            self.moments[number] = {name: value.to(own.device) for name, value in moments.items()}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], rate: float) -> None:
        used, plan = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}, self._plan
        means, squares, steps = ([self.moments[n][name] for n in used] for name in ("exp_avg", "exp_avg_sq", "step"))
        torch._foreach_add_(steps, 1)
        (torch._fused_adamw_ if plan.decoupled else torch._fused_adam_)(
            [self._parameters[n] for n in used],
            [gradient.contiguous() for gradient in used.values()],
            means,
            squares,
            [],
            steps,
            lr=rate,
            beta1=plan.betas[0],
            beta2=plan.betas[1],
            weight_decay=plan.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def optimise(
    module: nn.Module,
    batch_gradients: Gradients,
    validation_loss: Callable[[], Tensor],
    samples: int,
    plan: Plan,
    seed: int,
    title: str,
    checkpoint: Checkpoint | None = None,
) -> list[Round]:
    """Train the module in place on batches of the numbers below `samples`, and return its learning curve."""
    parameters = list(module.parameters())
    device, state = parameters[0].device, State([], module.state_dict(), {}, {})
    if checkpoint and (saved := checkpoint.load()):
        state = saved
        module.load_state_dict(state.weights)
        log.info("%s: resuming after round %d of %d", title, len(state.curve), plan.rounds)
    curve, best, optimiser = state.curve, state.best, _Adam(parameters, plan, state.moments)

    def since_best() -> int:
        return len(curve) - 1 - int(np.argmin([entry.validation_loss for entry in curve])) if curve else 0

    with progress(title, plan.rounds * plan.steps_per_round) as advance:
        advance(len(curve) * plan.steps_per_round)
        while len(curve) < plan.rounds and since_best() != plan.patience:
            start, total, drawn = time.perf_counter(), torch.zeros((), device=device), plan.steps_per_round * plan.batch
            module.train()
            # Each round has its own seed, so a resumed run draws the same numbers.
            with seeded(device, seed, len(curve)):
                order = torch.randperm(max(samples, drawn), device=device)[:drawn] % samples
                for step, batch in enumerate(order.view(-1, plan.batch)):
                    rate = plan.learning_rate(len(curve) + (step + 0.5) / plan.steps_per_round)
                    loss, gradients = batch_gradients(batch)
                    optimiser.step(gradients, rate)
                    total += loss
                    advance(1)
            module.eval()
            with torch.no_grad():
                losses = float(total) / plan.steps_per_round, float(validation_loss())
            if not np.isfinite(losses).all():
                raise InputError(f"{title}: the loss is no longer finite. Try another seed or other settings.")
            done, seconds = len(curve) + 1, time.perf_counter() - start + (curve[-1].seconds if curve else 0)
            curve.append(Round(done, done * drawn, seconds, rate, *losses))
            if plan.patience and not since_best():
                best = deepcopy(module.state_dict())
            if checkpoint:
                checkpoint.save(State(curve, module.state_dict(), optimiser.moments, best))
    if best:
        module.load_state_dict(best)
    module.eval().requires_grad_(False)
    return curve
