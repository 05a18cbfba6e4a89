"""How a scan is split into files, and what else lies beside them."""

import json

import nibabel as nib
import numpy as np
import pytest
from datasets import (
    AFFINE,
    assert_mentions,
    assert_same,
    edit_sidecar,
    read_maps,
    read_sidecar,
    run,
    write_image,
    write_series,
    write_shells,
)
from oracle import BRAIN, PROSTATE

# One noise estimate for a merged file differs a little from one for each series.
POOLED = 0.02


def test_a_merged_file_in_any_order(study, brain, clean_brain):
    order = np.random.default_rng(0).permutation(len(BRAIN))
    write_series(study.bids, "sub-01", brain[..., order], BRAIN[order])
    assert_same(study.fit(), clean_brain, POOLED)


def test_b0s_last(study, prostate, clean):
    write_shells(study.bids, prostate[..., ::-1], PROSTATE[::-1])
    assert_same(study.fit(), clean)


def test_a_b0_in_a_3d_file_of_its_own(study, shells, prostate, clean):
    write_series(study.bids, "sub-01_acq-b500", prostate[..., 5:8], PROSTATE[5:8])
    write_series(study.bids, "sub-01_acq-b500b0", prostate[..., 4], PROSTATE[4:5], SmallDelta=None, BigDelta=None)
    assert_same(study.fit(), clean, POOLED)


def test_each_series_has_its_own_gain_type_and_noise(study, prostate, clean):
    gains = np.repeat([1, 30, 0.01, 4, 0.5], 4)
    for number, stem in enumerate(write_shells(study.bids, prostate * gains, PROSTATE, extension=".nii").values()):
        if number % 2:
            image = nib.Nifti1Image(nib.load(stem.with_suffix(".nii"), mmap=False).get_fdata(), AFFINE, dtype=np.int16)
            nib.save(image, stem.with_suffix(".nii"))
            assert nib.load(stem.with_suffix(".nii")).dataobj.slope != 1
    assert_same(study.fit(), clean)
    in_file_order = np.array([0.01, 4, 0.5, 30, 1])
    np.testing.assert_allclose(sorted(read_sidecar(study.out)["NoiseSigma"]), sorted(in_file_order * 12.5), rtol=0.1)


def test_two_series_of_one_echo_time_keep_their_own_b0s(study, brain, clean_brain):
    shared = np.flatnonzero((BRAIN[:, 6] == 78) & (BRAIN[:, 4] == 20))[-69:]
    others = np.setdiff1d(np.arange(len(BRAIN)), shared)
    maps = []
    for gain in (1, 7):
        write_shells(study.bids, brain[..., others], BRAIN[others])
        write_series(study.bids, "sub-01_acq-high", brain[..., shared] * gain, BRAIN[shared])
        maps.append(study.fit())
    assert_same(*maps)
    assert np.abs(maps[0]["fic"] - clean_brain["fic"]).mean() < 0.01


def test_a_shell_without_a_b0_is_refused_for_verdict(study, shells, prostate):
    write_series(study.bids, "sub-01_acq-b500", prostate[..., 5:8], PROSTATE[5:8])
    assert_mentions(study.refusal(), "b = 500", "TE 65", "no b0")


def test_adc_needs_no_b0(study):
    table = np.array([[b, *direction, 10, 30, 70] for b in (100, 900) for direction in np.eye(3)])
    write_series(study.bids, "sub-01", np.ones((4, 4, 4, 1)) * 700 * np.exp(-table[:, 0] * 1.2e-3), table)
    maps = study.adc()
    np.testing.assert_allclose(maps["adc"], 1.2, rtol=1e-4)
    np.testing.assert_allclose(maps["s0"], 700, rtol=1e-4)


def test_derived_and_phase_images_are_ignored(study, shells, prostate, clean):
    for suffix in ("ADC", "trace", "FA", "sbref"):
        write_image(study.bids / f"sub-01/dwi/sub-01_acq-b500_{suffix}.nii.gz", prostate[..., 0])
    write_series(study.bids, "sub-01_acq-b500_part-phase", -prostate[..., 4:8], PROSTATE[4:8])
    (study.bids / "sub-01/dwi/._sub-01_acq-b500_dwi.nii.gz").write_bytes(b"left by macOS")
    assert_same(study.fit(), clean)


