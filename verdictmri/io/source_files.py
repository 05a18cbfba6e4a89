"""The files in a folder from a scanner or a converter."""

from itertools import islice
from pathlib import Path

from verdictmri.errors import InputError

MAX_FILES = 100_000


def files_below(folder: Path) -> list[Path]:
    paths = list(islice(folder.rglob("*"), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise InputError(f"{folder}: has more than {MAX_FILES:,} files. Give the folder of one visit.")
    return sorted(path for path in paths if path.is_file())


def is_dicom(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
