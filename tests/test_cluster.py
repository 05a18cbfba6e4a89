"""A real scheduler and two worker processes on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from datasets import contents, run, write_shells
from oracle import PROSTATE

BRIEF_TRAINING = """
from verdictmri.fitting.options import FitOptions, Recipe
FitOptions.recipe = Recipe(steps=300)
"""


@contextmanager
def cluster(folder, workers):
    """Each worker has a cache of its own, as on another machine. Yields the address and the workers."""

    def start(*arguments, **environment):
        command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
        processes.append(subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL))

    processes, file = [], folder / "scheduler.json"
    try:
        start("scheduler", "--port", 0, "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)
        for number in range(workers):
            options = ["--scheduler-file", file, "--nthreads", 1, "--no-nanny", "--local-directory", folder]
            start("worker", *options, "--preload", BRIEF_TRAINING, VERDICTMRI_CACHE=str(folder / f"cache{number}"))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_workers_give_the_local_maps_though_one_is_killed(study, prostate, monkeypatch):
    for number in range(1, 21):
        write_shells(study.bids, prostate[: 4 + number // 2], PROSTATE, name=f"sub-{number:02}_acq-{{}}")
    (study.bids / "sub-07/dwi/sub-07_acq-b90_dwi.json").write_text("{")
    monkeypatch.chdir(study.folder.parent)
    with cluster(study.folder, 2) as (address, workers):
        monkeypatch.chdir(study.folder)

        def kill_midway():
            wait_until(lambda: len(list(study.out.glob("*.html"))) >= 5)
            workers[0].kill()

        (killer := threading.Thread(target=kill_midway)).start()
        messages = run("fit-dl", "bids", "out", "--scheduler", address, status=65)
        killer.join()
    assert "1 failed" in messages
    assert len(list(study.folder.glob("cache*/*.safetensors"))) == 1
    run("fit-dl", "bids", "local", "--weights", *study.out.glob("networks/*"), status=65)
    local, spread = (
        {p: c for p, c in contents(study.folder / f).items() if p.suffix == ".gz"} for f in ("local", "out")
    )
    assert len(local) == 19 * 12
    assert spread == local


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_address_that_is_none_is_named(study, shells):
    assert "No Dask scheduler answers at x://y" in run(
        "fit-nlls", study.bids, study.out, "--scheduler", "x://y", status=69
    )
