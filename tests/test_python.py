"""One image outside a dataset, and `load`, `predict` and nibabel images in Python."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from datasets import AFFINE, Study, assert_mentions, read_maps, read_table, run, write_image, write_series, write_shells
from further_models import PROTOCOLS, further_signal, further_tissue, table_for
from oracle import BRAIN, NECK, PROSTATE, attenuation, measure, noisy, protocol_of, random_tissue, tissue_for
from test_clinical import scan as pelvis

import verdictmri
from verdictmri import InputError


def loosened(stem, folder, name="Scan 3.1 (final)"):
    for ending in (".nii.gz", ".bval", ".bvec", ".json"):
        shutil.copyfile(stem.with_suffix(ending), folder / f"{name}{ending}")
    return folder / f"{name}.nii.gz"


@pytest.mark.parametrize(("method", "averaged"), [("dl", False), ("dl", True), ("nlls", False)])
def test_a_loose_file_a_dataset_and_python_give_the_same_maps(study, method, averaged):
    data = pelvis(12, True)[22:50, 22:50] if averaged else pelvis(50)[..., :3, :]
    stem = write_series(study.bids, "sub-01", data, PROSTATE, NumberOfAverages=18 if averaged else None)
    maps, image = study.fit(command=f"fit-{method}"), loosened(stem, study.folder)
    run(f"fit-{method}", image, study.folder / "loose")
    assert list((study.folder / "loose").glob("sub-01/dwi/sub-01_model-verdictprostate_param-fic_*"))
    for name, values in read_maps(study.folder / "loose").items():
        np.testing.assert_array_equal(values, maps[name])
    for scan in (verdictmri.load(image), verdictmri.load(study.bids, participant="01")):
        np.testing.assert_array_equal(scan.affine, AFFINE)
        fitted = verdictmri.fit(scan.signals, scan.protocol, method, voxel_size=scan.voxel_size)
        np.testing.assert_array_equal(scan.mask, maps["mask"])
        for name in ("fic", "radius", "ficsd", "chi2"):
            np.testing.assert_array_equal(fitted[name][scan.mask], maps[name][scan.mask])
        assert np.isnan(fitted["fic"][~scan.mask]).all()


def test_a_loose_file_can_be_inspected_masked_and_grouped(study, prostate):
    image = loosened(write_series(study.bids, "sub-01", prostate, PROSTATE), study.folder, "sub-44_dwi")
    mask = write_image(study.folder / "sub-44_mask.nii", np.indices(prostate.shape[:3])[0] < 5)
    assert "verdict-prostate (chosen)" in run("inspect", image)
    run("fit-amico", image, study.out, "--mask", mask)
    run("group", image, study.out)
    assert read_table(study.out / "group/roi_stats.tsv")[0]["n"] == 5 * 12 * 5
    write_image(image, 2 * prostate)
    assert "changed" in run("group", image, study.out, status=65)
    image.with_name("sub-44_dwi.bval").unlink()
    assert "has no .bval" in run("fit-amico", image, study.out, status=65)
    assert "verdictmri import" in run("inspect", image.with_name("sub-44_dwi.json"), status=65)


def test_load_says_which_scan_it_needs_to_be_told(study, prostate):
    for name in ("sub-01_run-1", "sub-01_run-2", "sub-02"):
        write_shells(study.bids, prostate, PROSTATE, name=name + "_acq-{}", SmallDelta=None, BigDelta=None)
    with pytest.raises(InputError, match="participants 01, 02"):
        verdictmri.load(study.bids)
    with pytest.raises(InputError, match="sub-01_run-1, sub-01_run-2"):
        verdictmri.load(study.bids, "sub-01")
    scan = verdictmri.load(study.bids, "01", name="sub-01_run-2", protocol="prostate20")
    assert (scan.protocol.has_timings, scan.voxel_size) == (True, (2, 2, 3))
    np.testing.assert_allclose(scan.signals, prostate, rtol=1e-6)


def test_images_serve_as_signals_and_mask(prostate):
    inside = np.indices(prostate.shape[:3])[0] < 9
    turned = nib.as_closest_canonical(nib.Nifti1Image(inside.astype(np.uint8), AFFINE))
    of_images = verdictmri.fit(nib.Nifti1Image(prostate, AFFINE), protocol_of(PROSTATE), mask=turned, sigma=12.5)
    of_arrays = verdictmri.fit(prostate, protocol_of(PROSTATE), mask=inside, sigma=12.5, voxel_size=(2, 2, 3))
    np.testing.assert_allclose(of_images["fic"], of_arrays["fic"], atol=1e-4)


@pytest.mark.parametrize("model", ["verdict-brain-fw", "verdict-prostate", "ivim", "joint"])
def test_predict_gives_the_oracles_signal(model):
    if model in PROTOCOLS:
        table, tissue = table_for(model), further_tissue(model, (3, 4))
        expected = further_signal(model, table, tissue)
    else:
        table, tissue = tissue_for(model, (3, 4))
        expected = attenuation(table, tissue)
    np.testing.assert_allclose(verdictmri.predict(tissue, protocol_of(table), model), expected, atol=1e-4)


def test_predict_takes_numbers_other_constants_and_values_beyond_the_bounds():
    tissue, protocol = {"fic": np.array(0.4), "fvasc": 0.1, "radius": 22.0, "dee": 1.1}, protocol_of(PROSTATE)
    expected = attenuation(PROSTATE, tissue | {"fee": 0.5, "dic": 1.0})
    np.testing.assert_allclose(verdictmri.predict(tissue, protocol, fix={"dic": 1}), expected, atol=1e-5)
    with pytest.raises(InputError, match="needs the maps"):
        verdictmri.predict({"fic": 0.3}, protocol)
    masked = {name: np.array([0, np.nan, value]) for name, value in tissue.items()}
    assert verdictmri.predict(masked, protocol)[:, 0] == pytest.approx([0, np.nan, 1], nan_ok=True)


@pytest.mark.parametrize("model", ["verdict-prostate", "verdict-brain", "verdict-relaxation", "ivim", "adc"])
def test_the_predicted_image_is_the_measured_one_without_its_noise(study, model):
    table = {"verdict-brain": BRAIN, "ivim": NECK, "verdict-relaxation": table_for("verdict-relaxation")}.get(
        model, PROSTATE
    )
    if model == "adc":
        clean = 1000 * np.exp(-table[:, 0] / 2000 - table[:, 6] / 100) * np.ones((5, 4, 2, 1))
    elif model in PROTOCOLS:
        clean = 1000 * further_signal(model, table, further_tissue(model, (5, 4, 2)))
    else:
        clean = measure(table, tissue_for(model, (5, 4, 2))[1])
    stems = write_shells(study.bids, noisy(clean / 1000, 1000), table[:, :7])
    options = ["--signal-model", model, "--sigma", 1, *["--protocol", "relaxation20"] * (model in PROTOCOLS)]
    run("fit-nlls", study.bids, study.out, *options, "--no-report")
    assert "1 fitted" in run("fit-nlls", study.bids, study.out, *options, "--predicted", "--no-report")
    measured = verdictmri.load(study.bids).signals
    assert measured.shape[3] == sum(len(np.loadtxt(stem.with_suffix(".bval"))) for stem in stems.values())
    assert np.abs(read_maps(study.out)["predicted"] - measured).max() < 6
    run("group", study.bids, study.out)


def test_labels_let_variants_share_a_folder(tmp_path):
    study = Study(tmp_path)
    write_shells(study.bids, measure(PROSTATE, random_tissue((4, 4, 2)), 100), PROSTATE)
    run("fit-nlls", study.bids, study.out)
    run("fit-nlls", study.bids, study.out, "--fix", "dee=1.2", "--spatial", "--label", "slow")
    assert (
        read_maps(study.out, "*desc-nlls_*")["fic"].mean()
        > read_maps(study.out, "*desc-nllsspatialslow_*")["fic"].mean()
    )
    assert_mentions(run("fit-nlls", study.bids, study.out, "--label", "a_b", status=65), "'a_b'", "letters")
