"""What a protocol can determine: `design`, and the parameters that a scan leaves open."""

from itertools import combinations

import numpy as np
import pytest
from datasets import assert_mentions, read_sidecar, read_table, run, write_shells, write_table
from oracle import BRAIN, PROSTATE, attenuation, measure, protocol_of, rician_mean

import verdictmri
from verdictmri import Protocol

LESION = {"fic": 0.5, "fvasc": 0.12, "fee": 0.38, "radius": 8.0}
GLIOMA = LESION | {"dic": 1.2, "dpar": 2.0, "dtra": 0.7}


def as_option(tissue):
    return "--tissue", ",".join(f"{name}={value}" for name, value in tissue.items() if name != "fee") + ",t2=100"


def deviations(folder):
    return {row["param"]: row["sd"] for row in read_table(folder / "precision.tsv")}


@pytest.mark.parametrize(("preset", "table", "tissue"), [("prostate20", PROSTATE, LESION), ("brain153", BRAIN, GLIOMA)])
def test_the_sds_are_those_of_least_squares(tmp_path, preset, table, tissue):
    run("design", tmp_path, "--protocol", preset, "--snr", 150, *as_option(tissue))
    voxels = {name: np.full(1500, value) for name, value in tissue.items()}
    if "dpar" in tissue:
        axis = np.random.default_rng(0).normal(size=(1500, 3))
        voxels["axis"] = axis / np.linalg.norm(axis, axis=1, keepdims=True)
    maps = verdictmri.fit(measure(table, voxels, 150), protocol_of(table), "nlls", sigma=1000 / 150)
    assert deviations(tmp_path) == pytest.approx({name: maps[name].std() for name in tissue}, rel=0.25)


def cramer_rao(table, snr, floor=1e-4):
    """Of fic, fee, fvasc and the radius, with an unknown S0 for each echo time."""
    centre, steps = attenuation(table, {k: np.array(v) for k, v in LESION.items()}), 1e-6 * np.eye(3)
    moved = {"fic": 0.5 + steps[0], "fvasc": 0.12 + steps[1], "fee": 0.38 - steps[0] - steps[1], "radius": 8 + steps[2]}
    slopes = [*(attenuation(table, moved) - centre) / 1e-6, *(centre * (table[:, 6] == te) for te in {*table[:, 6]})]
    signal = centre * (decay := np.exp(-(table[:, 6] - 50) / 100))
    mean, higher = (rician_mean(signal + step, floor) for step in (0, 1e-6))
    variance_share = (signal**2 + 2 * floor**2 - mean**2) / floor**2
    scores = np.array(slopes) * decay * snr * (higher - mean) / 1e-6 / np.sqrt(variance_share)
    covariance = np.linalg.inv(scores @ scores.T)[:3, :3]
    to_maps = np.array([[1, 0, 0], [-1, -1, 0], [0, 1, 0], [0, 0, 1]])
    return np.sqrt(np.diag(to_maps @ covariance @ to_maps.T))


@pytest.mark.parametrize("count", [3, 4])
def test_the_kept_shells_are_those_of_an_exhaustive_search(tmp_path, count):
    run("design", tmp_path, "--protocol", "prostate20", "--snr", 1000, *as_option(LESION), "--keep", count)
    assert list(deviations(tmp_path).values()) == pytest.approx(cramer_rao(PROSTATE, 1000), rel=0.01)
    tables = [np.vstack(subset) for subset in combinations(PROSTATE.reshape(5, 4, 7), count)]
    best = min(tables, key=lambda table: np.square(cramer_rao(table, 1000) / [1, 1, 1, 15.09]).sum())
    shortened = Protocol.read(tmp_path / "shortened.tsv")
    np.testing.assert_allclose(np.column_stack([shortened.bvals, shortened.bvecs, *shortened.timings]), best)
    without_b90 = next(row for row in read_table(tmp_path / "shells.tsv") if row["b"] == 90)
    ratios = cramer_rao(PROSTATE[4:], 1000) / cramer_rao(PROSTATE, 1000)
    assert without_b90["fvasc_sd_ratio"] == pytest.approx(ratios[2], rel=0.02)


