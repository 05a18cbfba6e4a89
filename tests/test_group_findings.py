"""ROC analysis, covariates, change between visits, region fits, and the page that leads with them."""

import numpy as np
import pytest
from datasets import assert_mentions, read_table, run, write_image, write_shells
from hypothesis import given
from hypothesis import strategies as st
from oracle import PROSTATE, measure, protocol_of
from scipy import stats
from test_group import SHAPE, cohort, group, write_result

from verdictmri.models import builtin
from verdictmri.preprocess.signals import Signals
from verdictmri.region_fits import region_fit
from verdictmri.stats.adjustment import adjusted_effect
from verdictmri.stats.roc import roc


@given(*[st.lists(st.integers(0, 9), min_size=3, max_size=12)] * 2)
def test_the_auc_its_interval_and_the_threshold_follow_their_definitions(a, b):
    a, b = np.array(a, float), np.array(b, float)
    found, wins = roc(a, b), (np.sign(a[:, None] - b) + 1) / 2
    assert found["auc"] == pytest.approx(wins.mean())
    if 0 < wins.mean() < 1:
        reach = 1.96 * np.sqrt(wins.mean(axis=1).var(ddof=1) / len(a) + wins.mean(axis=0).var(ddof=1) / len(b))
        interval = np.clip([wins.mean() - reach, wins.mean() + reach], 0, 1)
        assert [found["auc_low"], found["auc_high"]] == pytest.approx(interval, abs=1e-4)
    if np.ptp(np.r_[a, b]):
        sign = 1 if found["auc"] >= 0.5 else -1
        cuts = np.arange(np.r_[a, b].min() + 0.5, np.r_[a, b].max())
        best = max(np.mean(sign * a > sign * cut) + np.mean(sign * b < sign * cut) for cut in cuts)
        assert found["sensitivity"] + found["specificity"] == pytest.approx(best)
        assert found["sensitivity"] == np.mean(sign * a > sign * found["threshold"])


def test_a_perfect_split_of_a_few_is_not_certain():
    few, many = (roc(np.arange(count) + 100.0, np.arange(count) * 1.0) for count in (4, 40))
    assert 0.4 < few["auc_low"] < 0.7 < 0.9 < many["auc_low"] < 1


def test_the_adjusted_effect_is_that_of_the_normal_equations():
    random = np.random.default_rng(0)
    is_a, age, site = random.random(30) < 0.5, random.uniform(50, 80, 30), random.choice(list("xyz"), 30)
    values = 0.1 * is_a + 0.004 * age + 0.2 * (site == "y") + random.normal(0, 0.03, 30)
    design = np.column_stack([is_a, np.ones(30), age, site == "y", site == "z"])
    inverse = np.linalg.inv(design.T @ design)
    effects = inverse @ design.T @ values
    error = np.sqrt(np.square(values - design @ effects).sum() / 25 * inverse[0, 0])
    expected = [effects[0], *stats.t.interval(0.95, 25, effects[0], error), 2 * stats.t.sf(effects[0] / error, 25)]
    assert list(adjusted_effect(values, is_a, [age, site, site]).values()) == pytest.approx(expected)
    assert np.isnan(adjusted_effect(values, is_a, [np.where(is_a, "p", "q")])["effect"])


