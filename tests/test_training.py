"""The training loop, the paper's recipe, and how sure networks are."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from datasets import read_sidecar, read_table, run, write_shells
from oracle import BRAIN, PROSTATE, attenuation, measure, protocol_of, random_tissue

import verdictmri
from verdictmri.models.choice import load_model
from verdictmri.networks.checkpoints import Checkpoint
from verdictmri.networks.gradients import by_autograd
from verdictmri.networks.loop import optimise
from verdictmri.networks.plans import Plan, warm_restarts
from verdictmri.simulation.paper_targets import PaperTargets

PROTOCOLS = pytest.mark.parametrize("table", [PROSTATE, BRAIN], ids=["prostate", "brain"])


@pytest.mark.parametrize("recipe", ["--steps 200", "--model tabnet --recipe paper --samples 200 --epochs 4"])
def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch, recipe):
    options, save = ["--protocol", "prostate20", *recipe.split()], Checkpoint.save
    run("train", tmp_path / "whole.safetensors", *options)

    def save_and_stop(checkpoint, state):
        save(checkpoint, state)
        if len(state.curve) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    run("train", tmp_path / "cut.safetensors", *options, status=1)
    assert len(read_table(tmp_path / "cut_curve.tsv")) == 2
    assert "resuming after round 2 of 4" in run("train", tmp_path / "cut.safetensors", *options)
    assert (tmp_path / "cut.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    losses = [
        [row["validation_loss"] for row in read_table(tmp_path / f"{name}_curve.tsv")] for name in ("cut", "whole")
    ]
    assert losses[0] == losses[1]
    assert not list(tmp_path.glob(".*"))


def test_fewer_samples_than_a_batch_can_be_trained_on_for_long(tmp_path):
    run("train", tmp_path / "net.safetensors", "--protocol", "prostate20", "--samples", 100, "--steps", 600)
    curve = read_table(*tmp_path.glob("*.tsv"))
    assert curve[-1]["training_loss"] < curve[0]["training_loss"] / 2


@pytest.mark.parametrize("decoupled", [True, False])
def test_the_steps_are_those_of_torchs_own_adam(decoupled):
    ours, x = torch.nn.Linear(3, 2), torch.arange(6.0).view(2, 3)
    theirs = deepcopy(ours)
    plan = Plan(1, 5, 1, lambda _: 0.1, 0.3, (0.8, 0.9), None, decoupled=decoupled)
    optimise(ours, by_autograd(ours, lambda _: ours(x) ** 2), lambda: torch.zeros(()), 5, plan, 0, "test")
    adam = torch.optim.Adam(theirs.parameters(), 0.1, (0.8, 0.9), weight_decay=0.3, decoupled_weight_decay=decoupled)
    for _ in range(5):
        adam.zero_grad()
        (theirs(x) ** 2).mean().backward()
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_early_stopping_keeps_the_best_weights():
    module, losses, seen = torch.nn.Linear(1, 1), iter([5.0, 2.0, 3.0, 4.0, 2.5, 1.0]), []

    def validate():
        seen.append(module.bias.item())
        return torch.tensor(next(losses))

    plan = Plan(6, 1, 2, lambda _: 0.1, 0, (0.9, 0.99), None, patience=3)
    curve = optimise(module, by_autograd(module, lambda _: module(torch.ones(1))), validate, 2, plan, 0, "test")
    assert len(curve) == 5
    assert module.bias.item() == seen[1] != seen[4]


def test_warm_restarts_match_torchs():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 3e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimiser, T_0=15, T_mult=2, eta_min=1e-6)
    for epoch in np.arange(0.25, 395, 1.5):
        scheduler.step(epoch)
        assert warm_restarts(epoch + 5) == pytest.approx(scheduler.get_last_lr()[0])
    assert warm_restarts(2.5) == pytest.approx(1.5e-4)


def test_the_papers_targets_mean_what_it_says():
    paper = PaperTargets(load_model("verdict-brain"))
    targets = paper.sample(500, torch.Generator().manual_seed(0)).double()
    (p1, p2, p3, p4, p5, p6, p7, p8), values = targets.numpy().T, paper.values(targets)
    expected = {"fic": np.cos(p1) ** 2, "fee": (np.sin(p1) * np.cos(p2)) ** 2, "fvasc": (np.sin(p1) * np.sin(p2)) ** 2}
    expected |= {"dic": p3, "radius": p4, "dpar": p5, "dtra": p5 * p6}
    expected["axis"] = np.column_stack([np.sin(p8) * np.cos(p7), np.sin(p8) * np.sin(p7), np.cos(p8)])
    torch.testing.assert_close(values, {name: torch.tensor(value) for name, value in expected.items()})
    np.testing.assert_allclose(targets.amax(0), [np.pi / 2, np.pi / 2, 3, 20, 3, 1, np.pi, np.pi / 2], rtol=0.02)
    np.testing.assert_allclose(paper.targets(values | {"axis": -values["axis"]}), targets, atol=1e-5)


@PROTOCOLS
def test_sd_maps_are_honest_over_the_prior(table):
    random, count = np.random.default_rng(0), 10_000
    tissue = dict(zip(("fic", "fee", "fvasc"), random.dirichlet([1, 1, 1], count).T, strict=True))
    tissue["radius"] = random.uniform(*((1, 20) if table is BRAIN else (0.01, 15.1)), count)
    if table is BRAIN:
        tissue |= {"dic": random.uniform(0.1, 3, count), "dpar": random.uniform(0.1, 3, count)}
        tissue |= {"dtra": tissue["dpar"] * random.random(count), "axis": random_tissue((count,), True)["axis"]}
    t2 = np.exp(random.uniform(np.log(35), np.log(400), (count, 1)))
    clean = attenuation(table, tissue) * np.exp(-(table[:, 6] - table[:, 6].min()) / t2)
    for snr in (20, 50, 100):
        signals = np.hypot(random.normal(clean, 1 / snr), random.normal(0, 1 / snr, clean.shape))
        maps = verdictmri.fit(signals, protocol_of(table), sigma=1 / snr)
        for name in tissue.keys() - {"axis"}:
            assert 0.9 < np.sqrt(np.nanmean(((maps[name] - tissue[name]) / maps[f"{name}sd"]) ** 2)) < 1.1, (snr, name)
        assert np.nanmean(maps["unexplained"]) < 0.02


@pytest.mark.parametrize("command", ["fit-dl", "fit-nlls"])
def test_voxels_that_the_model_does_not_explain_are_flagged_and_counted(study, command):
    signals, spoilt = measure(PROSTATE, random_tissue((10, 10, 3)), snr=60), np.zeros((10, 10, 3))
    spoilt[2:5, 3, 1] = 1
    signals[spoilt > 0, 17:] += 350  # brighter at b = 3000 than at 1500, which no tissue is
    write_shells(study.bids, signals, PROSTATE)
    np.testing.assert_array_equal(study.fit(command=command)["unexplained"], spoilt)
    assert read_sidecar(study.out)["VoxelsUnexplained"] == 3
    assert "does not explain the signal of 3 voxels" in study.messages
