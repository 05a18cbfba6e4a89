"""What is particular to IVIM: low b-values, a fitted S0, and learning from the study."""

import shutil

import numpy as np
import pytest
from datasets import assert_mentions, contents, read_maps, read_sidecar, read_table, run, write_series
from oracle import NECK, PROSTATE, attenuation, measure, prostate_misfit, protocol_of, tissue_for

import verdictmri

IVIM = ["--signal-model", "ivim"]
UNTIMED = {"SmallDelta": None, "BigDelta": None, "EchoTime": None}


def assert_recovered(maps, truth):
    for name, values in truth.items():
        np.testing.assert_allclose(maps[name], values, rtol=0.01, err_msg=name)


@pytest.mark.parametrize("volumes", [np.s_[:], np.s_[1:], np.s_[::3]], ids=["all", "no b0", "one direction"])
def test_low_b_values_are_shells_and_no_timings_are_needed(study, volumes):
    truth = tissue_for("ivim", (4, 4, 3))[1]
    table = NECK[volumes] + 0.003 * (NECK[volumes] == 0) * np.eye(7)[0]
    write_series(study.bids, "sub-01", measure(NECK, truth)[..., volumes], table, **UNTIMED)
    assert_recovered(study.fit(*IVIM, command="fit-nlls"), truth | {"s0": 1000})


def test_series_with_their_own_gain(study):
    truth = tissue_for("ivim", (4, 4, 3))[1]
    for name, gain, volumes in (("a", 1, np.r_[:19]), ("b", 7, np.r_[0, 19:34])):
        write_series(study.bids, f"sub-01_acq-{name}", gain * measure(NECK, truth)[..., volumes], NECK[volumes])
    assert_recovered(study.fit(*IVIM, command="fit-nlls"), truth | {"s0": 1000})


def test_the_b0_can_be_left_out():
    truth = tissue_for("ivim", (30,))[1]
    signals = measure(NECK, truth) * np.where(NECK[:, 0] == 0, 1.15, 1)  # flowing blood
    maps = verdictmri.fit(signals, protocol_of(NECK), "nlls", signal_model="ivim", b_range=(1, 1000))
    assert_recovered(maps, truth | {"s0": 1000})


def test_noise_is_estimated_from_the_decay_alone():
    table = NECK[np.r_[0, 1:34:3]]
    signals = measure(table, tissue_for("ivim", (14,))[1], snr=50)
    chi2 = verdictmri.fit(signals, verdictmri.Protocol(table[:, 0]), "nlls", signal_model="ivim")["chi2"]
    assert 0.7 < chi2.mean() < 1.4


def test_too_few_low_b_values_are_refused(study):
    table = NECK[(NECK[:, 0] == 0) | (NECK[:, 0] > 200)]
    write_series(study.bids, "sub-01", measure(table, tissue_for("ivim", (4, 4, 3))[1], 50), table)
    assert_mentions(study.refusal(*IVIM), "two up to 200", "0, 300, 500")


@pytest.mark.parametrize(
    ("command", "desc"),
    [
        ("fit-bayes --signal-model ivim", "bayes"),
        ("fit-dl --model ivim-net-mod", "ivimnetmod"),
    ],
)
def test_maps_do_not_depend_on_who_else_was_in_the_command(study, command, desc, brief_ivim_training):
    def add(label, scale):
        truth = tissue_for("ivim", (6, 6, 3), seed=int(label))[1]
        write_series(study.bids, f"sub-{label}", measure(NECK, truth | {"dt": truth["dt"] * scale}, 40), NECK)

    def fit(out, *labels):
        run(command.split()[0], study.bids, out, *command.split()[1:], "--participant-label", *labels, "--overwrite")
        return contents(out / "sub-01")

    add("01", 1), add("02", 0.5)
    alone = fit(study.out, "01")
    assert fit(study.folder / "together", "02", "01") == alone
    assert list(study.out.rglob(f"sub-01_model-ivim_param-dp_desc-{desc}_dwimap.nii.gz"))
    # What was learned is kept, for scans that come later.
    add("03", 2)
    assert fit(study.out, "03", "01") == alone
    assert len([*study.out.glob("priors/*.json"), *study.out.glob("networks/*.safetensors")]) == 1
    # With --overwrite, it is learned again if its data have changed.
    shutil.rmtree(study.bids / "sub-02")
    assert fit(study.out, "01") != alone
    assert len([*study.out.glob("priors/*.json"), *study.out.glob("networks/*.safetensors")]) == 1
    assert len(list(study.out.glob("*/outdated/*"))) == 1


def test_self_supervision_fits_the_studys_signals_better_and_stays_out_of_the_cache(
    study, shells, prostate, shared_cache
):
    maps = study.fit("--self-supervised", "--voxelwise")
    supervised = verdictmri.fit(prostate, protocol_of(PROSTATE))
    tuned, plain = (prostate_misfit(prostate, own, 12.5).mean() for own in (maps, supervised))
    assert tuned < 0.95 * plain
    assert "ficsd" not in maps
    (weights,) = study.out.glob("networks/*.safetensors")
    assert not (shared_cache / weights.name).exists()
    run("fit-dl", study.bids, study.folder / "again", "--weights", weights, "--voxelwise")
    np.testing.assert_array_equal(read_maps(study.folder / "again", "*desc-resnetssvoxelwise_*")["fic"], maps["fic"])


@pytest.mark.parametrize("network", ["ivim-net", "ivim-net-mod"])
def test_the_papers_training_can_be_rerun(study, network):
    run("simulate", study.bids, "--protocol", "neck12", *IVIM, "--shape", 14, 14, 8, "--voxel-size", 8, 8, 8)
    path = study.folder / "net.safetensors"
    run("train", path, "--bids", study.bids, "--model", network, "--recipe", "paper", "--epochs", 30)
    losses = [row["validation_loss"] for row in read_table(study.folder / "net_curve.tsv")]
    maps = study.fit("--weights", path)
    assert read_sidecar(study.out, "fp")["Model"]["Options"]["Network"] == network
    assert min(losses) < losses[0]
    assert (attenuation(NECK, maps) <= 1 + 1e-6).all()


def test_the_network_halves_the_noise_of_common_tissue_and_still_finds_a_rare_one():
    truth = {"fp": np.r_[[0.15] * 4000, [0.4] * 20], "dt": np.r_[[1.4] * 4000, [0.6] * 20], "dp": np.full(4020, 30)}
    signals, protocol = measure(NECK, truth, snr=40), protocol_of(NECK)
    network = verdictmri.fit(signals, protocol, model="ivim-net-mod")
    assert (
        network["fp"][:4000].std()
        < verdictmri.fit(signals, protocol, "nlls", signal_model="ivim")["fp"][:4000].std() / 2
    )
    assert [network[name][4000:].mean() for name in ("fp", "dt")] == pytest.approx([0.4, 0.6], rel=0.1)
