"""Fused code against torch, which runs the same source one operation at a time."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from further_models import scanned
from hypothesis import given
from hypothesis import strategies as st
from oracle import BRAIN, PROSTATE, measure, protocol_of, random_tissue
from torch.nn import functional

import verdictmri
from verdictmri.fitting.misfit import has_dropouts
from verdictmri.fusion import fused, machine_code
from verdictmri.fusion.code_folder import code_folder
from verdictmri.fusion.operations import COMPARISONS, ELEMENTWISE
from verdictmri.fusion.program import Program
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice
from verdictmri.networks.architectures.base import body_class
from verdictmri.networks.gradients import as_fused_code, by_autograd
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.recipe import ARCHITECTURES, Recipe
from verdictmri.networks.training_set import training_set

aten = torch.ops.aten
RANDOM = torch.Generator().manual_seed(0)
SPARSE = torch.randn(14, 5, generator=RANDOM) * (torch.rand(14, 5, generator=RANDOM) < 0.5)
DENSE, ORDER = torch.randn(5, 8, generator=RANDOM), torch.tensor([4, 0, 0, 3])


def every_operation(a, b):
    unary = "neg reciprocal square abs sign sqrt rsqrt cos acos log sigmoid relu"
    binary = "add sub rsub mul div atan2 copysign maximum minimum clamp_min clamp_max lt le gt ge eq ne"
    found = {name: getattr(torch, name)(a) for name in unary.split()}
    found |= {name: getattr(torch, name)(a, b) for name in binary.split()}
    return found | {
        "_to_copy": a.double(),
        "cube": a**3,
        "exp": a.clamp_max(80).exp(),
        "silu": functional.silu(a.clamp_min(-80)),
        "elu": functional.elu(a),
        "silu_backward": aten.silu_backward(b.clamp(-9, 9), a.clamp(-80, 80)),
        "threshold_backward": aten.threshold_backward(b, a, 0),
        "clamp": a.clamp(-0.5, 1),
        "alpha": a.add(b, alpha=3),
        "addcmul": a.addcmul(b, b, value=-2),
        "addcdiv": a.addcdiv(b, a),
        "lerp": a.clamp(-9, 9).lerp(b.clamp(-9, 9), 0.3),
        "where": torch.where(a > b, a, 2),
        "bitwise_and": (a > 0) & b.isfinite(),
        "logical_and": (a > 0).logical_and(b > 0),
        "bitwise_or": (a > 0) | (b.double() > 0),
        "bitwise_not": ~(a > 0),
        "reductions": torch.stack([a.sum(1), a.mean(1), a.amin(1), a.amax(1), (a > 1).any(1), (a > 0).sum(1)], dim=1),
    }


def test_every_operation_gives_torchs_value_also_for_nan_and_infinity():
    special = torch.tensor([0, -0.0, 1, -1, torch.nan, torch.inf, -torch.inf, 1e-20, 0.3, -0.7, 17, -45])
    a, b = (
        torch.cat([one, torch.randn(501, generator=RANDOM)]).view(-1, 3)
        for one in torch.cartesian_prod(special, special).T
    )
    expected, found = every_operation(a, b), Program(lambda inputs: every_operation(*inputs), [a, b])([a, b])
    assert expected.keys() >= ELEMENTWISE.keys() | COMPARISONS.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, rtol=5e-6, atol=1e-6, equal_nan=True, msg=name)


def rearranging(x, shared):
    wide = torch.cat([x @ DENSE, (SPARSE @ x.T).T, torch.ones_like(x)], dim=1) * shared[:, :1]
    view = wide[:, 3:7]
    view.mul_(x[:, ORDER])  # changes `wide` too
    square = (x.double() @ DENSE.double())[:, :4].unflatten(1, (2, 2)) + 1
    square.diagonal(dim1=1, dim2=2).add_(shared[:, 1:3])
    return wide.flip(1), square.sum(1), None, x


@pytest.fixture(scope="module")
def rearranged():
    return Program(lambda inputs: rearranging(*inputs), [torch.zeros(1, 5), torch.zeros(1, 3)])


@given(st.integers(1, 70), st.sampled_from(["C", "F", "with gaps"]), st.booleans(), st.integers(0, 1000))
def test_any_count_and_layout_of_voxels(rearranged, voxels, order, is_shared, seed):
    random = np.random.default_rng(seed)
    shapes = (voxels, 5), (1 if is_shared else voxels, 3)
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    layout = {"C": np.ascontiguousarray, "F": np.asfortranarray, "with gaps": lambda x: x.repeat(2, axis=1)[:, ::2]}
    tensors = [torch.from_numpy(layout[order](array)) for array in arrays]
    torch.testing.assert_close(rearranged(tensors), rearranging(*tensors), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x[x[:, 0] > 0], lambda x: x.sort(1).values, lambda x: x.T @ x, lambda x: x / x.sum()]
)
def test_what_cannot_be_fused_runs_as_it_is(function):
    x = torch.randn(40, 3, generator=RANDOM)
    torch.testing.assert_close(fused.Fusion(10**6)(function, x), function(x), rtol=0, atol=0)


def test_a_fit_and_its_training_load_neither_sympy_nor_torchs_compiler(tmp_path):
    code = """import sys, numpy, verdictmri, verdictmri.fitting.options as options
