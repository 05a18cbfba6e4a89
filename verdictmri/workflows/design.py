"""The tables and the page of a protocol's design."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.acquisition.protocol_files import table_rows
from verdictmri.atomic import SCRATCH, staging, swap_in
from verdictmri.errors import InputError, blaming, listing
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.report.design import design_page
from verdictmri.simulation.phantom import typical_tissues
from verdictmri.stats.design import Design
from verdictmri.table_writing import tsv_bytes
from verdictmri.text import parse_number

PAGE = "design.html"
_FILES = ("precision.tsv", "shells.tsv", "shortened.tsv", PAGE)
_USUAL_T2_MS, MAX_SHELLS, MAX_TISSUES = 100.0, 40, 8


def write_design(
    out: Path,
    model: SignalModel,
    protocol: Protocol,
    snr: float,
    given: Sequence[str],
    keep: int | None,
    overwrite: bool,
) -> str:
    """`given` has each tissue as NAME=VALUE,…. Returns the precision as text."""
    require_support(protocol, model)
    if len(protocol.shells) > MAX_SHELLS or len(given) > MAX_TISSUES or not np.isfinite(snr):
        raise InputError(f"A design takes at most {MAX_SHELLS} shells and {MAX_TISSUES} tissues, and a finite SNR.")
    if model.is_log_linear:
        raise InputError(f"{model.name} is not fitted by its likelihood, so this would not give its precision.")
    tissues = dict(_tissue(model, text, str(n)) for n, text in enumerate(given, start=1)) or typical_tissues(model)
    if len(tissues) < len(given):
        raise InputError("Two tissues have one name. Give each its own.")
    design = Design(model, protocol, tissues, snr)
    kept = design.best(keep) if keep else None
    precision, shells = _precision(design, kept), _shells(design, kept)
    files = {"precision.tsv": tsv_bytes(precision), "shells.tsv": tsv_bytes(shells)}
    if kept:
        shortened = protocol.select(design.volumes(kept))
        files["shortened.tsv"] = tsv_bytes(table_rows(shortened.columns()))
    files[PAGE] = design_page(design, snr, precision, kept)
    with staging(out / SCRATCH, "design") as scratch:
        changed = [name for name in _FILES if (out / name).exists() and (out / name).read_bytes() != files.get(name)]
        if changed and not overwrite:
            raise InputError(f"{out}: has {listing(changed)} of another design. Give --overwrite, or another folder.")
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        swap_in(scratch, [out / name for name in _FILES], out)
    lines = ["{tissue:<12}{param:<10}{value:>9.3g} ± {sd:.2g}".format(**row) for row in precision]
    return "\n".join(lines + [f"Keep: {protocol.shells[shell]}" for shell in kept or ()])


def _tissue(model: SignalModel, text: str, name: str) -> tuple[str, dict[str, float]]:
    """Its name, and all of the model's scalars with `t2`."""
    names, values = {key.lower(): key for key in ("t2", *model.fractions, *model.free)}, dict[str, float]()
    with blaming(f"--tissue {text}"):
        for key, _, word in (item.strip().partition("=") for item in text.split(",") if item.strip()):
            if (key := key.strip().lower()) == "name":
                name = word.strip()
            elif key not in names or names[key] in values:
                raise InputError(
                    f"'{key}' is unknown or given twice. Give {listing(names.values(), 20)}, and any name."
                )
            else:
                values[names[key]] = parse_number(word, key)
        values = {key: model[key].low for key in model.scalars if not model[key].is_free} | values
        if len(missing := [key for key in model.fractions if key not in values]) == 1:
            values[missing[0]] = round(1 - sum(values[key] for key in model.fractions if key in values), 9)
        if missing := [key for key in model.scalars if key not in values]:
            raise InputError(f"lacks {listing(missing, 20)}. Only one fraction may be left out.")
        _require_possible(model, values := {"t2": _USUAL_T2_MS} | values)
    return name, values


def _require_possible(model: SignalModel, values: Mapping[str, float]) -> None:
    if abs(sum(values[key] for key in model.fractions) - 1) > 1e-3:
        raise InputError("the fractions do not sum to 1. Leave one of them out.")
    for key in values:
        low, high = model.extremes(key) if key in model.scalars else (1, np.inf)
        if key in model.scalars and (other := model[key].share_of):
            high = model.with_constants(values)[other]
        if not low <= values[key] <= high:
            raise InputError(f"{key} is {values[key]:g}. Give {low:g} to {high:g}, in µm, ms or µm²/ms.")


def _precision(design: Design, kept: tuple[int, ...] | None) -> list[dict[str, Any]]:
    columns = {"sd": design.deviations(design.everything)} | ({"sd_shortened": design.deviations(kept)} if kept else {})
    return [
        {"tissue": name, "param": param, "value": tissue[param]}
        | {key: sds[row, column] for key, sds in columns.items()}
        for row, (name, tissue) in enumerate(design.tissues.items())
        for column, param in enumerate(design.model.free)
    ]


def _shells(design: Design, kept: tuple[int, ...] | None) -> list[dict[str, Any]]:
    rows = []
    for number, (shell, ratios) in enumerate(zip(design.protocol.shells, design.losses(), strict=True)):
        row: dict[str, Any] = {"b": round(shell.b), "small_delta_ms": shell.small_delta_ms}
        row |= {"big_delta_ms": shell.big_delta_ms, "te_ms": shell.te_ms}
        row |= {"cycles": shell.cycles} if design.protocol.oscillates else {}
        row |= {"volumes": len(shell.volumes)} | ({"kept": "yes" if number in kept else "no"} if kept else {})
        rows.append(row | {f"{param}_sd_ratio": ratio for param, ratio in zip(design.model.free, ratios, strict=True)})
    return rows
