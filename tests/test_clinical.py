"""Maps on scans as clinics make them. The scans here come from the oracle, not from the product's simulator."""

from functools import cache, partial

import nibabel as nib
import numpy as np
import pytest
import torch
from datasets import assert_mentions, read_maps, read_sidecar, run, write_image, write_shells
from oracle import PROSTATE, attenuation, measure, rician_mean
from test_networks import STORED

import verdictmri
from verdictmri import InputError, Protocol
from verdictmri.models.noise import expected_magnitude, with_noise, without_floor

# fic, radius, fvasc, S0 and T2 of a benign gland, a lesion, muscle, urine and bone.
TISSUES = np.array(
    [
        [0, 5, 0, 0, 50],
        [0.25, 7, 0.15, 1000, 110],
        [0.57, 7.2, 0.1, 850, 70],
        [0.02, 12, 0.05, 500, 35],
        [0, 5, 0, 1600, 600],
        [0, 5, 0, 20, 30],
    ]
)
X, Y, _ = np.indices((72, 72, 8)) - 35.5
LABELS = np.select(
    [
        np.hypot(X - 6, Y) < 7,
        np.hypot(X, Y) < 17,
        np.hypot(X, Y - 25) < 7,
        np.hypot(X, Y + 25) < 7,
        np.hypot(X, Y) < 33,
    ],
    [2, 1, 4, 5, 3],
)
AVERAGES = np.interp(PROSTATE[:, 0], [90, 500, 1500], [6, 12, 18]).astype(int)
PROTOCOL = Protocol(*(PROSTATE[:, columns] for columns in (0, slice(1, 4), 4, 5, 6)), series=np.arange(20) // 4)


@cache
def scan(snr, averaged=False, uneven=False):
    fic, radius, fvasc, s0, t2 = TISSUES.T
    clean = attenuation(PROSTATE, {"fic": fic, "radius": radius, "fvasc": fvasc, "fee": 1 - fic - fvasc})
    clean = (clean * s0[:, None] * np.exp(-(PROSTATE[:, 6] - 50) / t2[:, None]))[LABELS]
    sigma, random = 1000 / snr * (1.5 ** (X / 36) if uneven else 1), np.random.default_rng(snr)
    for volume, count in enumerate(AVERAGES if averaged else [1] * 20):
        noise = sigma * random.normal(size=(2, count, *LABELS.shape))
        clean[..., volume] = np.hypot(clean[..., volume] + noise[0], noise[1]).mean(axis=0)
    return clean


fit_image = partial(verdictmri.fit, voxel_size=(2, 2, 2))


def assert_right(maps, fic=0.025, radius=0.8):
    for label in (1, 2):
        assert np.median(maps["fic"][label == LABELS]) == pytest.approx(TISSUES[label, 0], abs=fic)
    assert np.median(maps["radius"][LABELS == 2]) == pytest.approx(7.2, abs=radius)


def test_the_expected_magnitude_is_the_rician_mean_and_can_be_undone():
    signal, floor = torch.linspace(0, 60, 301).double(), torch.tensor(3.0).double()
    mean = rician_mean(signal.numpy(), 3)
    np.testing.assert_allclose(expected_magnitude(signal, floor), mean, atol=0.0014 * 3)
    np.testing.assert_allclose(without_floor(torch.tensor(mean), floor) ** 2, signal**2, atol=0.002 * 9)


def test_training_noise_has_the_moments_of_averaged_magnitudes():
    signal = torch.tensor([0.0, 1.0, 5.0]).expand(40_000, 3)
    draws = torch.randn(2, *signal.shape, generator=torch.Generator().manual_seed(0))
    found = with_noise(signal, torch.tensor(0.25), torch.tensor(1.0), *draws)
    noise = np.random.default_rng(0).normal(size=(2, 16, 40_000, 3))
    averaged = np.hypot(signal.numpy() + noise[0], noise[1]).mean(axis=0)
    np.testing.assert_allclose(found.mean(0), averaged.mean(0), rtol=0.005)
    np.testing.assert_allclose(found.std(0), averaged.std(0), rtol=0.02)


@pytest.mark.parametrize("snr", [20, 50])
def test_a_regions_level_does_not_lean_on_the_prior(snr):
    maps = fit_image(scan(snr), PROTOCOL, mask=LABELS > 0)
    assert_right(maps, radius=0.6)
    assert 0.8 < np.median(maps["chi2"][LABELS == 1]) < 1.3
    assert np.median(maps["sigma"][LABELS == 1]) == pytest.approx(1000 / snr, rel=0.05)
    np.testing.assert_allclose((maps["fic"] + maps["fee"] + maps["fvasc"])[LABELS == 1], 1, atol=1e-5)


def test_each_voxel_keeps_its_own_deviation():
    levelled, plain = (fit_image(scan(20), PROTOCOL, mask=LABELS > 0, voxelwise=v)["fic"] for v in (False, True))
    slope = np.polyfit(plain[LABELS == 2], levelled[LABELS == 2], 1)[0]
    assert slope == pytest.approx(1, abs=0.08)
    assert np.median(plain[LABELS == 2]) < 0.57 - 0.04


def test_the_posterior_mean_is_levelled_too():
    crop = np.s_[30:50, 26:46, :4]
    maps = fit_image(scan(20)[crop], PROTOCOL, "bayes", mask=LABELS[crop] == 2, sigma=50)
    assert np.median(maps["fic"][LABELS[crop] == 2]) == pytest.approx(0.57, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"spatial": True}, {"method": "nlls", "spatial": True}])
