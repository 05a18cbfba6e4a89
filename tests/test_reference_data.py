"""Other people's files, against the answers that come with them."""

import csv
import json
import shutil
from collections import defaultdict
from itertools import product

import nibabel as nib
import numpy as np
import pytest
from datasets import AFFINE, assert_mentions, read_maps, run, write_series
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from oracle import PROSTATE, attenuation, degrees_between, table_of

import verdictmri
from verdictmri import Protocol
from verdictmri.io.bids.discovery import Selection
from verdictmri.io.bids.gradients import read_bvals
from verdictmri.networks.recipe import Recipe


def copy_as_bids(source, bids):
    (bids / "sub-01/dwi").mkdir(parents=True)
    for path in source.parent.glob(f"{source.name}.*"):
        shutil.copyfile(path, bids / "sub-01/dwi" / path.name.replace(source.name, "sub-01_dwi"))


def test_adc_matches_the_siemens_scanners_own_map(study, reference):
    copy_as_bids(reference / "scanner/siemens/DWI_dir80_PA_10", study.bids)
    maps = study.adc()
    scanner = nib.load(reference / "scanner/siemens/11_DWI_dir80_PA.nii").get_fdata() / 1000
    b0 = nib.load(reference / "scanner/siemens/DWI_dir80_PA_10.nii.gz").dataobj[..., 0]
    head = (scanner > 0) & (b0 > b0.mean())
    assert head.sum() > 40_000
    assert np.mean(np.abs(maps["adc"][head] / scanner[head] - 1) <= 0.01) >= 0.9


def test_pooling_makes_two_halves_of_a_measured_scan_agree_and_removes_no_anatomy(reference):
    stem = reference / "scanner/siemens/DWI_dir80_PA_10"
    image, b, directions = nib.load(f"{stem}.nii.gz"), np.loadtxt(f"{stem}.bval"), np.loadtxt(f"{stem}.bvec").T
    signals, size = image.get_fdata(), image.header.get_zooms()[:3]
    head = signals[..., 0] > signals[..., 0].mean()
    halves = [np.r_[np.flatnonzero(b < 10), np.flatnonzero(b > 10)[start::2]] for start in (0, 1)]

    def adc(volumes, spatial):
        options = {"signal_model": "adc", "mask": head, "spatial": spatial, "voxel_size": size}
        return verdictmri.fit(signals[..., volumes], Protocol(b[volumes], directions[volumes]), "nlls", **options)[
            "adc"
        ]

    (first, second), (pooled, other) = ([adc(half, spatial)[head] for half in halves] for spatial in (False, True))
    whole = np.isfinite(first + second)
    assert np.std((pooled - other)[whole]) < 0.9 * np.std((first - second)[whole])
    assert abs(np.corrcoef((pooled - first)[whole], second[whole])[0, 1]) < 0.15


