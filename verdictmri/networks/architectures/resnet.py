"""A stem, blocks of two layers with the activation after the skip, and a linear head."""

from torch import Tensor, nn

from verdictmri.networks.architectures.base import ACTIVATIONS, Body, Tuning, perceptron


class ResNet(Body):
    tuning = Tuning(
        {"width": 64, "activation": "silu"}, steps=4000, batch=1024, learning_rate=0.018, samples_per_step=270
    )
    is_plain_dense = True

    def __init__(self, inputs: int, outputs: int, width: int = 150, blocks: int = 2, activation: str = "relu") -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation](inplace=True)
        self.stem = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(perceptron([width] * 3, activation) for _ in range(blocks))
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.activation(self.stem(inputs))
        for block in self.blocks:
            hidden = self.activation(block(hidden).add_(hidden))
        return self.head(hidden)
