"""Export, checked by converting back with dcm2niix and by dciodvfy."""

import gzip
import shutil
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from datasets import Study, contents, program, run, write_image

pytestmark = pytest.mark.filterwarnings("ignore:The value length", "ignore:Invalid value for VR")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, reference):
    study = Study(tmp_path_factory.mktemp("ge"))
    (folder := study.bids / "sub-01/dwi").mkdir(parents=True)
    for path in (reference / "scanner/ge/Ref").iterdir():
        shutil.copyfile(path, folder / f"sub-01_dwi{path.suffix}")
    study.adc()
    return study.out


@pytest.fixture
def source(tmp_path, reference):
    return shutil.copytree(reference / "scanner/ge/In", tmp_path / "source", copy_function=shutil.copyfile)


def converted(folder):
    subprocess.run(
        [program("dcm2niix"), "-f", folder.name, "-o", folder.parent, folder], check=True, capture_output=True
    )
    return nib.as_closest_canonical(nib.load(folder.with_suffix(".nii")))


def edit(paths, **fields):
    for path in paths:
        image = pydicom.dcmread(path)
        image.update(fields)
        image.save_as(path)


def test_a_map_comes_back_from_dicom_unchanged(fitted, source, tmp_path):
    before, dest = contents(fitted), tmp_path / "dicom"
    edit(source.rglob("i*"), PatientName="Müller^<b>")
    run("export-dicom", fitted, dest, "--source", source, "--participant-label", "01", "--parametric-map")
    assert contents(fitted) == before
    paths, original = sorted(dest.rglob("*.dcm")), pydicom.dcmread(next(source.rglob("i*")))
    *images, parametric = map(pydicom.dcmread, paths)
    for path, image in zip(paths, [*images, parametric], strict=True):
        for kept in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
            assert image.get(kept) == original.get(kept)
        assert image.SeriesInstanceUID != original.SeriesInstanceUID
        assert "um2/ms" in image.SeriesDescription
        checked = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
        assert [line for line in checked.splitlines() if line.startswith("Error")] == []
    assert len({image.SOPInstanceUID for image in [*images, parametric, original]}) == 4

    paths[-1].unlink()
    ours, back = nib.as_closest_canonical(nib.load(*fitted.rglob("*param-adc*gz"))), converted(dest)
    np.testing.assert_allclose(back.affine, ours.affine, atol=0.01)
    step, known = float(images[0].RescaleSlope), np.isfinite(ours.get_fdata())
    assert step <= 0.001
    np.testing.assert_allclose(back.get_fdata()[known], ours.get_fdata()[known], atol=step / 1.9)
    stored = np.stack([image.pixel_array for image in images])
    assert (stored == -32768).sum() == (~known).sum()
    for frame, values in zip(parametric.PerFrameFunctionalGroupsSequence, parametric.pixel_array, strict=True):
        place = frame.PlanePositionSequence[0].ImagePositionPatient
        (same,) = (image.pixel_array for image in images if np.allclose(image.ImagePositionPatient, place))
        np.testing.assert_allclose(np.where(same == -32768, np.nan, same * step), values, atol=step)
    assert "--overwrite" in run("export-dicom", fitted, dest, "--source", source, status=65)


@pytest.mark.parametrize("name", ["siemens_dwi_1000", "philips_mprage"], ids=["mosaic", "multi-frame"])
def test_sources_with_many_slices_in_a_file(study, name):
    """The files come with nibabel."""
    (source := study.folder / "source").mkdir()
    packed = Path(nib.__file__).parent / f"nicom/tests/data/{name}.dcm.gz"
    (source / "image.dcm").write_bytes(gzip.decompress(packed.read_bytes()))
    image = converted(source)
    values = np.indices(image.shape[:3]).T @ [0.001, 0.002, 0.005]
    path = study.out / "sub-01/dwi/sub-01_model-adc_param-adc_desc-nlls_dwimap.nii.gz"
    write_image(path, values.T, image.affine)
    run("export-dicom", study.out, study.folder / "dicom", "--source", source, "--parametric-map")
    next(study.folder.rglob("parametric.dcm")).unlink()
    back = converted(study.folder / "dicom")
    np.testing.assert_allclose(back.affine, image.affine, atol=0.02)
    np.testing.assert_allclose(back.get_fdata(), values.T, atol=1e-4)


def test_the_storage_order_of_the_maps_makes_no_difference(fitted, source, tmp_path):
    turned = shutil.copytree(fitted, tmp_path / "turned")
    for path in turned.rglob("*.nii.gz"):
        image = nib.load(path).as_reoriented([[2, -1], [0, -1], [1, 1]])
        write_image(path, image.get_fdata(), image.affine)
    pixels = []
    for out in (fitted, turned):
        run("export-dicom", out, tmp_path / "dicom", "--source", source, "--overwrite")
        pixels.append([pydicom.dcmread(path).PixelData for path in sorted(tmp_path.glob("dicom/*/*.dcm"))])
    assert pixels[0] == pixels[1] != []


@pytest.mark.parametrize(
    ("count", "fields", "cause"),
    [
        (14, {"PixelSpacing": [1.1, 1.1]}, "no series has the geometry"),
        (14, {"ImagePositionPatient": [-178.55, -0.61, -20.59]}, "no series has the geometry"),
        (14, {"ImagePositionPatient": [0, 0, 0]}, "no series has the geometry"),
        (1, {"PatientID": "someone else"}, "several patients"),
        (14, {"Modality": "CT"}, "no MR image"),
    ],
)
def test_another_source_is_refused(fitted, source, tmp_path, count, fields, cause):
    edit(sorted(source.rglob("i*"))[:count], **fields)
    assert cause in run("export-dicom", fitted, tmp_path / "dicom", "--source", source, status=65)
    assert not (tmp_path / "dicom").exists()


def test_no_name_of_a_patient_enters_the_derivatives(fitted, source, tmp_path):
    (tmp_path / "link").symlink_to(fitted)
    for dest in (fitted / "dicom", tmp_path / "link/dicom"):
        assert "name the patient" in run("export-dicom", fitted, dest, "--source", source, status=65)
