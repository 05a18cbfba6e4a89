"""The page of a benchmark."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from verdictmri.report.figures import grid, parameter_panels, title
from verdictmri.report.pages import render
from verdictmri.stats.comparison import METRICS, Comparison, Entry

_METRIC_TITLES = {"r2": "R²", "rmse": "RMSE", "mae": "MAE", "pearson": "Correlation"}
_RANKING_COLUMNS = {
    "model": "Model",
    "position": "Position",
    "mean_rank": "Mean rank",
    "r2": "Mean R²",
    "axis_error_deg": "Median axis error, °",
    "parameters": "Parameters",
    "training_s": "Training, s",
    "us_per_voxel": "µs per voxel",
}


def benchmark_page(comparison: Comparison, protocol: str, recipe: str) -> bytes:
    ranking = comparison.tables["ranking"]
    ranking = [row | {"position": f"{row['position']} (tie)"} if row["tied"] == "yes" else row for row in ranking]
    columns = [name for name in _RANKING_COLUMNS if name in ranking[0]]
    present = {(row["model"], row["param"]): f" ({row['r2']:.2f})" for row in comparison.tables["metrics_present"]}
    by_parameter = [
        [model, *(f"{scores[name]['r2'][0]:.2f}{present.get((model, name), '')}" for name in comparison.ranges)]
        for model, scores in comparison.scores.items()
    ]
    drawings = (intervals, correlations, residuals, bias_by_truth, by_snr, training)
    return render(
        "benchmark.html",
        comparison=comparison,
        protocol=protocol,
        recipe=recipe,
        ranking=([_RANKING_COLUMNS[name] for name in columns], [[row[name] for name in columns] for row in ranking]),
        by_parameter=(["Model", *comparison.ranges], by_parameter),
        figures={draw.__name__: draw(comparison) for draw in drawings},
    )


def intervals(comparison: Comparison) -> Figure:
    rows = [row for row in comparison.tables["metrics"] if row["param"] == comparison.headline]
    figure, (panels,) = grid(1, len(METRICS), 1 + 0.28 * len(rows), sharey=True)
    for panel, metric in zip(panels, METRICS, strict=True):
        for place, ((_, style), row) in enumerate(zip(_styled(comparison), rows, strict=True)):
            panel.plot([row[f"{metric}_low"], row[f"{metric}_high"]], [place] * 2, "|-", color=style["color"])
            panel.plot(row[metric], place, "o", color=style["color"], markersize=4)
        panel.set_title(_METRIC_TITLES[metric])
    panels[0].set(yticks=range(len(rows)), yticklabels=list(comparison.scores), ylim=(len(rows) - 0.5, -0.5))
    return figure


def correlations(comparison: Comparison) -> Figure:
    names = [*comparison.ranges, *comparison.paper_ranges]
    values = np.array([[scores[name]["pearson"][0] for name in names] for scores in comparison.scores.values()])
    figure, ((panel,),) = grid(1, 1, 0.8 + 0.32 * len(values))
    panel.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        panel.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.6 else "black")
    panel.set(xticks=range(len(names)), xticklabels=names, yticks=range(len(values)))
    panel.set_yticklabels(list(comparison.scores))
    panel.grid(False)
    return figure


def residuals(comparison: Comparison) -> Figure:
    figure, panels = parameter_panels(comparison.ranges, comparison.units)
    for name, panel in panels.items():
        edges = np.linspace(-0.6, 0.6, 42) * comparison.ranges[name]
        for entry, style in _styled(comparison):
            counts = np.histogram(entry.estimates[comparison.snr][name] - comparison.truth[name], edges)[0]
            density = np.where(counts, counts, np.nan) / len(comparison.truth[name]) / np.diff(edges)
            panel.plot((edges[1:] + edges[:-1]) / 2, density, **style)
        panel.set_yscale("log")
    return _with_legend(figure)


def bias_by_truth(comparison: Comparison) -> Figure:
    figure, panels = parameter_panels(comparison.ranges, comparison.units)
    for name, panel in panels.items():
        truth = comparison.truth[name]
        bins = np.array_split(np.argsort(truth), 12)
        panel.axhline(0, color="black", linewidth=0.6)
        for entry, style in _styled(comparison):
            error = entry.estimates[comparison.snr][name] - truth
            panel.plot([truth[rows].mean() for rows in bins], [error[rows].mean() for rows in bins], **style)
    return _with_legend(figure)


def by_snr(comparison: Comparison) -> Figure:
    table = comparison.tables["by_snr"]
    measures = {"bias": "Bias", "rmse": "RMSE"} | (
        {} if comparison.paper_ranges else {"rms_error_over_sd": "Error / SD"}
    )
    figure, places = grid(len(measures), len(comparison.ranges), 0.8 + 1.7 * len(measures), sharex=True)
    for panels, (measure, label) in zip(places, measures.items(), strict=True):
        panels[0].set_ylabel(label)
        for panel, name in zip(panels, comparison.ranges, strict=True):
            for entry, style in _styled(comparison):
                rows = [row for row in table if (row["model"], row["param"]) == (entry.name, name)]
                panel.semilogx([row["snr"] for row in rows], [row[measure] for row in rows], **style)
            panel.set_xticks([10, 30, 100], ["10", "30", "100"])
            panel.minorticks_off()
    for top, bottom, name in zip(places[0], places[-1], comparison.ranges, strict=True):
        top.set_title(title(name, comparison.units))
        bottom.set_xlabel("SNR")
    return _with_legend(figure)


def training(comparison: Comparison) -> Figure:
    figure, ((curves, sizes),) = grid(1, 2, 4)
    for entry, style in _styled(comparison):
        if entry.curve:
            curves.plot(entry.curve["seconds"], entry.curve["validation_loss"], ".", **style)
            curves.plot(entry.curve["seconds"], entry.curve["training_loss"], ":", color=style["color"])
            sizes.plot(
                entry.weights, comparison.scores[entry.name][comparison.headline]["r2"][0], "o", c=style["color"]
            )
    curves.set(xlabel="Training time, s", ylabel="Validation loss", xscale="log")
    sizes.set(xlabel="Parameters", ylabel="Mean R²", xscale="log")
    return _with_legend(figure)


def _styled(comparison: Comparison) -> Iterator[tuple[Entry, dict[str, Any]]]:
    for number, entry in enumerate(comparison.entries):
        yield entry, {"color": f"C{number}", "linestyle": "-" if entry.curve else "--", "label": entry.name, "lw": 1.2}


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = max(1, 110 // (8 + max(map(len, labels))))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure
