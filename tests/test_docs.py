"""The manual's commands and code run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import run, write_image, write_series, write_shells
from dicom_writer import Examination
from oracle import NECK, PROSTATE, measure, tissue_for

from verdictmri.networks.plans import quick_plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    return [
        shlex.split(line)[1:]
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("verdictmri ")
    ]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, study, prostate, request, monkeypatch):
    monkeypatch.chdir(study.folder)
    monkeypatch.setenv("VERDICTMRI_CACHE", "cache")
    for module in ("plans", "training"):
        monkeypatch.setattr(f"verdictmri.networks.{module}.plan_for", lambda *_: quick_plan(10, 64, 1e-3))
    monkeypatch.setattr("verdictmri.networks.training.sample_count", lambda *_: 2000)
    monkeypatch.setattr("verdictmri.networks.plans._FINE_TUNING_STEPS", 10)
    if page.name == "dicom.md":
        source = request.getfixturevalue("reference") / "scanner/ge"
        shutil.copytree(source / "In", "dicom")
        (study.bids / "sub-01/dwi").mkdir(parents=True)
        for path in (source / "Ref").iterdir():
            shutil.copyfile(path, study.bids / f"sub-01/dwi/sub-01_dwi{path.suffix}")
        study.adc()
    elif commands(page)[0][0] == "import":
        Examination(Path("dicom")).add_verdict(prostate)
        Path("timings.tsv").write_text("".join(blocks(page, "tsv")))
    else:
        for label in ("01", "02"):
            write_shells(study.bids, prostate, PROSTATE, name=f"sub-{label}_acq-{{}}")
            write_image(Path(f"rois/sub-{label}/sub-{label}_label-core_mask.nii"), np.ones((3, 3, 3)))
        (study.bids / "participants.tsv").write_text("participant_id\tgrade\nsub-01\t2\nsub-02\t4\n")
        write_series(Path("neck"), "sub-01", measure(NECK, tissue_for("ivim", (6, 6, 3))[1], 40), NECK)
        Path("mine.toml").write_text("".join(blocks(page, "toml")))
    if page.name == "group.md":
        run("fit-amico", "bids", "out")
    for command in commands(page):
        brief = ["--test-voxels", 200, "--repeats", 2] * (command[0] == "benchmark")
        assert "Traceback" not in run(*command, *brief)


def test_the_python_example_prints_what_it_says(capsys):
    (code,) = blocks(ROOT / "docs/python.md", "python")
    exec(code, {})
    assert f"# {capsys.readouterr().out}" in code


def test_the_tutorial_makes_its_plot_and_finds_the_exchange(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(*commands(ROOT / "docs/tutorial.md")[0])
    code, names = "\n".join(blocks(ROOT / "docs/tutorial.md", "python")), {}
    exec(code, names)
    assert f"# {capsys.readouterr().out}" in code
    measured, _, joint = (line.get_ydata() for line in names["axes"].lines)
    np.testing.assert_allclose(joint, measured, atol=0.005)
    assert (tmp_path / "signals.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
