"""A folder of one patient's DICOM files: their headers, and their conversion by dcm2niix."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import dcm2niix
import pydicom
from pydicom.errors import InvalidDicomError

from verdictmri.errors import InputError
from verdictmri.io.source_files import files_below

MAKER = "verdictmri"
Headers = dict[str, list[pydicom.Dataset]]  # by the UID of their series


def read_headers(folder: Path) -> Headers:
    """Of each MR series below the folder. All files must be of one patient."""
    series: Headers = defaultdict(list)
    patients = set()
    for path in files_below(folder):
        try:
            with warnings.catch_warnings(action="ignore"):  # scanners break many of the standard's rules
                header = pydicom.dcmread(path, stop_before_pixels=True)
                if header.get("Modality") == "MR" and header.get("Manufacturer") != MAKER:
                    series[header.SeriesInstanceUID].append(header)
                    patients.add(
                        tuple(str(header.get(key) or "") for key in ("PatientID", "PatientName", "PatientBirthDate"))
                    )
        except InvalidDicomError:
            continue
        except Exception as error:  # the reader raises all kinds for damaged files
            raise InputError(f"{path}: is damaged ({error!r}). Copy it again.") from error
    if not series:
        raise InputError(f"{folder}: has no MR image in DICOM format. Give the folder of the diffusion series.")
    if len(patients) > 1:
        raise InputError(f"{folder}: holds images of several patients. Give the folder of this participant alone.")
    return series


def convert(folder: Path, headers: Headers, scratch: Path, options: Sequence[str]) -> list[tuple[str, Path]]:
    """The NIfTI files that dcm2niix writes into `scratch`, each after the UID of its series.

    `scratch` must be private to this user and be removed, since it holds the patient's images.
    """
    usual = ["-g", "i", "-z", "n", "-d", "9", "-f", "%j_", "-o", str(scratch)]
    dcm2niix.main([*usual, *options, str(folder.resolve())], capture_output=True)
    named = ((path.name.partition("_")[0], path) for path in sorted(scratch.glob("*.nii")))
    return [(uid, path) for uid, path in named if uid in headers]
