"""A variational autoencoder with a regression head on its latent code."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from verdictmri.networks.architectures.base import Body, Tuning, hidden_layers, perceptron


class VAE(Body):
    tuning = Tuning({"activation": "silu", "dropout": 0.0, "beta": 1e-3}, steps=12_000)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 128,
        latent: int = 32,
        activation: str = "relu",
        dropout: float = 0.1,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta
        narrow = -(-width // 2)
        self.encoder = hidden_layers([inputs, width, narrow], activation, dropout)
        self.mean, self.log_variance = nn.Linear(narrow, latent), nn.Linear(narrow, latent)
        self.decoder = perceptron([latent, narrow, width, inputs], activation, dropout)
        self.regressor = perceptron([latent, narrow, outputs], activation, dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        """From the mean of the code, so that maps are not random."""
        return self.regressor(self.mean(self.encoder(inputs)))

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Regression + α reconstruction + β KL(code ‖ N(0, I))."""
        hidden = self.encoder(inputs)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        reconstruction = mse_loss(self.decoder(code), inputs)
        return mse_loss(self.regressor(code), targets) + self.alpha * reconstruction + self.beta * divergence
