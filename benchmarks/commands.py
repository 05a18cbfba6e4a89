"""Whole commands, each in a new process, beside a floor: a process that imports torch and reads the same images."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, header, row

FLOOR = "import sys, torch, nibabel\nfor path in sys.argv[1:]: nibabel.load(path).get_fdata(dtype='float32')"
SCANS = {
    "crop, 20×20×12×153": "--protocol brain153 --shape 20 20 12",
    "pelvis, 176×176×14×20": "--protocol prostate20 --shape 176 176 14 --voxel-size 1.3 1.3 5 --snr 30",
    "brain, 112×112×60×153": "--protocol brain153 --shape 112 112 60",
    "brain that moved": "--protocol brain153 --shape 112 112 60 --motion 5 3",
}


def cost(*arguments, repeats=2):
    """The shortest time of some runs of Python, and the peak memory in GB."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        if status:
            raise SystemExit(f"{arguments} failed")
    return min(times), usage.ru_maxrss / 1e6


def command(*arguments, repeats=2):
    return cost("-m", "verdictmri", *arguments, repeats=repeats)


if __name__ == "__main__":
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        header("Scan", "Floor", "inspect", "fit-dl", "fit-nlls", "fit-dl memory")
        for number, (name, settings) in enumerate(SCANS.items()):
            bids, out = Path(scratch, f"bids{number}"), Path(scratch, f"out{number}")
            command("simulate", bids, *settings.split(), repeats=1)
            costs = [cost("-c", FLOOR, *bids.glob("sub-01/dwi/*.nii.gz")), command("inspect", bids)]
            costs += [command(fit, bids, out, "--overwrite") for fit in ("fit-dl", "fit-nlls")]
            row(name, *(f"{seconds:.1f} s" for seconds, _ in costs), f"{costs[2][1]:.1f} GB")

        bids = Path(scratch, "bids0")
        one = ["fit-dl", bids, Path(scratch, "out0"), "--overwrite", "--participant-label", "01"]
        alone, _ = command(*one, repeats=3)
        for label in range(2, 1001):
            (folder := bids / f"sub-{label:02}/dwi").mkdir(parents=True)
            for path in bids.glob("sub-01/dwi/*"):
                os.link(path, folder / path.name.replace("sub-01", f"sub-{label:02}"))
        print(f"\nfit-dl on one participant: {alone:.2f} s alone, {command(*one, repeats=3)[0]:.2f} s among 1,000.")
        print(f"--help: {command('--help', repeats=5)[0]:.2f} s.")
