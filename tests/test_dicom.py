"""Export, checked by converting back with dcm2niix and by dciodvfy."""

import gzip
import json
import shutil
import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from datasets import Study, contents, program, run, wait_until, write_image
from PIL import Image

from verdictmri.io.results import sidecar_path

pytestmark = pytest.mark.filterwarnings("ignore:The value length", "ignore:Invalid value for VR")


def fit_converted(source, folder, *options):
    """The output folder of an ADC fit of the largest series in a DICOM folder."""
    study = Study(folder)
    (folder / "converted").mkdir()
    subprocess.run([program("dcm2niix"), "-o", folder / "converted", source], check=True, capture_output=True)
    stem = max((folder / "converted").glob("*.nii"), key=lambda path: path.stat().st_size)
    (study.bids / "sub-01/dwi").mkdir(parents=True)
    for extension in (".nii", ".json", ".bval", ".bvec"):
        shutil.copyfile(stem.with_suffix(extension), study.bids / f"sub-01/dwi/sub-01_dwi{extension}")
    study.adc(*options)
    return study.out


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, reference):
    return fit_converted(reference / "scanner/ge/In", tmp_path_factory.mktemp("ge"))


@pytest.fixture(scope="module")
def head(tmp_path_factory, reference):
    """Exported ADC of a measured head, and beside it a ramp of f_ic from 0 to 1."""
    out = fit_converted(source := reference / "scanner/siemens_dicom", tmp_path_factory.mktemp("siemens"))
    image = nib.load(*out.rglob("*param-adc*gz"))
    ramp = np.broadcast_to(np.linspace(0, 1, image.shape[0])[:, None, None], image.shape).copy()
    ramp[0, 0] = np.nan
    name = f"sub-01_acq-{'long' * 12}_model-verdictprostate_param-fic_desc-resnet_dwimap.nii.gz"
    sidecar_path(write_image(out / "sub-01/dwi" / name, ramp, image.affine)).write_text("{}")
    run("export-dicom", out, out.parent / "dicom", "--source", source)
    slices = [sorted(out.parent.glob(f"dicom/*param-{param}*/*.dcm")) for param in ("fic", "adc")]
    return [paths[len(paths) // 2] for paths in slices]


@pytest.fixture
def source(tmp_path, reference):
    return shutil.copytree(reference / "scanner/ge/In", tmp_path / "source", copy_function=shutil.copyfile)


def faults(path):
    checked = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
    return [line for line in checked.splitlines() if line.startswith("Error") or "rescale" in line.lower()]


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
    run(
        "export-dicom",
        fitted,
        dest,
        "--source",
        source,
        "--participant-label",
        "01",
        "--parametric-map",
        "--param",
        "adc",
    )
    assert contents(fitted) == before
    paths, original = sorted(dest.rglob("*.dcm")), pydicom.dcmread(next(source.rglob("i*")))
    *images, parametric = map(pydicom.dcmread, paths)
    for path, image in zip(paths, [*images, parametric], strict=True):
        for kept in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
            assert image.get(kept) == original.get(kept)
        assert image.SeriesInstanceUID != original.SeriesInstanceUID
        assert "um2/ms" in image.SeriesDescription
        assert faults(path) == []
    assert len({image.SOPInstanceUID for image in [*images, parametric, original]}) == len(images) + 2

    paths[-1].unlink()
    ours, back = nib.as_closest_canonical(nib.load(*fitted.rglob("*param-adc*gz"))), converted(dest)
    np.testing.assert_allclose(back.affine, ours.affine, atol=0.01)
    step, known = images[0].RealWorldValueMappingSequence[0].RealWorldValueSlope, np.isfinite(ours.get_fdata())
    assert step == 0.001
    np.testing.assert_allclose(back.get_fdata()[known] * step, ours.get_fdata()[known], atol=step / 1.9)
    stored, padding = np.stack([image.pixel_array for image in images]), images[0].PixelPaddingValue
    assert (stored == padding).sum() == (~known).sum() > 0
    for frame, values in zip(parametric.PerFrameFunctionalGroupsSequence, parametric.pixel_array, strict=True):
        place = frame.PlanePositionSequence[0].ImagePositionPatient
        (same,) = (image.pixel_array for image in images if np.allclose(image.ImagePositionPatient, place))
        np.testing.assert_allclose(np.where(same == padding, np.nan, same * step), values, atol=step)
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
    sidecar_path(path).write_text("{}")
    run("export-dicom", study.out, study.folder / "dicom", "--source", source, "--parametric-map", "--param", "adc")
    next(study.folder.rglob("parametric.dcm")).unlink()
    back = converted(study.folder / "dicom")
    np.testing.assert_allclose(back.affine, image.affine, atol=0.02)
    np.testing.assert_allclose(back.get_fdata() / 1000, values.T, atol=1e-3)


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
    (tmp_path / "other").mkdir()
    (tmp_path / "other/dataset_description.json").write_text("{}")
    for dest in (fitted / "dicom", tmp_path / "link/dicom", fitted.parent / "bids/sourcedata/x", tmp_path / "other/x"):
        assert "name the patient" in run("export-dicom", fitted, dest, "--source", source, status=65)


def assert_full_range_of_greys(picture, path):
    image = pydicom.dcmread(path)
    values = image.pixel_array * image.RealWorldValueMappingSequence[0].RealWorldValueSlope
    top = 1 if "fic" in image.SeriesDescription else 3
    np.testing.assert_allclose(picture, 255 * np.clip(values / top, 0, 1), atol=1.5)
    assert picture.min() == 0
    assert picture.max() >= (254 if top == 1 else 170)  # the head's highest ADC is 2.1


def test_maps_show_their_full_range_of_greys_in_dcmtk(head, tmp_path):
    for path in head:
        subprocess.run([program("dcm2pnm"), "+Wi", "1", path, tmp_path / "shown.pgm"], check=True)
        assert_full_range_of_greys(np.array(Image.open(tmp_path / "shown.pgm")), path)
        assert pydicom.dcmread(path).SeriesDescription.endswith(" RESEARCH")
        assert faults(path) == []


def test_maps_show_their_full_range_of_greys_in_orthanc(head, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings = {"HttpPort": port, "DicomServerEnabled": False, "StorageDirectory": str(tmp_path)}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))

    def ask(method, address, body=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request(method, address, body)
            return connection.getresponse().read()

    def answers():
        with suppress(ConnectionError):
            return ask("GET", "/system")

    with subprocess.Popen([program("Orthanc"), tmp_path / "orthanc.json"], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(answers)
            for path in head:
                instance = json.loads(ask("POST", "/instances", path.read_bytes()))["ID"]
                shown = Image.open(BytesIO(ask("GET", f"/instances/{instance}/rendered")))
                assert_full_range_of_greys(np.array(shown.convert("L")), path)
        finally:
            server.kill()


def test_a_philips_enhanced_source(tmp_path, reference):
    # Its pixels were replaced by random numbers, which are all noise to an estimate.
    out = fit_converted(source := reference / "scanner/philips_enhanced", tmp_path, "--sigma", 1000)
    run("export-dicom", out, tmp_path / "dicom", "--source", source, "--param", "adc")
    ours, back = nib.as_closest_canonical(nib.load(*out.rglob("*param-adc*gz"))), converted(tmp_path / "dicom")
    np.testing.assert_allclose(back.affine, ours.affine, atol=0.02)
    known = np.isfinite(ours.get_fdata())
    np.testing.assert_allclose(back.get_fdata()[known] / 1000, ours.get_fdata()[known], atol=1e-3)
    assert faults(next(tmp_path.glob("dicom/*/*.dcm"))) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_anonymised_source(fitted, source, tmp_path):
    blanked = {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "00000000", "StudyTime": "999999"}
    edit(source.rglob("i*"), **blanked, PatientAge="XXXX", FrameOfReferenceUID="", PatientName="", PatientID="")
    run("export-dicom", fitted, tmp_path / "dicom", "--source", source, "--parametric-map")
    assert [fault for path in tmp_path.glob("dicom/*/*.dcm") for fault in faults(path)] == []


@pytest.mark.parametrize("of_format_1", [False, True])
def test_a_source_with_other_pixels_is_refused(fitted, source, tmp_path, of_format_1):
    out = shutil.copytree(fitted.parent, tmp_path / "copy") / "out"
    for path in out.glob("sub-01/dwi/*.json") if of_format_1 else ():
        new = ("Revision", "SourceSHA256", "SourceTexture", "Filter", "LowShells", "Maps", "SHA256")
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in new})
        )
    run("export-dicom", out, tmp_path / "right", "--source", source)
    for path in source.rglob("i*"):
        edit([path], PixelData=pydicom.dcmread(path).pixel_array[:, ::-1].tobytes())
    assert "with other pixels" in run("export-dicom", out, tmp_path / "wrong", "--source", source, status=65)
    assert not (tmp_path / "wrong").exists()


def test_maps_of_an_image_that_was_corrected_since_are_not_exported(fitted, source, tmp_path):
    out = shutil.copytree(fitted.parent, tmp_path / "copy") / "out"
    (out.parent / "bids/sub-01/dwi/sub-01_dwi.bval").write_text("0" + " 900" * 6)
    assert "changed" in run("export-dicom", out, tmp_path / "dicom", "--source", source, status=65)


def test_two_exports_share_a_destination_and_leave_only_dicom(fitted, source, tmp_path):
    (killed := tmp_path / "dicom/.verdictmri.killed").mkdir(parents=True)
    (killed / "lock").touch()
    command = [sys.executable, "-m", "verdictmri", "export-dicom", fitted, tmp_path / "dicom", "--source", source]
    jobs = [subprocess.Popen([*command, "--param", param], stderr=subprocess.DEVNULL) for param in ("adc", "s0")]
    assert [job.wait() for job in jobs] == [0, 0]
    assert [path.suffix for path in contents(tmp_path / "dicom")] == [".dcm"] * 4
