"""Relaxation, oscillating gradients and exchange: equations, measured cells, and whole datasets."""

import nibabel as nib
import numpy as np
import pytest
import torch
from datasets import assert_mentions, edit_sidecar, read_maps, read_sidecar, run, write_series, write_table
from further_models import HEADER, PROTOCOLS, further_signal, further_tissue, table_for
from oracle import PROSTATE, attenuation, noisy, random_tissue, rmse
from test_networks import STORED

import verdictmri
from verdictmri import InputError, Protocol
from verdictmri.models.choice import load_model
from verdictmri.models.equation import SignalEquation

RELAXATION = ("--signal-model", "verdict-relaxation")
IS_LESION = np.hypot(*(np.indices((30, 30, 6))[:2] - 14.5)) < 7


@pytest.mark.parametrize("model", PROTOCOLS)
def test_the_equation_is_the_oracles(model):
    tissue, table = further_tissue(model, (40,)), table_for(model)
    equation = SignalEquation(load_model(model), PROTOCOLS[model], torch.zeros(()).double())
    signal = equation({name: torch.tensor(value) for name, value in tissue.items()}).numpy()
    decay = 1 / signal[:, :1] if "t2ic" in tissue else np.exp(-(table[:, 6] - table[:, 6].min()) / 100)
    np.testing.assert_allclose(signal * decay, further_signal(model, table, tissue), atol=1e-4)


def test_cultured_cells_give_their_authors_fit(reference):
    protocol = Protocol.read(reference / "cultured_cells/protocol.tsv")
    signals, kept = np.loadtxt(reference / "cultured_cells/signals.tsv", skiprows=1)[:, 2:], protocol.big_delta_ms != 35
    joint, impulsed = (
        verdictmri.fit(signals[:, kept], protocol.select(kept), "nlls", signal_model=model, bounds={"dic": (0.1, 3)})
        for model in ("joint", None)
    )
    assert 2 * joint["radius"][4] == pytest.approx(11.42, rel=0.01)
    assert [joint[name][4] for name in ("fic", "dic", "dee", "tau")] == pytest.approx(
        [0.26, 1.03, 1.12, 17.75], rel=0.05
    )
    np.testing.assert_allclose(2 * joint["radius"], 11.15, atol=0.35)
    np.testing.assert_allclose(2 * impulsed["radius"], 12, atol=0.5)
    assert (joint["radiussd"] > 0.005).all()


@pytest.mark.parametrize(
    ("model", "fic"), [("joint", [0.64, 0.58, 0.53, 0.46]), ("impulsed", [0.62, 0.53, 0.43, 0.31])]
)
def test_leaking_cells_give_the_known_answers(reference, model, fic):
    table = np.loadtxt(reference / "exchange/signals.tsv", skiprows=1)
    maps = verdictmri.fit(table[:, 2:], Protocol.read(reference / "exchange/protocol.tsv"), "nlls", signal_model=model)
    assert [maps["fic"][table[:, 1] == tau].mean() for tau in (np.inf, 500, 200, 100)] == pytest.approx(fic, abs=0.006)
    if model == "joint":
        np.testing.assert_allclose(2 * maps["radius"][table[:, 1] >= 100], table[table[:, 1] >= 100, 0], rtol=0.04)


def write_relaxation(study, gains=(1, 1, 1, 1, 1), snr=40):
    """A lesion whose cells have a T2 of 60 ms, and their surroundings 300."""
    fic, table = np.where(IS_LESION, 0.55, 0.2), table_for("verdict-relaxation")
    tissue = {"fic": fic, "fee": 0.9 - fic, "fvasc": 0.1, "radius": 8 + 0 * fic}
    signals = noisy(
        further_signal("verdict-relaxation", table, tissue | {"dee": 2, "t2ic": 60, "t2ve": 300, "t1": 1800}), snr
    )
    return [
        write_series(
            study.bids,
            f"sub-01_acq-s{n}",
            gain * signals[..., own],
            table[own, :7],
            RepetitionTime=table[own][0, 9] / 1000,
        )
        for n, (own, gain) in enumerate(zip(np.arange(20).reshape(5, 4), gains, strict=True))
    ]


def test_relaxation_recovers_the_cell_fraction_that_equal_t2s_hide(study):
    write_relaxation(study)
    maps = study.fit(*RELAXATION, report=True)
    assert np.median(maps["fic"][IS_LESION]) == pytest.approx(0.55, abs=0.08)
    assert np.median(maps["t2ic"][IS_LESION]) == pytest.approx(60, abs=15)
    assert "T2 within the cells" in next(study.out.glob("*.html")).read_text(encoding="utf-8")
    run("fit-amico", study.bids, study.out)
    assert np.median(read_maps(study.out, "*amico*")["fic"][IS_LESION]) < 0.42


@pytest.mark.parametrize("gain", [0.8, 1.2, 4])
@pytest.mark.parametrize("series", range(5))
def test_a_series_of_another_gain_is_refused_by_name(study, series, gain):
    write_relaxation(study, np.where(np.arange(5) == series, gain, 1))
    assert_mentions(study.refusal(*RELAXATION), f"acq-s{series}_dwi", "gain")


