"""Training and `fit-bayes` beside an earlier release, in one run.

    python benchmarks/earlier.py CHECKOUT

CHECKOUT is a folder that holds the earlier `verdictmri` package. Training is a whole command, with no code cached.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import describe_machine, header, phantom_voxels, row, timed

from verdictmri import Protocol

VOXELS = 40_000
MODELS = {"verdict-prostate": "prostate20", "verdict-prostate-dee": "prostate20", "ivim": "neck12"}
BAYES = """import sys, timeit, numpy, verdictmri
signals, protocol = numpy.load("signals.npy"), verdictmri.Protocol.read(sys.argv[2])
fit = lambda: verdictmri.fit(signals, protocol, "bayes", signal_model=sys.argv[1], nprocs=1)
print(min(timeit.repeat(fit, number=1, repeat=2)))  # the first also compiles"""


def python(checkout, scratch, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout), "VERDICTMRI_CACHE": str(Path(scratch, "cache"))}
    line = [sys.executable, *arguments]
    return subprocess.run(line, check=True, capture_output=True, cwd=scratch, env=environment).stdout


def training(checkout, preset):
    with tempfile.TemporaryDirectory() as scratch:
        return timed(python, checkout, scratch, "-m", "verdictmri", "train", "net.safetensors", "--protocol", preset)[0]


def bayes(checkout, model):
    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.read(MODELS[model])
        np.save(Path(scratch, "signals.npy"), phantom_voxels(protocol, VOXELS, 40, signal_model=model)[0])
        return float(python(checkout, scratch, "-c", BAYES, model, MODELS[model])) / VOXELS * 1e6


if __name__ == "__main__":
    describe_machine()
    checkouts = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parent.parent
    header("Work", "Earlier", "Now", "Ratio")
    cases = [(f"`train`, {preset}, s", training, preset) for preset in ("brain153", "prostate20")]
    for title, measure, name in cases + [(f"`fit-bayes`, {model}, µs", bayes, model) for model in MODELS]:
        earlier, now = (measure(checkout, name) for checkout in checkouts)
        row(title, f"{earlier:.0f}", f"{now:.0f}", f"{earlier / now:.1f}")
