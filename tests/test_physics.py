import numpy as np
import oracle
import pytest
import torch
from further_models import PROTOCOLS
from hypothesis import given
from hypothesis import strategies as st
from oracle import protocol_of
from scipy.integrate import quad

from verdictmri import Protocol
from verdictmri.models import builtin
from verdictmri.models.axes import axis_maps, principal_axis
from verdictmri.models.choice import load_model
from verdictmri.models.equation import SignalEquation
from verdictmri.models.model_file import model_from
from verdictmri.models.noise import NoiseLevels
from verdictmri.models.normalisation import Normaliser
from verdictmri.simulation.priors import sample_parameters

DOUBLE = torch.zeros((), dtype=torch.float64)
MODELS = pytest.mark.parametrize("name", [name for name in builtin.NAMES if name not in ("adc", *PROTOCOLS)])


def signal_of(shape, protocol, **arguments):
    """Of a model of this one shape, whose bounds are wide."""
    bounds = {"radius": [0.01, 20], "diffusivity": [0.05, 3 if shape == "sphere" else 50]}
    compartment = {"fraction": "f", "shape": shape} | {name: name for name in arguments}
    model = model_from({"name": shape, "compartment": [compartment], "parameters": {n: bounds[n] for n in arguments}})
    values = {
        name: torch.as_tensor(value, dtype=torch.float64).view(1) for name, value in (arguments | {"f": 1}).items()
    }
    return SignalEquation(model, protocol, DOUBLE)(values)[0]


def sphere_signal(b, small, big, radius, diffusivity):
    return signal_of("sphere", Protocol(b, None, small, big), radius=radius, diffusivity=diffusivity).numpy()


def test_sphere_matches_the_gaussian_phase_reference(reference):
    rows = np.loadtxt(reference / "sphere/gaussian_phase.csv", delimiter=",", skiprows=1)
    ours = [sphere_signal([b], small, big, radius, d)[0] for b, big, small, radius, d, _ in rows]
    assert len(rows) == 140
    np.testing.assert_allclose(ours, rows[:, -1], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("small", "tolerance"), [(30, 0.001), (1, 0.006)])
def test_sphere_is_near_the_exact_signal(reference, small, tolerance):
    exact = np.loadtxt(reference / f"sphere/misst_sphere_signal_smalldelta_{small}ms_bigdelta_40ms_radius_5um.txt")
    np.testing.assert_allclose(sphere_signal(np.linspace(0, 3000, 100), small, 40, 5, 2), exact, atol=tolerance, rtol=0)


@given(st.floats(0.01, 20), st.floats(0.1, 3), st.integers(3, 30), st.integers(0, 70))
def test_sphere_matches_the_plain_series(radius, diffusivity, small, gap):
    expected = oracle.sphere(1.0, small, small + gap + 5, radius, diffusivity)
    assert sphere_signal([1000], small, small + gap + 5, radius, diffusivity)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("b", [0, 0.05, 3])
def test_astrosticks_are_the_mean_of_sticks(b):
    diffusivity = DOUBLE.new_tensor(8).requires_grad_()
    signal = signal_of("astrosticks", Protocol([1000 * b, 1000]), diffusivity=diffusivity)[0]
    signal.backward()
    assert signal.item() == pytest.approx(quad(lambda c: np.exp(-b * 8 * c**2), 0, 1)[0])
    assert diffusivity.grad.item() == pytest.approx(
        quad(lambda c: -b * c**2 * np.exp(-b * 8 * c**2), 0, 1)[0], abs=1e-7
    )


@MODELS
def test_models_match_the_plain_equations(name):
    table, model = oracle.tissue_for(name, ())[0], load_model(name)
    values = {k: v.double() for k, v in sample_parameters(model, 200, torch.Generator().manual_seed(0)).items()}
    expected = oracle.attenuation(table, {key: value.numpy() for key, value in values.items()})
    np.testing.assert_allclose(SignalEquation(model, protocol_of(table), DOUBLE)(values), expected, atol=1e-5)


def test_principal_axis_matches_eigh():
    matrices = np.random.default_rng(0).normal(size=(500, 3, 3))
    matrices += matrices.mT
    axis = principal_axis(torch.tensor(matrices[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])).numpy()
    assert oracle.degrees_between(axis, np.linalg.eigh(matrices)[1][..., -1]).max() < 0.01


@given(st.tuples(*[st.integers(-3, 3)] * 3).filter(any))
def test_angles_give_the_axis_back(vector):
    axis = torch.nn.functional.normalize(DOUBLE.new_tensor([vector]))
    theta, phi, upper = (value[0].numpy() for value in axis_maps(axis).values())
    assert 0 <= phi <= np.pi / 2
    assert -np.pi < theta <= np.pi
    expected = [np.sin(phi) * np.cos(theta), np.sin(phi) * np.sin(theta), np.cos(phi)]
    np.testing.assert_allclose(upper, expected, atol=1e-12)
    assert abs(upper @ axis[0].numpy()) == pytest.approx(1)


def test_each_echo_time_is_divided_by_its_own_b0s():
    protocol = Protocol([0, 0, 500, 1000, 0], None, 10, 30, [60, 60, 60, 80, 80])
    voxels = Normaliser(load_model("verdict-prostate"), protocol, DOUBLE)(
        DOUBLE.new_tensor([[90, 110, 50, 10, 40]]), NoiseLevels(DOUBLE.new_full((1, 5), 2))
    )
    np.testing.assert_allclose(voxels.signal, [[50 / 100, 10 / 40]])
    np.testing.assert_allclose(voxels.noise, [[2 / 100, 2 / 40]])