@pytest.mark.parametrize("entities", [("run-1", "run-2"), ("rec-plain", "rec-smooth"), ("dir-AP", "dir-PA")])
def test_repeats_and_variants_are_fitted_apart(study, prostate, clean, entities):
    for entity, data in zip(entities, (prostate, prostate[::-1]), strict=True):
        write_shells(study.bids, data, PROSTATE, name="sub-01_acq-{}_" + entity)
    run("fit-dl", study.bids, study.out)
    assert_same(read_maps(study.out, f"sub-01_{entities[0]}_model*"), clean)
    assert_same({k: v[::-1] for k, v in read_maps(study.out, f"sub-01_{entities[1]}_model*").items()}, clean, POOLED)


@pytest.mark.parametrize("multipart_id", ["verdict", None])
def test_runs_that_are_parts_are_joined(study, prostate, clean, multipart_id):
    for part in range(5):
        own = slice(4 * part, 4 * part + 4)
        write_series(study.bids, f"sub-01_run-{part + 1}", prostate[..., own], PROSTATE[own], MultipartID=multipart_id)
    assert_same(study.fit(), clean)
    assert list(study.out.rglob("sub-01_model-*"))


def test_multipart_ids_keep_two_scans_apart(study, prostate, clean):
    for label in ("early", "late"):
        write_shells(study.bids, prostate, PROSTATE, name=f"sub-01_acq-{label}{{}}", MultipartID=label)
    run("fit-dl", study.bids, study.out)
    for label in ("early", "late"):
        assert_same(read_maps(study.out, f"sub-01_acq-{label}_model*"), clean)


def test_one_repeated_shell_is_ambiguous(study, prostate):
    write_shells(study.bids, prostate, PROSTATE, name="sub-01_acq-{}_run-1")
    write_series(study.bids, "sub-01_acq-b500_run-2", prostate[..., 4:8], PROSTATE[4:8])
    assert_mentions(study.refusal(), "acq-b500_run-2", "MultipartID", "--bids-filter-file")


class TestASeriesWithoutTimings:
    @pytest.fixture(autouse=True)
    def _unrelated(self, study, shells, prostate):
        write_series(study.bids, "sub-01_acq-dti", prostate[..., 8:12], PROSTATE[8:12], SmallDelta=None, BigDelta=None)

    def test_is_refused_with_both_remedies(self, study):
        assert_mentions(study.refusal(), "acq-dti_dwi.nii.gz", "sidecar", "--bids-filter-file", "MultipartID")

    def test_is_left_out_by_multipart_id(self, study, shells, clean):
        for stem in shells.values():
            edit_sidecar(stem, MultipartID="verdict")
        assert_same(study.fit(), clean)
        assert "Left out sub-01_acq-dti_dwi.nii.gz" in study.messages

    def test_is_left_out_by_a_filter(self, study, shells, clean):
        (path := study.folder / "filter.json").write_text(
            json.dumps({"dwi": {"acquisition": [f"b{b}" for b in shells]}})
        )
        assert_same(study.fit("--bids-filter-file", path), clean)
        assert "Left out: sub-01_acq-dti_dwi.nii.gz" in run("inspect", study.bids, "--bids-filter-file", path)


def test_a_part_that_lost_its_sidecar_does_not_drop_out_unnoticed(study, prostate):
    stems = write_shells(study.bids, prostate, PROSTATE, MultipartID="verdict")
    edit_sidecar(stems[500], SmallDelta=None, BigDelta=None)
    assert_mentions(study.refusal(), "acq-b500_dwi.nii.gz", "SmallDelta")


def test_a_series_stored_on_another_grid(study, shells, prostate, clean):
    flip = np.array([[1, 0, 0, -2], [0, -1, 0, 11], [0, 0, 1, 0], [0, 0, 0, 1]])
    padded = np.pad(prostate[:, ::-1, :, 4:8], [(2, 1), (0, 0), (0, 0), (0, 0)], "edge")
    write_series(study.bids, "sub-01_acq-b500", padded, PROSTATE[4:8], AFFINE @ flip)
    assert_same(study.fit(), clean)


def test_too_few_shells_are_refused(study, prostate):
    write_shells(study.bids, prostate[..., 4:12], PROSTATE[4:12])
    assert_mentions(study.refusal(), "verdict-prostate needs at least 3 shells", "b = 500", "b = 1500")


def test_b_values_in_the_wrong_order_are_refused(study, shells, prostate):
    write_series(study.bids, "sub-01_acq-b500", prostate[..., 7:3:-1], PROSTATE[4:8])
    assert_mentions(study.refusal(), "b = 500", "order of the volumes")
