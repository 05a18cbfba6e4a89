"""participants.tsv: groups from one of its columns, and a new row."""

import re
import unicodedata
from pathlib import Path

from verdictmri.errors import InputError, listing
from verdictmri.table_reading import Table, column_name, read_table
from verdictmri.text import read_text

MAX_GROUPS = 12
_MISSING = ("", "-", "na", "nan", "#n/a", "null")


def group_key(text: str) -> str:
    """Equal for labels that differ only in spaces, letter case or Unicode form, and for 2 and 2.0."""
    plain = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain).removesuffix(".")


def read_groups(path: Path, column: str, participants: list[str]) -> dict[str, str]:
    """The group of each of these participants that has one, as it is first spelt."""
    key = column_name(column)
    groups: dict[str, str] = {}
    spellings: dict[str, str] = {}

    def label_of(row: dict[str, str]) -> str:
        return re.sub("(?i)^sub-", "", unicodedata.normalize("NFKC", row["participant_id"]))

    def is_participant(row: dict[str, str]) -> bool:
        return label_of(row) in participants or bool(re.fullmatch(r"(?i)sub-\w+|\d+", row["participant_id"]))

    for line, row in read_table(path, ("participant_id", key), is_participant).items():
        text = re.sub(r"^(\d+)[.,]0+$", r"\1", row[key])
        group = "" if group_key(text) in _MISSING else spellings.setdefault(group_key(text), text)
        if groups.setdefault(label := label_of(row), group) != group:
            raise InputError(f"{path}, line {line}: sub-{label} is listed before, with another {column}. Keep one.")
    if absent := [f"sub-{label}" for label in participants if label not in groups]:
        raise InputError(
            f"{path}: has no row for {listing(absent)}; it has {listing(groups)}. Add the row, with n/a to leave the "
            "participant out. A spreadsheet may have dropped leading zeros."
        )
    groups = {label: groups[label] for label in participants if groups[label]}
    if not 2 <= len(names := dict.fromkeys(groups.values())) <= MAX_GROUPS:
        raise InputError(
            f"{path}: {column} has {len(names)} values among the participants with maps ({listing(names)}). "
            f"Choose a column with 2 to {MAX_GROUPS} groups."
        )
    return groups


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
