import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from verdictmri.stats.accuracy import Bootstrap, mean_scores, paired_p, ranks, with_interval

REFERENCES = {
    "r2": lambda x, y, axis=-1: 1 - stats.moment(y - x, 2, axis, center=0) / stats.moment(x, 2, axis),
    "rmse": lambda x, y, axis=-1: stats.pmean(np.abs(y - x), 2, axis=axis),
    "mae": lambda x, y, axis=-1: stats.pmean(np.abs(y - x), 1, axis=axis),
    "pearson": lambda x, y, axis=-1: stats.pearsonr(x, y, axis=axis).statistic,
}


def sample(count, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    truth = random.uniform(3, 7, count)
    return truth, 0.8 * truth + 1.1 + random.normal(0, noise, count)


@given(st.integers(0, 1000), st.integers(20, 60))
def test_metrics_match_scipy_on_all_voxels_and_on_some(seed, count):
    truth, estimate = sample(count, seed)
    for chosen in (truth > 0, np.arange(count) % 3 > 0):
        scores = Bootstrap(count, seed).scores(truth, estimate, chosen)
        for metric, reference in REFERENCES.items():
            assert scores[metric][0] == pytest.approx(reference(truth[chosen], estimate[chosen]))


@pytest.mark.parametrize("metric", REFERENCES)
def test_intervals_match_scipys_bootstrap(metric):
    truth, estimate = sample(400)
    ours = with_interval(metric, Bootstrap(400, 0).scores(truth, estimate)[metric])
    theirs = stats.bootstrap((truth, estimate), REFERENCES[metric], paired=True, method="percentile", rng=0)
    interval = [ours[f"{metric}_low"], ours[f"{metric}_high"]]
    np.testing.assert_allclose(interval, theirs.confidence_interval, atol=0.3 * theirs.standard_error, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_paired_comparisons_match_the_paired_t_test(seed):
    truth, first = sample(2000, seed)
    second, bootstrap = first + np.random.default_rng(seed + 9).normal(0, 0.03, 2000), Bootstrap(2000, 0)
    gap = bootstrap.scores(truth, first)["mse"] - bootstrap.scores(truth, second)["mse"]
    expected = stats.ttest_rel((first - truth) ** 2, (second - truth) ** 2)
    assert paired_p(gap) == pytest.approx(expected.pvalue, abs=0.06)
    interval = expected.confidence_interval()
    np.testing.assert_allclose(list(with_interval("d", gap).values())[1:], interval, atol=0.08 * np.ptp(interval))


def test_mean_errors_are_shares_of_each_range():
    truth, estimate = sample(100)
    one, scaled = (Bootstrap(100, 0).scores(truth * unit, estimate * unit) for unit in (1, 20))
    for metric, values in mean_scores([one, scaled], [1, 20]).items():
        np.testing.assert_allclose(values, one[metric])


def test_ranks_share_ties_and_put_undefined_scores_last():
    rows = {"a": [0.5, 2, 1, 4, np.nan], "b": [0.7, 1, 1, 1, 0.8], "c": [0.6, 3, 2, 9, 0.9]}
    scores = {m: dict(zip(["r2", "rmse", "mae", "mse", "pearson"], np.c_[row], strict=True)) for m, row in rows.items()}
    expected = [[3, 1, 2], [2, 1, 3], [1.5, 1.5, 3], [2, 1, 3], [3, 2, 1]]
    np.testing.assert_array_equal(list(ranks(scores).values()), expected)
