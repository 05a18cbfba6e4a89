"""A map as DICOM: a derived MR series, or a Parametric Map."""

import math
import re
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from pydicom.valuerep import DSfloat

from verdictmri.io.dicom.folder import MAKER
from verdictmri.io.dicom.source import Source
from verdictmri.models.parameters import Quantity
from verdictmri.version import __version__

_LARGEST = 32766  # leaves room for the padding value below the lowest
# Copied from the source: always, if only as empty; and where it has them. Nothing else of it is.
_REQUIRED = """PatientName PatientID PatientBirthDate PatientSex StudyInstanceUID StudyDate StudyTime StudyID
    AccessionNumber ReferringPhysicianName FrameOfReferenceUID PositionReferenceIndicator PatientPosition""".split()  # noqa: SIM905
_OPTIONAL = """IssuerOfPatientID PatientAge StudyDescription InstitutionName MagneticFieldStrength
    PatientIdentityRemoved DeidentificationMethod DeidentificationMethodCodeSequence""".split()  # noqa: SIM905
_UCUM = {"1": "1", "µm": "um", "µm²/ms": "um2/ms", "1/µm³": "/um3", "ms": "ms", "rad": "rad", "arbitrary": "[arb'U]"}


@dataclass(frozen=True)
class MapSeries:
    param: str
    quantity: Quantity
    fitter: str  # the signal model and `desc`
    number: int
    source: Source
    values: np.ndarray  # (slices, rows, columns)

    @property
    def unit(self) -> str:
        return _UCUM[self.quantity.unit]

    def description(self, step: float = 1, kind: str = "") -> str:
        """Names the unit of the stored values. The fitter's name gives way if the whole is too long for DICOM."""
        unit = " ".join(word for word in (f"{step:g}", self.unit) if word != "1") or "1"
        return f"{self.param} {kind or f'[{unit}]'} {self.fitter}"[: 64 - len(" RESEARCH")] + " RESEARCH"

    @cached_property
    def _largest(self) -> float:
        return float(np.abs(self.values[np.isfinite(self.values)]).max(initial=0))

    @property
    def display(self) -> tuple[float, float]:
        low, high = self.quantity.display
        return low, high or self._largest or 1.0

    @property
    def step(self) -> float:
        """What a stored 1 stands for. It is the same for all patients, unless a map's values would then not fit."""
        top = self.display[1]
        return 10.0 ** math.ceil(math.log10(max(top / 10_000, min(self._largest, 100 * top) / _LARGEST)) - 1e-9)

    def window(self, step: float = 1) -> tuple[float, float]:
        """Centre and width. The standard's linear window spans one less than its width, around its centre less ½."""
        low, high = (end / step for end in self.display)
        return (low + high) / 2 + 0.5, high - low + 1

    def value_mapping(self, step: float, value_range: tuple[float, float]) -> Any:
        from highdicom import pm, sr

        meaning = self.quantity.description[:64]
        return pm.RealWorldValueMapping(
            lut_label=self.param[:16],
            lut_explanation=meaning,
            unit=sr.CodedConcept(self.unit, "UCUM", self.unit if self.unit != "1" else "no units"),
            value_range=value_range,
            slope=step,
            intercept=0.0,
            quantity_definition=sr.CodedConcept(self.param[:16], "99VERDICTMRI", meaning),
        )

    @cached_property
    def _checksum(self) -> str:
        return sha256(self.values.tobytes()).hexdigest()

    def uid(self, *parts: object) -> str:
        """The same for the same map of the same source, so that an archive that is sent it twice keeps it once."""
        return generate_uid(
            entropy_srcs=[self.source.headers[0].SeriesInstanceUID, self.param, self.fitter, self._checksum, str(parts)]
        )


