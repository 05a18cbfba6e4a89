"""Results match their inputs, or are not used."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import assert_mentions, contents, edit_sidecar, read_table, run, write_series, write_shells
from oracle import NECK, PROSTATE, measure, tissue_for

FAST = ["--no-report", "--no-motion-correction"]


def fit(study, *options, status=0):
    return run("fit-amico", study.bids, study.out, *FAST, *options, status=status)


def scans_in_group(study):
    study.messages = run("group", study.bids, study.out)
    return {(row["scan"], row["variant"]) for row in read_table(study.out / "group/roi_stats.tsv")}


@pytest.fixture
def pair(study, prostate):
    stems = [write_shells(study.bids, prostate, PROSTATE, name=f"sub-0{n}_acq-{{}}_run-1") for n in (1, 2)]
    fit(study)
    return stems[1]


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
def test_a_rescan_renames_a_scan_and_it_counts_once(study, pair, prostate, overwrite):
    write_shells(study.bids, prostate[::-1], PROSTATE, name="sub-02_acq-{}_run-2")
    fit(study, *overwrite)
    assert scans_in_group(study) == {("sub-01", 1), ("sub-02_run-1", 1), ("sub-02_run-2", 1)}
    assert bool(list(study.out.rglob("sub-02_model*.*[zn]"))) == ("is left out" in study.messages) == (not overwrite)


def test_a_participant_who_was_removed_is_left_out(study, pair):
    shutil.rmtree(study.bids / "sub-02")
    assert scans_in_group(study) == {("sub-01", 1)}
    assert "sub-02 (verdictprostate, amico) is left out" in (study.out / "group/group.html").read_text()


@pytest.mark.parametrize("change", ["image", "timing", "series added", "series removed"])
def test_maps_of_a_scan_that_changed_are_refused(study, pair, prostate, change):
    if change == "timing":
        edit_sidecar(pair[500], BigDelta=0.033)
    elif change == "series removed":
        for path in pair[500].parent.glob("*b500*"):
            path.unlink()
    else:
        acq = "b500" if change == "image" else "b500again"
        write_series(study.bids, f"sub-02_acq-{acq}_run-1", prostate[::-1, ..., 4:8], PROSTATE[4:8])
    assert_mentions(run("group", study.bids, study.out, status=65), "sub-02", "acq-b500", "--overwrite")
    fit(study, "--overwrite")
    assert len(scans_in_group(study)) == 2


def test_other_metadata_may_change(study, pair):
    edit_sidecar(pair[500], InstitutionName="elsewhere")
    assert len(scans_in_group(study)) == 2
    assert "Notice" not in study.messages


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-40]), Path.unlink])
def test_a_damaged_or_missing_map_is_detected(study, pair, damage):
    before = contents(study.out)
    damage(path := next(study.out.glob("sub-02/dwi/*param-radius*.gz")))
    assert "radius" in run("group", study.bids, study.out, status=65)
    if path.exists():
        assert_mentions(fit(study, status=65), path.name, "damaged", "--overwrite")
    fit(study, *["--overwrite"] * path.exists())
    assert contents(study.out) == before


def test_results_of_an_earlier_revision_stay_and_are_not_pooled(study, pair):
    for path in study.out.glob("sub-02/dwi/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"Revision": 1}))
    before = contents(study.out)
    assert "earlier revision" in fit(study)
    assert contents(study.out) == before
    assert scans_in_group(study) == {("sub-01", 1), ("sub-02", 2)}
    assert "differs in: revision" in study.messages


def test_protocols_that_differ_only_at_low_b_are_not_pooled(study):
    for label, table in (("01", NECK), ("02", NECK[NECK[:, 0] != 2])):
        write_series(study.bids, f"sub-{label}", measure(table, tissue_for("ivim", (4, 4, 3))[1], 60), table)
    run("fit-nlls", study.bids, study.out, "--signal-model", "ivim", *FAST)
    assert scans_in_group(study) == {("sub-01", 1), ("sub-02", 2)}


def test_nothing_of_a_replaced_result_stays(study, prostate):
    write_shells(study.bids, prostate[:4, :4], PROSTATE)
    for out, steps in ((study.out, [[], ["--fix", "fvasc=0"]]), (study.folder / "fresh", [["--fix", "fvasc=0"]])):
        for options in steps:
            run("fit-bayes", study.bids, out, "--overwrite", *FAST, *options)
    assert contents(study.out) == contents(study.folder / "fresh")


def test_priors_from_data_that_changed_are_learned_again(study):
    for scale, out in ((1, study.out), (0.5, study.out), (0.5, study.folder / "fresh")):
        truth = tissue_for("ivim", (6, 6, 3))[1]
        write_series(study.bids, "sub-01", measure(NECK, truth | {"dt": truth["dt"] * scale}, 40), NECK)
        run("fit-bayes", study.bids, out, "--signal-model", "ivim", "--overwrite", *FAST)
    assert contents(study.out) == contents(study.folder / "fresh")


@pytest.mark.parametrize("across_file_systems", [False, True])
def test_an_overwrite_that_fails_leaves_the_old_result_whole(study, shells, monkeypatch, across_file_systems):
    fit(study)
    before, rename, failing = contents(study.out), os.replace, True

    def replace(source, target):
        if across_file_systems and Path(source).parent != Path(target).parent and "dwi" in f"{source}{target}":
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        if failing and "radius" in Path(target).name and not any(str(p).endswith(".old") for p in (source, target)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    fit(study, "--sigma", 9, "--overwrite", status=74)
    assert contents(study.out) == before
    failing = False
    fit(study, "--sigma", 9, "--overwrite")
    assert contents(study.out).keys() == before.keys()
    assert contents(study.out) != before


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can act as other users")
def test_two_users_share_an_output_folder_and_a_cache(prostate, monkeypatch):
    from tempfile import TemporaryDirectory

    from verdictmri.networks.recipe import Recipe

    with TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        write_shells(folder / "bids", prostate, PROSTATE)
        # The first run, as root, imports what the others may not be allowed to read.
        for seed, (user, out) in enumerate([(0, "warm"), (1001, "out"), (1002, "out")]):
            for shared in (folder / out, folder / f"{out}cache"):
                shared.mkdir(exist_ok=True)
                shared.chmod(0o777)
            monkeypatch.setenv("VERDICTMRI_CACHE", str(folder / f"{out}cache"))
            monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", Recipe(steps=20, seed=seed))
            os.seteuid(user)
            try:
                run("fit-dl", folder / "bids", folder / out, "--overwrite", *FAST)
            finally:
                os.seteuid(0)
        assert {path.stat().st_uid for path in folder.glob("outcache/*.safetensors")} == {1001, 1002}
        assert {path.stat().st_uid for path in folder.glob("out/sub-01/dwi/*")} == {1002}


@pytest.mark.parametrize("place", [0.02, 0.5, 0.99])
def test_damaged_weights_are_detected(study, shells, place):
    run("train", path := study.folder / "net.safetensors", "--bids", study.bids, "--steps", 5)
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[int(place * len(content)) // 4 * 4] ^= 1
    path.write_bytes(content.tobytes())
    assert "cannot be used as weights" in run("fit-dl", study.bids, study.out, "--weights", path, status=65)


def test_derivatives_of_format_1_give_their_tables_and_count_as_finished(study):
    """The files in `stored` are never made again: they stand for what users have kept."""
    stored = Path(__file__).parent / "stored"
    shutil.unpack_archive(stored / "format1_derivatives.zip", study.folder)

    def tables():
        return {path.name: read_table(path) for path in study.out.glob("group/*.tsv")}

    then, maps = tables(), contents(study.out / "sub-01")
    run("group", study.bids, study.out, "--by", "grade")
    assert len(then) > 2
    for name, rows in then.items():
        now = [{column: row[column] for column in rows[0]} for row in tables()[name]]
        assert sorted(now, key=str) == sorted(rows, key=str)
    weights = ["--weights", stored / "format1_prostate20.safetensors"]
    for command, *options in (["fit-dl", *weights], ["fit-nlls", "--fix", "fvasc=0.1", "--fix", "dic=1.5"]):
        assert "4 skipped" in run(command, study.bids, study.out, *options)
    assert contents(study.out / "sub-01") == maps
