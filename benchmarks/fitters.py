"""Speed, cost and accuracy of the network and the batched solver beside scipy, through `verdictmri.fit` on one core.

Every time covers the whole call: noise estimate, normalisation, fit and all maps. The network is trained beforehand.
"""

from operator import matmul

import numpy as np
import torch
from common import BRAIN, OTHER_BRAIN_PROTOCOL, PROSTATE, describe_machine, header, phantom_voxels, rmse, row, timed

import verdictmri
from verdictmri.devices import reproducible
from verdictmri.models.choice import ModelChoice
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.store import find_or_train

CASES = [("brain153", BRAIN, 40), ("another brain protocol", OTHER_BRAIN_PROTOCOL, 40), ("prostate20", PROSTATE, 30)]
SCIPY_VOXELS, BATCHED_VOXELS, NETWORK_VOXELS = 1000, 20_000, 200_000


def axis_error(maps, truth):
    return np.degrees(np.arccos(np.abs((maps["axis"] * truth["axis"]).sum(axis=1)).clip(max=1)))


def network_alone(protocol, scipy_seconds):
    """From features to estimates and SDs, beside the core's rate for a large float32 matrix product."""
    network = find_or_train(ModelChoice().model_for(protocol), protocol, Recipe(), torch.device("cpu")).network
    features, matrix = torch.randn(4096, len(network.regressor.whitening)), torch.randn(2048, 2048)
    with reproducible(), torch.inference_mode():
        seconds = timed(network, features, repeats=30)[0] / len(features)
        peak = 2 * 2048**3 / min(timed(matmul, m, m, repeats=3)[0] for m in (matrix, matrix.numpy()))
    flops = 2 * (sum(w.numel() for w in network.parameters()) + network.regressor.whitening.numel())
    print(
        f"\nThe network alone: {seconds * 1e6:.2f} µs, {scipy_seconds / seconds:,.0f} times scipy, and "
        f"{flops / seconds / peak:.0%} of the core's {peak / 1e9:.0f} GFLOP/s."
    )


def on_two_cores(signals, protocol):
    header("Method", "Throughput of two cores over one")
    for method in ("dl", "nlls") if protocol is not PROSTATE else ("dl", "nlls", "amico", "bayes"):
        one, two = (timed(verdictmri.fit, signals, protocol, method, nprocs=n, repeats=2)[0] for n in (1, 2))
        row(method, f"{one / two:.2f}")


def run(protocol, snr):
    signals, truth = phantom_voxels(protocol, NETWORK_VOXELS, snr)
    compared = signals[:SCIPY_VOXELS]
    fitters = {
        "scipy": (SCIPY_VOXELS, {"method": "nlls", "solver": "scipy", "device": "cpu"}),
        "batched": (BATCHED_VOXELS, {"method": "nlls", "device": "cpu"}),
        "resnet": (NETWORK_VOXELS, {"method": "dl", "device": "cpu"}),
    }
    if torch.cuda.is_available():
        fitters["resnet, CUDA"] = NETWORK_VOXELS, {"method": "dl", "device": "cuda"}
    times, maps = {}, {}
    for name, (count, options) in fitters.items():
        seconds, maps[name] = timed(verdictmri.fit, compared, protocol, nprocs=1, **options)
        if name != "scipy":
            seconds, _ = timed(verdictmri.fit, signals[:count], protocol, nprocs=1, repeats=3, **options)
        times[name] = seconds / count
    truth = {name: values[:SCIPY_VOXELS] for name, values in truth.items()}
    scalars = ModelChoice().model_for(protocol).scalars
    header(
        "Fitter",
        "µs per voxel",
        "× scipy",
        "Cost ≤ 1.01 scipy's",
        *(f"RMSE {s}" for s in scalars),
        "Mean RMSE / scipy's",
        "Median axis error",
    )
    for name, result in maps.items():
        errors = [rmse(result[s], truth[s]) for s in scalars]
        # The fractions sum to 1, so fvasc is left out of the mean.
        ratios = [e / rmse(maps["scipy"][s], truth[s]) for e, s in zip(errors, scalars, strict=True) if s != "fvasc"]
        row(
            name,
            f"{times[name] * 1e6:,.1f}",
            f"{times['scipy'] / times[name]:,.0f}",
            f"{np.mean(result['chi2'] <= 1.01 * maps['scipy']['chi2']):.1%}" if "batched" in name else "",
            *(f"{error:.3f}" for error in errors),
            f"{np.mean(ratios):.2f}",
            f"{np.median(axis_error(result, truth)):.1f}°" if "axis" in truth else "",
        )
    network_alone(protocol, times["scipy"])
    on_two_cores(signals, protocol)
    clean, truth = phantom_voxels(protocol, 5000, np.inf)
    result = verdictmri.fit(clean, protocol, "nlls")
    worst = np.max([np.abs(result[name] - truth[name]) for name in ("fic", "fee", "fvasc")], axis=0)
    print(
        f"\nWithout noise, the batched solver has all fractions within 0.01 in {np.mean(worst < 0.01):.1%} of voxels."
    )


if __name__ == "__main__":
    describe_machine()
    for name, protocol, snr in CASES:
        print(f"\n{name} ({len(protocol)} volumes), SNR {snr}")
        run(protocol, snr)
