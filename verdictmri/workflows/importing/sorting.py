"""Which of a source's images are taken, which of them make one scan, and what each is called."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from verdictmri.acquisition.protocol import Protocol, same_b, same_shell
from verdictmri.errors import InputError, listing
from verdictmri.io.bids.series import Series, read_series
from verdictmri.io.bids.sidecars import Sidecar
from verdictmri.io.bids.spare_series import distorted_differently, is_scanner_map, is_trace_of_others
from verdictmri.io.bids.supplied_timings import ProtocolFile, require_all_shells
from verdictmri.io.nifti import ImageFile
from verdictmri.models.signal_model import label_of
from verdictmri.workflows.importing.source import Converted

_NOT_MAGNITUDES = {"PHASE", "P", "REAL", "IMAGINARY"}


@dataclass(frozen=True, eq=False)
class Taken:
    source: Converted
    series: Series
    scan: str = "verdict"  # its MultipartID
    entities: dict[str, str] = field(default_factory=dict)


@dataclass
class Sorted:
    diffusion: list[Taken]
    anatomy: Converted | None
    left: dict[str, str]  # title: why


def sort_images(images: list[Converted], supplied: ProtocolFile | None) -> Sorted:
    left, weighted, others = {}, [], []
    for image in images:
        sidecar = Sidecar(image.files.sidecars)
        if is_scanner_map(image.files, sidecar) or re.search(r"_ADC\.nii", image.files.image.name):
            left[image.title] = "an image that the scanner computed"
        elif sidecar.image_type & _NOT_MAGNITUDES:
            left[image.title] = "not a magnitude image"
        elif image.files.bval and (series := read_series(image.files, sidecar, None)).protocol.shells:
            weighted.append(Taken(image, series))
        else:
            others.append(image)
    everything = [one.series for one in weighted]
    left |= {
        one.source.title: "the scanner's trace of other series"
        for one in weighted
        if is_trace_of_others(one.series, everything)
    }
    if not (weighted := [one for one in weighted if one.source.title not in left]):
        found = listing((f"{image.title} ({left.get(image.title, 'no b-values')})" for image in images), 20)
        raise InputError(f"There is no diffusion series with b-values. There is {found}.")
    scans = _by_protocol(weighted, supplied, left) if supplied else _by_geometry(weighted, "scan")
    b0s = [taken for image in others if (taken := _as_missing_b0(image, scans))]
    anatomy = _anatomy([image for image in others if image not in [one.source for one in b0s]], scans[0].series.image)
    used = [anatomy, *(one.source for one in b0s)]
    left |= {image.title: "neither diffusion-weighted nor the T2w to show" for image in others if image not in used}
    return Sorted(_labelled(scans + b0s), anatomy, left)


def _by_protocol(weighted: list[Taken], supplied: ProtocolFile, left: dict[str, str]) -> list[Taken]:
    """The series that the protocol describes get its timings. The others are kept, but apart."""
    timed, reasons = [], {}
    for one in weighted:
        try:
            timed.append(
                replace(
                    one, series=read_series(one.source.files, one.series.sidecar, _rows_named(supplied, one.source))
                )
            )
        except InputError as error:
            reasons[one.source] = f"{one.source.title}: {str(error).partition(': ')[2]}"
    # An unrelated scan may share a b-value and TE with a shell. It does not also share the others' grid and directions.
    kinds = sorted(_groups_by_geometry(timed), key=lambda group: _likeness(group, supplied.protocol))
    best = kinds[-1] if kinds else []
    best = [one for one in best if not any(_outranks(other, one, supplied.protocol) for other in best)]
    runs = _runs(best, left)
    try:
        require_all_shells(supplied, Protocol.join([one.series.protocol for one in runs[0]]) if best else Protocol([0]))
    except InputError as error:
        raise InputError(*error.problems, *reasons.values()) from error
    chosen = [
        replace(one, scan=f"verdict{number}", entities={"run": str(number)}) if len(runs) > 1 else one
        for number, run in enumerate(runs, start=1)
        for one in run
    ]
    return chosen + _by_geometry([one for one in weighted if one.source not in [kept.source for kept in best]], "other")


def _rows_named(supplied: ProtocolFile, image: Converted) -> ProtocolFile:
    """A table's `acq` labels are looked for in the scanner's name for the series."""
    if supplied.acq is None:
        return supplied
    named = [acq for acq in supplied.acq if label_of(acq).lower() in label_of(image.description).lower()]
    rows = supplied.acq == max(named, key=len) if named else np.ones(len(supplied.acq), bool)
    return replace(supplied, protocol=supplied.protocol.select(rows), acq=None)


def _likeness(group: list[Taken], table: Protocol) -> tuple[int, int]:
    """How many of the table's shells these series have, and how many with its number of volumes."""
    shells = [shell for one in group for shell in one.series.protocol.shells]
    matches = [[len(own.volumes) == len(row.volumes) for own in shells if same_shell(own, row)] for row in table.shells]
    return sum(map(bool, matches)), sum(map(any, matches))


