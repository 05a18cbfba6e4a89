"""Models that exist only as files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import assert_mentions, assert_same, read_maps, read_sidecar, read_table, run, write_shells
from hypothesis import given
from hypothesis import strategies as st
from model_files import BALL, CONSTANTS, SPHERE, VESSELS, draw_tissue, is_determined, write_model
from oracle import BRAIN, NECK, PROSTATE, measure, of_any_model, protocol_of, rmse, tissue_for

import verdictmri
from verdictmri import InputError
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice, describe_model, described_model, load_model
from verdictmri.models.model_file import model_from

WATER = {"fraction": "ffw", "shape": "ball", "diffusivity": "dfw"}
STICK = {"fraction": "fvasc", "shape": "stick", "diffusivity": "dvasc"}
TRIED = {
    "dic free": ([SPHERE, BALL, VESSELS], CONSTANTS | {"dic": [0.5, 3]}),
    "free water": ([SPHERE, BALL, WATER, VESSELS], CONSTANTS | {"dee": 1.2, "dfw": 3}),
    "dvasc free": ([SPHERE, BALL, VESSELS], CONSTANTS | {"dvasc": [4, 40]}),
    "stick": ([SPHERE, BALL, STICK], CONSTANTS | {"dvasc": [3.05, 10]}),
}
RANGES = {
    "sphere": {"radius": [2, 15], "diffusivity": [0.5, 3]},
    "ball": {"diffusivity": [0.5, 3]},
    "stick": {"diffusivity": [0.5, 6]},
    "astrosticks": {"diffusivity": [2, 30]},
    "zeppelin": {"parallel": [0.8, 3], "transverse": [0.1, 1.5]},
    "dot": {},
}


def random_model(seed):
    """Two to four different shapes. Each argument is free or constant, and a fifth of the models relax."""
    random, compartments, parameters = np.random.default_rng(seed), [], {}
    for shape in random.choice(list(RANGES), random.integers(2, 5), replace=False).tolist():
        ranges = RANGES[shape] | ({"t2": [40, 200]} if seed % 5 == 4 else {})
        compartments.append({"fraction": f"f_{shape}", "shape": shape} | {key: f"{key}_{shape[:3]}" for key in ranges})
        for key, bounds in ranges.items():
            is_free = key != "t2" and random.random() < 0.7
            parameters[f"{key}_{shape[:3]}"] = bounds if is_free else round(random.uniform(*bounds), 2)
    return compartments, parameters


def share_recovered(path, table, compartments, parameters):
    tissue = draw_tissue(compartments, parameters, 600, np.random.default_rng(1))
    model = write_model(path, compartments, parameters)
    maps = verdictmri.fit(
        of_any_model(table, compartments, tissue), protocol_of(table), "nlls", signal_model=model, sigma=0
    )
    determined = is_determined(table, compartments, parameters, tissue)
    worst = np.max([np.abs(maps[one["fraction"]] - tissue[one["fraction"]]) for one in compartments], axis=0)
    # Where the protocol determines next to none to that standard, all voxels count.
    return np.mean(worst[determined if determined.sum() > 50 else slice(None)] < 0.02)


@pytest.mark.parametrize("name", TRIED)
def test_variants_of_the_prostate_model_are_fitted(tmp_path, name):
    for table in [BRAIN] if name == "stick" else [PROSTATE, BRAIN]:
        assert share_recovered(tmp_path / "mine.toml", table, *TRIED[name]) >= 0.97


@pytest.mark.parametrize("seed", range(10))
def test_random_models_are_fitted(tmp_path, seed):
    assert share_recovered(tmp_path / "mine.toml", BRAIN, *random_model(seed)) >= 0.97


def test_s0_and_t2_are_fitted_together(tmp_path):
    compartments = [SPHERE | {"t2": "t2in"}, BALL | {"t2": "t2out"}]
    parameters = {"radius": [2, 15], "dic": 2, "dee": [0.5, 3], "t2in": [20, 120], "t2out": [120, 500]}
    tissue = draw_tissue(compartments, parameters, 200, np.random.default_rng(0))
    model = write_model(tmp_path / "relaxing.toml", compartments, parameters, scaling="s0")
    signals = 800 * of_any_model(BRAIN, compartments, tissue, divided=False)
    maps = verdictmri.fit(signals, protocol_of(BRAIN), "nlls", signal_model=model, sigma=0)
    for name, values in (tissue | {"s0": 800}).items():
        if name != "dic":
            assert np.quantile(np.abs(maps[name] / values - 1), 0.95) < 0.02, name


@pytest.mark.parametrize("method", ["nlls", "amico", "bayes"])
def test_neither_order_nor_spelling_means_anything(tmp_path, prostate, method):
    names = {"fic": "lambda", "fee": "Rest_sd", "fvasc": "fic", "radius": "R", "dic": "exp", "dee": "dp", "dvasc": "t0"}
    compartments = [{key: names.get(word, word) for key, word in one.items()} for one in (VESSELS, BALL, SPHERE)]
    parameters = {names[name]: value for name, value in reversed((CONSTANTS | {"radius": [0.01, 15.1]}).items())}
    model = write_model(tmp_path / "odd.toml", compartments, parameters)
    ours, built_in = (
        verdictmri.fit(prostate[:3], protocol_of(PROSTATE), method, signal_model=m) for m in (model, None)
    )
    for name in ("fic", "fee", "fvasc", "radius"):
        np.testing.assert_array_equal(ours[names[name]], built_in[name])


@pytest.mark.parametrize("method", ["amico", "bayes"])
def test_the_grid_fitters_take_a_sphere_and_a_ball(tmp_path, method):
    parameters = {"radius": [2, 12], "dic": 2, "dee": [1.5, 3]}
    tissue = draw_tissue([SPHERE, BALL], parameters, 100, np.random.default_rng(0))
    model = write_model(tmp_path / "two.toml", [SPHERE, BALL], parameters)
    signals = of_any_model(PROSTATE, [SPHERE, BALL], tissue)
    maps = verdictmri.fit(signals, protocol_of(PROSTATE), method, signal_model=model, sigma=0.002)
    assert rmse(maps["fic"], tissue["fic"]) < (0.05 if method == "amico" else 0.02)


def test_two_exponentials_under_other_names_get_their_priors_and_networks(tmp_path, brief_ivim_training):
    balls = [{"fraction": f"f{name}", "shape": "ball", "diffusivity": name} for name in ("fast", "slow")]
    model = write_model(tmp_path / "two.toml", balls, {"slow": [0, 5], "fast": [5, 500]}, scaling="s0")
    truth = tissue_for("ivim", (200,))[1]
    for options in ({"method": "bayes"}, {"model": "ivim-net-mod"}):
        maps = verdictmri.fit(measure(NECK, truth, 100), protocol_of(NECK), signal_model=model, **options)
        assert rmse(maps["ffast"], truth["fp"]) < 0.03
        np.testing.assert_allclose(maps["ffast"] + maps["fslow"], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "method", "reason"), [("stick", "amico", "without an axis"), ("free water", "bayes", "room for")]
)
def test_the_grid_fitters_say_why_they_cannot_fit_a_model(tmp_path, prostate, name, method, reason):
    with pytest.raises(InputError, match=f"cannot fit mine: .*{reason}"):
        verdictmri.fit(
            prostate, protocol_of(PROSTATE), method, signal_model=write_model(tmp_path / "mine.toml", *TRIED[name])
        )


def test_a_model_file_serves_every_command_and_is_not_needed_afterwards(study, open_page):
    compartments = [STICK | {"fraction": "f_v"}, SPHERE | {"fraction": "f_in", "radius": "R"}, BALL]
    parameters = {"R": [2, 15], "dic": 1, "dee": 1.5, "dvasc": [3.05, 10]}
    path = write_model(study.folder / "my_tissue.v2.toml", compartments, parameters, source="<b>Us</b>")
    model, weights = ["--signal-model", path], study.folder / "net.safetensors"
    run("simulate", study.bids, *model, "--shape", 12, 12, 6, "--voxel-size", 8, 8, 8, "--snr", 100)
    run("train", weights, "--bids", study.bids, *model, "--steps", 600)
    truth = read_maps(study.bids / "derivatives")
    for command, *options in (["fit-nlls"], ["fit-dl", "--weights", weights]):
        run(command, study.bids, study.out, *model, *options)
        maps = read_maps(study.out, "*desc-resnet_*" if options else "*")
        assert rmse(maps["fin"], truth["fin"]) < 0.04
    assert "my_tissue.v2 (chosen)" in run("inspect", study.bids, *model)
    brief = ["--model", "resnet", "--steps", 20, "--test-voxels", 100]
    run("benchmark", study.folder / "benchmark", "--bids", study.bids, *model, *brief)
    assert "R" in {row["param"] for row in read_table(study.folder / "benchmark/metrics.tsv")}

    path.write_text(path.read_text().replace("dee = 1.5", "dee = 1.6"))
    assert "constants" in run("fit-dl", study.bids, study.folder / "other", *model, "--weights", weights, status=65)
    path.unlink()
    run("group", study.bids, study.out)
    assert {"fin", "R", "dvasc", "cellularity"} <= {
        row["param"] for row in read_table(study.out / "group/agreement.tsv")
    }
    page = open_page(study.out / "sub-01_model-mytissuev2_desc-nlls.html")
    assert all(page.locator(f"#map-{name} canvas").is_visible() for name in ("f_in", "f_insd", "R", "axis", "adc"))
    assert "<b>Us</b>" in page.inner_text("body")


def test_maps_of_a_model_file_are_exported(study, reference):
    import pydicom

    (folder := study.bids / "sub-01/dwi").mkdir(parents=True)
    for path in (reference / "scanner/ge/Ref").iterdir():
        shutil.copyfile(path, folder / f"sub-01_dwi{path.suffix}")
    model = write_model(study.folder / "one.toml", [BALL | {"diffusivity": "D_app"}], {"D_app": [0, 4]}, scaling="s0")
    study.fit("--signal-model", model, command="fit-nlls")
    run("export-dicom", study.out, study.folder / "dicom", "--source", reference / "scanner/ge/In")
    found = {pydicom.dcmread(path).SeriesDescription for path in study.folder.glob("dicom/*param*/0001.dcm")}
    assert found == {"Dapp [0.001 um2/ms] one nlls RESEARCH", "Dappsd [0.0001 um2/ms] one nlls RESEARCH"}


def test_a_printed_model_is_the_built_in_one(study, shells, clean):
    assert_mentions(run("models"), *builtin.NAMES, "fit-amico")
    (path := study.folder / "copy.toml").write_text(run("models", "verdict-prostate"), encoding="utf-16")
    assert_same(study.fit("--signal-model", path), clean, 0)
    assert model_from(read_sidecar(study.out)["Model"]["Definition"]) == load_model("verdict-prostate")


def test_files_that_differ_only_in_their_equation_are_told_apart(study, prostate):
    for label, shared in (("01", "dic"), ("02", "dee")):
        write_shells(study.bids, prostate, PROSTATE, name=f"sub-{label}_acq-{{}}")
        compartments = [SPHERE, BALL, VESSELS | {"diffusivity": shared}]
        model = write_model(study.folder / "mine.toml", compartments, {"radius": [1, 15], "dic": 1, "dee": 3})
        run("fit-amico", study.bids, study.out, "--signal-model", model, "--participant-label", label, "--no-report")
    assert "--overwrite" in run("fit-amico", study.bids, study.out, "--signal-model", model, "--no-report", status=65)
    assert "differs in: equation" in run("group", study.bids, study.out)


@pytest.mark.parametrize("name", builtin.NAMES[:-1])
@pytest.mark.parametrize("choice", [{}, {"b_range": (0, np.inf)}, "changed"])
def test_a_description_gives_its_model_back(name, choice):
    if choice == "changed":
        held = {"radius": 5, load_model(name).fractions[-1]: 0.1}
        choice = {"fix": {"dp": 20}, "bounds": {"fp": (0, 0.4)}} if name == "ivim" else {"fix": held}
    model = ModelChoice(**choice).applied_to(load_model(name))
    assert described_model(json.loads(json.dumps(describe_model(model)))) == model


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"sphere"', '"cylinder"', ["compartment 1: shape", "cylinder", "zeppelin"]),
        ('radius = "radius"\n', "", ["compartment 1: radius is missing"]),
        ('radius = "radius"', "radius = 5", ["compartment 1: radius is 5"]),
        ('diffusivity = "dee"', 'difusivity = "dee"', ["compartment 2", "difusivity"]),
        ("dee = 2\n", "", ["parameters.dee is missing"]),
        ("dee = 2", "dee = 0.002", ["dee cannot be 0.002", "µm²/ms"]),
        ("dee = 2", "dee = 2\nde = 1", ["parameters", "de,"]),
        ("dee = 2", "dee = \"__import__('os')\"", ["parameters.dee"]),
        ("dee = 2", "dee = nan", ["parameters.dee"]),
        ("[1, 15]", "[15, 1]", ["radius cannot be 15 to 1"]),
        ("[1, 15]", "[1, 15", ["not valid TOML", "line"]),
        ('"fee"', '"fic"', ["fic names two"]),
        ('"fee"', '"FIC"', ["FIC", "file name"]),
        ('"fee"', '"chi2"', ["chi2", "file name"]),
        ('"fee"', '"../x"', ["compartment 2: fraction"]),
        ('name = "mine"', 'name = "../mine"', ["name is"]),
        ('name = "mine"', 'name = "mine"\nscaling = "none"', ["scaling"]),
        ('name = "mine"', 'name = "mine"\n' + "#" * 70_000, ["limit of 64 KiB"]),
        ("[parameters]", '[[compartment]]\nfraction = "x"\nshape = "dot"\n' * 6 + "[parameters]", ["1 to 8"]),
    ],
    ids=range(19),
)
def test_a_bad_file_is_refused_with_its_key(study, old, new, words):
    path = write_model(study.folder / "mine.toml", [SPHERE, BALL, VESSELS], CONSTANTS)
    path.write_text(path.read_text().replace(old, new))
    assert_mentions(run("simulate", study.bids, "--signal-model", path, status=65), "mine.toml", *words)


@given(st.data())
def test_any_content_is_a_model_or_is_refused(data):
    content = describe_model(load_model(data.draw(st.sampled_from(builtin.NAMES))))["Definition"]
    odd = st.sampled_from([0, -1, 2.5, True, "", "dic", "dp", "log", [], [0, "dic"], [1, 2], [[1]], {}, {"a": 1}])
    for _ in range(2):
        tables = [content, *(v for v in content.values() if isinstance(v, dict) and v)]
        tables += [
            t for key in ("compartment",) if isinstance(content[key], list) for t in content[key] if isinstance(t, dict)
        ]
        table = data.draw(st.sampled_from(tables))
        table[data.draw(st.sampled_from(sorted(table)))] = data.draw(odd)
    try:
        model = model_from(content)
    except InputError as error:
        assert str(error)  # noqa: PT017
    else:
        assert all(model.quantity(name).unit for name in model.maps + model.deviations)


def test_no_code_outside_the_model_files_names_a_model_or_its_parameters():
    package = Path(verdictmri.__file__).parent
    names = {*builtin.NAMES, *(name for model in builtin.NAMES for name in load_model(model).all_parameters)}
    # Compartments have keys of these names, the phantom has tissues with these properties, and BIDS has `_ADC`.
    quoted = re.compile(rf"""["']({"|".join(names - {"radius", "t1"})})["']|is_(ivim|verdict|adc)""")
    files = [path for path in package.rglob("*") if path.suffix in (".py", ".html", ".js")]
    naming = {path.relative_to(package).as_posix() for path in files if quoted.search(path.read_text(encoding="utf-8"))}
    assert naming == {"models/builtin/__init__.py", "io/bids/discovery.py", "simulation/phantom.py"}
