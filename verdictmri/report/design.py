"""The page of a protocol's design."""

from collections.abc import Collection

import numpy as np
from matplotlib.figure import Figure

from verdictmri.report.figures import grid, parameter_panels
from verdictmri.report.pages import render
from verdictmri.stats.comparison import Rows
from verdictmri.stats.design import Design

_SNR_FACTORS = np.geomspace(0.25, 4, 9)


def design_page(design: Design, snr: float, precision: Rows, kept: Collection[int] | None) -> bytes:
    model = design.model
    rows = [[row["tissue"], _title(design, row["param"]), *list(row.values())[2:]] for row in precision]
    return render(
        "design.html",
        model=model,
        snr=snr,
        protocol=design.protocol,
        tissues=design.tissues,
        precision=rows,
        kept=[design.protocol.shells[shell] for shell in kept or ()],
        kept_volumes=len(design.volumes(kept or ())),
        by_snr=_by_snr(design, snr),
        losses=_losses(design, kept or ()),
    )


def _title(design: Design, param: str) -> str:
    quantity = design.model.quantity(param)
    return f"{quantity.description} ({param})" + ("" if quantity.unit == "1" else f", {quantity.unit}")


def _by_snr(design: Design, snr: float) -> Figure:
    model, snrs = design.model, snr * _SNR_FACTORS
    others = (Design(model, design.protocol, design.tissues, level) for level in snrs)
    deviations = np.array([other.deviations(other.everything) for other in others])
    figure, panels = parameter_panels(model.free, {name: model.quantity(name).unit for name in model.free})
    for column, panel in enumerate(panels.values()):
        lines = panel.plot(snrs, deviations[..., column])
        panel.axvline(snr, color="grey", linewidth=1)
        panel.set(xscale="log", xlabel="SNR", ylabel="SD", ylim=(0, None))
        panel.set_xticks(snrs[::2], [f"{level:.0f}" for level in snrs[::2]])
        panel.minorticks_off()
    legend = figure.legend(lines, [name[:24] for name in design.tissues], loc="outside upper center", ncols=4)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _losses(design: Design, kept: Collection[int]) -> Figure:
    losses, shells = design.losses(), design.protocol.shells
    figure, ((panel,),) = grid(1, 1, 0.8 + 0.3 * len(shells))
    panel.imshow(np.log(losses), cmap="Oranges", vmin=0, vmax=np.log(4), aspect="auto")
    for (row, column), ratio in np.ndenumerate(losses):
        panel.text(column, row, f"{ratio:.2f}", ha="center", va="center", color="white" if ratio > 2.5 else "black")
    panel.set_xticks(range(losses.shape[1]), design.model.free, fontsize=10)
    panel.set_yticks(range(len(shells)), [("Keep: " if n in kept else "") + str(s) for n, s in enumerate(shells)])
    panel.xaxis.tick_top()
    panel.grid(False)
    return figure
