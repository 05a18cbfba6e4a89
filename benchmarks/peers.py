"""The prostate and IVIM fitters beside dmri-amico, dipy and ivimnet, on the same signals and one core.

    python benchmarks/peers.py PYTHON

PYTHON belongs to another environment, with peers.txt installed. Our times cover all of `verdictmri.fit`; those of
the peers only their fit, without loading, normalising or building dictionaries.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import PROSTATE, describe_machine, header, phantom_voxels, rmse, row, timed
from dipy.core.gradients import gradient_table
from dipy.reconst.ivim import IvimModel

import verdictmri
from verdictmri.acquisition.units import b_per_squared_gradient
from verdictmri.fitting.choice import choose_learned
from verdictmri.fitting.options import FitOptions
from verdictmri.models.choice import load_model
from verdictmri.pipeline import sample_voxels
from verdictmri.preprocess.signals import Signals

VOXELS, DIPY_VOXELS = 200_000, 1000
SCRATCH = tempfile.TemporaryDirectory()
NECK_B = [0, 2, 5, 25, 50, 75, 100, 150, 300, 500, 700, 1000]


def ours(signals, protocol, method, **options):
    seconds, maps = timed(verdictmri.fit, signals, protocol, method, nprocs=1, device="cpu", repeats=3, **options)
    return seconds / len(signals), maps


def amico(python, signals):
    strength = np.sqrt(PROSTATE.bvals / b_per_squared_gradient(PROSTATE.small_delta_ms, PROSTATE.big_delta_ms))
    scheme = np.column_stack([PROSTATE.bvecs, strength, *(PROSTATE.timings[[1, 0, 2]] / 1000)])
    # It divides by one mean b0, so each echo time is divided by its own beforehand.
    normalised = signals / np.repeat(signals[:, PROSTATE.is_b0], 4, axis=1)
    runs = (elsewhere(python, "amico_peer.py", signals=normalised, scheme=scheme) for _ in range(3))
    return min(runs, key=lambda run: run[0])  # the best of three, as ours are


def elsewhere(python, script, **arrays):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "signals.npz"), **arrays)
        subprocess.run([python, Path(__file__).with_name(script), folder], check=True, capture_output=True)
        found = dict(np.load(Path(folder, "peer.npz")))
    return found["seconds"] / len(arrays["signals"]), found


def dipy(signals):
    directions = np.outer(np.sign(NECK_B), [1, 0, 0])
    with warnings.catch_warnings(action="ignore"):
        seconds, fit = timed(IvimModel(gradient_table(NECK_B, bvecs=directions, b0_threshold=0)).fit, signals)
    return seconds / len(signals), {"fp": fit.perfusion_fraction, "dt": 1000 * fit.D, "dp": 1000 * fit.D_star}


def trained_on(signals, protocol):
    """A file, so that only inference is timed."""
    model, options = load_model("ivim"), FitOptions("dl", network="ivim-net-mod")
    sample = sample_voxels(model, Signals.of(signals, protocol), np.ones(len(signals), bool))
    (path := Path(SCRATCH.name, "weights")).write_bytes(
        choose_learned(options, model, protocol, lambda _: [sample]).content
    )
    return path


def table(results, truth, names, compared):
    peer = next(iter(results))
    header("Fitter", "µs per voxel", f"× {peer}", *(f"RMSE {name}" for name in names))
    for fitter, (seconds, maps) in results.items():
        errors = (f"{rmse(maps[name][:compared], truth[name][:compared]):.3f}" for name in names)
        row(fitter, f"{seconds * 1e6:,.1f}", f"{results[peer][0] / seconds:,.1f}", *errors)


if __name__ == "__main__":
    describe_machine()
    signals, truth = phantom_voxels(PROSTATE, VOXELS, snr=30)
    results = {"dmri-amico": amico(sys.argv[1], signals)}
    results |= {method: ours(signals, PROSTATE, method) for method in ("amico", "nlls", "dl")}
    table(results | {"bayes": ours(signals, PROSTATE, "bayes")}, truth, ["fic"], VOXELS)

    protocol = verdictmri.Protocol(NECK_B)
    signals, truth = phantom_voxels(protocol, VOXELS, snr=40, signal_model="ivim")
    results = {"dipy": dipy(signals[:DIPY_VOXELS].astype(float))}
    results |= {method: ours(signals, protocol, method, signal_model="ivim") for method in ("nlls", "dl")}
    results["ivimnet (the peer)"] = elsewhere(sys.argv[1], "ivimnet_peer.py", signals=signals, b=np.array(NECK_B))
    results["ivim-net-mod"] = ours(signals, protocol, "dl", weights=trained_on(signals, protocol))
    results["bayes"] = ours(signals, protocol, "bayes", signal_model="ivim")
    table(results, truth, ["fp", "dt", "dp"], DIPY_VOXELS)
