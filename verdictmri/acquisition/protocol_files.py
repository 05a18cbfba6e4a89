"""The columns of a protocol table or a Camino scheme, in s/mm² and ms."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.acquisition.units import b_per_squared_gradient, to_milliseconds
from verdictmri.acquisition.waveforms import cycles_of
from verdictmri.errors import InputError, blaming, listing
from verdictmri.table_reading import Table, decimal_mark, parse_cell, starts_with_number
from verdictmri.text import parse_number, read_text

TIMINGS = ("small_delta_ms", "big_delta_ms", "te_ms")
_DIRECTIONS = ("gx", "gy", "gz")
_FORMATS = (
    f"A table has the columns b, {', '.join(_DIRECTIONS + TIMINGS)}; "
    "a Camino scheme has rows of x y z G Δ δ TE in SI units."
)
# What people call each column: in lower case, and without spaces, dashes or the unit.
_SPELLINGS = {
    "b": "b|bvals?|bvalues?",
    "gx": "gx",
    "gy": "gy",
    "gz": "gz",
    "small_delta_ms": "(small|little)(delta|del|δ)|(pulse|gradient)duration",
    "big_delta_ms": "(big|large|capital)(delta|del|δ)|(pulse|gradient)separation",
    "te_ms": "te|echotime|echotimete",
    "delta": "delta|δ",  # either of the two; its letter case or the other column tells which
    "tr_ms": "tr|repetitiontime",
    "averages": "averages|numberofaverages|nsa|nex",
    "waveform": "waveform",
    "cycles": "n?cycles|numberofcycles",
    "rise_ms": "(rise|ramp)(time)?",
    "acq": "acq",
}
# Of other columns: words for settings that no model here allows for, and for numbers that tell nothing new.
_OF_PHYSICS = re.compile(
    r"freq|hz|oscillat|\bogse|\bsin(e|us)?\b|\bcos|period|lobe|wave|mixing|\bt[mi]\b|inversion|flip|tensor|stimulated"
    r"|\bb.?(delta|eta|shape)|encoding(?! dir)|\b(ste|pte|steam|pgste|dde|trse)\b|bipolar|twice|flow.?comp"
)
_HARMLESS = re.compile(
    r"note|comment|remark|descr|name|label|^#?$|\b(id|no|nr|n dirs?|row|index|order|unnamed|x|v)\b|volume|shell|b0"
    r"|series|\bn?dir|^g\b|gradient (strength|amplitude)|scan ?time|date|year|slices?\b|voxel|fov|matrix|snr"
    r"|site|scanner"
)
_TIME_UNITS = {"ms": 1.0, "msec": 1.0, "milliseconds": 1.0, "s": 1e3, "sec": 1e3, "seconds": 1e3, "us": 1e-3}
_B_UNITS = {"smm2": 1.0, "secmm2": 1.0, "msum2": 1e3, "sm2": 1e-6}
_UNIT_AT_THE_END = re.compile(
    r"(?i)\s*[(\[](.*)[)\]]$|(?:\s+in\s+|[\s_/,]+)(ms|s|sec|[uμ]s|s.?mm.?2|ms.?[uμ]m.?2|s.?m.?2)$"
)


@dataclass(frozen=True)
class ProtocolColumns:
    """One value for each row of the file."""

    b: np.ndarray
    directions: np.ndarray | None  # (rows, 3)
    others: dict[str, np.ndarray]  # by the name of the argument of `Protocol`
    acq: np.ndarray | None = None  # the `acq` label of the series that each row is for; empty for any


def read_columns(path: Path) -> ProtocolColumns:
    table = Table.find(path, _is_header)
    return _from_table(table) if table else _from_camino_scheme(path)


def table_rows(columns: ProtocolColumns) -> list[dict[str, Any]]:
    """The reverse of `read_columns`. Optional columns that say nothing are left out."""
    table: dict[str, Any] = {"b": columns.b}
    table |= {} if columns.directions is None else dict(zip(_DIRECTIONS, columns.directions.T, strict=True))
    table |= {name: values for name, values in columns.others.items() if name in TIMINGS or (values > 0).any()}
    table |= {} if columns.acq is None else {"acq": columns.acq}
    return [{name: values[row].item() for name, values in table.items()} for row in range(len(columns.b))]


def _name_and_unit(heading: str) -> tuple[str | None, str]:
    """The column that a heading stands for, if any, and the unit that it states."""
    text, unit = unicodedata.normalize("NFKC", heading).replace("∆", "Δ"), ""
    if found := _UNIT_AT_THE_END.search(text):
        text, unit = text[: found.start()], found[1] or found[2] or ""
    word = re.sub(r"[\s_-]", "", text).lower()
    name = next((name for name, spellings in _SPELLINGS.items() if re.fullmatch(spellings, word)), None)
    return name, _plain_unit(unit)


def _plain_unit(unit: str) -> str:
    return re.sub("[^a-z0-9]", "", unicodedata.normalize("NFKC", unit).lower().replace("μ", "u"))


def _is_header(cells: list[str]) -> bool:
    """It names b and another column, and is not a sentence or a comment that merely mentions them."""
    names = [_name_and_unit(cell)[0] for cell in cells if cell]
    known = [name for name in names if name]
    is_comment = bool(cells) and cells[0].startswith(("#", "%"))
    return len(known) >= 2 and ("b" in known or len(known) > 2) and not is_comment and not _is_prose(cells, known)


def _is_prose(cells: list[str], known: list[str]) -> bool:
    return len(known) < 3 and len(list(filter(None, cells))) > len(known) + 2


def _column_places(table: Table) -> dict[str, int]:
    names = [_name_and_unit(heading)[0] for heading in table.header]
    deltas = [place for place, name in enumerate(names) if name == "delta"]
    unnamed = [name for name in TIMINGS[:2] if name not in names]

    def capitals(place: int) -> int:
        word = re.match(r"(?i)delta|.", unicodedata.normalize("NFKC", table.header[place]).replace("∆", "Δ"))
        return sum(letter.isupper() for letter in word[0]) if word else 0

    if deltas:
        if len({capitals(place) for place in deltas}) != len(deltas) or len(deltas) != len(unnamed):
            raise InputError(
                f"{table.path}: the column {listing(repr(table.header[place]) for place in deltas)} could be δ or Δ. "
                "Name the two small_delta_ms and big_delta_ms."
            )
        for place, name in zip(sorted(deltas, key=capitals), unnamed, strict=True):
            names[place] = name
    if repeated := [name for name in dict.fromkeys(names) if name and names.count(name) > 1]:
        raise InputError(f"{table.path}: has the column {listing(repeated)} more than once. Keep one.")

    needed = ["b", *(_DIRECTIONS if set(_DIRECTIONS) & set(names) else TIMINGS[:2])]
    if any(heading and not name for heading, name in zip(table.header, names, strict=True)):
        needed += TIMINGS  # a column of another name may be a timing, misspelt
    if missing := [name for name in dict.fromkeys(needed) if name not in names]:
        header = listing(table.header, 12)
        raise InputError(f"{table.path}: has no column {listing(missing)}; its header is {header}. {_FORMATS}")
    return {name: place for place, name in enumerate(names) if name}


def _from_table(table: Table) -> ProtocolColumns:
    places = _column_places(table)
    numeric = [name for name in places if name not in ("acq", "waveform")]
    units = {name: _name_and_unit(table.header[place])[1] for name, place in places.items()}
    first_row = next(iter(table.rows.values()), []) + [""] * len(table.header)
    if not any(starts_with_number(first_row[places[name]]) for name in numeric):
        units = {name: unit or _plain_unit(first_row[places[name]]) for name, unit in units.items()}

    records = table.records(places, lambda record: any(starts_with_number(record[name]) for name in numeric))
    records = {line: record for line, record in records.items() if not table.is_summary(line)}
    _require_understood(table, set(places.values()), list(records))
    mark = decimal_mark([record[name] for record in records.values() for name in numeric])

    def column(name: str) -> np.ndarray:
        if name not in places:
            return np.full(len(records), np.nan)
        factors = _B_UNITS if name == "b" else _TIME_UNITS if name.endswith("_ms") else {}
        values, has_unit = [], False
        for line, record in records.items():
            where = f"{table.path}, line {line}, {table.header[places[name]]}"
            number, *typed = (
                re.split(r"(?<=\d)\s*(?=[a-df-zµμ])", record[name], maxsplit=1) if factors else [record[name]]
            )
            unit = _plain_unit(typed[0]) if typed else units[name]
            if factors and unit and unit not in factors:
                raise InputError(f"{where}: the unit '{unit}' is not known. Give b in s/mm², and timings in ms.")
            values.append(parse_cell(number or "nan", where, mark) * factors.get(unit, 1))
            has_unit |= bool(unit)
        if name == "tr_ms" and not has_unit and np.fmax.reduce(values) < 30:
            return 1000 * np.array(values)
        return to_milliseconds(values) if name in TIMINGS and not has_unit else np.array(values)

    with blaming(table.path):
        cycles = cycles_of(np.array([record.get("waveform", "") for record in records.values()]), column("cycles"))
    directions = np.stack([column(name) for name in _DIRECTIONS], axis=1) if "gx" in places else None
    acq = np.array([record["acq"].removeprefix("acq-") for record in records.values()]) if "acq" in places else None
    others = {name: column(name) for name in (*TIMINGS, "rise_ms", "tr_ms", "averages")}
    return ProtocolColumns(column("b"), directions, others | {"cycles": cycles}, acq)


def _require_understood(table: Table, known: set[int], lines: list[int]) -> None:
    """A column of free text is a note. One of numbers, or in the words of physics, may change the signal."""
    for place, heading in enumerate(table.header):
        cells = [cell.lower() for line in lines for cell in table.rows[line][place : place + 1] if cell]
        words = re.sub(r"[\W_]+", " ", heading.lower()).strip()
        if place in known or not cells or (_HARMLESS.search(words) and not _OF_PHYSICS.search(words)):
            continue
        is_numeric = all(re.fullmatch(r"[-+\d.,e]+ ?\w{0,3}", cell) and starts_with_number(cell) for cell in cells)
        if is_numeric or any(map(_OF_PHYSICS.search, [words, *cells])):
            raise InputError(
                f"{table.path}: the column {heading!r} is not understood, and may bear on the signal. Describe the "
                "gradients by waveform, cycles and rise_ms. If it is only for the record, name it note."
            )


def _from_camino_scheme(path: Path) -> ProtocolColumns:
    lines = {number: line.strip() for number, line in enumerate(read_text(path).splitlines(), start=1)}
    rows = {n: line.split() for n, line in lines.items() if line and not line.upper().startswith(("#", "%", "VERSION"))}
    wrong = next((number for number, words in rows.items() if len(words) != 7), None)
    if wrong or not rows:
        found = f"line {wrong} is {lines[wrong][:60]!r}" if wrong else "it has no rows"
        raise InputError(f"{path}: is not a protocol: {found}. {_FORMATS}")
    scheme = np.array([[parse_number(word, f"{path}, line {n}") for word in words] for n, words in rows.items()])
    with np.errstate(all="ignore"):
        strength, (big_delta, small_delta, te) = scheme[:, 3], 1000 * scheme[:, 4:].T
        b = np.abs(strength**2 * b_per_squared_gradient(small_delta, big_delta))
    return ProtocolColumns(b, scheme[:, :3], dict(zip(TIMINGS, (small_delta, big_delta, te), strict=True)))
