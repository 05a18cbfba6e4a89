import nibabel as nib
import numpy as np
import pytest
from datasets import assert_mentions, assert_same, read_maps, read_table, run, write_image, write_series
from oracle import BRAIN, degrees_between, measure, random_tissue, rmse
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

PELVIS = ["--protocol", "prostate20", "--snr", 30, "--shape", 56, 56, 20]


def motion_rows(folder):
    (path,) = folder.rglob("*_motion.tsv")
    return read_table(path)


@pytest.mark.parametrize(
    "phantom", [PELVIS, ["--shape", 40, 40, 20, "--voxel-size", 2.5, 2.5, 2.5]], ids=["pelvis", "brain"]
)
def test_motion_between_series_is_undone(study, phantom):
    def error(name, *options):
        run("fit-dl", study.folder / name, study.out, "--overwrite", *options)
        truth, maps = read_maps(study.folder / name / "derivatives"), read_maps(study.out)
        fitted = (truth["mask"] > 0) & np.isfinite(maps["fic"])
        assert fitted.sum() > 0.98 * truth["mask"].sum()
        return rmse(maps["fic"][fitted], truth["fic"][fitted])

    run("simulate", study.folder / "still", *phantom)
    run("simulate", study.folder / "moved", *phantom, "--motion", 5, 3)
    assert error("moved") <= 1.25 * error("still") < error("moved", "--no-motion-correction")


def test_still_data_are_not_resampled(study):
    run("simulate", study.bids, *PELVIS)
    untouched = study.fit("--no-motion-correction")
    assert_same(study.fit(), untouched, 0)
    assert [row["status"] for row in motion_rows(study.out)] == ["reference"] + ["still"] * 4


def test_the_motion_is_saved_and_the_directions_are_turned(study):
    """The head turns, and the slices with it: the same voxels, under an affine that is 8° and 3 mm away."""
    shape, axis = (32, 32, 16), np.array([1.0, 0, 0])
    texture = gaussian_filter(np.random.default_rng(0).normal(size=shape), 2)
    inside = np.square((np.indices(shape).T - np.subtract(shape, 1) / 2) / np.multiply(shape, 0.42)).T.sum(0) < 1
    density = (inside * (1 + 0.25 * texture / texture.std()).clip(0.3))[..., None]
    tissue = {name: values[0] for name, values in random_tissue((1,), with_axis=True).items()} | {"axis": axis}
    affine, moved = nib.affines.from_matvec(np.diag([-3.0, 3, 3]), [46.5, -46.5, -22.5]), np.eye(4)
    moved[:3, :3], moved[:3, 3] = Rotation.from_euler("z", 8, degrees=True).as_matrix(), [0, 3, 0]
    noise = np.random.default_rng(1).normal(0, 3, (2, *shape, len(BRAIN)))
    signals = np.hypot(density * measure(BRAIN, tissue) + noise[0], noise[1])
    first = BRAIN[:, 6] < 60
    write_series(study.bids, "sub-01_acq-a", signals[..., first], BRAIN[first], affine)
    write_series(study.bids, "sub-01_acq-b", signals[..., ~first], BRAIN[~first], moved @ affine)
    maps, row = study.fit(), motion_rows(study.out)[1]
    assert row["status"] == "corrected"
    np.testing.assert_allclose([float(row[f"trans_{name}"]) for name in "xyz"], [0, 3, 0], atol=0.3)
    np.testing.assert_allclose(np.degrees([float(row[f"rot_{name}"]) for name in "xyz"]), [0, 0, 8], atol=0.5)
    assert np.nanmedian(degrees_between(maps["axis"][inside], axis)) < 1


@pytest.mark.parametrize("fault", ["other anatomy", "elsewhere"])
def test_a_failed_registration_is_refused(study, fault):
    run("simulate", study.bids, *PELVIS)
    image = nib.load(path := study.bids / "sub-01/dwi/sub-01_acq-echo03_dwi.nii.gz")
    if fault == "elsewhere":
        write_image(path, image.get_fdata(), image.affine + 500 * np.eye(4, k=3))
    else:
        blobs = gaussian_filter(np.random.default_rng(0).normal(size=image.shape[:3]), 3)[..., None] > 0
        write_image(
            path, (blobs * [600, 200, 200, 200]) + np.random.default_rng(1).rayleigh(30, image.shape), image.affine
        )
    assert_mentions(study.refusal(), path.name, "does not overlap" if fault == "elsewhere" else "registration")


def test_images_too_small_to_register_are_marked(study, shells):
    study.fit()
    assert "not checked for motion" in study.messages
    assert {(row["status"], row["trans_x"]) for row in motion_rows(study.out)[1:]} == {("unchecked", "n/a")}
