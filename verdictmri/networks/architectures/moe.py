"""A mixture of experts, dense or with only each voxel's `top_k` experts evaluated."""

import torch
from torch import Tensor, nn

from verdictmri.networks.architectures.base import Body, Tuning, hidden_layers, perceptron


class MixtureOfExperts(Body):
    # A LayerNorm forces the mean and spread of a voxel's outputs, or inputs, to be the same in every voxel.
    tuning = Tuning({"activation": "silu", "dropout": 0.0, "input_norm": False, "output_norm": False}, steps=6000)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        experts: int = 8,
        top_k: int = 8,
        width: int = 128,
        gate_width: int = 64,
        activation: str = "relu",
        dropout: float = 0.1,
        gate_noise: float = 0.1,
        input_norm: bool = True,
        output_norm: bool = True,
    ) -> None:
        super().__init__()
        self.outputs, self.top_k, self.gate_noise = outputs, top_k, gate_noise
        self.input_norm = nn.LayerNorm(inputs) if input_norm else nn.Identity()
        self.projection = hidden_layers([inputs, inputs], activation)
        self.gate = perceptron([inputs, gate_width, -(-gate_width // 2), experts], activation, dropout)
        widths = [inputs, width, -(-width // 2), outputs]
        self.experts = nn.ModuleList(perceptron(widths, activation, dropout) for _ in range(experts))
        self.output_norm = nn.LayerNorm(outputs) if output_norm else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.input_norm(inputs)
        inputs = inputs + self.projection(inputs)
        logits = self.gate(inputs)
        if self.training:
            logits = logits + self.gate_noise * torch.randn_like(logits)
        sparse = self.top_k < len(self.experts)
        if sparse:
            logits = torch.full_like(logits, -torch.inf).scatter(1, *reversed(logits.topk(self.top_k)))
        mixture = inputs.new_zeros(len(inputs), self.outputs)
        for expert, share in zip(self.experts, logits.softmax(1).T, strict=True):
            rows = share.nonzero()[:, 0] if sparse else slice(None)
            mixture[rows] += share[rows, None] * expert(inputs[rows])
        return self.output_norm(mixture)
