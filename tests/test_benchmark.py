import re

import numpy as np
import pytest
from datasets import read_table, run, write_table
from oracle import PROSTATE

METRICS = ["r2", "rmse", "mae", "pearson"]


def test_networks_and_classical_fitters_are_compared(study, shells):
    protocol = write_table(study.folder / "<i>mine.tsv", PROSTATE)
    command = ["benchmark", study.out, "--protocol", protocol, "--model", "resnet", "--model", "mlp:width=1,layers=1"]
    command += ["--steps", 200, "--test-voxels", 1000, "--fitter", "nlls", "--fitter", "amico"]
    assert re.search(r" 1 +mean R².* resnet", run(*command))
    metrics = {(row["model"], row["param"]): row for row in read_table(study.out / "metrics.tsv")}
    params, models = ["fic", "fee", "fvasc", "radius"], ["resnet", "mlp:width=1,layers=1", "nlls", "amico"]
    assert list(metrics) == [(model, param) for model in models for param in [*params, "mean"]]
    assert all(row[f"{m}_low"] < row[m] < row[f"{m}_high"] for row in metrics.values() for m in METRICS)
    assert metrics["resnet", "mean"]["r2"] == pytest.approx(np.mean([metrics["resnet", p]["r2"] for p in params]), 1e-4)
    assert read_table(study.out / "metrics_present.tsv")[0]["r2"] > metrics["resnet", "radius"]["r2"]
    ranking = {row["model"]: row for row in read_table(study.out / "ranking.tsv")}
    assert ranking[models[1]]["parameters"] == 13 + 2 * 4
    assert ranking["resnet"]["mean_rank"] == 1
    pair = read_table(study.out / "comparisons.tsv")[0]
    assert pair["difference"] == pytest.approx(metrics["resnet", "mean"]["r2"] - metrics[models[1], "mean"]["r2"], 1e-4)
    assert pair["p"] < 0.01

    page = (study.out / "benchmark.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;mine.tsv" in page
    assert page.count("<img") == 6
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="([^"]*)', page))
    study.out = study.folder / "maps"
    assert study.fit("--weights", *study.folder.glob("out/networks/resnet*"))["fic"].any()

    before = (study.folder / "out/metrics.tsv").read_bytes()
    assert "--overwrite" in run(*command, "--snr", 20, status=65)
    assert "resuming after round 4 of 4" in run(*command)
    assert (study.folder / "out/metrics.tsv").read_bytes() == before


def test_the_papers_recipe_is_scored_by_its_own_metric_too(tmp_path):
    options = "--recipe paper --model resnet --samples 2000 --epochs 6 --test-voxels 300"
    run("benchmark", tmp_path, *options.split())
    r2 = {row["param"]: row["r2"] for row in read_table(tmp_path / "metrics.tsv") if row["model"] == "resnet"}
    assert r2["papermean"] == pytest.approx(np.mean([r2[f"p{number}"] for number in range(1, 9)]), 1e-4)
    assert r2["fic"] > 0.5
    assert [row["samples_seen"] for row in read_table(tmp_path / "curves/resnet.tsv")] == list(range(1600, 9601, 1600))


def test_the_amico_experiment(tmp_path):
    run("benchmark", tmp_path, "--experiment", "amico", "--fitter", "nlls", "--fitter", "amico", "--repeats", 2)
    errors = {(row["model"], row["snr"]): row["mae_fic"] for row in read_table(tmp_path / "amico.tsv")}
    assert errors["nlls", "inf"] < 1e-3 < errors["amico", "inf"] < errors["amico", 50] < errors["amico", 20]
    assert errors["resnet", 20] < errors["nlls", 20]


def test_the_ivim_experiments(tmp_path, brief_ivim_training):
    common = ["benchmark", tmp_path, "--model", "ivim-net-mod", "--test-voxels", 1000, "--experiment"]
    run(*common, "consistency", "--repeats", 2)
    assert all(0 < row["cv_dt"] < 0.15 for row in read_table(tmp_path / "consistency.tsv"))
    run(*common, "repeatability", "--snr", 20, "--fitter", "nlls", "--fitter", "bayes")
    nlls, *others = read_table(tmp_path / "repeatability.tsv")
    assert all(row[name] < nlls[name] for row in others for name in ("wcv_fp", "wcv_dt", "rmse_fp"))
    assert len(others) == 2


def test_a_tie_is_marked_and_a_short_training_is_not_called_the_default(tmp_path):
    options = "--protocol prostate20 --model resnet --steps 2 --test-voxels 200 --fitter nlls --fitter nllsscipy"
    run("benchmark", tmp_path, *options.split())
    ranking = {row["model"]: (row["position"], row["tied"]) for row in read_table(tmp_path / "ranking.tsv")}
    assert ranking["nlls"] == ranking["nllsscipy"] != ranking["resnet"]
    page = (tmp_path / "benchmark.html").read_text(encoding="utf-8")
    assert page.count("(tie)") == 2
    assert "a training of 2 steps, which departs from the default recipe" in page