def mr_images(series: MapSeries) -> list[Dataset]:
    """An MR image has no modality rescale, so viewers show the stored integers, and the window is in those too."""
    steps = (series.values / series.step).round().clip(-_LARGEST, _LARGEST)
    lowest, highest = (int(extreme(np.nan_to_num(steps), initial=0)) for extreme in (np.min, np.max))
    # Just below the values, so that a viewer which stretches the whole range is not thrown by it.
    not_fitted = lowest - 1
    stored = np.nan_to_num(steps, nan=not_fitted).astype("<i2")
    source, shared, now = series.source.headers[0], Dataset(), datetime.now()
    set_values(
        shared, {key: _valid(source, key) for key in _REQUIRED + _OPTIONAL if key in _REQUIRED or _valid(source, key)}
    )
    if not shared.FrameOfReferenceUID:
        shared.FrameOfReferenceUID = generate_uid(entropy_srcs=[source.SeriesInstanceUID])
    shared.RealWorldValueMappingSequence = [series.value_mapping(series.step, (lowest, max(highest, 1)))]
    for bound in ("RealWorldValueFirstValueMapped", "RealWorldValueLastValueMapped"):
        shared.RealWorldValueMappingSequence[0][bound].VR = "SS"
    set_values(
        shared,
        {
            "SpecificCharacterSet": "ISO_IR 192",
            "SOPClassUID": MRImageStorage,
            "Modality": "MR",
            "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
            "SeriesInstanceUID": series.uid(),
            "SeriesNumber": series.number,
            "SeriesDescription": series.description(series.step),
            "DerivationDescription": f"{series.quantity.description}. For research use only.",
            "Manufacturer": MAKER,
            "SoftwareVersions": __version__,
            "ContentDate": f"{now:%Y%m%d}",
            "ContentTime": f"{now:%H%M%S}",
            "ScanningSequence": "RM",
            "SequenceVariant": "NONE",
            **dict.fromkeys(("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength")),
            **_body_part(source),
            **_geometry(series.source),
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "Rows": stored.shape[1],
            "Columns": stored.shape[2],
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 1,
            "WindowCenter": decimals(series.window(series.step)[:1]),
            "WindowWidth": decimals(series.window(series.step)[1:]),
        },
    )
    if (stored == not_fitted).any():
        shared.add_new("PixelPaddingValue", "SS", not_fitted)
    images = []
    for number, pixels in enumerate(stored, start=1):
        original = series.source.header(number - 1)
        images.append(image := deepcopy(shared))
        image.file_meta, reference = FileMetaDataset(), Dataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        reference.ReferencedSOPClassUID = original.SOPClassUID
        reference.ReferencedSOPInstanceUID = original.SOPInstanceUID
        set_values(image, {"ImagePositionPatient": decimals(series.source.corner(number - 1))})
        set_values(image, {"SOPInstanceUID": series.uid(number), "InstanceNumber": number})
        image.SourceImageSequence = [reference]
        image.add_new("PixelData", "OW", pixels.tobytes())
    return images


def parametric_map(series: MapSeries, images: list[Dataset]) -> Dataset:
    """The same as its MR `images`, but in floating point, so that values and NaN are exact."""
    import highdicom

    known = np.nan_to_num(series.values)
    mapping = series.value_mapping(1.0, (float(known.min()), float(known.max())))
    result = highdicom.pm.ParametricMap(
        source_images=images,
        pixel_array=series.values,
        series_instance_uid=series.uid("parametric"),
        series_number=series.number + 1000,
        sop_instance_uid=series.uid("parametric", 1),
        instance_number=1,
        manufacturer=MAKER,
        manufacturer_model_name=MAKER,
        software_versions=__version__,
        device_serial_number="none",
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[highdicom.VOILUTTransformation(*series.window())],
        series_description=series.description(),
    )
    set_values(result, _body_part(images[0]))
    return result


def _body_part(source: Dataset) -> dict[str, object]:
    """The side must be there, if only as empty, unless the part is known to have none."""
    known = {key: source.get(key) for key in ("BodyPartExamined", "Laterality") if source.get(key)}
    return known or {"Laterality": None}


def set_values(dataset: Dataset, values: dict[str, object]) -> None:
    for keyword, value in values.items():
        setattr(dataset, keyword, value)


def _valid(source: Dataset, keyword: str) -> object:
    """The source's value, unless an anonymiser left one that the standard forbids, such as a date of 00000000."""
    if not (value := source.get(keyword)):
        return None
    forms = {"DA": r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", "AS": r"\d{3}[DWMY]"}
    forms["TM"] = r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?"
    form = "[MFO]" if keyword == "PatientSex" else forms.get(source[keyword].VR)
    return value if not form or re.fullmatch(form, str(value)) else None


def _geometry(source: Source) -> dict[str, Any]:
    sizes = np.linalg.norm(source.affine[:3, :3], axis=0)
    _, down, along = (source.affine[:3, :3] / sizes).T
    return {
        "ImageOrientationPatient": decimals([*along, *down]),
        "PixelSpacing": decimals(sizes[1:]),
        "SliceThickness": decimals([source.headers[0].get("SliceThickness") or sizes[0]])[0],
        "SpacingBetweenSlices": decimals(sizes[:1])[0],
    }


def decimals(values: np.ndarray | list | tuple) -> list[DSfloat]:
    return [DSfloat(float(value), auto_format=True) for value in values]
