"""Many participants: Dask workers, memory, choosing one of 1,000, and the largest comparison."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import command, describe_machine, timed

from verdictmri.stats.differences import compare


def add_participants(bids, count):
    for label in range(len(list(bids.glob("sub-*"))) + 1, count + 1):
        (folder := bids / f"sub-{label:02}/dwi").mkdir(parents=True)
        for path in bids.glob("sub-01/dwi/*"):
            os.link(path, folder / path.name.replace("sub-01", f"sub-{label:02}"))


def with_workers(count, bids, out):
    """Each is held to one core, which it shares with the scheduler and the client if there are no more."""
    file = out.with_name(f"scheduler{count}.json")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", file]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * count]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *c, *common], stderr=subprocess.DEVNULL) for c in commands
    ]
    try:
        for core, worker in zip(sorted(os.sched_getaffinity(0)), processes[1:], strict=False):
            os.sched_setaffinity(worker.pid, {core})
        time.sleep(5)
        return command("fit-dl", bids, out, "--overwrite", "--scheduler", json.loads(file.read_text())["address"])[0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        bids, out = Path(scratch, "brains"), Path(scratch, "out")
        command("simulate", bids, "--shape", 96, 96, 48)
        command("fit-dl", bids, out)
        add_participants(bids, 20)
        one, two = (with_workers(count, bids, out) for count in (1, 2))
        print(
            f"20 brains of 96×96×48: {one:.0f} s with one worker, {two:.0f} s with two: {one / two:.2f} times as fast"
        )

        bids = Path(scratch, "pelves")
        command("simulate", bids, "--protocol", "prostate20", "--shape", 64, 64, 12)
        first = ["fit-dl", bids, out, "--overwrite", "--participant-label", "01"]
        alone, _ = command(*first, repeats=3)
        for count in (10, 100):
            add_participants(bids, count)
            seconds, memory = command("fit-dl", bids, out, "--overwrite")
            print(f"{count} pelves of 64×64×12: {seconds:.0f} s, {memory:.3f} GB")
        add_participants(bids, 1000)
        print(f"One participant: {alone:.2f} s alone, {command(*first, repeats=3)[0]:.2f} s among 1,000")
    groups = np.random.default_rng(0).normal(size=(2, 1_000_000)).astype(np.float32)
    print(f"Mann–Whitney and Cliff's δ on a million voxels per group: {timed(compare, *groups)[0]:.1f} s")
