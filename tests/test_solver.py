"""The compiled code: its arithmetic, its derivatives, its SDs and its cache."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from further_models import PROTOCOLS, table_for
from oracle import PROSTATE, measure, prostate_misfit, protocol_of, rmse, tissue_for

import verdictmri
from verdictmri.fitting.compiled import lanes
from verdictmri.fitting.compiled.lanes import new_rows, rows_of
from verdictmri.fitting.least_squares.fitters import BatchedLeastSquares
from verdictmri.models import builtin
from verdictmri.models.equation import SignalEquation
from verdictmri.models.noise import NoiseModel, expected_magnitude


@numba.njit
def exp_and_log(values):
    rows = rows_of(values)
    for row in range(0, len(values), 2):
        rows[row], rows[row + 1] = lanes.exp(rows[row]), lanes.log(rows[row + 1])


@numba.njit
def call(linearise, constants, point, data, products, slopes):
    linearise(rows_of(point), rows_of(data), rows_of(products), rows_of(slopes), constants)


def test_exp_and_log_are_right_to_single_precision():
    values = new_rows(400)
    values[::2], values[1::2] = (
        np.linspace(-29, 12, 3200).reshape(200, 16),
        np.geomspace(1e-7, 1e4, 3200).reshape(200, 16),
    )
    given = values.astype(float)
    exp_and_log(values)
    np.testing.assert_allclose(values[::2], np.exp(given[::2]), rtol=3e-6)
    np.testing.assert_allclose(values[1::2], np.log(given[1::2]), rtol=2e-7, atol=2e-7)


@pytest.mark.parametrize(("name", "jitter"), [*((name, 0) for name in builtin.NAMES[:-1]), ("verdict-brain", 0.01)])
def test_the_code_has_the_residuals_of_the_equation_and_the_derivatives_of_autograd(name, jitter):
    model, random = builtin.load(name), np.random.default_rng(0)
    table = table_for(name) if name in PROTOCOLS else tissue_for(name, ())[0].copy()
    table[:, 0] *= 1 + jitter * random.uniform(-1, 1, len(table))
    fitter = BatchedLeastSquares(model, protocol_of(table), NoiseModel("rician"))
    rows, size = len(fitter.measurements.protocol), len(fitter.coordinates) + 1
    point, data, products, slopes = map(new_rows, (size - 1, 3 * rows, size**2, (rows + size) * size))
    point[:], data[:] = random.uniform(0.05, 0.95, point.shape), random.uniform(0.1, 1, data.shape)
    call(fitter.linearisation.function, fitter.linearisation.constants, point, data, products, slopes)

    equation = SignalEquation(model, fitter.measurements.protocol, torch.zeros((), dtype=torch.float64))
    for lane in (0, 15):
        measured, floor, weight = torch.tensor(data[:, lane]).double().view(rows, 3).T

        def residuals(own, measured=measured, floor=floor, weight=weight):
            signal = equation.scaled(fitter.coordinates.arrays(own[:, None]), measured)[0]
            return (expected_magnitude(signal, floor) - measured) * weight

        own = torch.tensor(point[:, lane]).double()
        columns = torch.column_stack(
            [torch.autograd.functional.jacobian(residuals, own, vectorize=True), residuals(own)]
        )
        np.testing.assert_allclose(
            products[:, lane].reshape(size, size), (columns.T @ columns).tril(), rtol=1e-3, atol=2e-5
        )


@pytest.mark.parametrize("noise_model", ["rician", "gaussian"])
@pytest.mark.parametrize(("model", "snr"), [("verdict-prostate", 300), ("verdict-brain", 300), ("ivim", 100)])
def test_sd_maps_give_the_spread_over_repeated_scans(model, snr, noise_model):
    table, truth = tissue_for(model, (1,))
    signals = measure(table, {name: np.repeat(value, 2000, axis=0) for name, value in truth.items()}, snr)
    options = {"signal_model": model, "noise_model": noise_model, "sigma": 1000 / snr}
    maps = verdictmri.fit(signals, protocol_of(table), "nlls", **options)
    for name in truth.keys() - {"axis", "dic"}:
        assert np.median(maps[f"{name}sd"]) == pytest.approx(rmse(maps[name], truth[name]), rel=0.15), name


def test_a_parameter_that_the_data_do_not_determine_has_the_spread_of_its_range():
    signals = measure(PROSTATE, {"fic": np.zeros(1), "fee": 0.9, "fvasc": 0.1, "radius": 5})
    maps = verdictmri.fit(signals, protocol_of(PROSTATE), "nlls", fix={"fic": 0}, sigma=10)
    assert maps["radiussd"] == pytest.approx(15.09 / np.sqrt(12), rel=0.01)


@pytest.mark.parametrize("method", ["nlls", "amico", "bayes", "dl"])
def test_bic_is_the_misfit_and_a_price_for_each_unknown(prostate, method):
    """Only least squares is at its optimum. The others' misfit lies between that and the one of their own maps."""
    signals = prostate[0, 0]
    maps, best = (verdictmri.fit(signals, protocol_of(PROSTATE), one, sigma=12.5) for one in (method, "nlls"))
    own, least = (prostate_misfit(signals, one, 12.5) + 3 * np.log(15) for one in (maps, best))
    assert (maps["bic"] < 1.005 * own).all()
    assert (maps["bic"] > (0.995 if method == "nlls" else 0.95) * least).all()


def test_a_voxels_maps_do_not_depend_on_its_lane_or_thread(brain):
    table, signals = tissue_for("verdict-brain", ())[0], brain.reshape(-1, 153)
    forwards = verdictmri.fit(signals, protocol_of(table), "nlls", sigma=12.5, nprocs=1)
    backwards = verdictmri.fit(signals[::-1], protocol_of(table), "nlls", sigma=12.5, nprocs=2)
    np.testing.assert_allclose(forwards["chi2"], backwards["chi2"][::-1], rtol=1e-3)


def test_compiled_code_is_kept_without_a_writable_home(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below it, even by root
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "VERDICTMRI_CACHE"), str(tmp_path / "file/home"))
    script = "import numpy, verdictmri as v; p = v.Protocol.read('prostate20'); v.fit(numpy.exp(-p.b), p, 'nlls')"
    environment = os.environ | nowhere | {"TMPDIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in "12")
    assert (first.count("data saved"), second.count("data saved"), second.count("data loaded")) == (4, 0, 4)
    (folder,) = tmp_path.glob("verdictmri-code-*")
    assert folder.stat().st_mode & 0o077 == 0
