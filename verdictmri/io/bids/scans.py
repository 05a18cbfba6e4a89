"""From a participant's series to scans: which series are parts of one measurement, and which are repeats."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

from verdictmri.acquisition.protocol import Protocol, same_shell
from verdictmri.errors import InputError, Problems, listing
from verdictmri.io.bids.discovery import Selection, SeriesFiles
from verdictmri.io.bids.names import name_of
from verdictmri.io.bids.series import Series, read_series
from verdictmri.io.bids.sidecars import Sidecar
from verdictmri.io.bids.spare_series import is_scanner_map, is_trace_of_others, require_one_distortion, spare_b0s
from verdictmri.io.bids.supplied_timings import ProtocolFile

_REMEDIES = "Give the parts of each scan one MultipartID, or choose series with --bids-filter-file."
# Series that differ in these may be repeats or parts; their shells decide.
_REPEAT_OR_PART = ("run", "dir")
# Series that differ only in these are parts. A difference in any other entity, such as rec, makes a variant.
_ALWAYS_PARTS = ("sub", "ses", "acq", "echo", "part")


@dataclass(frozen=True)
class Scan:
    entities: dict[str, str]  # sub, ses, and those that tell it from the session's other scans
    series: list[Series]

    @property
    def name(self) -> str:
        return name_of(self.entities)

    @property
    def is_loose(self) -> bool:
        return self.series[0].files.is_loose

    @property
    def protocol(self) -> Protocol:
        return Protocol.join([series.protocol for series in self.series])


@dataclass
class Session:
    name: str
    found: list[str] = field(default_factory=list)  # file names
    scans: list[Scan] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # file name: why
    problems: Problems = field(default_factory=Problems)


def find_sessions(selection: Selection, participant: str, supplied: ProtocolFile | None) -> list[Session]:
    """Every session with diffusion series. A problem is recorded in its session, not raised."""
    whole = Session(f"sub-{participant}")
    with whole.problems.gathering():
        by_session = selection.files_of(participant)
    if whole.problems:
        return [whole]
    sessions = []
    for label, files in by_session.items():
        entities = {"sub": participant} | ({"ses": label} if label else {})
        found = [series.image.name for series in files.series]
        sessions.append(session := Session(name_of(entities), found, [], files.left_out, files.problems))
        with session.problems.gathering():
            scans = _scans(files.series, supplied, session.left_out)
            session.scans = [] if session.problems else _named(scans, files.series, entities)
    return sessions


def _scans(
    files: list[SeriesFiles], supplied: ProtocolFile | None, left_out: dict[str, str]
) -> list[tuple[str | None, list[Series]]]:
    """The MultipartID and the series of each scan. The first series is the reference for the grid and for motion."""
    series = _read_all(files, supplied, left_out)
    left_out |= {one.name: "the scanner's trace of other series" for one in series if is_trace_of_others(one, series)}
    groups = _group((one for one in series if one.name not in left_out), lambda one: one.sidecar.multipart_id)
    scans, problems = [], Problems()
    for multipart_id, group in groups.items():
        with problems.gathering():
            for parts in _split(group, joined=multipart_id is not None, left_out=left_out):
                spare = spare_b0s(parts)
                left_out |= spare
                kept = sorted((one for one in parts if one.name not in spare), key=lambda one: not one.protocol.shells)
                require_one_distortion(kept)
                scans.append((multipart_id, kept))
    problems.refuse_if_any()
    weighted = [scan for scan in scans if scan[1][0].protocol.shells]
    if weighted:
        for _, parts in (scan for scan in scans if scan not in weighted):
            left_out |= {one.name: "only b0s, and by MultipartID not part of the scan" for one in parts}
    return weighted or scans


def _read_all(files: list[SeriesFiles], supplied: ProtocolFile | None, left_out: dict[str, str]) -> list[Series]:
    """The series that may belong to a scan, by what their names and sidecars say."""
    left_out |= {one.image.name: "not chosen by the filter" for one in files if one.filtered_out}
    problems, described = Problems(), []
    for stem, same in _group((one for one in files if not one.filtered_out), lambda one: name_of(one.entities)).items():
        with problems.gathering():
            if len(same) > 1:
                raise InputError(
                    f"{same[0].image.parent / stem}: exists as {listing(f.image.name for f in same)}. Keep one."
                )
            if is_scanner_map(same[0], sidecar := Sidecar(same[0].sidecars)):
                left_out[same[0].image.name] = "a map that the scanner computed"
            else:
                described.append((same[0], sidecar))
    ids = {sidecar.multipart_id for _, sidecar in described}
    timed = {sidecar.multipart_id for _, sidecar in described if sidecar.has_pulse_timings}
    series = []
    for member, sidecar in described:
        if sidecar.multipart_id not in timed and (timed or (sidecar.multipart_id is None and len(ids) > 1)):
            left_out[member.image.name] = "no timings, and by MultipartID not part of the scan"
            continue
        with problems.gathering():
            series.append(read_series(member, sidecar, supplied))
    problems.refuse_if_any()
    return series


def _split(series: list[Series], joined: bool, left_out: dict[str, str]) -> list[list[Series]]:
    """The scans among series that share a MultipartID (`joined`), or that have none."""
    weighted = [one for one in series if one.protocol.shells]
    untimed = [one.files.image for one in weighted if not one.protocol.has_timings]
    if untimed and len(untimed) < len(weighted):
        raise InputError(
            f"{listing(untimed)}: has no SmallDelta and BigDelta, though other series of this session have. If it is "
            "a VERDICT shell, add them to its sidecar or give --protocol. If it is an unrelated scan, leave it out "
            "with --bids-filter-file, or give the VERDICT series one MultipartID."
        )
    keys = dict.fromkeys(key for one in series for key in one.files.entities if key not in _ALWAYS_PARTS)
    scans = [series]
    for key in sorted(keys, key=lambda key: key in _REPEAT_OR_PART):
        if not (joined and key in _REPEAT_OR_PART):
            scans = [scan for group in scans for scan in _split_by(key, group, left_out)]
    return scans


def _split_by(key: str, series: list[Series], left_out: dict[str, str]) -> list[list[Series]]:
    groups = list(_group(series, lambda one: one.files.entities.get(key)).values())
    weighted = [group for group in groups if any(one.protocol.shells for one in group)]
    overlaps = {_overlap(first, second) for first, second in combinations(weighted, 2)}
    if len(groups) == 1 or not weighted:
        return [series]
    if key == "run" and overlaps <= {"none"}:
        return [series]
    if len(overlaps) > 1 or overlaps == {"some"} or (overlaps == {"none"} and key not in _REPEAT_OR_PART):
        raise InputError(
            f"{series[0].files.image.parent}: the series that differ in {key}- are neither whole repeats nor separate "
            f"shells: {'; '.join(listing(one.name for one in group) for group in weighted)}. {_REMEDIES}"
        )
    # Such as the reversed b0s for distortion correction, which are warped the other way.
    for group in groups:
        if group not in weighted:
            left_out |= {one.name: f"only b0s, and another {key}- than any shell" for one in group}
    return weighted if overlaps == {"all"} else [[one for one in series if one.name not in left_out]]


def _overlap(first: list[Series], second: list[Series]) -> str:
    """Whether two sets of series have all, some or none of their shells in common."""
    ours, theirs = ([shell for one in group for shell in one.protocol.shells] for group in (first, second))
    same = [[same_shell(one, other) for other in theirs] for one in ours]
    shared = [any(row) for row in same] + [any(column) for column in zip(*same, strict=True)]
    return "all" if all(shared) else "some" if any(shared) else "none"


def _named(
    found: list[tuple[str | None, list[Series]]], everything: list[SeriesFiles], base: dict[str, str]
) -> list[Scan]:
    """A scan keeps the entities that tell it from other series, even filtered ones, so a filter does not rename it."""
    scans = []
    for _, series in found:
        first, *rest = (one.files.entities for one in series)
        shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in rest)}
        acqs = {one.files.entities.get("acq") for one in series}
        kin = [files.entities for files in everything if files.entities.get("acq") in acqs]
        telling = {k: v for k, v in shared.items() if k not in _ALWAYS_PARTS and any(e.get(k) != v for e in kin)}
        if "acq" in shared and any(one.files.entities.get("acq") not in acqs for _, other in found for one in other):
            telling = {"acq": shared["acq"]} | telling
        # Maps keep the space, which masks and regions must share.
        kept = {key: value for key, value in shared.items() if key in telling or key == "space"}
        scans.append(Scan(base | {key: re.sub("[^A-Za-z0-9+]", "", value) for key, value in kept.items()}, series))
    names = [scan.name for scan in scans]
    for index, (multipart_id, _) in enumerate(found):
        if names.count(names[index]) > 1 and multipart_id:
            others = {key: value for key, value in scans[index].entities.items() if key != "acq"}
            label = {"acq": re.sub("[^A-Za-z0-9]", "", multipart_id)}
            scans[index] = replace(scans[index], entities=base | label | others)
    if len({scan.name for scan in scans}) < len(scans):
        raise InputError(
            f"{everything[0].image.parent}: two scans would both be named {listing(set(names))}. {_REMEDIES}"
        )
    return scans


def _group[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
