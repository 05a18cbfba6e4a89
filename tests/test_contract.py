"""Every fitter with every signal model: it meets the contract, or is refused with the reason."""

import numpy as np
import pytest
from datasets import run, write_table
from further_models import HEADER, PROTOCOLS, scanned
from oracle import degrees_between, measure, protocol_of, rmse, tissue_for
from scipy.stats import spearmanr

import verdictmri
from verdictmri import InputError
from verdictmri.models import builtin
from verdictmri.models.choice import load_model

ISOTROPIC = ["verdict-prostate", "verdict-prostate-dee"]
COMPARTMENTS = ["verdict-brain", "verdict-brain-fw", *ISOTROPIC, *PROTOCOLS, "ivim"]
FITTERS = {
    "resnet": ({"method": "dl"}, COMPARTMENTS),
    "resnetss": ({"method": "dl", "self_supervised": True}, COMPARTMENTS),
    "ivimnet": ({"method": "dl", "model": "ivim-net"}, ["ivim"]),
    "ivimnetmod": ({"method": "dl", "model": "ivim-net-mod"}, ["ivim"]),
    "nlls": ({"method": "nlls"}, [*COMPARTMENTS, "adc"]),
    "nllsscipy": ({"method": "nlls", "solver": "scipy"}, [*COMPARTMENTS, "adc"]),
    "amico": ({"method": "amico"}, [*ISOTROPIC, "impulsed"]),
    "bayes": ({"method": "bayes"}, [*ISOTROPIC, "impulsed", "ivim"]),
}


@pytest.fixture(scope="module")
def brief_weights(tmp_path_factory):
    def weights(model, table):
        if not (path := folder / f"{model}.safetensors").exists():
            run(
                "train",
                path,
                "--protocol",
                write_table(folder / "p.tsv", table, " ".join(HEADER.split()[: table.shape[1]])),
                "--signal-model",
                model,
                "--steps",
                1500,
            )
        return path

    folder = tmp_path_factory.mktemp("weights")
    return weights


@pytest.mark.parametrize(
    ("model", "fitter"),
    [(model, name) for model in COMPARTMENTS for name, (_, able) in FITTERS.items() if model in able],
)
def test_maps_are_right_and_consistent(model, fitter, brief_weights, brief_ivim_training, monkeypatch):
    monkeypatch.setattr("verdictmri.networks.plans._FINE_TUNING_STEPS", 50)
    table, truth, signals, snr = scanned(model, (7, 6) if fitter == "nllsscipy" else (30, 20))
    options = FITTERS[fitter][0] | {"signal_model": model, "sigma": 1000 / snr}
    if fitter.startswith("resnet"):
        options["weights"] = brief_weights(model, table)
    signals[0, 0, -1], mask = np.nan, np.ones(signals.shape[:2], bool)
    mask[0, 1], before = False, signals.copy()
    maps = verdictmri.fit(signals, protocol_of(table), mask=mask, nprocs=1 + (model == "ivim"), **options)

    np.testing.assert_array_equal(signals, before)
    assert {*truth, "chi2", "bic", "unexplained"} <= maps.keys()
    assert (f"{next(iter(truth))}sd" in maps) == (fitter in ("resnet", "bayes", "nlls", "nllsscipy"))
    for name, image in maps.items():
        assert (image.dtype, image.shape) == (np.float32, mask.shape + (3,) * (name == "axis"))
        assert np.isnan(image[0, 0]).all()
        assert not image[0, 1].any()
        assert np.isfinite(image[1:]).all() or name == "cellularity"
    maps, truth = ({name: image[1:] for name, image in images.items()} for images in (maps, truth))
    for name, (low, high) in load_model(model).bounds.items():
        assert (low - 1e-6 <= maps[name]).all()
        assert (maps[name] <= (maps["dpar"] if name == "dtra" else high) + 1e-5).all()
    assert 0.4 < np.median(maps["chi2"]) < 4
    if model == "ivim":
        assert rmse(maps["fp"], truth["fp"]) < 0.03
        assert np.median(maps["s0"]) == pytest.approx(1000, rel=0.01)
        return
    # The best constant answers would be off by the truth's SDs: 0.13, and 2 µm in the median, with no correlation.
    main = next(iter(truth))
    assert rmse(maps[main], truth[main]) < 0.09
    # With dee free the radius is less certain, and AMICO's ridge biases it.
    limit = 1.6 if fitter == "amico" else 1.2 if model.endswith("dee") else 1.0
    assert np.median(np.abs(maps["radius"] - truth["radius"])) < limit
    assert spearmanr(maps["radius"].ravel(), truth["radius"].ravel()).statistic > 0.55
    np.testing.assert_allclose(sum(maps[name] for name in truth if name.startswith("f")), 1, atol=1e-5)
    resolved = np.isfinite(maps["cellularity"])
    assert resolved[maps["radius"] > 3.5].all()
    np.testing.assert_allclose(maps["cellularity"][resolved], (maps[main] / maps["radius"] ** 3)[resolved], rtol=1e-4)
    if "axis" in truth:
        assert np.median(degrees_between(maps["axis"], truth["axis"])) < 2


@pytest.mark.parametrize(
    ("model", "fitter"),
    [(model, name) for model in builtin.NAMES for name, (_, able) in FITTERS.items() if model not in able],
)
def test_other_pairs_are_refused_with_the_reason(model, fitter):
    table, _, signals, _ = scanned(model, (2,))
    with pytest.raises(InputError, match=f"cannot fit {model}: .*It fits .*{FITTERS[fitter][1][-1]}"):
        verdictmri.fit(signals, protocol_of(table), signal_model=model, **FITTERS[fitter][0])


@pytest.mark.parametrize("fitter", ["resnet", "nlls", "nllsscipy", "amico", "bayes"])
def test_a_voxel_does_not_depend_on_the_others(fitter):
    table, truth = tissue_for("verdict-prostate", (30,))
    signals = measure(table, truth, snr=50)
    together, alone = (
        verdictmri.fit(s, protocol_of(table), sigma=20, **FITTERS[fitter][0]) for s in (signals, signals[5])
    )
    assert alone["fic"].shape == ()
    assert alone["fic"] == pytest.approx(together["fic"][5], abs=1e-3)
