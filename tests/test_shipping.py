"""The BIDS-app form, and the descriptions that other tools read."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from bids import BIDSLayout
from datasets import assert_same, program, read_maps, run

import verdictmri

ROOT = Path(__file__).parent.parent


def succeeds(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "order", ["{} {} participant --participant_label 01", "--participant-label 01 {} {} participant"]
)
def test_the_bids_app_form(study, shells, clean, order):
    run(*order.format(study.bids, study.out).split(), "--n_cpus", 1)
    assert_same(read_maps(study.out), clean, 0)
    run(study.bids, study.out, "participant", "--method", "nlls", "--noise-model", "gaussian")
    run(study.bids, study.out, "group", "--method", "nlls")
    assert "nlls\t1\tresnet" in (study.out / "group/agreement.tsv").read_text()
    assert "option of the method nlls" in run(study.bids, study.out, "participant", "--solver", "scipy", status=65)


def test_the_version_is_the_same_everywhere():
    assert verdictmri.__version__ in run("--version")
    assert f"version: {verdictmri.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_generated_files_are_current():
    for name, make in runpy.run_path(ROOT / "scripts/describe_commands.py")["FILES"].items():
        assert (ROOT / name).read_text(encoding="utf-8") == make(), "run `make docs`"


def test_the_boutiques_descriptor_is_valid_and_its_command_runs(study, shells):
    assert "OK" in succeeds("bosh", "validate", ROOT / "boutiques.json")
    given = {"bids": str(study.bids), "out": str(study.out), "level": "participant", "method": "amico"}
    (path := study.folder / "given.json").write_text(json.dumps(given | {"fix": ["dic=1", "dee=1"], "spatial": True}))
    command = succeeds("bosh", "exec", "simulate", ROOT / "boutiques.json", "-i", path).split("\nverdictmri ")[1]
    assert "fitting verdict-prostate with amicospatial" in run(*shlex.split(command))


def test_the_dockerfile_passes_hadolint():
    assert succeeds("hadolint", ROOT / "Dockerfile") == ""


def test_phantoms_and_maps_are_valid_bids(study):
    run("simulate", study.bids, "--protocol", "prostate20", "--shape", 12, 12, 6, "--participants", 2)
    run("fit-dl", study.bids, study.out)
    run("group", study.bids, study.out, "--rois", study.bids / "derivatives/truth")
    for dataset in (study.bids, study.bids / "derivatives/truth", study.out):
        issues = json.loads(succeeds("bids-validator-deno", dataset, "--format", "json"))["issues"]["issues"]
        assert [issue for issue in issues if issue["severity"] == "error"] == []
    layout = BIDSLayout(study.bids, derivatives=study.out)
    assert len(layout.get(scope="verdictmri", subject="02", desc="resnet", suffix="dwimap", extension=".nii.gz")) == 13


def test_the_gpu_check_needs_only_torch_numpy_and_scipy():
    code = """
import sys
sys.modules.update(dict.fromkeys("safetensors threadpoolctl platformdirs loky rich click nibabel isal".split()))
from benchmarks import gpu
gpu.Recipe = lambda recipe=gpu.Recipe: recipe(steps=20)
gpu.AmicoFitter.chunk_size = lambda _: 1
gpu.COMPARED = 50
assert list(gpu.check("prostate20", gpu.choose_device())) == [True] * 2
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