options.FitOptions.recipe, protocol = options.Recipe(steps=200, samples=2000), verdictmri.Protocol.read("prostate20")
verdictmri.fit(numpy.tile(numpy.exp(-protocol.b), (30_000, 1)), protocol, sigma=0.01, device="cpu")
print(*sorted({"llvmlite", "sympy", "torch._dynamo"} & sys.modules.keys()))"""
    environment = os.environ | {"VERDICTMRI_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["llvmlite"]


def test_damaged_code_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("VERDICTMRI_CACHE", str(tmp_path))
    x = torch.arange(20.0)
    for _ in range(2):
        monkeypatch.setattr(machine_code, "_loaded", {})
        assert Program(lambda inputs: inputs[0] * 3, [x])([x]).tolist() == list(range(0, 60, 3))
        (path,) = code_folder().glob("fused_*")
        path.write_bytes(path.read_bytes()[:-200])


@pytest.fixture
def both_ways(monkeypatch, caplog):
    """Runs something without and with fused code. Nothing may fall back on torch."""

    def run(work):
        caplog.set_level(logging.DEBUG, "verdictmri")
        found = []
        for fewest in (10**9, 1):
            monkeypatch.setattr(fused, "FEWEST_VOXELS", fewest)
            found.append(work())
        assert "not fused" not in caplog.text
        return found

    return run


@pytest.fixture
def brief_training(monkeypatch):
    monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", Recipe(steps=40))


def assert_same_maps(plain, found, tolerance=3e-4):
    assert found.keys() == plain.keys()
    for name, values in plain.items():
        scale = np.nanmax(np.abs(values), initial=0)
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance * scale, err_msg=name)


def spoilt(signals):
    """With a missing value, a b0 of zero, a dropout and an infinite value."""
    signals = signals.copy()
    rows = signals.reshape(-1, signals.shape[-1])
    rows[0, 3], rows[1, 0], rows[2, 1], rows[3, 2] = np.nan, 0, 0, np.inf
    return signals


@pytest.mark.parametrize("model", builtin.NAMES)
def test_each_model_gives_the_same_maps(model, both_ways, brief_training):
    table, _, signals, _ = scanned("ivim" if model == "adc" else model, (50,))
    options = {"signal_model": model, "method": "nlls" if model == "adc" else "dl", "sigma": 10}
    plain, found = both_ways(lambda: verdictmri.fit(spoilt(signals), protocol_of(table), device="cpu", **options))
    assert np.isnan(plain["chi2"][[0, 3]]).all()
    assert np.isfinite(plain["chi2"][4:]).all()
    assert_same_maps(plain, found)


@pytest.mark.parametrize(
    "options",
    [{"method": "amico", "noise_floor": 25}, {"method": "bayes", "voxelwise": True}, {"spatial": True}, {}],
    ids=["amico", "bayes", "spatial", "levelled"],
)
def test_each_way_of_fitting_an_image_gives_the_same_maps(options, both_ways, brief_training):
    signals = spoilt(measure(PROSTATE, random_tissue((9, 8, 3)), snr=50))
    options = options | {"sigma": np.broadcast_to(np.linspace(15, 25, 3), (9, 8, 3)), "voxel_size": (1, 1, 2)}
    plain, found = both_ways(lambda: verdictmri.fit(signals, protocol_of(PROSTATE), device="cpu", **options))
    assert_same_maps(plain, found, 1e-3)


@pytest.mark.parametrize(
    "recipe",
    [*(Recipe(name, steps=2) for name in ARCHITECTURES), Recipe(name="paper", samples=200, epochs=1)],
    ids=[*ARCHITECTURES, "paper"],
)
def test_every_network_gives_the_same_maps_whether_or_not_it_can_be_fused(recipe, monkeypatch):
    monkeypatch.setattr("verdictmri.fitting.options.FitOptions.recipe", recipe)
    signals = measure(PROSTATE, random_tissue((40,)), snr=50)
    plain = verdictmri.fit(signals, protocol_of(PROSTATE), sigma=20, device="cpu")
    monkeypatch.setattr(fused, "FEWEST_VOXELS", 1)
    assert_same_maps(plain, verdictmri.fit(signals, protocol_of(PROSTATE), sigma=20, device="cpu"))


@pytest.mark.parametrize(
    "options",
    [{"fix": {"fvasc": 0}, "method": "amico"}, {"fix": {"radius": 7}}, {"bounds": {"fvasc": (0, 0.2)}}, {"b0": 15}],
    ids=["no vessels", "fixed", "bounded", "weighted b0s"],
)
def test_changed_models_and_weighted_b0s_give_the_same_maps(options, monkeypatch, brief_training):
    table, options = PROSTATE.copy(), {"sigma": 20, "device": "cpu"} | options
    table[table[:, 0] == 0, 0] = options.pop("b0", 0)
    signals = measure(PROSTATE, random_tissue((40,)), snr=50)
    plain = verdictmri.fit(signals, protocol_of(table), **options)
    monkeypatch.setattr(fused, "FEWEST_VOXELS", 1)
    assert_same_maps(plain, verdictmri.fit(signals, protocol_of(table), **options))


def test_a_kept_fitter_serves_only_its_own_protocol_and_model(both_ways):
    signals, other = measure(PROSTATE, random_tissue((40,)), snr=80), PROSTATE * [1.2, 1, 1, 1, 1, 1, 1]
    cases = [(PROSTATE, {}), (other, {}), (other, {"fix": {"dic": 1.5}}), (PROSTATE, {}), (PROSTATE, {})]

    def fit_all():
        return [verdictmri.fit(signals, protocol_of(table), "amico", sigma=12, **more) for table, more in cases]

    for plain, found in zip(*both_ways(fit_all), strict=True):
        assert_same_maps(plain, found)


@pytest.mark.parametrize("table", [PROSTATE, BRAIN], ids=["prostate", "brain"])
def test_the_training_set_is_the_same(table, both_ways):
    model = ModelChoice().model_for(protocol := protocol_of(table))
    identity = ProtocolIdentity.of(protocol, model)
    plain, found = both_ways(lambda: training_set(model, identity, 800, torch.Generator().manual_seed(1))[0])
    assert (plain - found).abs().amax(1).quantile(0.98) < 1e-3  # an axis that is barely defined may turn


@pytest.mark.parametrize(("architecture", "activation"), [("resnet", "silu"), ("mlp", "relu")])
def test_gradients_are_autograds_also_after_the_weights_change(architecture, activation, caplog):
    caplog.set_level(logging.DEBUG, "verdictmri")
    body = body_class(architecture)(7, 3, width=20, activation=activation)
    gradients = as_fused_code(body, body.loss, torch.zeros(50, 7), torch.zeros(50, 3))
    assert "not fused" not in caplog.text
    for _ in range(2):
        batch = torch.randn(50, 7, generator=RANDOM), torch.randn(50, 3, generator=RANDOM)
        torch.testing.assert_close(gradients(*batch), by_autograd(body, body.loss)(*batch))
        with torch.no_grad():
            for weight in body.parameters():
                weight.normal_(0, 0.2, generator=RANDOM)


@given(st.integers(0, 1000), st.integers(1, 12))
def test_a_dropout_is_a_zero_far_below_the_noise_and_the_median_misfit(seed, volumes):
    random = np.random.default_rng(seed)
    predicted, sigma = random.uniform(0, 1, (200, volumes)), random.uniform(0, 0.1, (200, volumes))
    measured = (predicted + random.normal(0, 0.06, predicted.shape)) * (random.random(predicted.shape) > 0.15)
    gap = predicted - measured
    usual = np.maximum(sigma, 1.5 * np.quantile(np.abs(gap), 0.5, axis=1, method="lower", keepdims=True)).clip(min=0.01)
    found = has_dropouts(*map(torch.from_numpy, (measured, predicted, sigma)))
    np.testing.assert_array_equal(found, ((measured <= 0) & (gap > 6 * usual)).any(axis=1))