@pytest.mark.parametrize(("uneven", "zeroed"), [(False, False), (True, True)])
def test_averaged_magnitudes_give_right_maps(uneven, zeroed, options):
    data = scan(12, True, uneven) * (LABELS > 0 if zeroed else np.ones_like(LABELS))[..., None]
    gland = np.isin(LABELS, (1, 2))
    maps = fit_image(data, PROTOCOL, mask=gland, **options)
    assert_right(maps)
    assert 0.7 < np.sqrt(np.mean(((maps["fic"] - TISSUES[LABELS, 0])[gland] / maps["ficsd"][gland]) ** 2)) < 1.35


def test_uneven_noise_is_mapped_and_reported(study):
    write_shells(study.bids, scan(12, True, True), PROSTATE)
    maps, gland = study.fit(report=True), np.isin(LABELS, (1, 2))
    np.testing.assert_allclose(maps["sigma"][gland], (1000 / 12 / np.sqrt(6) * 1.5 ** (X / 36))[gland], rtol=0.12)
    assert "It varies over the tissue" in next(study.out.glob("*.html")).read_text(encoding="utf-8")


def test_spatial_sds_cover_differences_between_adjacent_voxels():
    fic = 0.3 + 0.04 * np.random.default_rng(0).normal(size=(24, 24, 8))
    signals = measure(PROSTATE, {"fic": fic, "fee": 0.9 - fic, "fvasc": 0.1, "radius": 7}, 30)
    maps = fit_image(signals, PROTOCOL, spatial=True)
    assert 0.7 < np.sqrt(np.mean(((maps["fic"] - fic) / maps["ficsd"]) ** 2)) < 1.35


def test_what_the_user_gives_serves_where_no_floor_can_be_seen(study):
    crop, sigma = np.s_[24:48, 24:48], 1000 / 12
    data, lesion = scan(12, True)[crop], LABELS[crop] == 2
    write_shells(study.bids, data, PROSTATE)
    shells = np.column_stack([PROSTATE[1::4][:, [0, 4, 5, 6]], AVERAGES[1::4]])
    header = "b\tsmall_delta_ms\tbig_delta_ms\tte_ms\taverages"
    np.savetxt(table := study.folder / "shells.tsv", shells, "%g", "\t", header=header, comments="")
    image = write_image(study.folder / "sigma.nii.gz", np.full(lesion.shape, sigma / 3))
    for options in (["--protocol", table], ["--noise-floor", sigma], ["--noise-floor", sigma, "--sigma", image]):
        assert np.median(study.fit(*options)["fic"][lesion]) == pytest.approx(0.57, abs=0.03)
    np.testing.assert_allclose(read_maps(study.out)["sigma"][lesion], sigma / 3, rtol=1e-5)
    for sidecar in study.bids.glob("sub-01/dwi/*.json"):
        count = AVERAGES[PROSTATE[:, 0] == np.loadtxt(sidecar.with_suffix(".bval")).max()][0]
        sidecar.write_text(sidecar.read_text().replace("{", f'{{"NumberOfAverages": {count},', 1))
    assert np.median(study.fit()["fic"][lesion]) == pytest.approx(0.57, abs=0.03)


