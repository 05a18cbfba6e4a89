"""Posteriors against Markov chains on the plain equations."""

import json
from pathlib import Path

import numpy as np
import pytest
from datasets import read_sidecar, write_series
from oracle import NECK, PROSTATE, astrosticks, attenuation, measure, protocol_of, sphere, tissue_for
from scipy import stats

import verdictmri
from verdictmri.fitting.bayes.grid import GridPosterior

VOXELS, CHAINS = 50, 24


def sample(log_density, start, steps=2400):
    """Differential-evolution Metropolis. Points are (voxels, chains, unknowns); returns (steps, voxels, chains, …)."""
    random = np.random.default_rng(0)
    points = start[:, None] * random.uniform(0.97, 1.0, (VOXELS, CHAINS, start.shape[1]))
    density, history = log_density(points), [points]
    for _ in range(steps):
        # Differences between past points suit the step to the posterior's shape.
        first, second = (
            history[random.integers(len(history) // 2, len(history))][:, random.permutation(CHAINS)] for _ in "ab"
        )
        trial = points + (first - second) * random.choice([0.1, 0.5, 1], (VOXELS, CHAINS, 1))
        with np.errstate(all="ignore"):
            trial_density = log_density(trial)
            taken = np.log(random.random(density.shape)) < trial_density - density
        points, density = np.where(taken[..., None], trial, points), np.where(taken, trial_density, density)
        history.append(points)
    return np.array(history[steps // 3 :: steps // 2400])


def assert_within_monte_carlo_error(ours, statistic, draws):
    """The error is that between eight groups of chains. The grid is allowed 3% of the posterior's SD."""
    groups = np.array([statistic(part) for part in np.split(draws, 8, axis=2)])
    allowed = 4 * groups.std(axis=0, ddof=1) / np.sqrt(8) + 0.03 * draws.std(axis=(0, 2))
    assert np.mean(np.abs(ours - statistic(draws)) <= allowed) >= 0.96


def mean(draws):
    return draws.mean(axis=(0, 2))


def sd(draws):
    return draws.std(axis=(0, 2))


@pytest.mark.parametrize(("snr", "learned", "b0s"), [(40, False, 1), (40, True, 2), (150, True, 1)])
def test_ivim_agrees_with_a_markov_chain(study, snr, learned, b0s):
    table = NECK[np.r_[[0] * b0s, 1:34:3]]  # odd and even counts take different formulas
    truth = tissue_for("ivim", (VOXELS * (4 if learned else 1), 1, 1))[1]
    write_series(study.bids, "sub-01", signals := measure(table, truth, snr), table)
    maps = study.fit("--signal-model", "ivim", command="fit-bayes")
    given = json.loads(next(study.out.glob("priors/*.json")).read_text())["Distributions"]
    assert bool(given) == learned
    low, high = np.array([[0, 0, np.log(5), 0], [1, 5, np.log(500), 2000]])

    def log_density(points):
        fp, dt, log_dp, s0 = np.moveaxis(points, -1, 0)
        predicted = s0[..., None] * attenuation(table, {"fp": fp, "dt": dt, "dp": np.exp(log_dp)})
        density = log_dp - len(table) / 2 * np.log(np.square(predicted - signals[:VOXELS, 0]).sum(-1))
        if learned:
            density += (given["fp"]["Alpha"] - 1) * np.log(fp) + (given["fp"]["Beta"] - 1) * np.log1p(-fp)
            for name, logs in (("dt", np.log(dt)), ("dp", log_dp)):
                density -= ((logs - given[name]["LogMean"]) / given[name]["LogSD"]) ** 2 / 2 + logs
        return np.where(((low < points) & (points < high)).all(-1), density, -np.inf)

    start = np.column_stack([truth["fp"].ravel(), truth["dt"].ravel(), np.log(truth["dp"]).ravel()])[:VOXELS]
    draws = sample(log_density, np.column_stack([start, np.full(VOXELS, 1000)]))
    for name, own in {"fp": draws[..., 0], "dt": draws[..., 1], "dp": np.exp(draws[..., 2])}.items():
        assert_within_monte_carlo_error(maps[f"{name}sd"].ravel()[:VOXELS], sd, own)
        # A mode is hard to place from samples, but the density at ours must be as high as any.
        heights = []
        for values, ours in zip(own.swapaxes(0, 1).reshape(VOXELS, -1), maps[name].ravel(), strict=False):
            values, width = np.sort(values), 0.1 * stats.iqr(values)
            places = np.r_[ours.clip(values[0] + width, values[-1] - width), values[::200]]
            counts = np.searchsorted(values, places + width) - np.searchsorted(values, places - width)
            heights.append(counts[0] / counts.max())
        assert np.mean(np.greater(heights, 0.85)) >= 0.96, (name, np.sort(heights))


@pytest.mark.parametrize(
    ("model", "snr"), [("verdict-prostate", 20), ("verdict-prostate", 100), ("verdict-prostate-dee", 40)]
)
def test_the_prostate_agrees_with_a_markov_chain(model, snr):
    truth = tissue_for(model, (VOXELS,))[1]
    signals = measure(PROSTATE, truth, snr).reshape(VOXELS, 5, 4)
    maps = verdictmri.fit(
        signals.reshape(VOXELS, 20), protocol_of(PROSTATE), "bayes", signal_model=model, sigma=1000 / snr
    )
    noise = (1000 / snr / signals[..., 0])[:, None]
    measured = np.sqrt((np.square(signals[..., 1:].mean(2) / signals[..., 0])[:, None] - noise**2).clip(0))
    b, radii = PROSTATE[1::4, 0] / 1000, np.linspace(0.01, 15.1, 1000)
    cells = np.column_stack([sphere(row[0] / 1000, *row[4:6], radii, 2.0) for row in PROSTATE[1::4]])

    def log_density(points):
        fic, fee, radius, dee = np.moveaxis(points, -1, 0)[..., None]
        below, part = np.divmod(((radius - radii[0]) / (radii[1] - radii[0])).clip(0, len(radii) - 1.001), 1)
        below = below[..., 0].astype(int)
        predicted = fic * (cells.take(below, 0) * (1 - part) + cells.take(below + 1, 0) * part)
        predicted += fee * np.exp(-b * (dee if "dee" in model else 2)) + (1 - fic - fee) * astrosticks(b, 8)
        inside = (points > [0, 0, 0.01, 0.5]).all(-1) & (points < [1, 1, 15.1, 3]).all(-1) & (fic + fee < 1)[..., 0]
        return np.where(
            inside, -((predicted - measured) ** 2 / (2 * noise**2 * (1 / 3 + measured**2))).sum(-1), -np.inf
        )

    names = ["fic", "fee", "radius", "dee"]
    # With dee free, the posterior has a thin tail at small radii that a short chain seldom enters.
    start = np.column_stack([truth.get(name, np.full(VOXELS, 2)) for name in names])
    draws = sample(log_density, start, 20_000 if "dee" in model else 2400)
    by_name = dict(zip(names, np.moveaxis(draws, -1, 0), strict=True)) | {"fvasc": 1 - draws[..., :2].sum(-1)}
    for name in truth:
        assert_within_monte_carlo_error(maps[name], mean, by_name[name])
        assert_within_monte_carlo_error(maps[f"{name}sd"], sd, by_name[name])


def test_priors_describe_the_tissue_and_can_be_given_to_another_study(study):
    table, truth = tissue_for("ivim", (10, 10, 4))
    write_series(study.bids, "sub-01", signals := measure(table, truth, 200), table)
    maps = study.fit("--signal-model", "ivim", command="fit-bayes")
    (path,) = study.out.glob("priors/*.json")
    assert read_sidecar(study.out, "fp")["PriorsSHA256"].startswith(path.stem[-16:])
    given = json.loads(path.read_text())["Distributions"]
    assert given["dt"]["LogMean"] == pytest.approx(np.log(truth["dt"]).mean(), abs=0.02)
    assert stats.beta(*given["fp"].values()).stats() == pytest.approx([truth["fp"].mean(), truth["fp"].var()], rel=0.1)
    one = verdictmri.fit(signals[3, 2, 1], protocol_of(table), "bayes", signal_model="ivim", priors=path)
    assert one["fp"] == pytest.approx(maps["fp"][3, 2, 1], abs=1e-4)
    with pytest.raises(verdictmri.InputError, match="is for other data"):
        verdictmri.fit(signals, protocol_of(table), "bayes", signal_model="ivim", priors=path, b_range=(1, 1000))


def test_stored_priors_still_give_their_maps():
    """The files in `stored` are never made again: they stand for what users have kept."""
    stored = Path(__file__).parent / "stored"
    with np.load(stored / "format1_priors.npz") as file:
        then = dict(file)
    signals, priors = then.pop("signals"), stored / "format1_priors.json"
    now, uniform = (
        verdictmri.fit(signals, protocol_of(NECK), "bayes", signal_model="ivim", priors=path) for path in (priors, None)
    )
    for name in ("fp", "dt"):
        np.testing.assert_allclose(now[name], then[name], rtol=2e-3)
    # Format 1's own grid was up to 0.5% from a far finer one in dp, and 5% in the SD. Other priors do far more.
    for name, values in then.items():
        sd = now[name.removesuffix("sd") + "sd"]
        assert np.abs((now[name] - values) / sd).max() < 0.03 < 0.2 < np.abs((uniform[name] - values) / sd).max(), name


@pytest.mark.parametrize("model", ["ivim", "verdict-prostate", "verdict-prostate-dee"])
def test_a_far_finer_grid_changes_next_to_nothing(model, monkeypatch):
    table, truth = tissue_for(model, (96,))
    signals, options = measure(table, truth, snr=60), {"signal_model": model, "sigma": 1000 / 60}
    maps, estimate = verdictmri.fit(signals, protocol_of(table), "bayes", **options), GridPosterior.estimate

    def on_a_fine_grid(fitter, voxels):
        fitter.passes = [(nodes, nodes, nodes) for nodes in (24, 32, 64)]
        return estimate(fitter, voxels)

    monkeypatch.setattr(GridPosterior, "estimate", on_a_fine_grid)
    fine = verdictmri.fit(signals, protocol_of(table), "bayes", **options)
    for name in (name for name in truth if f"{name}sd" in maps):
        for end in ("", "sd"):
            assert 0 < np.mean(np.abs(maps[name + end] - fine[name + end]) / fine[f"{name}sd"]) < 0.02, name + end
