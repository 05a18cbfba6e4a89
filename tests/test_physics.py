import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import BRAIN, PROSTATE, protocol_of
from scipy.integrate import quad

from verdictmri import Protocol
from verdictmri.fitting.objective import Objective, Targets
from verdictmri.physics.axes import axis_maps, frame_around, principal_axis
from verdictmri.physics.compartments import Sphere, astrosticks
from verdictmri.physics.equation import SignalEquation
from verdictmri.physics.models import choose_model
from verdictmri.physics.normalisation import Normaliser
from verdictmri.simulation.priors import sample_parameters

DOUBLE = torch.zeros((), dtype=torch.float64)
PROTOCOLS = pytest.mark.parametrize("table", [PROSTATE, BRAIN], ids=["prostate", "brain"])


def sphere_signal(b, small, big, radius, diffusivity):
    shape = Sphere(Protocol(b, None, small, big), DOUBLE)
    return shape.signal(shape.coefficients(DOUBLE.new_tensor([radius]), DOUBLE.new_tensor([diffusivity])))[0].numpy()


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


@pytest.mark.parametrize("b", [0, 1e-9, 0.05, 3])
def test_astrosticks_are_the_mean_of_sticks(b):
    weighting = DOUBLE.new_tensor(b).requires_grad_()
    signal = astrosticks(weighting, 8)
    signal.backward()
    assert signal.item() == pytest.approx(quad(lambda c: np.exp(-b * 8 * c**2), 0, 1)[0])
    assert weighting.grad.item() == pytest.approx(quad(lambda c: -8 * c**2 * np.exp(-b * 8 * c**2), 0, 1)[0])


@PROTOCOLS
def test_models_match_the_plain_equations(table):
    protocol = protocol_of(table)
    model = choose_model(None, protocol)
    values = {k: v.double() for k, v in sample_parameters(model, 200, torch.Generator().manual_seed(0)).items()}
    expected = oracle.attenuation(table, {name: value.numpy() for name, value in values.items()})
    np.testing.assert_allclose(SignalEquation(model, protocol, DOUBLE)(values), expected, atol=1e-5)


@PROTOCOLS
def test_derivatives_match_autograd(table):
    torch.manual_seed(0)
    protocol = protocol_of(table)
    model = choose_model(None, protocol)
    objective = Objective(SignalEquation(model, protocol, DOUBLE), "rician")
    points = torch.rand(5, model.unknowns).double()
    frames = frame_around(torch.nn.functional.normalize(torch.randn(5, 3).double()))
    targets = Targets(*torch.rand(3, 5, len(table)).double(), frames)
    rows = objective.linearised(points, targets)

    def plain(at):
        signal = objective.equation(objective.coordinates.values(at, frames))
        return (torch.hypot(signal, targets.floor) - targets.signal) * targets.weight

    for coordinate, direction in enumerate(torch.eye(model.unknowns).double()):
        residuals, slope = torch.autograd.functional.jvp(plain, points, direction.expand_as(points))
        torch.testing.assert_close(rows[coordinate], slope)
    torch.testing.assert_close(rows[-1], residuals)
    torch.testing.assert_close(objective.residuals(points, targets), residuals)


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
    voxels = Normaliser(protocol, DOUBLE)(DOUBLE.new_tensor([[90, 110, 50, 10, 40]]), DOUBLE.new_tensor([2]))
    np.testing.assert_allclose(voxels.signal, [[50 / 100, 10 / 40]])
    np.testing.assert_allclose(voxels.noise, [[2 / 100, 2 / 40]])