def _outranks(first: Taken, second: Taken, table: Protocol) -> bool:
    """Whether the first has all shells of the second, and is more like the table."""
    has_all = all(any(same_shell(a, b) for a in first.series.protocol.shells) for b in second.series.protocol.shells)
    return has_all and _likeness([first], table) > _likeness([second], table)


def _runs(series: list[Taken], left: dict[str, str]) -> list[list[Taken]]:
    """Repeats of the whole protocol are runs. Of a series that alone was repeated, the last counts."""
    repeats: list[list[Taken]] = []
    for one in series:
        if not (
            same := next((own for own in repeats if _is_repeat(own[0].series.protocol, one.series.protocol)), None)
        ):
            repeats.append(same := [])
        same.append(one)
    count = min(map(len, repeats), default=1)
    left |= {one.source.title: f"scanned again as {own[-1].source.title}" for own in repeats for one in own[:-count]}
    return [[own[run] for own in repeats] for run in range(-count, 0)]


def _is_repeat(first: Protocol, second: Protocol) -> bool:
    if len(first) != len(second) or not same_b(first.bvals, second.bvals).all():
        return False
    return np.allclose(first.bvecs, second.bvecs, atol=0.05) and all(map(same_shell, first.shells, second.shells))


def _groups_by_geometry(series: list[Taken]) -> list[list[Taken]]:
    groups: list[list[Taken]] = []
    for one in series:
        if not (alike := next((group for group in groups if _is_planned_alike(group[0].series, one.series)), None)):
            groups.append(alike := [])
        alike.append(one)
    return groups


def _is_planned_alike(first: Series, second: Series) -> bool:
    ours, theirs = first.image.grid, second.image.grid
    same_voxels = ours.shape[:2] == theirs.shape[:2] and np.allclose(
        ours.affine[:3, :3], theirs.affine[:3, :3], atol=0.3
    )
    return same_voxels and not distorted_differently(first, second)


def _by_geometry(series: list[Taken], name: str) -> list[Taken]:
    """Without timings to go by, the series that were planned alike make a scan. The one with most shells is first."""
    groups = sorted(
        _groups_by_geometry(series), key=lambda group: -sum(len(one.series.protocol.shells) for one in group)
    )
    return [replace(one, scan=f"{name}{number}") for number, group in enumerate(groups, start=1) for one in group]


def _as_missing_b0(image: Converted, scans: list[Taken]) -> Taken | None:
    """A series of b0s alone, for which dcm2niix writes no b-values, if a series of its echo time has none."""
    sidecar = Sidecar(image.files.sidecars)
    if (
        not (image.files.bval or sidecar.image_type >= {"ORIGINAL", "DIFFUSION"})
        or "sbref" in image.description.lower()
    ):
        return None
    for one in (one for one in scans if not one.series.protocol.is_b0.any()):
        file, echo_time = ImageFile.open(image.files.image), one.source.number("EchoTime")
        b0s = Series(image.files, sidecar, file, np.arange(file.volumes), Protocol(np.zeros(file.volumes)), (), [])
        if abs(image.number("EchoTime") - echo_time) < 5e-5 and _is_planned_alike(b0s, one.series):
            return replace(one, source=image, series=b0s)
    return None


def _anatomy(images: list[Converted], diffusion: ImageFile) -> Converted | None:
    """The T2w whose slices lie most like the diffusion images'; of equals, the last."""

    def is_t2w(image: Converted) -> bool:
        words = f"{image.description} {image.fields.get('ScanningSequence', '')}"
        is_other = re.search(
            r"(?i)t2.?(\*|star|map)|flair|dark.?fluid|stir|locali[sz]er|scout|survey|\b(EP|IR)\b", words
        )
        by_timing = "SE" in words and image.number("EchoTime") >= 0.06 and image.number("RepetitionTime") >= 1
        is_derived = Sidecar(image.files.sidecars).image_type & {"DIFFUSION", "MPR", "MIP", "PROJECTION"}
        return bool(by_timing or re.search("(?i)(?<![a-z])t2", words)) and not is_other and not is_derived

    def alignment(file: ImageFile) -> float:
        ours, theirs = (one.grid.affine[:3, 2] / one.grid.voxel_size[2] for one in (file, diffusion))
        return round(abs(float(ours @ theirs)), 1)

    files = {image: ImageFile.open(image.files.image) for image in reversed(images) if is_t2w(image)}
    return max(
        (image for image in files if files[image].volumes == 1), key=lambda one: alignment(files[one]), default=None
    )


def _labelled(series: list[Taken]) -> list[Taken]:
    """By their highest b. Nothing of the scanner's names is used, since people type patients' names into those."""
    seen: Counter[tuple[str, str | None]] = Counter()
    labelled = []
    for one in series:
        protocol, is_first_scan = one.series.protocol, one.scan.startswith("verdict") or one.scan == "scan1"
        label = ("" if is_first_scan else one.scan) + f"b{max((shell.b for shell in protocol.shells), default=0):.0f}"
        seen[key := (label, one.entities.get("run"))] += 1
        labelled.append(
            replace(one, entities={"acq": label + (f"n{seen[key]}" if seen[key] > 1 else "")} | one.entities)
        )
    return labelled
