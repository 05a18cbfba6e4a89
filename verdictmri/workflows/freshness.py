"""Which results still match the dataset. `group` and `export-dicom` use no others."""

from functools import cache
from itertools import groupby
from json import dumps, loads
from pathlib import Path

from verdictmri.errors import InputError, Problems, listing
from verdictmri.io.bids.discovery import Selection, resolved
from verdictmri.io.bids.names import name_of
from verdictmri.io.bids.scans import Scan, find_sessions
from verdictmri.io.checksums import series_by_source, series_checksum, source_name
from verdictmri.io.results import Result
from verdictmri.workflows.quality import low_shells

_REMEDY = "Fit it again with --overwrite, or leave it out with --participant-label."


def current_results(bids: Path | None, results: list[Result]) -> tuple[list[Result], list[str]]:
    """Those to use, and notices. One whose scan is gone is left out, and one whose scan changed is refused."""
    kept, notices, unchecked, problems = [], [], [], Problems()
    for label, own in groupby(results, lambda result: result.scan["sub"]):
        participant = _Participant(resolved(bids), label, list(own)) if bids else None
        for result in participant.results if participant else own:
            with problems.gathering():
                if participant and (reason := participant.reason_to_leave_out(result)):
                    notices.append(f"{result.title} is left out: {reason}.")
                    continue
                notices += result.require_whole()
                if result.sources and not (participant and participant.is_proven_unchanged(result)):
                    unchecked.append(result.name)
                kept.append(result)
    problems.refuse_if_any()
    if not kept:
        raise InputError(f"{bids}: holds none of the scans that these maps were made from.", *notices[:8])
    if unchecked:
        notices.append(
            f"Whether the images of {listing(dict.fromkeys(unchecked))} changed since the fit cannot be checked: the "
            "maps are of format 1, or the images are not at hand."
        )
    return kept, notices


class _Participant:
    def __init__(self, root: Path, label: str, results: list[Result]) -> None:
        self.root, self.label, self.results = root, label, results
        self._series = series_by_source(root, label)
        self._scans = cache(self._find_scans)

    def _find_scans(self, filters: str) -> list[Scan]:
        sessions = find_sessions(Selection(self.root, filters=loads(filters)), self.label, None)
        return [scan for session in sessions for scan in session.scans]

    def _scan_of(self, result: Result) -> Scan | None:
        """The scan that its first series belongs to now, if the dataset alone can tell."""
        for scan in self._scans(dumps(result.sidecar.get("Filter", {}))):
            if any(source_name(series.files, self.root) == result.sources[0] for series in scan.series):
                return scan
        return None

    def reason_to_leave_out(self, result: Result) -> str | None:
        if not result.sources:
            return None
        if not any(source in self._series for source in result.sources):
            return f"the dataset no longer holds {listing(result.sources, 2)}"
        if scan := self._scan_of(result):
            name = name_of({key: value for key, value in scan.entities.items() if key != "desc"})
            successors = [
                other
                for other in self.results
                if (other.name, other.model, other.desc) == (name, result.model, result.desc)
            ]
            if name != result.name and successors:
                return f"its scan is now named {name}, which has maps of its own"
        return None

    def is_proven_unchanged(self, result: Result) -> bool:
        """Refuses if the scan has changed."""
        if gone := [source for source in result.sources if source not in self._series]:
            raise InputError(f"{result.title}: was fitted with {listing(gone)}, which the dataset has lost. {_REMEDY}")
        checksums = result.sidecar.get("SourceSHA256")
        scan = self._scan_of(result)
        if scan and "LowShells" not in result.sidecar and result.signal_model.slow_and_fast:
            result.sidecar["LowShells"] = low_shells(scan.protocol, as_stated=True)  # format 1 did not record them
        if not checksums or not all(self._series[source].image.exists() for source in result.sources):
            return False
        if changed := [
            source for source in result.sources if series_checksum(self._series[source]) != checksums.get(source)
        ]:
            raise InputError(f"{result.title}: was fitted before {listing(changed)} changed. {_REMEDY}")
        now = [source_name(series.files, self.root) for series in scan.series if series.protocol.shells] if scan else []
        if added := [source for source in now if source not in result.sources]:
            raise InputError(f"{result.title}: was fitted before {listing(added)} joined the scan. {_REMEDY}")
        return True
