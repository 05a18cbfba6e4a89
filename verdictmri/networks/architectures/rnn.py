"""A recurrent stack over the inputs cut into a short sequence, read out at its last step."""

from torch import Tensor, nn

from verdictmri.networks.architectures.base import Body, Tuning

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "plain": nn.RNN}
_SHORTEST_SEQUENCE = 8


class RNN(Body):
    tuning = Tuning({"dropout": 0.0}, steps=5000, batch=192, components=32)

    def __init__(
        self, inputs: int, outputs: int, cell: str = "lstm", width: int = 128, layers: int = 2, dropout: float = 0.1
    ) -> None:
        super().__init__()
        lengths = [n for n in range(_SHORTEST_SEQUENCE, inputs // 2 + 1) if inputs % n == 0]
        self.length = min(lengths, default=_SHORTEST_SEQUENCE)
        self.projection = nn.Identity() if lengths else nn.Linear(inputs, self.length * width)
        step = inputs // self.length if lengths else width
        self.stack = _CELLS[cell](step, width, layers, batch_first=True, dropout=dropout * (layers > 1))
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        states, _ = self.stack(self.projection(inputs).unflatten(1, (self.length, -1)))
        return self.head(states[:, -1].relu())
