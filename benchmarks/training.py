"""Time and accuracy of the default training, beside a run ten times as long.

R² is on fresh simulations from the training distribution (SNR 6 to noise-free), averaged over the scalar parameters.
"""

import numpy as np
import torch
from common import BRAIN, OTHER_BRAIN_PROTOCOL, PROSTATE, describe_machine, header, row, timed

from verdictmri.devices import choose_device
from verdictmri.models.choice import ModelChoice
from verdictmri.networks.architectures.resnet import ResNet
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import train
from verdictmri.networks.training_set import training_set

CASES = {"brain153": BRAIN, "another brain protocol": OTHER_BRAIN_PROTOCOL, "prostate20": PROSTATE}


def mean_r2(network):
    features, truth = training_set(network.model, network.identity, 100_000, torch.Generator().manual_seed(12345))
    values = network(features)
    return np.mean(
        [1 - (values[name] - truth[name]).square().mean() / truth[name].var() for name in network.model.scalars]
    )


if __name__ == "__main__":
    describe_machine()
    header("Protocol", "Default, s", "Mean R²", "Ten times as long, s", "Mean R²")
    for name, protocol in CASES.items():
        cells = []
        for steps in (None, 10 * ResNet.tuning.steps):
            seconds, (network, _) = timed(
                train, ModelChoice().model_for(protocol), protocol, Recipe(steps=steps), choose_device()
            )
            cells += [f"{seconds:.0f}", f"{mean_r2(network):.3f}"]
        row(name, *cells)