@pytest.mark.parametrize(
    "name", ["scanner/ge/Ref/Ax_DWI_TENSOR_R2_1", "small_brain/small_64D", "small_brain/small_101D"]
)
def test_adc_runs_on_measured_scans_and_verdict_asks_for_timings(study, reference, name):
    copy_as_bids(reference / name, study.bids)
    assert_mentions(study.refusal(), "SmallDelta", "--protocol")
    maps = study.adc()
    signals, b = nib.load(next(study.bids.rglob("*.nii*"))).get_fdata(), np.loadtxt(reference / f"{name}.bval")
    whole = (maps["mask"] > 0) & (signals > 0).all(axis=3)
    assert whole.sum() > 0.7 * (signals[..., 0] > signals[..., 0].mean()).sum()
    np.testing.assert_allclose(maps["adc"][whole], -np.polyfit(b / 1000, np.log(signals[whole]).T, 1)[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["cl", "enh"])
def test_philips_b0s_are_b0s(study, reference, kind):
    source = reference / f"scanner/philips_dwi_sidecars/Ref/701_DTI_Biobank_2mm_MB3S2_EPI_{kind}"
    copy_as_bids(source, study.bids)
    b = np.loadtxt(source.with_suffix(".bval"))
    assert Protocol(read_bvals(source.with_suffix(".bval"), len(b))).is_b0.sum() == 5
    signals = np.ones((4, 4, 4, 1)) * np.where(b < 1, 100, 100 / np.e)
    nib.save(nib.Nifti1Image(signals, AFFINE), study.bids / "sub-01/dwi/sub-01_dwi.nii")
    np.testing.assert_allclose(study.adc()["adc"], 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("layout", "participant", "names"),
    [
        ("dwi_deriv", "01", ["sub-01_dwi.nii"]),
        ("genetics_ukbb", "04", ["sub-04_dwi.nii.gz"]),
        ("eeg_rest_fmri", "32", ["sub-32_acq-NODDI10DIR_dwi.nii.gz", "sub-32_acq-NODDI33DIR_dwi.nii.gz"]),
    ],
)
def test_layouts_give_their_diffusion_series_only(study, reference, layout, participant, names):
    study.bids = reference / "bids_layouts" / layout
    series = Selection(study.bids).files_of(participant)[None].series
    assert [files.image.name for files in series] == names
    assert all(
        files.bval and files.bvec and "EchoTime" in json.loads(files.sidecars[0].read_bytes()) for files in series
    )
    assert_mentions(
        study.refusal("--participant-label", participant), *(f"{name}: the file is empty" for name in names)
    )


def test_the_prostate_preset_is_the_published_protocol(reference):
    np.testing.assert_array_equal(table_of(Protocol.read(reference / "protocols/prostate20.tsv")), PROSTATE)


def test_measured_white_matter(study, reference):
    table = table_of(Protocol.read(reference / "white_matter/isbi_schemefile.txt"))
    signals = np.loadtxt(reference / "white_matter/genu.txt", comments="%").T
    write_series(study.bids, "sub-01", signals[:, None, None], np.nan_to_num(table))
    b0s = {te: signals[:, (table[:, 0] == 0) & (table[:, 6] == te)].mean(axis=1) for te in set(table[:, 6])}
    normalised = signals / np.stack([b0s[te] for te in table[:, 6]], axis=1)
    low = table[:, 0] < 2500
    tensors = TensorModel(gradient_table(table[low, 0], bvecs=table[low, 1:4], b0_threshold=10)).fit(normalised[:, low])
    misfits = []
    for command in ("fit-dl", "fit-nlls"):
        run(command, study.bids, study.out / command)
        maps = {name: image[:, 0, 0] for name, image in read_maps(study.out / command).items()}
        maps["axis"] = maps["axis"] * [-1, 1, 1]  # from RAS+ to the axes of the image
        assert degrees_between(maps["axis"], tensors.evecs[..., 0]).max() < 10
        misfits.append(np.sqrt(np.square(attenuation(table, maps) - normalised)[:, table[:, 0] > 0].mean()))
    assert misfits[0] <= 1.4 * misfits[1]


def test_packed_spheres_give_their_fraction_and_radius(reference):
    rows = np.loadtxt(reference / "packed_spheres/pgse_impermeable.tsv", skiprows=1).reshape(11, -1, 9)
    protocol = Protocol(rows[0, :, 2], None, rows[0, :, 3], rows[0, :, 4])
    options = {"signal_model": "verdict-prostate-dee", "fix": {"fvasc": 0, "dic": 1.56}, "noise_model": "gaussian"}
    maps = verdictmri.fit(rows[..., 6], protocol, "nlls", **options)
    np.testing.assert_allclose(maps["fic"], 0.618, atol=0.005)
    np.testing.assert_allclose(maps["radius"] / (rows[:, 0, 0] / 2), 1.025, atol=0.01)  # 2–3% when rounded


@pytest.mark.parametrize("snr", [30, 100])
def test_osipis_tissues_are_recovered_as_well_as_by_its_median_algorithm(reference, snr, monkeypatch):
    monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", Recipe(steps=1500))
    tissues = json.loads((reference / "ivim/generic.json").read_text())
    b, names = np.array(tissues.pop("config")["bvalues"]), {"fp": ("f", 1), "dt": ("D", 1000), "dp": ("Dp", 1000)}
    truth = {name: unit * np.array([[one[key]] for one in tissues.values()]) for name, (key, unit) in names.items()}
    clean = attenuation(b[:, None], truth).repeat(300, axis=1)
    noise = np.random.default_rng(0).normal(0, 1 / snr, (2, *clean.shape))
    with (reference / "ivim/reference_output.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["Region"] in tissues and row["SNR"] == str(snr)]
    theirs = {name: defaultdict(list) for name in names}
    for row, (name, (key, unit)) in product(rows, names.items()):
        true, mean, sd = (float(row[key + end].replace("NA", "inf")) for end in ("", "_mu", "_std"))
        theirs[name][row["Algorithm"]].append(unit * np.hypot(mean - true, sd))
    # The error in dp is set by how far a fitter may stray. With the default bound of 500, only bayes keeps within.
    for method, compared, options in (
        ("bayes", names, {}),
        ("nlls", ["fp", "dt"], {}),
        ("dl", ["fp", "dt"], {}),
        ("nlls", names, {"bounds": {"dp": (5, 150)}}),
    ):
        signals = np.hypot(clean + noise[0], noise[1])
        maps = verdictmri.fit(signals, Protocol(b), method, signal_model="ivim", **options)
        for name in compared:
            ours = np.sqrt(np.square(maps[name] - truth[name]).mean(axis=1)).mean()
            assert ours <= np.median([np.mean(errors) for errors in theirs[name].values()]), (method, name)


def test_the_scatter_of_a_measured_brain_is_that_of_its_repeated_b0s(reference, study):
    run("fit-nlls", reference / "brain_slice", study.out, "--signal-model", "adc", "--no-report")
    stem = reference / "brain_slice/sub-01/dwi/sub-01_dwi"
    b0s = nib.load(f"{stem}.nii.gz").get_fdata()[..., np.loadtxt(f"{stem}.bval") < 10]
    maps, tissue = read_maps(study.out), b0s.mean(axis=3) > 0.25 * np.quantile(b0s, 0.99)
    assert np.nanmedian(maps["sigma"][tissue]) == pytest.approx(np.median(b0s[tissue].std(axis=1, ddof=1)), rel=0.15)
