"""The residual network of "Benchmark: Deep Learning Methods for VERDICT MRI in Brain Tumour Microstructure
Characterisation": a stem, blocks of two layers with the activation after the skip, and a linear head."""

from torch import Tensor, nn
from torch.nn.functional import silu


class ResNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 64, blocks: int = 2) -> None:
        super().__init__()
        self.sizes = {"width": width, "blocks": blocks}
        self.stem = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(inplace=True), nn.Linear(width, width))
            for _ in range(blocks)
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = silu(self.stem(inputs), inplace=True)
        for block in self.blocks:
            hidden = silu(block(hidden).add_(hidden), inplace=True)
        return self.head(hidden)
