"""The tables of a benchmark, from what each model estimated on the test sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from verdictmri.models.signal_model import SignalModel
from verdictmri.stats.accuracy import Bootstrap, Scores, mean_scores, paired_p, ranks, with_interval

METRICS = ("r2", "rmse", "mae", "pearson")
TIE = 0.005  # in mean R²; so small a gap may come of the training seed
PRESENT = 0.1  # a compartment with a smaller fraction hardly shows in the signal

Rows = list[dict[str, Any]]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Entry:
    """A network or a classical fitter."""

    name: str
    estimates: dict[float, Arrays]  # by SNR
    seconds_per_voxel: float
    weights: int = 0
    training_seconds: float = 0.0
    curve: Arrays | None = None


@dataclass(frozen=True)
class Comparison:
    model: SignalModel
    truth: Arrays
    snr: float  # of the test set that is scored; the others show the trend
    entries: list[Entry]
    paper_ranges: dict[str, float]  # of the paper's targets, if they are scored
    seed: int

    @property
    def voxels(self) -> int:
        return len(self.truth[self.model.free[0]])

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return Bootstrap(self.voxels, self.seed)

    @cached_property
    def ranges(self) -> dict[str, float]:
        extremes = {name: self.model.extremes(name) for name in self.model.free}
        return {name: 1.0 if name in self.model.fractions else high - low for name, (low, high) in extremes.items()}

    @property
    def units(self) -> dict[str, str]:
        return {name: self.model.quantity(name).unit for name in self.model.free}

    def _scored(
        self, chosen: Callable[[str], np.ndarray | None], **groups: dict[str, float]
    ) -> dict[str, dict[str, Scores]]:
        """By model and parameter. Each group of parameters is followed by its mean, under the group's name."""
        scored: dict[str, dict[str, Scores]] = {entry.name: {} for entry in self.entries}
        for entry in self.entries:
            estimates = entry.estimates[self.snr]
            for mean, ranges in groups.items():
                own = {name: self._bootstrap.scores(self.truth[name], estimates[name], chosen(name)) for name in ranges}
                if own:
                    scored[entry.name] |= own | {mean: mean_scores(list(own.values()), list(ranges.values()))}
        return scored

    @cached_property
    def scores(self) -> dict[str, dict[str, Scores]]:
        return self._scored(lambda _: None, mean=self.ranges, papermean=self.paper_ranges)

    @property
    def headline(self) -> str:
        """The row by which models are ranked."""
        return "papermean" if self.paper_ranges else "mean"

    @cached_property
    def tables(self) -> dict[str, Rows]:
        fraction_of = {name: c.fraction for c in self.model.compartments for name in c.parameter_names}
        ranges = {name: self.ranges[name] for name in self.ranges if name in fraction_of}
        present = self._scored(lambda name: self.truth[fraction_of[name]] > PRESENT, mean=ranges)
        return {
            "metrics": _metric_rows(self.scores),
            "metrics_present": _metric_rows(present),
            "ranking": self._ranking(),
            "comparisons": self._pairs(),
            "by_snr": self._by_snr(),
        }

    def _ranking(self) -> Rows:
        by_metric = ranks({name: scores[self.headline] for name, scores in self.scores.items()})
        mean_ranks = np.mean(list(by_metric.values()), axis=0)
        rows: Rows = []
        for index in np.argsort(mean_ranks, kind="stable"):
            entry, position = self.entries[index], len(rows) + 1
            # Against the first of the last position, so that a chain of small gaps does not tie everything.
            if rows and self._are_tied(rows[rows[-1]["position"] - 1]["model"], entry.name):
                position = rows[-1]["position"]
            row = {"position": position, "model": entry.name}
            row |= {"mean_rank": mean_ranks[index]} | {f"{m}_rank": found[index] for m, found in by_metric.items()}
            row |= with_interval("r2", self.scores[entry.name][self.headline]["r2"])
            if self.model.has_axis:
                cosines = np.abs((entry.estimates[self.snr]["axis"] * self.truth["axis"]).sum(axis=1))
                row["axis_error_deg"] = float(np.degrees(np.arccos(np.median(cosines).clip(max=1))))
            costs = {"training_s": entry.training_seconds, "us_per_voxel": 1e6 * entry.seconds_per_voxel}
            rows.append(row | {"parameters": entry.weights} | costs)
        positions = [row["position"] for row in rows]
        return [row | {"tied": "yes" if positions.count(row["position"]) > 1 else "no"} for row in rows]

    def _are_tied(self, first: str, second: str) -> bool:
        gap = self.scores[first][self.headline]["r2"] - self.scores[second][self.headline]["r2"]
        return bool(abs(gap[0]) < TIE or paired_p(gap) >= 0.05)

    def _pairs(self) -> Rows:
        rows = []
        for a, b in combinations(self.scores, 2):
            for metric in METRICS:
                gap = self.scores[a][self.headline][metric] - self.scores[b][self.headline][metric]
                row = {"model_a": a, "model_b": b, "param": self.headline, "metric": metric}
                rows.append(row | with_interval("difference", gap) | {"p": paired_p(gap)})
        return rows

    def _by_snr(self) -> Rows:
        rows = []
        for entry in self.entries:
            for snr, estimates in sorted(entry.estimates.items()):
                for name in self.ranges:
                    error = estimates[name].astype(float) - self.truth[name]
                    in_deviations = error / estimates.get(f"{name}sd", np.nan)
                    row = {"model": entry.name, "snr": snr, "param": name, "bias": error.mean(), "rmse": _rms(error)}
                    rows.append(row | {"rms_error_over_sd": _rms(in_deviations)})
        return rows


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _metric_rows(scored: dict[str, dict[str, Scores]]) -> Rows:
    return [
        {"model": model, "param": name} | {k: v for m in METRICS for k, v in with_interval(m, scores[m]).items()}
        for model, by_name in scored.items()
        for name, scores in by_name.items()
    ]
