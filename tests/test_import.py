"""From a scanner's folder to a dataset, with no file touched by hand."""

import gzip
import json
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pydicom
import pytest
from datasets import Study, assert_mentions, contents, edit_sidecar, program, read_maps, run
from dicom_writer import IDENTIFIERS, Examination
from matplotlib import colormaps
from oracle import BRAIN, PROSTATE, measure, random_tissue
from test_dicom import faults

TISSUE = random_tissue((14, 12, 5))
DTI = BRAIN[BRAIN[:, 6] == 78][4:23] * [1, 1, 1, 1, 1, 1, 0] + [0, 0, 0, 0, 0, 0, 84]


def assert_valid(bids):
    printed = subprocess.run([program("bids-validator-deno"), bids, "--format", "json"], capture_output=True).stdout
    assert [issue for issue in json.loads(printed)["issues"]["issues"] if issue["severity"] == "error"] == []


def series_names(folder):
    return sorted(path.name.removesuffix(".nii.gz").split("_", 1)[1] for path in folder.rglob("*.nii.gz"))


@pytest.fixture(scope="module")
def visit(tmp_path_factory, prostate):
    examination = Examination(tmp_path_factory.mktemp("Zzyzx_Quillon"))
    examination.add("t2_tse_tra", np.kron(prostate[..., :1], np.ones((2, 2, 1, 1))), None, "ORIGINAL/PRIMARY/M", 1.0)
    examination.add("t1_tse", prostate[..., :1], None, "ORIGINAL/PRIMARY/M", EchoTime=10, RepetitionTime=600)
    examination.add("DTI", 1000 * np.exp(-DTI[:, 0] / 1000) + prostate[..., :1] / 10, DTI)
    return examination.add_verdict(prostate).folder


@pytest.fixture(scope="module")
def imported(tmp_path_factory, visit):
    study = Study(tmp_path_factory.mktemp("imported"))
    study.printed = run("import", visit, study.bids, "--participant-label", "07", "--protocol", "prostate20")
    study.maps = study.fit(report=True)
    return study


def test_a_verdict_examination_gives_the_maps_of_its_signals(imported, clean):
    shells = [f"acq-b{b}_dwi" for b in (1500, 2000, 3000, 500, 90)]
    assert series_names(imported.bids) == ["T2w", *shells, "acq-other1b711_dwi"]
    assert_mentions(
        imported.printed, "'VERDICT b90 Zzyzx' as sub-07_acq-b90_dwi", "Left series 6 'ADC", "Left series 2"
    )
    np.testing.assert_allclose(imported.maps["fic"][:, ::-1], clean["fic"], atol=0.02)
    assert "sub-07_T2w.nii.gz" in next(imported.out.glob("*.html")).read_text(encoding="utf-8")
    assert_valid(imported.bids)


def test_nothing_names_the_patient(imported, visit):
    run("export-dicom", imported.out, imported.folder / "pacs", "--source", visit)
    run("group", imported.bids, imported.out)
    words = {word for value in IDENTIFIERS.values() for word in value.replace("^", " ").split()} - {"prostate"}
    words |= {"2026-09-17", "1957-03-14", "14:25:37", "1.2.826.0.1", visit.parent.name}
    for path, content in (contents(imported.bids) | contents(imported.out)).items():
        content = str(path).encode() + (gzip.decompress(content) if path.suffix == ".gz" else content)
        assert [word for word in words if word.encode() in content] == [], path


def test_it_can_be_run_again_and_remembers_the_protocol(study, imported, visit, prostate):
    shutil.copytree(imported.bids, study.bids)
    (study.bids / "participants.tsv").write_text("participant_id\tgrade\nsub-07\t3\n")
    edit_sidecar(study.bids / "sub-07/dwi/sub-07_acq-b90_dwi", Comment="checked")
    run("import", visit, study.bids, "--participant-label", "07")
    before = contents(study.bids)
    assert "was already" in run("import", visit, study.bids, "--participant-label", "sub-07")
    assert contents(study.bids) == before
    assert b"checked" in (study.bids / "sub-07/dwi/sub-07_acq-b90_dwi.json").read_bytes()

    later = Examination(study.folder / "later").add_verdict(measure(PROSTATE, TISSUE, snr=80, seed=1)).folder
    assert "--session-label" in run("import", later, study.bids, "--participant-label", "07", status=65)
    assert contents(study.bids) == before
    run("import", later, study.bids, "--participant-label", "07", "--session-label", "2")
    run("import", later, study.bids, "--participant-label", "08")
    assert (study.bids / "participants.tsv").read_text() == "participant_id\tgrade\nsub-07\t3\nsub-08\tn/a\n"
    assert "3 fitted" in run("fit-amico", study.bids, study.out, "--no-report")
    assert_valid(study.bids)


def test_timings_can_be_added_afterwards(study, visit, imported):
    assert "--protocol" in run("import", visit, study.bids, "--participant-label", "07")
    run("import", visit, study.bids, "--participant-label", "07", "--protocol", "prostate20")
    assert series_names(study.bids) == series_names(imported.bids)
    np.testing.assert_array_equal(study.fit()["fic"], imported.maps["fic"])


