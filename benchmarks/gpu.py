"""Checks that the GPU agrees with the CPU, and times it. It needs only torch, numpy and scipy.

    python -m benchmarks.gpu [DEVICE]

Rates are for signals that are already on the device, through to all maps. With `cpu`, it checks only itself.
"""

import sys
import time

import torch

from verdictmri import Protocol
from verdictmri.devices import choose_device
from verdictmri.fitting.amico import AmicoFitter
from verdictmri.fitting.neural import NetworkFitter
from verdictmri.models.choice import ModelChoice
from verdictmri.models.noise import NoiseLevels
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import train
from verdictmri.simulation.priors import sample_parameters
from verdictmri.simulation.training_signals import paper_signals

SNR, COMPARED = 40, 2000


def timed(device, function, *arguments):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    result = function(*arguments)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def check(preset, device):
    """Yields whether each fitter agrees."""
    protocol = Protocol.read(preset)
    model, generator = ModelChoice().model_for(protocol), torch.Generator().manual_seed(1)
    seconds, (network, _) = timed(device, train, model, protocol, Recipe(), device)
    print(f"{preset}: training took {seconds:.0f} s")
    fitters = {"resnet": (NetworkFitter, network)}
    fitters |= {} if model.has_axis else {"amico": (AmicoFitter,)}
    for name, (kind, *arguments) in fitters.items():
        on_cpu, on_device = (kind(model, protocol, torch.zeros((), device=d), *arguments) for d in ("cpu", device))
        count = max(on_device.chunk_size(), COMPARED)
        raw = paper_signals(model, protocol, sample_parameters(model, count, generator), SNR, generator)
        sigma = NoiseLevels(torch.full((1, len(protocol)), 1 / SNR))
        with torch.inference_mode():
            expected = on_cpu(raw[:COMPARED].clone(), sigma, True)[0]
            runs = [
                timed(device, on_device, raw.to(device, copy=True), sigma.to(on_device.like), True) for _ in range(3)
            ]
        found = {key: values[:COMPARED].cpu() for key, values in runs[-1][1][0].items()}
        same = (found["fic"] - expected["fic"]).abs() < 2e-3
        share, rate = float(same.float().mean()), count / min(seconds for seconds, _ in runs)
        print(f"  {name}: {rate:,.0f} voxels a second; agrees with the CPU in {share:.1%} of voxels")
        yield share >= 0.99


if __name__ == "__main__":
    device = choose_device(sys.argv[1] if sys.argv[1:] else "cuda")
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "with torch", torch.__version__)
    agreed = [agrees for preset in ("brain153", "prostate20") for agrees in check(preset, device)]
    sys.exit(0 if all(agreed) else "The results differ.")
