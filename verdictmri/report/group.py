"""The page of a study."""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from verdictmri.models.parameters import Quantity
from verdictmri.report.findings import findings
from verdictmri.report.pages import render
from verdictmri.stats.comparison import Rows
from verdictmri.stats.repeatability import agreement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FIGURES, MAX_ROWS = 6, 60
_MEASURES = {"b0_snr": "SNR", "median_chi2": "misfit", "not_fitted": "not fitted", "shift_mm": "motion"}


def group_page(
    tables: Mapping[str, Rows],
    scans: Rows,
    quantities: Mapping[tuple[str, str], Quantity],
    spreads: Mapping[tuple[Any, ...], tuple[str, Any]],
    repeats: Mapping[str, Any],
    **facts: Any,
) -> bytes:
    """`quantities` are by model and map. `spreads` have a title, and are by region, model, fitter and variant."""
    ranked = findings(tables, quantities)
    strongest = dict.fromkeys(
        tuple(one.comparison[name] for name in ("roi", "model", "desc", "variant")) for one in ranked
    )
    units = {label: quantity.unit for (_, label), quantity in quantities.items()}
    for row in scans:
        row["stands_out"] = ", ".join(_MEASURES.get(name, name) for name in (row["outlier"] or "").split(", "))
    return render(
        "group.html",
        tables=tables,
        findings=ranked,
        quantities=quantities,
        scans=sorted(scans, key=lambda row: not row["outlier"]),
        violins={spreads[key][0]: _violins(spreads[key][1], units) for key in islice(strongest, MAX_FIGURES)},
        differences={title: _bland_altman(own, units) for title, own in islice(repeats.items(), MAX_FIGURES)},
        limits=(MAX_FIGURES, MAX_ROWS),
        **facts,
    )


def _violins(spreads: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]], units: dict[str, str]) -> "Figure":
    from verdictmri.report.figures import parameter_panels

    (figure, panels), random = parameter_panels(spreads, units), np.random.default_rng(0)
    for param, groups in spreads.items():
        for place, (people, voxels) in enumerate(groups.values()):
            # Without the extremes, which for a ratio such as cellularity would hide the rest.
            if np.ptp(usual := voxels.clip(*np.percentile(voxels, [1, 99]))):
                panels[param].violinplot(usual, [place], widths=0.8, showextrema=False)
            panels[param].plot(place + random.uniform(-0.12, 0.12, len(people)), people, "ko", markersize=3)
        panels[param].set_xticks(range(len(groups)), [name[:16] for name in groups], parse_math=False)
    return figure


def _bland_altman(repeats: dict[str, np.ndarray], units: dict[str, str]) -> "Figure":
    from verdictmri.report.figures import parameter_panels

    figure, panels = parameter_panels(repeats, units)
    for param, pairs in repeats.items():
        panels[param].plot(pairs.mean(axis=1), pairs[:, 0] - pairs[:, 1], "ko", markersize=3)
        for name, level in agreement(*pairs.T).items():
            if name != "icc":
                panels[param].axhline(level, linewidth=1, linestyle="-" if name == "bias" else "--")
        panels[param].locator_params(nbins=4)
    return figure
