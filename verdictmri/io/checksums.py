"""Checksums that tie results to the files which they were made from."""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import file_digest, sha256
from pathlib import Path

from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import Selection, SeriesFiles, loose_series
from verdictmri.io.bids.scans import Scan
from verdictmri.io.bids.series import read_series
from verdictmri.io.bids.sidecars import Sidecar
from verdictmri.text import require_content


def file_checksum(path: Path) -> str:
    require_content(path)
    try:
        status = path.stat()
        return _checksum(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error


@lru_cache(maxsize=512)
def _checksum(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def series_checksum(files: SeriesFiles) -> str:
    """Of the image, and of what the dataset says of its gradients and timings; other metadata may change freely."""
    protocol = read_series(files, Sidecar(files.sidecars), None).protocol
    return sha256((file_checksum(files.image) + protocol.digest).encode()).hexdigest()


def source_name(files: SeriesFiles, root: Path) -> str:
    return files.image.name if files.is_loose else files.image.relative_to(root).as_posix()


def source_checksums(scan: Scan, root: Path) -> dict[str, str]:
    """By the path of each series within the dataset."""
    return {source_name(series.files, root): series_checksum(series.files) for series in scan.series}


def series_by_source(root: Path, participant: str) -> dict[str, SeriesFiles]:
    """The participant's series as they are now, by their paths within the dataset."""
    if root.is_file():
        return {root.name: loose_series(root)}
    if not (root / f"sub-{participant}").is_dir():
        return {}
    sessions = Selection(root).files_of(participant).values()
    return {source_name(files, root): files for session in sessions for files in session.series}


def are_unchanged(checksums: Mapping[str, str], root: Path) -> bool:
    """Whether the dataset still holds these series, as `source_checksums` found them."""
    try:
        for source, checksum in checksums.items():
            files = series_by_source(root, source.partition("/")[0].removeprefix("sub-")).get(source)
            if not files or series_checksum(files) != checksum:
                return False
    except InputError:
        return False
    return True
