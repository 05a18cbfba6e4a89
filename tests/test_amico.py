import numpy as np
import pytest
import torch
from datasets import read_sidecar
from hypothesis import given
from hypothesis import strategies as st
from oracle import BRAIN, PROSTATE, RADII, amico_weights, measure, protocol_of, ridge, tissue_for

import verdictmri
from verdictmri.fitting.amico import NonnegativeRidge
from verdictmri.fusion.fused import Fusion

JITTERED = PROSTATE * np.where(np.arange(7) == 0, np.random.default_rng(0).uniform(0.99, 1.01, (20, 1)), 1)


@pytest.mark.parametrize("snr", [10, 50, np.inf])
@pytest.mark.parametrize("table", [PROSTATE, JITTERED, BRAIN], ids=["prostate", "jittered", "brain"])
@pytest.mark.parametrize("outer", [[2.0], np.linspace(0.5, 3, 6)], ids=["fixed", "free"])
def test_amico_solves_the_published_problem(table, snr, outer):
    model = "verdict-prostate" + "-dee" * (len(outer) > 1)
    signals = measure(table, tissue_for(model, (100,))[1], snr)
    maps = verdictmri.fit(signals, protocol_of(table), "amico", signal_model=model)

    kind = np.repeat([0, 1, 2], [17, len(outer), 1])
    tissue = dict(zip(("fic", "fee", "fvasc"), np.eye(3)[:, kind], strict=True))
    tissue |= {"radius": np.resize(RADII, len(kind)), "dee": np.r_[np.ones(17), outer, 1]}
    x = amico_weights(table, tissue, signals)
    for number, name in enumerate(("fic", "fee", "fvasc")):
        np.testing.assert_allclose(maps[name], x[:, kind == number].sum(1) / x.sum(1), atol=2e-4)
    cells = x[:, :17].sum(1) > 0.01
    np.testing.assert_allclose(maps["radius"][cells], x[cells, :17] @ RADII / x[cells, :17].sum(1), atol=0.01)


@given(st.integers(0, 10_000), st.integers(1, 8), st.integers(1, 25))
def test_the_solver_is_exact_for_any_dictionary(seed, rows, count):
    random = np.random.default_rng(seed)
    atoms, data = random.uniform(-0.2, 1, (rows, count)), random.normal(0.5, 1, (rows, 10))
    solver = NonnegativeRidge(torch.tensor(atoms), Fusion())
    found = solver.solution(solver.residual(torch.tensor(data).T))
    np.testing.assert_allclose(found.T, [ridge(atoms, y) for y in data.T], atol=1e-6)


def test_the_command_takes_the_prostate_model(study, shells, prostate):
    maps = study.fit(command="fit-amico")
    assert list(study.out.rglob("sub-01_model-verdictprostate_param-fic_desc-amico_dwimap.nii.gz"))
    assert read_sidecar(study.out)["Model"]["Options"]["Method"] == "amico"
    np.testing.assert_allclose(maps["fic"], verdictmri.fit(prostate, protocol_of(PROSTATE), "amico")["fic"], atol=1e-4)
