"""A Transformer encoder that takes the whole voxel as its one token."""

from torch import Tensor, nn

from verdictmri.networks.architectures.base import Body, Tuning


class Transformer(Body):
    tuning = Tuning({"dropout": 0.0}, steps=8000, learning_rate=4e-3)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 64,
        heads: int = 4,
        layers: int = 2,
        feedforward: int = 128,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, width)
        self.encoder = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, feedforward, dropout, batch_first=True) for _ in range(layers))
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(inputs)[:, None])[:, 0])
