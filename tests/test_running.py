"""Reruns, interruptions, other jobs, and unfriendly machines."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from datasets import Study, assert_mentions, assert_same, contents, read_maps, run, write_shells
from oracle import PROSTATE

from verdictmri.networks.recipe import Recipe
from verdictmri.runtime import allotted_cores

# Runs the command line, and is killed without warning at its Nth change to the file system.
KILLED_AT = """
import itertools, os, signal, sys
from verdictmri.__main__ import run
import verdictmri.api, verdictmri.cli.main, verdictmri.workflows.fit.dataset, verdictmri.preprocess.registration
import charset_normalizer

def hook(event, arguments, changes=itertools.count()):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(changes) == last:
        os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    last, *arguments = line.rstrip().split("\\t")
    if not (child := os.fork()):
        last = int(last)
        sys.addaudithook(hook)
        sys.argv[1:] = arguments
        run()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


BRIEF_TRAINING = """
from verdictmri.__main__ import run
from verdictmri.fitting.options import FitOptions
from verdictmri.networks.recipe import Recipe
FitOptions.recipe = Recipe(steps=400)
run()
"""


def start(*arguments, **environment):
    command = [sys.executable, "-c", BRIEF_TRAINING, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    return messages


def test_finished_work_is_skipped(study, shells):
    run("fit-dl", study.bids, study.out)
    times = {path: path.stat().st_mtime_ns for path in study.out.rglob("sub-01_*")}
    shells[500].with_suffix(".nii.gz").touch()
    assert "0 fitted, 1 skipped" in run("fit-dl", study.bids, study.out, "--nprocs", 1)
    assert times == {path: path.stat().st_mtime_ns for path in times}


@pytest.mark.parametrize("change", ["option", "image", "timing"])
def test_other_results_are_replaced_only_with_overwrite(study, shells, prostate, change):
    run("fit-nlls", study.bids, study.out)
    before, options = contents(study.out), ["--noise-model", "gaussian"] * (change == "option")
    write_shells(
        study.bids, prostate[::-1] if change == "image" else prostate, PROSTATE + (change == "timing") * np.eye(7)[5]
    )
    assert "--overwrite" in run("fit-nlls", study.bids, study.out, *options, status=65)
    assert contents(study.out) == before
    run("fit-nlls", study.bids, study.out, *options, "--overwrite")
    run("fit-nlls", study.bids, study.folder / "fresh", *options)
    assert contents(study.out) == contents(study.folder / "fresh") != before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("options", [[], ["--overwrite"]], ids=["first run", "overwriting"])
def test_a_killed_run_is_completed_by_the_next(study, shells, clean, options):
    run("fit-dl", study.bids, study.out)
    expected, statuses = contents(study.out), []
    killer = subprocess.Popen(
        [sys.executable, "-c", KILLED_AT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    with killer:
        for point in np.arange(0, 80, 8) + np.random.default_rng(len(options)).integers(8, size=10):
            out = study.folder / f"killed{point}"
            if options:
                run("fit-dl", study.bids, out, "--sigma", 30)
            old = contents(out)
            print(point, "fit-dl", study.bids, out, "--device=cpu", *options, sep="\t", file=killer.stdin, flush=True)
            statuses.append(int(killer.stdout.readline()))
            left = {path: content for path, content in contents(out).items() if path.parts[0] != ".verdictmri"}
            assert left.items() <= expected.items() or left.items() <= old.items()
            run("fit-dl", study.bids, out, *options)
            assert contents(out) == expected
    assert statuses.count(-signal.SIGKILL) >= 6


def test_a_full_disk_loses_nothing(study, shells, monkeypatch):
    run("fit-nlls", study.bids, study.out)
    before, save = contents(study.out), nib.Nifti1Image.to_stream

    def save_until_full(image, stream):
        if hasattr(stream, "fileobj") and "radius" in stream.fileobj.name:
            stream.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(image, stream)

    monkeypatch.setattr(nib.Nifti1Image, "to_stream", save_until_full)
    assert "No space left" in run("fit-nlls", study.bids, study.out, "--sigma", 9, "--overwrite", status=74)
    assert contents(study.out) == before


def test_two_jobs_share_an_output_folder_and_train_one_network(study, shells):
    cache = study.folder / "cache"
    jobs = [start("fit-dl", study.bids, study.out, VERDICTMRI_CACHE=str(cache)) for _ in range(2)]
    assert "".join(map(finish, jobs)).count("training one") == 1
    assert len(list(cache.glob("*.safetensors"))) == 1
    assert not list(cache.glob(".*.checkpoint"))
    maps = read_maps(study.out)
    assert_same(maps, study.fit("--weights", *cache.glob("*.safetensors")), 0)


def test_read_only_input_no_home_and_awkward_paths(tmp_path, prostate, monkeypatch):
    study = Study(tmp_path / "étude n° 1 [pilot] (sub-x)")
    write_shells(study.bids, prostate, PROSTATE)
    for path in study.bids.rglob("*"):
        path.chmod(0o555)
    before = contents(study.bids)
    # Below a file, which even root cannot write to.
    (home := tmp_path / "home").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(home / "nobody"))
    monkeypatch.delenv("VERDICTMRI_CACHE")
    monkeypatch.setattr("socket.socket", None)
    monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", Recipe(steps=50))
    assert np.isfinite(study.fit(report=True)["fic"]).all()
    assert len(list(study.out.rglob("*.safetensors"))) == 1
    assert contents(study.bids) == before


def test_only_allotted_cores_are_used(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert allotted_cores() <= 4
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert allotted_cores() == 1


def test_only_the_chosen_participant_is_indexed(study, shells, monkeypatch):
    for number in range(2, 200):
        (study.bids / f"sub-01{number}/dwi").mkdir(parents=True)
    listed = []
    for name, real in (("scandir", os.scandir), ("listdir", os.listdir)):
        monkeypatch.setattr(os, name, lambda path=".", real=real: listed.append(str(path)) or real(path))
    run("inspect", study.bids, "--participant-label", "01")
    assert {Path(path).name for path in listed if "sub-" in path} == {"sub-01", "dwi"}
    assert len([path for path in set(listed) if "sub-" in path]) == 2


def test_a_foreign_dataset_is_not_written_into(study, shells):
    before = contents(study.bids)
    assert_mentions(run("fit-nlls", study.bids, study.bids, status=65), "is the input dataset")
    write_shells(study.out, np.ones((2, 2, 2, 20)), PROSTATE)
    assert_mentions(run("fit-nlls", study.bids, study.out, status=65), "not verdictmri's output")
    assert contents(study.bids) == before


def test_the_program_leaves_with_its_status_once_threads_and_exit_handlers_are_done():
    script = """
import atexit, click, threading
from verdictmri.__main__ import run
from verdictmri.cli.main import main

@main.command(cls=click.Command)
def late():
    atexit.register(print, "handler", end="")
    threading.Timer(0.2, print, ["thread"]).start()
    raise SystemExit(3)

run()
"""
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", script, "late"], env=buffered, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "thread\nhandler", "")