def test_a_gain_shows_in_the_b0s_even_if_the_noise_is_given(study):
    write_relaxation(study, (1, 1.15, 1, 1, 1))
    assert_mentions(study.refusal(*RELAXATION, "--sigma", 25), "decay with TE", "gain")


def test_relaxation_needs_tr_from_the_sidecars_or_the_protocol(study):
    for stem in write_relaxation(study):
        edit_sidecar(stem, RepetitionTime=None)
    assert_mentions(study.refusal(*RELAXATION), "RepetitionTime", "t1")
    run("inspect", study.bids, *RELAXATION, "--protocol", "relaxation20")


def test_oscillating_gradients_choose_impulsed_from_sidecars_or_a_table(study):
    run("simulate", study.bids, "--signal-model", "impulsed", "--shape", 12, 12, 4, "--snr", 1000)
    maps, truth = study.fit(command="fit-nlls"), read_maps(study.bids / "derivatives")
    assert read_sidecar(study.out)["Model"]["Name"] == "impulsed"
    assert rmse(maps["fic"][truth["mask"] > 0], truth["fic"][truth["mask"] > 0]) < 0.01

    # As a converter leaves them: a series for each waveform, with the same b-values in all, and no timings.
    (image,), table = study.bids.glob("sub-01/dwi/*.nii.gz"), table_for("impulsed")
    study.bids, data = study.folder / "converted", nib.load(image).get_fdata()
    for cycles in range(3):
        own = table[:, 7] == cycles
        write_series(
            study.bids, f"sub-01_acq-n{cycles}", data[..., own], table[own, :7], SmallDelta=None, BigDelta=None
        )
    path = write_table(study.folder / "p.tsv", table, HEADER)
    again = study.fit("--protocol", path, command="fit-nlls")
    assert rmse(again["fic"][truth["mask"] > 0], truth["fic"][truth["mask"] > 0]) < 0.01


def test_a_network_serves_only_its_own_waveform(tmp_path):
    path, table = tmp_path / "net.safetensors", table_for("impulsed")
    run("train", path, "--protocol", "oscillating57", "--steps", 10)
    signals = noisy(further_signal("impulsed", table, further_tissue("impulsed", (5,))), 100)
    other = Protocol(table[:, 0], table[:, 1:4], *table[:, 4:7].T, cycles=table[:, 7], rise_ms=0.5)
    with pytest.raises(InputError, match=r"rise is 0\.9 in the file"):
        verdictmri.fit(signals, other, weights=path)


def test_signals_that_are_divided_by_s0_need_no_echo_time(study):
    table, tissue = PROSTATE[np.r_[0, np.flatnonzero(PROSTATE[:, 0])]], random_tissue((6, 5, 2))
    signals, protocol = attenuation(table, tissue), Protocol(table[:, 0], table[:, 1:4], *table[:, 4:6].T)
    assert rmse(verdictmri.fit(signals, protocol, "nlls")["fic"], tissue["fic"]) < 0.005
    write_series(study.bids, "sub-01", signals, table, EchoTime=None)
    assert rmse(study.fit(command="fit-nlls")["fic"], tissue["fic"]) < 0.005
    with pytest.raises(InputError, match="echo time is unknown"):
        verdictmri.fit(1000 * signals, protocol, "nlls")


def test_sandi_judges_only_the_mean_of_each_shell():
    table, tissue = table_for("sandi"), further_tissue("sandi", (200,))
    heights = (table[:, 3] ** 2 - np.mean(table[1:13, 3] ** 2)) * (table[:, 0] > 0)
    signals = noisy(further_signal("sandi", table, tissue) * (1 + 0.4 * heights), 200)
    maps = verdictmri.fit(signals, PROTOCOLS["sandi"], "nlls", signal_model="sandi", sigma=5)
    assert np.median(maps["chi2"]) < 1.5


def test_stored_weights_of_format_4_still_give_their_maps():
    with np.load(STORED / "format4_oscillating57.npz") as file:
        then = dict(file)
    options = {"signal_model": "joint", "weights": STORED / "format4_oscillating57.safetensors", "sigma": 20}
    now = verdictmri.fit(then.pop("signals"), PROTOCOLS["joint"], **options)
    for parameter, values in then.items():
        np.testing.assert_allclose(now[parameter], values, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["kidney", "fixed-tissue"])
def test_the_manuals_model_files_fit_their_own_phantoms(study, name):
    path = STORED.parent.parent / f"docs/examples/{name}.toml"
    run(
        "simulate", study.bids, "--protocol", "prostate20", "--signal-model", path, "--shape", 12, 12, 4, "--snr", "inf"
    )
    maps, truth = study.fit("--signal-model", path, command="fit-nlls"), read_maps(study.bids / "derivatives")
    assert rmse(maps["fic"][truth["mask"] > 0], truth["fic"][truth["mask"] > 0]) < 0.01


def test_adc_is_that_of_the_pulses_alone():
    protocol = PROTOCOLS["impulsed"]
    signals = np.exp(-protocol.b * np.where(protocol.cycles > 0, 2, 1))
    assert verdictmri.fit(signals, protocol, "nlls", signal_model="adc", sigma=0)["adc"] == pytest.approx(1, abs=1e-4)