def two_sites(study, grade_effect):
    """Site 7 reads 0.2 higher than sites 1 and 9, and has most of the high grades."""
    random, rows = np.random.default_rng(3), ["participant_id;grade;site;PSA"]
    for number in range(36):
        site, is_high = (1, 7, 9)[number % 3], (number // 3 < 2) != (number % 3 == 1)
        level = 0.3 + 0.2 * (site == 7) + grade_effect * is_high + random.normal(0, 0.01)
        write_result(study, f"sub-{number:02}", level)
        write_image(study.folder / f"rois/sub-{number:02}_label-core_mask.nii", np.ones(SHAPE))
        rows.append(f"sub-{number:02};{4 if is_high else 2};{site};{random.uniform(2, 9):.1f}".replace(".", ","))
    study.bids.mkdir()
    (study.bids / "participants.tsv").write_text("\n".join(rows))


def test_a_site_effect_goes_away_with_its_covariate(study, open_page):
    two_sites(study, 0)
    assert group(study, "comparisons", "--by", "grade")[0]["p"] < 0.02
    (row,) = group(study, "adjusted", "--by", "grade", "--covariate", "site", "--covariate", "psa")
    assert -0.02 < row["effect_low"] < row["effect_high"] < 0.02
    assert row["p"] > 0.05
    assert_mentions(study.messages, "site has the categories 1, 7, 9", "psa is a number")
    assert "not shown to differ" in open_page(study.out / "group/group.html").inner_text("#findings li")
    assert "continuous" in run("group", study.bids, study.out, "--by", "psa", "--overwrite", status=65)


def test_a_grade_effect_is_the_first_line(study, open_page):
    maps = cohort(study, ["4", "2"] * 4)
    for number, image in maps.items():
        write_result(study, f"sub-{number:02}", np.where(np.indices(SHAPE)[0] < 4, 0.3 + 0.001 * (number // 2), image))
        write_image(study.folder / f"rois/sub-{number:02}_dseg.nii", np.minimum(np.indices(SHAPE)[0] + 1, 5))
        (study.out / f"sub-{number:02}_model-verdictprostate_desc-nlls.html").write_text(f"<h1>Report {number}</h1>")
    (study.folder / "rois/dseg.tsv").write_text("index\tname\n1\ta\n2\tb\n3\tc\n4\td\n5\tlesion\n")
    (found,) = (
        row for row in group(study, "roc", "--by", "grade", "--rois", study.folder / "rois") if row["roi"] == "lesion"
    )
    assert (found["auc"], found["sensitivity"], found["threshold"]) == (1, 1, pytest.approx(0.4, abs=0.04))
    page = open_page(study.out / "group/group.html")
    first = page.locator("#findings li").first.inner_text()
    assert first.startswith(
        "Intracellular signal fraction in lesion may be higher in grade 4 than in grade 2: a median of 0."
    )
    assert "too small" in page.inner_text(".caution")
    links = [link.get_attribute("href") for link in page.locator("#scans a").all()]
    assert [(study.out / "group" / link).read_text() for link in links] == [f"<h1>Report {n}</h1>" for n in maps]
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1030})  # A4 within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 703


def test_a_small_cohorts_ages_are_no_groups(study):
    cohort(study, ["61", "64", "70", "58", "64", "73"])
    assert "continuous" in run("group", study.bids, study.out, "--by", "grade", status=65)


def test_groups_that_differ_in_snr_or_motion_are_pointed_out(study):
    for number, image in cohort(study, ["4", "2"] * 4).items():
        shell = {"B": 1000, "Volumes": 3, "B0SNR": number + (20 if number % 2 else 50)}
        write_result(study, f"sub-{number:02}", image, Shells=[shell], LargestShiftMm=0.1 * number)
    group(study, "quality", "--by", "grade")
    assert "differ in SNR: its median is 24 in 4, and 55 in 2" in study.messages
    assert "differ in motion" not in study.messages


def test_change_between_visits_is_paired(study):
    study.bids.mkdir()
    before = np.random.default_rng(0).uniform(0.3, 0.7, 9)
    after = before - np.random.default_rng(1).normal(0.05, 0.01, 9)
    for number, pair in enumerate(zip(before, after, strict=True)):
        for session, value in zip(("pre", "post"), pair, strict=True):
            write_result(study, f"sub-{number}_ses-{session}", value)
    (row,) = group(study, "changes")
    assert (row["session_a"], row["session_b"], row["n"]) == ("post", "pre", 9)
    expected = [(after - before).mean(), *stats.ttest_rel(after, before).confidence_interval(), 2 / 2**9]
    assert [row[name] for name in ("change", "change_low", "change_high", "p")] == pytest.approx(expected, rel=1e-4)


def lesion_signals(seed, snr=20):
    """A lesion of 400 voxels with f_ic 0.57, beside benign tissue and air."""
    fic = np.where(np.indices((24, 24, 4))[0] < 10, 0.57, 0.25)
    signals = measure(PROSTATE, {"fic": fic, "fee": 0.9 - fic, "fvasc": 0.1, "radius": 7.2}, snr, seed)
    signals[:, 17:] = np.hypot(*np.random.default_rng(seed + 500).normal(0, 1000 / snr, (2, 24, 7, 4, 20)))
    return signals, (fic > 0.5) & (np.indices(fic.shape)[1] < 10)


def test_a_regions_fit_is_unbiased_and_its_interval_covers_the_truth():
    model, fits = builtin.load("verdict-prostate"), []
    for seed in range(100):
        data, lesion = lesion_signals(seed)
        start = {
            name: np.full(lesion.shape, value) for name, value in zip(model.scalars, (0.3, 0.4, 0.3, 5), strict=True)
        }
        fits.append(
            region_fit(model, Signals.of(data, protocol_of(PROSTATE)), start, np.flatnonzero(lesion.ravel("F")))["fic"]
        )
    value, low, high = np.transpose(fits)
    assert np.quantile(np.abs(value - 0.57), 0.95) < 0.02
    assert np.sum((low < 0.57) & (high > 0.57)) >= 90
    assert np.mean(high - low) < 1.5 * 3.92 * value.std()


def test_group_fits_regions_from_the_images_with_the_fits_own_timings(study):
    for number in (1, 2):
        data, lesion = lesion_signals(number)
        write_shells(study.bids, data, PROSTATE, name=f"sub-0{number}_acq-{{}}", SmallDelta=None, BigDelta=None)
        write_image(study.folder / f"rois/sub-0{number}_label-lesion_mask.nii", lesion)
    (study.bids / "participants.tsv").write_text("participant_id\tgrade\nsub-01\t2\nsub-02\t4\n")
    run("fit-dl", study.bids, study.out, "--protocol", "prostate20", "--voxelwise", "--no-report")
    options = ("--rois", study.folder / "rois", "--by", "grade", "--statistic", "fit")
    rows = [row for row in group(study, "roi_stats", *options) if row["param"] == "fic"]
    for row in rows:
        assert row["median"] < 0.54 < row["fit_low"] < row["fit"] < row["fit_high"] < 0.6
    assert read_table(study.out / "group/comparisons.tsv")[0]["median_a"] == rows[1]["fit"]
