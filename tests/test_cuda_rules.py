"""Every branch for CUDA, on a device that the CPU plays. test_cuda.py needs a real one."""

import numpy as np
import pytest
import torch
from datasets import run, write_series, write_table
from further_models import HEADER, scanned
from oracle import PROSTATE, protocol_of
from pretend_gpu import pretend_gpu

import verdictmri
from verdictmri.models import builtin
from verdictmri.networks.recipe import ARCHITECTURES, SCAN_TRAINED, Recipe

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real CUDA device")


@pytest.fixture
def gpu(monkeypatch):
    with pretend_gpu(monkeypatch) as rules:
        yield rules
    assert rules.operations > 20  # so that the test did not fall back on the CPU


def test_the_rules_are_enforced(monkeypatch):
    with pretend_gpu(monkeypatch):
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        assert (there[1:] * here[0]).is_cuda
        assert (there + here.to(there)).cpu().numpy().tolist() == [2, 2, 2]
        for breach in (
            lambda: there + here,
            lambda: np.asarray(there * 2),
            lambda: here[there > 0],
            lambda: torch.nn.Linear(3, 1).to("cuda")(here),
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
                breach()


def assert_same_on_both(*arguments, **options):
    there, here = (verdictmri.fit(*arguments, device=device, **options) for device in ("cuda", "cpu"))
    for name, values in here.items():
        np.testing.assert_allclose(there[name], values, rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("model", [name for name in builtin.NAMES if name != "adc"])
def test_each_model_trains_and_fits(gpu, model, tmp_path):
    table, _, signals, _ = scanned(model, (6, 6, 3))
    protocol = write_table(tmp_path / "p.tsv", table, " ".join(HEADER.split()[: table.shape[1]]))
    run(
        "train",
        weights := tmp_path / "net.safetensors",
        "--protocol",
        protocol,
        "--signal-model",
        model,
        "--steps",
        1,
        "--samples",
        100,
    )
    for options in ({"voxel_size": (2, 2, 2)}, {"spatial": True}):
        assert_same_on_both(
            signals, protocol_of(table), signal_model=model, weights=weights, sigma=12, noise_floor=20, **options
        )


@pytest.mark.parametrize(("method", "model"), [("amico", "verdict-prostate-dee"), ("nlls", "adc")])
def test_the_linear_fitters(gpu, method, model):
    table, _, signals, _ = scanned("ivim" if model == "adc" else model, (6, 6, 3))
    table = table.copy()
    table[table[:, 0] == 0, :2] = 5, 1  # weighted b0s take a branch of their own
    assert_same_on_both(signals, protocol_of(table), method, signal_model=model, sigma=10, spatial=True)


@pytest.mark.parametrize("network", ARCHITECTURES)
def test_each_architecture_trains_by_the_papers_recipe(gpu, network, tmp_path):
    options = f"--protocol prostate20 --model {network} --recipe paper --samples 100 --epochs 1"
    run("train", weights := tmp_path / "net.safetensors", *options.split())
    assert_same_on_both(scanned("verdict-prostate", (20,))[2], protocol_of(PROSTATE), weights=weights, sigma=10)


@pytest.mark.parametrize("network", ["resnet", *SCAN_TRAINED])
def test_learning_from_a_study(gpu, network, study, monkeypatch):
    monkeypatch.setenv("VERDICTMRI_CACHE", str(study.folder / "cache"))
    monkeypatch.setattr("verdictmri.networks.plans._FINE_TUNING_STEPS", 3)
    monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", Recipe(network, steps=3, self_supervised=True))
    table, _, signals, _ = scanned("ivim", (10, 10, 4))
    write_series(study.bids, "sub-01", signals, table)
    assert np.isfinite(study.fit("--signal-model", "ivim", "--model", network, "--self-supervised")["fp"]).all()


@pytest.mark.parametrize("options", ["--fitter amico", "--paper-data"])
def test_the_benchmark_runs_and_resumes(gpu, tmp_path, options):
    command = f"benchmark {tmp_path} --protocol prostate20 --model resnet --steps 3 --test-voxels 100 {options}".split()
    run(*command)
    assert "resuming" in run(*command)
