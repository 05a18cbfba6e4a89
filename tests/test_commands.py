"""What the commands take, print and write."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from datasets import AFFINE, assert_mentions, contents, edit_sidecar, read_maps, read_sidecar, run, write_shells
from oracle import PROSTATE

SMALL = ["--shape", 20, 20, 10, "--voxel-size", 4, 4, 4]


def test_files_are_named_and_described_as_documented(study, prostate):
    write_shells(study.bids, prostate, PROSTATE, name="sub-01_ses-1_acq-{}")
    assert "verdict-prostate" in run("fit-dl", study.bids, study.out, "--model", "resnet")
    stem = "sub-01/ses-1/dwi/sub-01_ses-1_model-verdictprostate"
    params = "fic fee fvasc radius cellularity chi2 bic sigma unexplained ficsd feesd fvascsd radiussd"
    stems = [f"{stem}_param-{param}_desc-resnet_dwimap" for param in params.split()]
    expected = {f"{name}{end}" for name in [*stems, f"{stem}_desc-resnet_mask"] for end in (".nii.gz", ".json")}
    written = {path.as_posix() for path in contents(study.out) if path.parts[0] != "networks"}
    others = {"dataset_description.json", f"{stem}_desc-resnet_motion.tsv", f"{Path(stem).name}_desc-resnet.html"}
    assert written == expected | others | {".bidsignore"}
    image, sidecar = nib.load(study.out / f"{stems[3]}.nii.gz"), read_sidecar(study.out, "radius")
    assert image.get_data_dtype() == np.float32
    np.testing.assert_array_equal(image.affine, AFFINE)
    assert sidecar["Units"] == "µm"
    assert sidecar["Model"]["Constants"] == {"dic": 2, "dee": 2, "dvasc": 8}
    assert sidecar["Model"]["Bounds"]["radius"] == [0.01, 15.1]
    assert sidecar["Sources"][0] == "bids:raw:sub-01/ses-1/dwi/sub-01_ses-1_acq-b90_dwi.nii.gz"
    description = json.loads((study.out / "dataset_description.json").read_text())
    assert (description["DatasetType"], description["DatasetLinks"]) == ("derivative", {"raw": "../bids"})


def test_the_scipy_solver_has_files_of_its_own(study, prostate):
    write_shells(study.bids, prostate[:3, :3, :3], PROSTATE)
    for solver in ("batched", "scipy"):
        run("fit-nlls", study.bids, study.out, "--solver", solver)
    batched, scipy = (read_maps(study.out, f"*desc-{desc}_*") for desc in ("nlls", "nllsscipy"))
    assert np.median(np.abs(batched["fic"] - scipy["fic"])) < 0.002


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--participant-label 01 sub-03", ["01/ses-a", "01/ses-b", "03/ses-a", "03/ses-b"]),
        ("--participant_label 02 --participant_label 03 --session-label ses-b", ["02/ses-b", "03/ses-b"]),
        ("--session_label=a", ["01/ses-a", "02/ses-a", "03/ses-a"]),
    ],
)
def test_participants_and_sessions_are_chosen(study, prostate, options, expected):
    for name in (f"sub-0{participant}_ses-{session}" for participant in "123" for session in "ab"):
        write_shells(study.bids, prostate[:3, :3, :3, :4], PROSTATE[:4], name=name + "_acq-{}")
    run("fit-nlls", study.bids, study.out, *options.split(), "--signal-model", "adc")
    assert sorted(path.relative_to(study.out).as_posix()[4:] for path in study.out.glob("sub-*/ses-*")) == expected


@pytest.mark.parametrize(
    ("options", "cause"), [("--participant-label 7", "no participant '7'"), ("--session-label x", "in session x")]
)
def test_a_choice_of_nothing_is_refused(study, shells, options, cause):
    assert cause in study.refusal(*options.split())


def test_usage_errors_exit_with_2(study, shells):
    assert "magic" in run("fit-dl", study.bids, study.out, "--model", "magic", status=2)
    assert "--protocol or --bids" in run("train", study.folder / "net.safetensors", status=2)


@pytest.mark.parametrize("twice", ["group --by a --by b", "fit-nlls --solver scipy --solver=batched"])
def test_an_option_given_twice_is_refused(study, shells, twice):
    command, *options = twice.split()
    assert f"{options[0]} is given more than once" in run(command, study.bids, study.folder, *options, status=2)


def test_inspect_shows_series_shells_and_models(study, shells):
    shown = run("inspect", study.bids)
    assert_mentions(shown, "sub-01_acq-b90_dwi.nii.gz", "BigDelta in sub-01_acq-b500_dwi.json")
    assert (
        "Signal models supported: verdict-prostate (chosen), verdict-prostate-dee, impulsed, joint, sandi, ivim, adc"
        in shown
    )
    snr = re.search(r"2000 +14.4 +34.3 +71 +3 +3 +(\d+)", shown)[1]
    assert int(snr) == pytest.approx(80 * np.exp(-21 / 100), rel=0.1)


def test_inspect_shows_all_problems_at_once(study, shells):
    edit_sidecar(shells[90], EchoTime=0.01)
    shells[500].with_suffix(".bval").write_text("0 500")
    shells[1500].with_suffix(".json").write_text("{")
    assert_mentions(run("inspect", study.bids, status=65), "b90_dwi.json", "b500_dwi.bval", "b1500_dwi.json")


def test_help_does_not_import_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "verdictmri", "-h"], capture_output=True, text=True
    )
    assert "fit-dl" in shown.stdout
    assert "torch" not in shown.stderr


@pytest.mark.parametrize("preset", ["prostate20", "brain153"])
def test_a_noise_free_phantom_gives_its_truth_back(study, preset):
    run("simulate", study.bids, "--protocol", preset, "--snr", "inf", *SMALL)
    truth, maps = read_maps(study.bids / "derivatives"), study.fit(command="fit-nlls")
    np.testing.assert_array_equal(maps["mask"], truth["mask"])
    worst = np.max([np.abs(maps[name] - truth[name]) for name in ("fic", "fee", "fvasc")], axis=0)
    assert np.mean(worst[truth["mask"] > 0] < 0.01) >= 0.99


def test_simulation_is_seeded_and_replaces_nothing(tmp_path):
    for name in ("first", "second"):
        run("simulate", tmp_path / name, "--protocol", "prostate20", *SMALL)
    assert "not empty" in run(
        "simulate", tmp_path / "first", "--protocol", "prostate20", *SMALL, "--seed", 1, status=65
    )
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_the_demo_finds_the_tumour(tmp_path):
    shown = run("demo", tmp_path)
    true, fitted = map(float, re.search(r"^tumour +(\S+) +(\S+)", shown, re.MULTILINE).groups())
    assert fitted == pytest.approx(true, abs=0.1)
    assert Path(re.search("Open (.*) in", shown)[1]).is_file()


def test_inspect_for_adc_does_not_import_torch(study, shells):
    command = [sys.executable, "-X", "importtime", "-m", "verdictmri", "inspect", study.bids, "--signal-model", "adc"]
    assert "torch" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