def test_a_search_by_swaps_finds_the_best_brain_shells(tmp_path, monkeypatch):
    run("design", tmp_path / "all", "--keep", 8)
    monkeypatch.setattr("verdictmri.stats.design._MOST_SUBSETS", 0)
    run("design", tmp_path / "swaps", "--keep", 8)
    assert (tmp_path / "all/shortened.tsv").read_bytes() == (tmp_path / "swaps/shortened.tsv").read_bytes()


def test_averages_lower_the_scatter_and_keep_the_floor(tmp_path):
    header = "b gx gy gz small_delta_ms big_delta_ms te_ms averages"
    path = write_table(tmp_path / "p.tsv", np.c_[PROSTATE, np.full(20, 40_000)], header)
    run("design", tmp_path / "averaged", "--protocol", path, "--snr", 3, *as_option(LESION))
    expected = cramer_rao(PROSTATE, 600, floor=1 / 3)
    assert list(deviations(tmp_path / "averaged").values()) == pytest.approx(expected, rel=0.03)
    assert expected[0] > 1.1 * cramer_rao(PROSTATE, 600)[0]


def test_the_page_shows_the_tables_and_users_text_stays_text(tmp_path, open_page):
    run(
        "design",
        tmp_path,
        "--signal-model",
        "joint",
        "--tissue",
        "name=<b>$x,fic=.5,radius=7,dee=2,tau=90",
        "--keep",
        9,
    )
    page = open_page(tmp_path / "design.html")
    assert_mentions(page.inner_text("body"), "<b>$x", "Lifetime of water", "The best 9 shells")
    assert page.locator("img").count() == 2
    assert "--overwrite" in run("design", tmp_path, status=65)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--tissue fic=0.5,radius=8", "lacks fee, fvasc"),
        ("--tissue fic=0.8,fvasc=0.3,radius=8", "fee is -0.1"),
        ("--tissue fic=0.5,fvasc=0.1,radius=8e-6", "radius is 8e-06"),
        ("--tissue fic=0.5,fvasc=0.1,size=8", "'size'"),
        ("--keep 2", "at least 3 shells"),
        ("--keep 6", "has 5"),
    ],
)
def test_what_cannot_be_designed_is_refused(tmp_path, options, word):
    assert word in run("design", tmp_path, "--protocol", "prostate20", *options.split(), status=65)


def test_one_diffusion_time_and_no_low_b_leave_the_radius_and_the_vessels_open(reference, study, open_page):
    shown = run("inspect", reference / "brain_slice")
    assert_mentions(shown, "Not determined: fvasc: the lowest b is 750", "Not determined: radius: with one diffusion")
    run("fit-nlls", reference / "brain_slice", study.out)
    assert read_sidecar(study.out)["NotDetermined"].keys() == {"fvasc", "radius", "dic", "cellularity"}
    page = open_page(next(study.out.glob("*.html")))
    faded = [figure.get_attribute("id") for figure in page.locator("figure.undetermined").all()]
    assert sorted(faded) == ["map-dic", "map-fvasc", "map-radius", "map-radiussd"]
    run("group", reference / "brain_slice", study.out)
    marks = {row["param"]: row["determined"] for row in read_table(study.out / "group/roi_stats.tsv")}
    assert (marks["fvasc"], marks["fic"]) == ("no", "yes")


def test_the_prostate_protocol_determines_its_model(study):
    run("simulate", study.bids, "--protocol", "prostate20", "--snr", 40, "--shape", 24, 24, 4)
    assert "Not determined" not in run("inspect", study.bids)


def test_too_little_range_of_b_leaves_parameters_open(study, prostate):
    write_shells(study.bids, prostate, PROSTATE)
    assert "Not determined: din: with these shells" in run("inspect", study.bids, "--signal-model", "sandi")