def test_dim_tissue_of_a_clean_scan_is_not_taken_for_a_floor(study):
    write_shells(study.bids, scan(100) * np.isin(LABELS, (1, 2))[..., None], PROSTATE)
    assert_right(study.fit())
    assert {shell["FloorOverScatter"] for shell in read_sidecar(study.out)["Shells"]} == {1}
    assert "shows the noise floor" in study.messages


def test_old_weights_are_refused_on_noise_that_they_do_not_know():
    weights = STORED / "format1_prostate20.safetensors"
    with pytest.raises(InputError, match="verdictmri train"):
        fit_image(scan(12, True), PROTOCOL, weights=weights)
    assert_right(fit_image(scan(50), PROTOCOL, weights=weights, mask=LABELS > 0))


@pytest.mark.parametrize("slices", [slice(None), slice(3, 4)])
def test_what_dropped_out_is_left_out_and_reported(study, slices):
    data = scan(50).copy()
    data[:, :, slices, 9] *= 0.5
    write_shells(study.bids, data, PROSTATE)
    maps = study.fit()
    assert np.median(maps["radius"][..., 3][LABELS[..., 3] == 2]) == pytest.approx(7.2, abs=0.5)
    (found,) = read_sidecar(study.out)["Dropouts"]
    assert (found["Volume"], found["Slices"]) == (1, list(range(8))[slices])
    assert_mentions(study.messages, "b1500", "dropped out")


def test_a_dropout_does_not_lower_the_floor():
    data = scan(12, True).copy()
    data[..., 17] *= 0.4
    with_it, without = (fit_image(d, PROTOCOL, mask=LABELS == 2)["radius"] for d in (data, scan(12, True)))
    assert np.median(with_it[LABELS == 2]) == pytest.approx(np.median(without[LABELS == 2]), abs=0.3)


def test_anisotropy_is_no_dropout_and_the_callers_array_is_left_alone(caplog):
    data = scan(50) * np.exp(-0.3 * PROSTATE[:, 0] / 1000 * PROSTATE[:, 3] ** 2)
    fit_image(data, PROTOCOL, "amico")
    assert "dropped out" not in caplog.text
    data[..., 9] *= 0.5
    before = (data := data.astype(np.float32)).copy()
    fit_image(data, PROTOCOL, "amico")
    np.testing.assert_array_equal(data, before)


@pytest.mark.parametrize("effect", ["--denoised", "--coils 32 --snr 100", "--real-valued", "--zero-filling 2"])
def test_simulated_effects_leave_the_air_out_and_the_intervals_honest(study, effect):
    run("simulate", study.bids, "--protocol", "prostate20", "--shape", 54, 54, 6, *effect.split())
    maps, truth = study.fit("--no-motion-correction"), read_maps(study.bids / "derivatives")
    tissue = (truth["mask"] > 0) & np.isfinite(maps["fic"])
    assert maps["mask"][truth["mask"] == 0].mean() < 0.05
    assert tissue.sum() > 0.97 * truth["mask"].sum()
    assert np.mean((np.abs(maps["fic"] - truth["fic"]) < 1.96 * maps["ficsd"])[tissue]) > 0.85