def test_a_folder_from_dcm2niix_gives_the_same_dataset(study, visit, imported):
    (converted := study.folder / "converted").mkdir()
    subprocess.run(
        [program("dcm2niix"), "-ba", "n", "-z", "y", "-o", converted, visit], check=True, capture_output=True
    )
    run("import", converted, study.bids, "--participant-label", "07", "--protocol", "prostate20")
    assert contents(study.bids) == contents(imported.bids)
    edit_sidecar(next(converted.glob("*.bval")), PatientID="other")
    assert "several patients" in run("import", converted, study.bids, "--participant-label", "08", status=65)


def test_repeats_become_runs_and_a_rescanned_series_replaces_the_first(study, prostate):
    examination = Examination(study.folder / "source").add_verdict(prostate)
    examination.add("VERDICT b90 again", prostate[..., :4] + 1, PROSTATE[:4])
    options = ("--participant-label", "01", "--protocol", "prostate20")
    assert "scanned again as series 16" in run("import", examination.folder, study.bids, *options)
    assert len(series_names(study.bids)) == 5
    run("import", examination.add_verdict(prostate + 2).folder, study.bids, *options, "--overwrite")
    assert series_names(study.bids)[:2] == ["acq-b1500_run-1_dwi", "acq-b1500_run-2_dwi"]
    assert "2 fitted" in run("fit-amico", study.bids, study.out, "--no-report")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda folder, data: Examination(folder / "b", PatientID="other").add("DWI", data, PROSTATE[:4]),
            ["several patients"],
        ),
        (lambda folder, data: Examination(folder / "b").add("DWI", data, PROSTATE[:4]), ["several examinations"]),
        (lambda folder, _: shutil.rmtree(folder / "004"), ["b = 2000", "the data have 0"]),
    ],
)
def test_a_source_that_is_not_one_whole_visit_is_refused(study, prostate, spoil, words):
    spoil(source := Examination(study.folder / "source").add_verdict(prostate).folder, prostate[..., :4])
    shutil.rmtree(source / "005")
    assert_mentions(
        run("import", source, study.bids, "--participant-label", "1", "--protocol", "prostate20", status=65), *words
    )
    assert not study.bids.exists()


def test_measured_folders_go_to_maps_and_back(study, reference):
    folders = {"ge": "ge/In", "siemens": "siemens_dicom", "philips": "philips_enhanced", "converted": "siemens"}
    for label, name in folders.items():
        run("import", reference / "scanner" / name, study.bids, "--participant-label", label)
        assert len(series_names(study.bids / f"sub-{label}")) == 1
    assert_valid(study.bids)
    assert "4 fitted" in run("fit-nlls", study.bids, study.out, "--signal-model", "adc")
    for label in ("ge", "siemens", "philips"):
        source = reference / "scanner" / folders[label]
        run("export-dicom", study.out, study.folder / label, "--source", source, "--participant-label", label)
        assert list((study.folder / label).rglob("*.dcm"))
    ours, scanners = read_maps(study.out / "sub-converted"), nib.load(reference / "scanner/siemens/11_DWI_dir80_PA.nii")
    head = (scanners.get_fdata() > 300) & (ours["mask"] > 0)
    assert np.nanmedian(1000 * ours["adc"][head] / scanners.get_fdata()[head]) == pytest.approx(1, abs=0.01)


def test_maps_that_are_not_determined_are_exported_only_by_name(imported, visit, study):
    run("fit-amico", imported.bids, study.out, "--b-range", "400:3000", "--no-report")
    assert "Left out fvasc" in run("export-dicom", study.out, study.folder / "pacs", "--source", visit)
    assert not list(study.folder.glob("pacs/*param-fvasc*"))
    run("export-dicom", study.out, study.folder / "pacs", "--source", visit, "--param", "fvasc")
    assert list(study.folder.glob("pacs/*param-fvasc*"))


def test_the_overlay_has_the_maps_colours_in_the_maps_place(imported, visit, tmp_path):
    run("export-dicom", imported.out, tmp_path / "pacs", "--source", visit, "--param", "overlay")
    paths = sorted(tmp_path.rglob("*.dcm"))
    assert len(paths) == 5
    assert faults(paths[2]) == []
    image, fic = pydicom.dcmread(paths[2]), nib.load(*imported.out.rglob("*param-fic_*gz"))
    along, down = np.reshape(image.ImageOrientationPatient, (2, 3)) * np.array(image.PixelSpacing, float)[::-1, None]
    ramp = colormaps["viridis"](np.linspace(0, 1, 256))[:, :3] * 255 * 0.7
    for row, column in [(20, 25), (150, 400), (300, 110), (420, 490)]:
        ras = (image.ImagePositionPatient + row * down + column * along) * [-1, -1, 1]
        voxel = nib.affines.apply_affine(np.linalg.inv(fic.affine), ras).round().astype(int)
        # The anatomy adds the same to red, green and blue.
        shown = (image.pixel_array[row, column] - ramp).std(axis=1).argmin() / 255
        assert shown == pytest.approx(fic.get_fdata()[tuple(voxel)], abs=0.02)
    assert image.pixel_array[-32, 31, 1] < 60 < 180 < image.pixel_array[-32, -32, 1]  # the scale
