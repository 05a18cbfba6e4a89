"""Other people's files, against the answers that come with them."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from datasets import AFFINE, assert_mentions, read_maps, run, write_series
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from oracle import PROSTATE, attenuation, degrees_between, table_of

from verdictmri import Protocol
from verdictmri.io.discovery import Selection
from verdictmri.io.gradients import read_bvals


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
    series = Selection(study.bids).series_of(participant)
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
