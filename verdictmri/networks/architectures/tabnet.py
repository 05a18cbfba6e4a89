"""TabNet: decision steps that each mask the inputs for the next, with softmax masks and ghost batch normalisation."""

import math

import torch
from torch import Tensor, nn

from verdictmri.networks.architectures.base import Body, Tuning


class GhostBatchNorm(nn.BatchNorm1d):
    """In training, each part of the batch is normalised by its own statistics."""

    def __init__(self, width: int, virtual_batch: int) -> None:
        super().__init__(width, momentum=0.02)
        self.virtual_batch = virtual_batch

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        parts = inputs.tensor_split(min(math.ceil(len(inputs) / self.virtual_batch), len(inputs) // 2))
        return torch.cat([nn.BatchNorm1d.forward(self, part) for part in parts])


class TabNet(Body):
    tuning = Tuning({}, steps=8000, learning_rate=2e-2, components=32)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        decision: int = 8,
        attention: int = 8,
        steps: int = 3,
        shared: int = 2,
        independent: int = 2,
        gamma: float = 1.3,
        virtual_batch: int = 128,
    ) -> None:
        super().__init__()
        self.split, self.gamma, width = [decision, attention], gamma, decision + attention

        def linear(before: int, after: int) -> nn.Linear:
            return nn.Linear(before, after, bias=False)

        def norms(count: int, size: int) -> nn.ModuleList:
            return nn.ModuleList(GhostBatchNorm(size, virtual_batch) for _ in range(count))

        self.input_norm = GhostBatchNorm(inputs, virtual_batch)
        self.shared = nn.ModuleList(linear(width if layer else inputs, 2 * width) for layer in range(shared))
        self.own = nn.ModuleList(linear(width, 2 * width) for _ in range(steps * independent))
        # Only weights are shared between steps: each step sees other statistics.
        self.norms = norms(steps * (shared + independent), 2 * width)
        # A mask after the last step would act on nothing.
        self.attention = nn.ModuleList(linear(attention, inputs) for _ in range(steps - 1))
        self.attention_norms = norms(steps - 1, inputs)
        self.head = nn.Linear(decision, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        masked = self.input_norm(inputs)
        prior, total = torch.ones_like(masked), masked.new_zeros(())
        steps = len(self.attention) + 1
        for step in range(steps):
            hidden = masked
            layers = [*self.shared, *list(self.own)[step::steps]]
            for depth, (layer, norm) in enumerate(zip(layers, list(self.norms)[step::steps], strict=True)):
                gated = nn.functional.glu(norm(layer(hidden)))
                hidden = math.sqrt(0.5) * hidden + gated if depth else gated
            decision, attention = hidden.split(self.split, dim=1)
            total = total + decision.relu()
            if step < steps - 1:
                mask = (prior * self.attention_norms[step](self.attention[step](attention))).softmax(1)
                masked, prior = mask * masked, prior * (self.gamma - mask)
        return self.head(total)
