"""A series' files with nothing that could identify the patient. Only what is listed here is copied."""

import re
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from verdictmri.io.bids.gradients import bvec_to_scanner, format_rows
from verdictmri.io.bids.sidecars import setting_fields
from verdictmri.io.nifti import ImageFile, write_image
from verdictmri.text import json_bytes
from verdictmri.workflows.importing.sorting import Taken
from verdictmri.workflows.importing.source import Converted

_NUMBERS = """MagneticFieldStrength EchoTime RepetitionTime InversionTime FlipAngle NumberOfAverages SliceThickness
    SpacingBetweenSlices SliceTiming PixelBandwidth EffectiveEchoSpacing TotalReadoutTime PartialFourier
    ParallelReductionFactorInPlane MultibandAccelerationFactor AcquisitionMatrixPE ReconMatrixPE""".split()  # noqa: SIM905
# Free text may hold anything, so only these words of it are kept.
_WORDS = {
    "Manufacturer": "Siemens|Philips|GE|Canon|Toshiba|UIH|Hitachi|Bruker",
    "MRAcquisitionType": "[23]D",
    "PhaseEncodingDirection": "[ijk]-?",
    "DiffusionScheme": "Monopolar|Bipolar",
}
_IMAGE_TYPES = ("ORIGINAL", "DERIVED", "PRIMARY", "SECONDARY", "DIFFUSION", "TRACEW", "ISOTROPIC", "MAGNITUDE")


def write_anatomy(stem: Path, image: Converted) -> None:
    _write_image(stem, ImageFile.open(image.files.image), np.array([0]))
    stem.with_suffix(".json").write_bytes(json_bytes(_fields(image)))


def write_diffusion(stem: Path, taken: Taken) -> None:
    series, protocol = taken.series, taken.series.protocol
    _write_image(stem, series.image, series.volumes)
    stem.with_suffix(".bval").write_text(format_rows(protocol.stated_bvals))
    stem.with_suffix(".bvec").write_text(
        format_rows((protocol.bvecs @ bvec_to_scanner(series.image.grid.affine)).round(7).T)
    )
    fields = setting_fields(protocol) | _fields(taken.source) | {"MultipartID": taken.scan}
    fields |= {key: value for key, value in setting_fields(protocol).items() if isinstance(value, list)}
    if np.isfinite(protocol.averages).any():
        fields["NumberOfAverages"] = float(np.nanmax(protocol.averages))
    stem.with_suffix(".json").write_bytes(json_bytes(fields))


def _write_image(stem: Path, file: ImageFile, volumes: np.ndarray) -> None:
    """With a new header, since the converter's holds the time and the scanner's comments."""
    values = file.read(volumes)
    stored: Any = nib.load(file.path)
    is_unscaled = (stored.dataobj.slope, stored.dataobj.inter) == (1, 0) and stored.get_data_dtype().itemsize <= 2
    values = values.astype(stored.get_data_dtype().newbyteorder("=")) if is_unscaled else values
    write_image(stem.with_suffix(".nii.gz"), values if stem.name.endswith("_dwi") else values[..., 0], file.grid)


def _fields(image: Converted) -> dict[str, Any]:
    def is_numeric(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return all(isinstance(item, int | float) and np.isfinite(item) for item in items)

    fields = image.fields
    kept = {key: fields[key] for key in _NUMBERS if key in fields and is_numeric(fields[key])}
    kept |= {key: fields[key] for key, words in _WORDS.items() if re.fullmatch(words, str(fields.get(key)))}
    if image_type := [word for word in _IMAGE_TYPES if word in str(fields.get("ImageType"))]:
        kept["ImageType"] = image_type
    return kept
