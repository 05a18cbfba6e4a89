"""A real scheduler and two worker processes on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from datasets import contents, run, wait_until, write_shells
from oracle import PROSTATE

BRIEF_WAIT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "8s"}  # for a worker that was killed
BRIEF_TRAINING = """
from verdictmri.fitting.options import FitOptions, Recipe
FitOptions.recipe = Recipe(steps=120)
"""


@contextmanager
def cluster(folder, workers):
    """Each worker has a cache of its own, as on another machine. Yields the address and the processes."""

    def start(*arguments, **environment):
        command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
        environment |= BRIEF_WAIT
        processes.append(subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL))

    processes, file = [], folder / "scheduler.json"
    try:
        start("scheduler", "--port", 0, "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)
        for number in range(workers):
            options = ["--scheduler-file", file, "--nthreads", 1, "--no-nanny", "--local-directory", folder]
            start("worker", *options, "--preload", BRIEF_TRAINING, VERDICTMRI_CACHE=str(folder / f"cache{number}"))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"], processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_workers_give_the_local_maps_though_one_is_killed(study, prostate, monkeypatch):
    for number in range(1, 21):
        write_shells(study.bids, prostate[: 4 + number // 2], PROSTATE, name=f"sub-{number:02}_acq-{{}}")
    (study.bids / "sub-07/dwi/sub-07_acq-b90_dwi.json").write_text("{")
    monkeypatch.chdir(study.folder.parent)
    with cluster(study.folder, 2) as (address, (_, *workers)):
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
    assert len(local) == 19 * 14
    assert spread == local


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_address_that_is_none_is_named(study, shells):
    assert "No Dask scheduler answers at x://y" in run(
        "fit-nlls", study.bids, study.out, "--scheduler", "x://y", status=69
    )


# Workers are forked from a process that has imported everything, so that they start and restart in a moment.
FATAL_SCAN = """
import asyncio, os, sys, time
import distributed
from verdictmri.workflows.fit import cluster, job

def fit_scan(scan, inputs, out, *_):
    time.sleep(0.1)
    if scan.name == "sub-fatal":
        os._exit(1)
    (out / scan.name).write_text(str(os.getpid()))
    return True

async def work():
    async with distributed.Worker(sys.argv[1], nthreads=4, host="127.0.0.1", dashboard=False) as w:
        await w.finished()

job.fit_scan = fit_scan
for _ in sys.stdin:
    if not (child := os.fork()):
        asyncio.run(work())
        os._exit(0)
    print(child, flush=True)
"""


@pytest.fixture
def forking_cluster(study, prostate):
    """The scheduler's address and process, and a function that starts a worker of four threads."""
    for label in ["a", "b", "fatal", *"ghijklm"]:
        write_shells(study.bids, prostate[:1, :1, :1, :4], PROSTATE[:4], name=f"sub-{label}_acq-{{}}")
    study.out.mkdir()
    (study.out / "dataset_description.json").write_text('{"DatasetType": "derivative", "GeneratedBy": "verdictmri"}')
    pids, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}

    def add_worker():
        print(file=parent.stdin, flush=True)
        pids.append(int(parent.stdout.readline()))

    with (
        cluster(study.folder, 0) as (address, (scheduler,)),
        subprocess.Popen([sys.executable, "-c", FATAL_SCAN, address], cwd=study.folder, **pipes) as parent,
    ):
        yield address, scheduler, add_worker
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def test_a_scan_that_kills_its_worker_fails_alone_in_ten_trials_of_ten(study, forking_cluster):
    address, _, add_worker = forking_cluster
    for _ in range(10):
        add_worker(), add_worker()
        summary = run("fit-nlls", study.bids, study.out, "--scheduler", address, status=65).partition("Scans: ")[2]
        assert summary.startswith("9 fitted, 0 skipped as finished, 1 failed.\nError: sub-fatal failed")


def test_a_late_worker_takes_its_share(study, forking_cluster):
    address, _, add_worker = forking_cluster
    shutil.rmtree(study.bids / "sub-fatal")
    for number in range(30):
        write_shells(study.bids, np.ones((1, 1, 1, 4)), PROSTATE[:4], name=f"sub-{number}_acq-{{}}")
    add_worker()
    (late := threading.Thread(target=lambda: (wait_until(lambda: list(study.out.glob("sub-*"))), add_worker()))).start()
    run("fit-nlls", study.bids, study.out, "--scheduler", address)
    late.join()
    shares = Counter(path.read_text() for path in study.out.glob("sub-*"))
    assert len(shares) == 2
    assert min(shares.values()) >= 10


@pytest.mark.filterwarnings("ignore")
def test_a_scheduler_that_dies_gives_its_exit_status(study, forking_cluster):
    address, scheduler, add_worker = forking_cluster
    add_worker()
    (killer := threading.Thread(target=lambda: (wait_until((study.out / "sub-a").exists), scheduler.kill()))).start()
    assert "was lost" in run("fit-nlls", study.bids, study.out, "--scheduler", address, status=69)
    killer.join()


def test_a_client_that_failed_does_not_block_the_next():
    """Garbage is collected just as the next client starts its thread, while Dask holds a lock."""
    code = """
import gc, threading
from contextlib import suppress
from verdictmri.workflows.fit.cluster import on_cluster
gc.disable()
start = threading.Thread.start
threading.Thread.start = lambda thread: (gc.collect(), start(thread))
for _ in range(3):
    with suppress(ConnectionError):
        next(on_cluster("x://y", None, []))
print("done")
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=40).stdout == "done\n"
