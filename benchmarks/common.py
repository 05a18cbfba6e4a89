"""What the benchmarks share: phantoms, timing, and tables."""

import compileall
import platform
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

import verdictmri
from verdictmri import Protocol
from verdictmri.models.choice import ModelChoice, load_model
from verdictmri.simulation.phantom import FULL_SIGNAL, Phantom, scan_anatomy

# Used for no tuning: b, δ, Δ, TE, directions, b0s.
OTHER_BRAIN_PROTOCOL = Protocol.from_shells(
    [
        (100, 6, 24, 48, 3, 1),
        (300, 8, 28, 55, 6, 1),
        (800, 12, 36, 66, 12, 2),
        (1400, 12, 75, 105, 6, 1),
        (2200, 22, 40, 80, 30, 3),
        (2800, 16, 62, 96, 12, 2),
    ]
)
THREE_DIRECTIONS = [(150, 4, 12, 26), (500, 4, 20, 30), (900, 4, 30, 40), (1600, 4, 40, 50), (2800, 10, 40, 55)]
FURTHER_PROTOCOLS = {
    "verdict-relaxation": Protocol.read("relaxation20"),
    "verdict-colorectal": Protocol.from_shells([(*s, 3, 1) for s in THREE_DIRECTIONS] + [(1000, 5, 20, 32, 30, 3)]),
    "impulsed": Protocol.read("oscillating57"),
    "joint": Protocol.read("oscillating57"),
    "sandi": Protocol.from_shells([(b, 8, 25, 60, 16, 1) for b in (500, 1000, 2000, 3000, 4500, 6500, 9000)]),
}


def phantom_voxels(protocol, count, snr, seed=7, signal_model=None):
    """Raw signals and true parameters of `count` random points in the phantom."""
    model = ModelChoice(signal_model and load_model(signal_model)).model_for(protocol)
    phantom = Phantom(model, np.full(3, 128.0), seed)
    points = np.random.default_rng(seed).uniform(-64, 64, (4 * count + 100, 3))
    anatomy = phantom.at(points[phantom.at(points).labels > 0][:count])
    generator = torch.Generator().manual_seed(seed)
    signals = scan_anatomy(model, anatomy, protocol, np.arange(len(protocol)), FULL_SIGNAL / snr, generator)
    return np.ascontiguousarray(signals), {name: value.numpy() for name, value in anatomy.values.items()}


def timed(function, *arguments, repeats=1, **options):
    """The shortest time in seconds, and the result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **options)
        times.append(time.perf_counter() - start)
    return min(times), result


# A child's peak memory starts at its parent's, so a small process stands between.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def cost(*arguments, repeats=1):
    """The shortest time of some runs of Python, and the peak memory in GB."""
    line = [sys.executable, "-S", "-c", MEASURE, sys.executable, *map(str, arguments)]
    seconds, kilobytes = timed(subprocess.check_output, line, repeats=repeats)
    return seconds, int(kilobytes) * 1024 / 1e9


def command(*arguments, repeats=1):
    """With bytecode, as pip leaves it. A checkout may have none."""
    compileall.compile_dir(Path(verdictmri.__file__).parent, quiet=1)
    return cost("-m", "verdictmri", *arguments, repeats=repeats)


def read_map(folder, name):
    (path,) = folder.rglob(f"*param-{name}_*.nii.gz")
    return nibabel.load(path).get_fdata()


def rmse(estimate, truth):
    return float(np.sqrt(np.nanmean(np.square(estimate - truth))))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def describe_machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{names[0] if names else platform.processor()}, {gpu}, torch {torch.__version__}")


BRAIN, PROSTATE = Protocol.read("brain153"), Protocol.read("prostate20")
