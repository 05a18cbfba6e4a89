"""Speed, cost and accuracy of the network and the batched solver beside scipy, through `verdictmri.fit` on one core.

Every time covers the whole call: noise estimate, normalisation, fit and all maps. The network is trained beforehand.
The fitters take turns, so that a busy machine slows them alike. Times are medians of repeated calls, as for the scans
of a cohort. What a first call adds is given apart.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from common import BRAIN, OTHER_BRAIN_PROTOCOL, PROSTATE, describe_machine, header, phantom_voxels, rmse, row, timed

import verdictmri
from verdictmri.devices import reproducible
from verdictmri.fusion.fused import Fusion
from verdictmri.models.choice import ModelChoice
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.store import find_or_train
from verdictmri.simulation.scanner import Scanner
from verdictmri.workflows.benchmark.clinical import clinical_scan, clinical_settings

CASES = [("brain153", BRAIN, 40), ("another brain protocol", OTHER_BRAIN_PROTOCOL, 40), ("prostate20", PROSTATE, 30)]
SCIPY_VOXELS, BATCHED_VOXELS, NETWORK_VOXELS = 1000, 20_000, 200_000
TURNS = 5


def axis_error(maps, truth):
    return np.degrees(np.arccos(np.abs((maps["axis"] * truth["axis"]).sum(axis=1)).clip(max=1)))


def network_alone(protocol, scipy_seconds):
    """From features to estimates and SDs."""
    network = find_or_train(ModelChoice().model_for(protocol), protocol, Recipe(), torch.device("cpu")).network
    features, fused = torch.randn(len(network.regressor.whitening), 50_000).T, Fusion(50_000)
    with reproducible(), torch.inference_mode():
        seconds = timed(fused, network, features, repeats=10)[0] / len(features)
    flops = 2 * (sum(w.numel() for w in network.parameters()) + network.regressor.whitening.numel())
    print(
        f"\nThe network alone: {seconds * 1e6:.2f} µs, {scipy_seconds / seconds:,.0f} times scipy, "
        f"at {flops / seconds / 1e9:.0f} GFLOP/s."
    )


def with_level(protocol, snr):
    """A call of the default for an image, in which neighbours correct the level; and its number of voxels."""
    model, shape = ModelChoice().model_for(protocol), (112, 112, 60)
    settings = replace(clinical_settings(model, Scanner(), snr, 11), shape=shape, pelvis=False)
    signals, protocol, anatomy = clinical_scan(model, protocol, settings)
    options = {"mask": anatomy.labels.reshape(shape, order="F") > 0, "voxel_size": settings.voxel_size, "device": "cpu"}
    return partial(verdictmri.fit, signals, protocol, nprocs=1, **options), options["mask"].sum()


def in_turns(calls):
    """The median time of each."""
    return np.median([[timed(call)[0] for call in calls] for _ in range(TURNS)], axis=0)


def on_two_cores(signals, protocol):
    header("Method", "Throughput of two cores over one", "For five times as many voxels")
    for method in ("dl", "nlls") if protocol is not PROSTATE else ("dl", "nlls", "amico", "bayes"):
        is_slow = method == "bayes" or (method == "nlls" and protocol is not PROSTATE)
        ratios = []
        for some in (
            [signals[: len(signals) // 4]] if is_slow else [signals, phantom_voxels(protocol, 5 * len(signals), 40)[0]]
        ):
            one, two = in_turns([partial(verdictmri.fit, some, protocol, method, nprocs=n) for n in (1, 2)])
            ratios.append(f"{one / two:.2f}")
        row(method, *ratios)


def run(protocol, snr):
    signals, truth = phantom_voxels(protocol, NETWORK_VOXELS, snr)
    compared = signals[:SCIPY_VOXELS]
    fitters = {
        "scipy": (SCIPY_VOXELS // TURNS, {"method": "nlls", "solver": "scipy", "device": "cpu"}),
        "batched": (BATCHED_VOXELS, {"method": "nlls", "device": "cpu"}),
        "resnet": (NETWORK_VOXELS, {"method": "dl", "device": "cpu"}),
    }
    if torch.cuda.is_available():
        fitters["resnet, CUDA"] = NETWORK_VOXELS, {"method": "dl", "device": "cuda"}
    calls, maps, firsts = {}, {}, {}
    for name, (count, options) in fitters.items():
        maps[name] = verdictmri.fit(compared, protocol, nprocs=1, **options)
        calls[name] = (call := partial(verdictmri.fit, signals[:count], protocol, nprocs=1, **options)), count
        if name != "scipy":
            call()  # so that its code is in the cache
            # A new thread has none of the fitters that the last one kept.
            with ThreadPoolExecutor(1) as thread:
                firsts[name] = thread.submit(timed, call).result()[0]
    calls["level"] = with_level(protocol, snr)
    seconds = dict(zip(calls, in_turns([call for call, _ in calls.values()]), strict=True))
    times = {name: seconds[name] / count for name, (_, count) in calls.items()}
    for name, first in firsts.items():
        print(f"{name}: a first call takes {first - seconds[name]:.2f} s more")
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
    print(f"\nWith its level: {times['level'] * 1e6:.1f} µs, {times['scipy'] / times['level']:,.0f} times scipy.")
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
