"""Filling in a series' timings from `--protocol`, and checking that the two agree."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from verdictmri.acquisition.protocol import (
    SETTING_SYMBOLS,
    SETTING_TOLERANCES,
    Protocol,
    Shell,
    protocol_columns,
    same_b,
    same_shell,
)
from verdictmri.errors import InputError, blaming, listing
from verdictmri.io.bids.sidecars import CYCLES, Timings

_TOLERANCES = np.array(SETTING_TOLERANCES)


@dataclass(frozen=True)
class ProtocolFile:
    """What `--protocol` names, a row at a time."""

    name: str
    protocol: Protocol
    lists_volumes: bool  # a row per volume, rather than only the timings of each shell
    acq: np.ndarray | None = None  # per row, the `acq` label of the series that it is for; empty for any

    @classmethod
    def read(cls, source: str) -> "ProtocolFile":
        columns, is_preset = protocol_columns(source), not Path(source).exists()
        with blaming(source):
            protocol = Protocol(columns.b, columns.directions, **columns.others)
            if columns.directions is None:  # a table of shells need not list the b0s, so none stands in for them
                protocol = replace(protocol, bvals=protocol.b * 1000)
        lists_volumes = columns.directions is not None and not is_preset
        return cls(f"the preset {source}" if is_preset else Path(source).name, protocol, lists_volumes, columns.acq)


def rows_for(supplied: ProtocolFile, acq: str | None, series: Protocol) -> Protocol:
    if supplied.acq is None:
        return _rows_of_one_waveform(supplied.protocol, series)
    rows = supplied.acq == acq if (supplied.acq == acq).any() else supplied.acq == ""
    if not rows.any():
        raise InputError(f"{supplied.name} has no row for acq '{acq or ''}', only {listing(np.unique(supplied.acq))}.")
    return supplied.protocol.select(rows)


def _rows_of_one_waveform(table: Protocol, series: Protocol) -> Protocol:
    """Waveforms share b-values, so a series is taken to be the one that has just its own. Else, the whole table."""
    kinds = np.unique(np.nan_to_num(table.settings[:5]), axis=1, return_inverse=True)[1]
    matches = []
    for rows in (kinds == kind for kind in np.unique(kinds[~table.is_b0])):
        same = same_b(table.bvals[rows & ~table.is_b0, None], series.bvals[~series.is_b0])
        if same.any(axis=0).all() and same.any(axis=1).all():
            matches.append(rows)
    return table.select(matches[0]) if table.oscillates and len(matches) == 1 else table


def lists_these_volumes(table: Protocol, series: Protocol) -> bool:
    return len(table) == len(series) and bool(same_b(table.bvals, series.bvals).all())


def fill_timings(series: Protocol, own: Timings, table: Protocol, name: str) -> Timings:
    """`series` holds the b-values and the timings `own`, from the sidecars; `table` is called `name`."""
    if lists_these_volumes(table, series):
        offered = table.settings
    else:
        offered = np.full_like(own.ms, np.nan)
        for shell in series.shells:
            offered[:, shell.volumes] = np.array(_matching_shell(shell, table, name).settings)[:, None]
        for timing in offered:
            _give_to_b0s(timing, series.is_b0)
    clash = np.abs(offered - series.settings) > _TOLERANCES[:, None]
    clash[np.array(SETTING_SYMBOLS) != "TE"] &= ~series.is_b0  # a b0 has no gradients
    if clash.any():
        timing, volume = np.argwhere(clash)[0]
        unit = "" if timing == CYCLES else " ms"
        raise InputError(
            f"At b = {series.bvals[volume]:g}, {SETTING_SYMBOLS[timing]} is {offered[timing, volume]:g}{unit} in "
            f"{name} but {series.settings[timing, volume]:g}{unit} by {own.sources[timing]}. Correct the wrong one."
        )
    sources = tuple(
        source or name * bool(np.isfinite(row).any()) for source, row in zip(own.sources, offered, strict=True)
    )
    return Timings(np.where(np.isnan(series.settings), offered, series.settings), sources)


def stated_averages(series: Protocol, table: Protocol, name: str) -> np.ndarray:
    """Per volume; NaN where the table, called `name`, does not say. A table of shells may list the b0s' own number."""
    if lists_these_volumes(table, series):
        return table.averages
    averages = np.full(len(series), np.nan)
    if np.isfinite(table.averages).any():
        for shell in series.shells:
            averages[shell.volumes] = table.averages[_matching_shell(shell, table, name).volumes[0]]
        # Without a row of their own, b0s take the fewest, as is usual.
        averages[series.is_b0] = np.fmin.reduce(table.averages[table.is_b0] if table.is_b0.any() else table.averages)
    return averages


def _give_to_b0s(timing: np.ndarray, is_b0: np.ndarray) -> None:
    """A b0 shows nothing of its timings. It takes those of the whole series, or of the shell that it was scanned with.

    In a merged file, that is plain only if b0s stand before each shell, or after each.
    """
    if len(found := np.unique(timing[~is_b0])) == 1:
        timing[is_b0] = found[0]
    elif is_b0[0] != is_b0[-1]:
        runs = np.split(np.arange(len(is_b0)), np.flatnonzero(np.diff(is_b0)) + 1)
        runs = runs if is_b0[0] else runs[::-1]
        for b0s, weighted in zip(runs[::2], runs[1::2], strict=True):
            if len(found := np.unique(timing[weighted])) == 1:
                timing[b0s] = found[0]


def require_all_shells(supplied: ProtocolFile, scan: Protocol) -> None:
    """A shell in the protocol that the scan lacks is a series gone missing, or the protocol of another study."""
    table = supplied.protocol.select(~supplied.protocol.is_derived_trace)
    for wanted in table.shells:
        if same_b(scan.stated_bvals[scan.is_b0], wanted.b).any():
            continue
        have = sum(len(s.volumes) for s in scan.shells if same_shell(s, wanted))
        if not have or (supplied.lists_volumes and 1 < len(wanted.volumes) != have):
            raise InputError(
                f"{supplied.name} lists {len(wanted.volumes)} volumes at {wanted}, but the data have {have}. "
                "Add what is missing, or give the protocol of these data."
            )


def _matching_shell(shell: Shell, table: Protocol, name: str) -> Shell:
    candidates = [row for row in table.shells if same_b(row.b, shell.b)]
    if not candidates:
        raise InputError(
            f"b = {shell.b:.0f} is not in {name}, which has b = {listing((f'{s.b:.0f}' for s in table.shells), 20)}. "
            "Give the protocol of these data or, if the series is unrelated, leave it out with --bids-filter-file."
        )
    agreeing = [row for row in candidates if same_shell(row, shell)]
    if not agreeing:
        return candidates[0]  # the caller says which timing differs
    if len(agreeing) > 1 and all(len(row.volumes) > 1 for row in agreeing):
        agreeing = [row for row in agreeing if len(row.volumes) == len(shell.volumes)] or agreeing
    if len(agreeing) > 1:
        raise InputError(
            f"b = {shell.b:.0f} could be {' or '.join(map(str, agreeing))} in {name}. Tell them apart with an acq "
            "column, or give a row per volume."
        )
    return agreeing[0]
