"""A 1-D convolutional network: stages of four kernel sizes with channel and spatial attention, pooled globally."""

import torch
from torch import Tensor, nn

from verdictmri.networks.architectures.base import Body, Tuning, perceptron

_KERNELS = (3, 5, 7, 11)
_ATTENTION_REDUCTION = 16


def _convolution(before: int, after: int, kernel: int) -> nn.Conv1d:
    """It keeps the length, and has no bias, which the batch normalisation after it would take off."""
    layer = nn.Conv1d(before, after, kernel, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _normalised(before: int, after: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(_convolution(before, after, kernel), nn.BatchNorm1d(after))


class _Stage(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_convolution(before, after // len(_KERNELS), kernel) for kernel in _KERNELS)
        self.norm = nn.BatchNorm1d(after)
        self.channel_attention = perceptron([after, max(1, after // _ATTENTION_REDUCTION), after], "relu")
        self.spatial_attention = _convolution(2, 1, 7)
        self.refinement = nn.Sequential(_normalised(after, after, 3), nn.ReLU(), _normalised(after, after, 3))

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.norm(torch.cat([scale(maps) for scale in self.scales], dim=1)).relu()
        maps = maps * self.channel_attention(_mean_and_max(maps, 2)).sum(1).sigmoid()[..., None]
        maps = maps * self.spatial_attention(_mean_and_max(maps, 1)).sigmoid()
        return (self.refinement(maps) + maps).relu()


def _mean_and_max(maps: Tensor, dim: int) -> Tensor:
    return torch.stack([maps.mean(dim), maps.amax(dim)], dim=1)


class CNN(Body):
    tuning = Tuning({"dropout": 0.0}, steps=4000, batch=128, learning_rate=4e-3, components=32)

    def __init__(self, inputs: int, outputs: int, filters: int = 32, stages: int = 3, dropout: float = 0.1) -> None:
        super().__init__()
        if filters % len(_KERNELS) or stages > 8:
            raise ValueError(f"filters must be a multiple of {len(_KERNELS)}, and stages at most 8")
        self.stages = _normalised(1, filters, 7).append(nn.ReLU())
        width = filters
        for stage in range(stages):
            if stage:
                self.stages.append(nn.AdaptiveAvgPool1d(max(1, inputs >> stage)))
            self.stages.append(_Stage(width, width := filters << stage))
        self.head = nn.Sequential()
        for before, after in ((2 * width, width), (width, width // 2)):
            self.head.extend([nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU()])
            self.head.append(nn.Dropout(dropout))
        self.head.append(nn.Linear(width // 2, outputs))
        for layer in self.head:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(_mean_and_max(self.stages(inputs[:, None]), 2).flatten(1))
