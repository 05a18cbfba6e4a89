"""The images of a source folder, as dcm2niix gives them."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import SeriesFiles, loose_series
from verdictmri.io.source_files import files_below, is_dicom
from verdictmri.text import natural_order, read_json

_OF_THE_PATIENT = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")


@dataclass(frozen=True, eq=False)
class Converted:
    files: SeriesFiles
    fields: dict[str, Any]  # of its sidecar
    title: str  # for the user's screen only, since it may name the patient

    @property
    def description(self) -> str:
        return str(self.fields.get("SeriesDescription") or self.fields.get("ProtocolName") or self.title)

    def number(self, key: str) -> float:
        value = self.fields.get(key)
        return float(value) if isinstance(value, int | float) else 0.0


def read_source(folder: Path, bids: Path, scratch: Path) -> tuple[list[Converted], dict[str, str]]:
    """In the order that they were scanned; and, by their titles, the series that gave no image and why."""
    paths = [path for path in files_below(folder) if not path.name.startswith(".")]
    if any(map(is_dicom, paths)):
        images, left = _from_dicom(folder, scratch)
    else:
        own = (path for path in paths if not path.resolve().is_relative_to(bids.resolve()))
        images = [_converted(path, path.name) for path in own if path.name.lower().endswith((".nii", ".nii.gz"))]
        left = {}
        _require_one_examination(folder, images)
    if not images:
        raise InputError(f"{folder}: has no DICOM files, and no NIfTI images from dcm2niix.")
    return sorted(images, key=lambda one: (one.number("SeriesNumber"), natural_order(one.files.image.name))), left


def _converted(path: Path, title: str) -> Converted:
    files = loose_series(path)
    return Converted(files, read_json(files.sidecars[0]) if files.sidecars else {}, title)


def _from_dicom(folder: Path, scratch: Path) -> tuple[list[Converted], dict[str, str]]:
    if not all(map(find_spec, ("pydicom", "dcm2niix"))):
        raise InputError(f"{folder}: holds DICOM, which needs pydicom and dcm2niix: pip install 'verdictmri[dicom]'.")
    from verdictmri.io.dicom.folder import convert, read_headers

    headers = read_headers(folder)
    if len({own[0].get("StudyInstanceUID") for own in headers.values()}) > 1:
        raise InputError(
            f"{folder}: holds several examinations. Import each from its own folder, with --session-label."
        )
    titles = {
        uid: f"series {own[0].get('SeriesNumber', '?')} {str(own[0].get('SeriesDescription', ''))!r}"
        for uid, own in headers.items()
    }
    converted = convert(folder, headers, scratch, ["-b", "y", "-ba", "y"])
    # A series can give several images, which dcm2niix tells apart by an ending.
    images = [
        _converted(path, f"{titles[uid]} {path.stem.removeprefix(uid).strip('_')}".strip()) for uid, path in converted
    ]
    lost = headers.keys() - {uid for uid, _ in converted}
    for uid in lost:
        if (kind := {*headers[uid][0].get("ImageType", ())}) >= {"ORIGINAL", "DIFFUSION"} and "ADC" not in kind:
            raise InputError(f"{folder}: dcm2niix cannot convert {titles[uid]}. Files may be missing: copy it again.")
    return images, {titles[uid]: "dcm2niix gives no image of it" for uid in lost}


def _require_one_examination(folder: Path, images: list[Converted]) -> None:
    """Sidecars name no patient by default, but within one examination each series has a number of its own."""
    for key in _OF_THE_PATIENT:
        if len({str(one.fields[key]) for one in images if key in one.fields}) > 1:
            raise InputError(f"{folder}: holds images of several patients. Give the folder of this participant alone.")
    studies = {str(one.fields["StudyInstanceUID"]) for one in images if "StudyInstanceUID" in one.fields}
    starts = {
        (one.number("SeriesNumber"), str(one.fields.get("AcquisitionTime"))[:5])
        for one in images
        if one.files.bval and one.number("SeriesNumber")
    }
    if len(studies) > 1 or len(starts) > len({number for number, _ in starts}):
        raise InputError(f"{folder}: holds several examinations, perhaps of several patients. Give the folder of one.")
