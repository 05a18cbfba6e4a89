"""participants.tsv: groups and covariates from its columns, and a new row."""

import re
import unicodedata
from pathlib import Path

from verdictmri.errors import InputError, listing
from verdictmri.table_reading import Table, column_name, decimal_mark, parse_cell, read_table
from verdictmri.text import read_text

MAX_GROUPS = 12
_NUMBER = re.compile(r"[-+−]?(\d+([., ]\d+)*|[.,]\d+)([eE][-+]?\d+)?")
_CATEGORIES = re.compile("(?i)site|cent(re|er)|scanner|vendor|hospital|institution|batch|cohort|sex|gender")
_MISSING = ("", "-", "na", "nan", "#n/a", "null")


def group_key(text: str) -> str:
    """Equal for labels that differ only in spaces, letter case or Unicode form, and for 2 and 2.0."""
    plain = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain).removesuffix(".")


def read_groups(path: Path, column: str, participants: list[str]) -> dict[str, str]:
    """The group of each of these participants that has one, as it is first spelt."""
    groups = _read_column(path, column, participants)
    names = list(dict.fromkeys(groups.values()))
    is_whole = all(name.isdecimal() for name in names)
    if all(map(_NUMBER.fullmatch, names)) and len(names) > max(len(groups) / 2, 3 if is_whole else 2):
        raise InputError(
            f"{path}: {column} is continuous, with {len(names)} values among {len(groups)} participants "
            f"({listing(names)}). Add a column that sorts them into groups, or give this one as --covariate."
        )
    if not 2 <= len(names) <= MAX_GROUPS:
        raise InputError(
            f"{path}: {column} has {len(names)} values among the participants with maps ({listing(names)}). "
            f"Choose a column with 2 to {MAX_GROUPS} groups."
        )
    return groups


def read_covariate(path: Path, column: str, participants: list[str]) -> dict[str, float | str]:
    """Of those that have one: numbers, or the names of categories. A site is a category, even if it is numbered."""
    cells = _read_column(path, column, participants)
    others = [text for text in cells.values() if not _NUMBER.fullmatch(text)]
    if _CATEGORIES.search(column) or len(others) > len(cells) / 2:
        if len(names := set(cells.values())) > max(2, len(cells) / 2):
            raise InputError(
                f"{path}: {column} has {len(names)} categories: {listing(sorted(names))}. Give plain numbers."
            )
        return dict(cells)
    if others:
        raise InputError(
            f"{path}: {column} holds numbers, but also {listing(map(repr, others))}. Give numbers, or n/a."
        )
    mark = decimal_mark(list(cells.values()))
    return {label: parse_cell(text, f"{path}, {column} of sub-{label}", mark) for label, text in cells.items()}


def _read_column(path: Path, column: str, participants: list[str]) -> dict[str, str]:
    key = column_name(column)
    cells: dict[str, str] = {}
    spellings: dict[str, str] = {}

    def label_of(row: dict[str, str]) -> str:
        return re.sub("(?i)^sub-", "", unicodedata.normalize("NFKC", row["participant_id"]))

    def is_participant(row: dict[str, str]) -> bool:
        return label_of(row) in participants or bool(re.fullmatch(r"(?i)sub-\w+|\d+", row["participant_id"]))

    for line, row in read_table(path, ("participant_id", key), is_participant).items():
        text = re.sub(r"^(\d+)[.,]0+$", r"\1", row[key])
        cell = "" if group_key(text) in _MISSING else spellings.setdefault(group_key(text), text)
        if cells.setdefault(label := label_of(row), cell) != cell:
            raise InputError(f"{path}, line {line}: sub-{label} is listed before, with another {column}. Keep one.")
    if absent := [f"sub-{label}" for label in participants if label not in cells]:
        raise InputError(
            f"{path}: has no row for {listing(absent)}; it has {listing(cells)}. Add the row, with n/a to leave the "
            "participant out. A spreadsheet may have dropped leading zeros."
        )
    return {label: cells[label] for label in participants if cells[label]}


def with_participant(path: Path, label: str) -> bytes:
    """The table with a row for this participant. One that users have filled in keeps its rows and its separator."""
    if not path.exists():
        return f"participant_id\nsub-{label}\n".encode()
    text = read_text(path)
    if re.search(rf"(?<![\w-])sub-{label}(?![\w-])", text):
        return path.read_bytes()
    row = f"sub-{label}"
    if table := Table.find(path, lambda cells: "participant_id" in map(column_name, cells)):
        header = next(line for line in text.splitlines() if table.header[0] in line and table.header[-1] in line)
        cells = (row if column_name(name) == "participant_id" else "n/a" for name in table.header)
        row = max("\t,;|", key=header.count).join(cells)
    elif column_name(text.partition("\n")[0]) != "participant_id":
        raise InputError(f"{path}: has no column participant_id, so {row} cannot be added to it.")
    ending = "\r\n" if "\r\n" in text else "\n"
    return (text.rstrip("\r\n") + ending + row + ending).encode()
