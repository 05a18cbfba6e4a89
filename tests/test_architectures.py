import numpy as np
import pytest
import torch
from datasets import assert_mentions, read_sidecar, run
from oracle import PROSTATE, measure, protocol_of, random_tissue
from torch.distributions import Normal, kl_divergence

import verdictmri
from verdictmri import InputError
from verdictmri.models.choice import load_model
from verdictmri.networks.architectures.base import body_class
from verdictmri.networks.architectures.tabnet import GhostBatchNorm
from verdictmri.networks.plans import network_settings
from verdictmri.networks.recipe import ARCHITECTURES, RECIPES, Recipe
from verdictmri.networks.training import train
from verdictmri.networks.weights import Weights


def build(network, recipe="paper", inputs=153):
    torch.manual_seed(0)
    recipe = Recipe(network, name=recipe)
    return body_class(recipe.architecture)(inputs, 8, **network_settings(recipe))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("network", [*ARCHITECTURES, "rnn:cell=gru", "rnn:cell=plain", "moe:top_k=2"])
def test_every_architecture_meets_the_contract(network, recipe, tmp_path):
    for inputs in (153, 7):
        body, batch = build(network, recipe, inputs), torch.randn(140, inputs)
        body.loss(batch, torch.randn(140, 8)).mean().backward()
        assert [name for name, weight in body.named_parameters() if weight.grad is None or not weight.grad.any()] == []
        together = body.eval()(batch[:20])
        assert together.shape == (20, 8)
        torch.testing.assert_close(body(batch[3:4]), together[3:4], atol=1e-4, rtol=1e-4)

    brief = Recipe(network, name=recipe, samples=100, epochs=1)
    trained, _ = train(load_model("verdict-prostate"), protocol_of(PROSTATE), brief, torch.device("cpu"))
    (path := tmp_path / "net.safetensors").write_bytes(Weights.of(trained).content)
    features = torch.rand(9, 12)
    torch.testing.assert_close(Weights.read(path).network(features), trained(features))
    maps = verdictmri.fit(measure(PROSTATE, random_tissue((3, 2)), 50), protocol_of(PROSTATE), weights=path, sigma=20)
    assert maps["fic"].shape == (3, 2)
    assert (maps["ficsd"] > 0).all()


@pytest.mark.parametrize(
    ("network", "count"),
    [
        ("mlp", 154 * 150 + 2 * 151 * 150 + 151 * 8),
        ("resnet", 154 * 150 + 2 * (2 * 150**2 + 2 * 150) + 151 * 8),
        # Nine steps of 17 inputs. torch has two biases for each gate where the paper counts one.
        ("rnn", 4 * 128 * (17 + 128 + 2) + 4 * 128 * (2 * 128 + 2) + 129 * 8),
        ("rnn:cell=gru", 3 * 128 * (17 + 128 + 2) + 3 * 128 * (2 * 128 + 2) + 129 * 8),
    ],
)
def test_sizes_follow_the_papers_formulas(network, count):
    assert sum(weight.numel() for weight in build(network).parameters()) == count


def test_the_vae_loss_has_its_three_terms():
    vae, inputs, targets = build("vae:alpha=0.5,beta=2").eval(), torch.randn(6, 153), torch.randn(6, 8)
    hidden = vae.encoder(inputs)
    posterior = Normal(vae.mean(hidden), vae.log_variance(hidden).exp().sqrt())
    torch.manual_seed(1)
    code = posterior.rsample()
    expected = (vae.regressor(code) - targets).square().mean() + 0.5 * (vae.decoder(code) - inputs).square().mean()
    torch.manual_seed(1)
    torch.testing.assert_close(
        vae.loss(inputs, targets), expected + 2 * kl_divergence(posterior, Normal(0, 1)).sum() / 6
    )


def test_top_k_evaluates_k_experts_for_each_voxel():
    moe, seen = build("moe:top_k=2").eval(), []
    for expert in moe.experts:
        expert.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    moe(torch.randn(50, 153))
    assert sum(seen) == 100


def test_ghost_batches_are_normalised_apart():
    inputs = torch.randn(256, 3) + 10 * (torch.arange(256) >= 128)[:, None]
    np.testing.assert_allclose(GhostBatchNorm(3, 128)(inputs).view(2, 128, 3).mean(1).detach(), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ("rnn:cel=gru", "its settings are cell"),
        ("rnn:cell=magic", "'magic' is not one of"),
        ("rnn:gru", "NAME=VALUE"),
        ("mlp:width=0", "width must be 1 to"),
        ("mlp:width=1024,layers=1024", "20,000,000 weights"),
        ("transformer:heads=7", "divisible"),
    ],
)
def test_impossible_settings_are_refused(network, cause, prostate):
    with pytest.raises(InputError, match=cause):
        verdictmri.fit(prostate, protocol_of(PROSTATE), model=network)


def test_maps_are_named_after_the_network_in_the_weights(study, shells):
    run(
        "train", path := study.folder / "net.safetensors", "--bids", study.bids, "--model", "rnn:cell=gru", "--steps", 3
    )
    study.fit("--weights", path)
    assert list(study.out.rglob("*_param-ficsd_desc-rnn_dwimap.nii.gz"))
    assert read_sidecar(study.out)["Model"]["Options"]["Network"] == "rnn:cell=gru"
    assert_mentions(run("fit-dl", study.bids, study.out, "--weights", path, "--model", "mlp", status=65), "rnn", "mlp")