def test_the_simulators_averages_keep_the_floor_and_lower_the_scatter(study):
    options = "--protocol prostate20 --shape 40 40 8 --snr 10 --pelvis --averages 4 16"
    run("simulate", study.bids, *options.split())
    air = read_maps(study.bids / "derivatives")["mask"] == 0
    values = nib.load(max(study.bids.glob("sub-01/dwi/*.nii.gz"))).get_fdata()[air]
    np.testing.assert_allclose(values.mean(axis=0), 125.3, rtol=0.02)
    np.testing.assert_allclose(values.mean(axis=0) / values.std(axis=0), 1.913 * np.sqrt([4, 16, 16, 16]), rtol=0.05)


def test_denoising_lowers_the_error_and_keeps_the_level(study):
    crop = np.s_[16:56, 16:56, :5]
    write_shells(study.bids, scan(20)[crop], PROSTATE)
    plain, denoised = (study.fit(*flags)["fic"][LABELS[crop] == 1] for flags in ([], ["--denoise"]))
    assert denoised.std() < 0.6 * plain.std()
    assert np.median(denoised) == pytest.approx(0.25, abs=0.025)
    assert read_sidecar(study.out)["Model"]["Options"]["Denoised"]


def test_unringing_takes_the_ripples_out_of_the_adc(study):
    table, fine = PROSTATE[4:8], (np.abs(np.arange(384) - 187) < 70)[:, None]
    spectrum = np.fft.rfft(np.where(fine, 3000, 1000) * np.exp(-table[:, 0] * np.where(fine, 3e-3, 1e-3)), axis=0)
    data = np.tile((np.fft.irfft(spectrum[:25], 48, axis=0) / 8)[:, None, None], (1, 24, 2, 1))
    write_shells(study.bids, data, table)
    ringing, unringed = (study.adc("--sigma", 1, *flags)["adc"][4:13] for flags in ([], ["--unring"]))
    assert np.abs(unringed - 1).mean() < 0.4 * np.abs(ringing - 1).mean()


def test_without_a_voxel_size_the_axes_are_not_taken_for_space():
    data = scan(20)[24:48, 24:48]
    as_array, as_list = (verdictmri.fit(d, PROTOCOL, sigma=50)["fic"] for d in (data, data.reshape(-1, 20)))
    np.testing.assert_allclose(as_array.ravel(), as_list, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"method": "amico"}, {"spatial": True}, {"method": "nlls", "spatial": True}])
def test_chi2_is_near_one_in_a_clean_scan(options):
    maps = fit_image(scan(100), PROTOCOL, mask=np.isin(LABELS, (1, 2)), **options)
    assert 0.8 < np.median(maps["chi2"][LABELS == 1]) < 1.3


def gland(fic, t2):
    """Averaged magnitudes of a crop that holds no air and no empty tissue."""
    clean = attenuation(PROSTATE, {"fic": fic, "radius": 7.2, "fvasc": 0.1, "fee": 0.9 - fic})
    clean *= 1000 * np.exp(-(PROSTATE[:, 6] - 50) / t2[..., None])
    for volume, count in enumerate(AVERAGES):
        noise = np.random.default_rng(volume).normal(0, 1000 / 12, (2, count, *fic.shape))
        clean[..., volume] = np.hypot(clean[..., volume] + noise[0], noise[1]).mean(axis=0)
    return clean


def test_in_a_crop_of_the_gland_the_variances_give_the_floor():
    fic = np.broadcast_to(np.repeat([0.15, 0.3, 0.55], 12)[:, None, None], (36, 36, 10))
    maps = fit_image(gland(fic, 150 - 150 * fic), PROTOCOL)
    for part in (np.s_[:12], np.s_[12:24], np.s_[24:]):
        assert np.median(maps["fic"][part]) == pytest.approx(fic[part].mean(), abs=0.025)
    assert np.median(maps["radius"][24:]) == pytest.approx(7.2, abs=0.8)


def test_a_crop_that_shows_averages_but_not_their_floor_is_refused():
    data = scan(12, True) * np.isin(LABELS, (1, 2))[..., None]
    with pytest.raises(InputError, match="seem to be averaged"):
        fit_image(data, PROTOCOL)
    assert_right(fit_image(data, PROTOCOL, noise_floor=1000 / 12))
