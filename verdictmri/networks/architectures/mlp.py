"""A plain multi-layer perceptron."""

from torch import Tensor

from verdictmri.networks.architectures.base import Body, Tuning, perceptron


class MLP(Body):
    tuning = Tuning({"activation": "silu"}, steps=12_000)
    is_plain_dense = True

    def __init__(self, inputs: int, outputs: int, width: int = 150, layers: int = 3, activation: str = "relu") -> None:
        super().__init__()
        self.layers = perceptron([inputs, *[width] * layers, outputs], activation)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)
