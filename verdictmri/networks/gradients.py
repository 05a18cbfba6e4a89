"""A batch's mean loss and its gradient by each parameter of a module."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from verdictmri.fusion.program import Program
from verdictmri.runtime import log

_MOST_WEIGHTS = 200_000  # more leave the processor's cache, and their places would soon be inexact as float32

Gradients = Callable[..., tuple[Tensor, Sequence[Tensor | None]]]  # None for a parameter that the loss does not use


def by_autograd(module: nn.Module, loss: Callable[..., Tensor]) -> Gradients:
    parameters = list(module.parameters())

    def gradients(*batch: Tensor) -> tuple[Tensor, Sequence[Tensor | None]]:
        value = loss(*batch).mean()
        return value.detach(), torch.autograd.grad(value, parameters, allow_unused=True)

    return gradients


def as_fused_code(module: nn.Module, loss: Callable[..., Tensor], *example: Tensor) -> Gradients:
    """The same on the CPU in half the time, for batches of the example's shapes.

    `loss` must give each sample's own, and the module's only parameters and matrices must be those of linear layers
    that it uses once. Fused code takes each sample forwards and back, to each layer's input x and to the slope s of the
    loss by its output. The gradient by the layer's weights is then the mean of s xᵀ.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    parameters, count = list(module.parameters()), len(example[0])
    if sum(parameter.numel() for parameter in parameters) > _MOST_WEIGHTS:
        return by_autograd(module, loss)

    def forwards_and_back(batch: list[Tensor]) -> tuple[Tensor, list[Tensor], Sequence[Tensor]]:
        inputs, probes = {}, {}

        def note(layer: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            inputs[layer], probes[layer] = arguments[0].detach(), torch.zeros_like(output).requires_grad_()
            return output + probes[layer]  # the output itself may be overwritten by its activation

        with torch.enable_grad(), ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(note))
            value = loss(*batch)
            slopes = torch.autograd.grad(value / count, [probes[layer] for layer in layers])
        return value, [inputs[layer] for layer in layers], slopes

    # While the code is made, each weight is its own place among them all. Its tables then say which weight goes where.
    weights = parameters_to_vector(parameters).detach()
    _assign(parameters, torch.arange(1.0, len(weights) + 1))
    try:
        program = Program(forwards_and_back, list(example))
    except NotImplementedError as error:
        log.debug("Training is not fused: %s", error)
        return by_autograd(module, loss)
    finally:
        _assign(parameters, weights)
    places = [table.astype(np.intp) for table in program.plan.weights]
    held = [torch.empty(part.shape) for part in example]
    run, outputs = program.bound(held)
    losses, inputs, slopes = program.result(outputs)
    flat = [np.zeros(1, np.float32), *(parameter.detach().numpy().ravel() for parameter in parameters)]

    def gradients(*batch: Tensor) -> tuple[Tensor, Sequence[Tensor | None]]:
        current = np.concatenate(flat)
        for table, own in zip(program.plan.weights, places, strict=True):
            current.take(own, out=table, mode="clip")
        for target, part in zip(held, batch, strict=True):
            target.copy_(part)
        run()
        pairs = [(slope.T @ x, slope.sum(0)) for x, slope in zip(inputs, slopes, strict=True)]
        return losses.mean(), [gradient for pair in pairs for gradient in pair]

    return gradients


@torch.no_grad()
def _assign(parameters: list[nn.Parameter], values: Tensor) -> None:
    for parameter, own in zip(parameters, values.split([one.numel() for one in parameters]), strict=True):
        parameter.copy_(own.view_as(parameter))
