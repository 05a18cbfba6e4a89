"""A map in colour over the anatomy, with its scale, as a DICOM series that any viewer shows as it is."""

from copy import deepcopy
from hashlib import sha256
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydicom.dataset import Dataset
from pydicom.uid import SecondaryCaptureImageStorage
from scipy.ndimage import affine_transform

from verdictmri.io.bids.anatomy import window_for
from verdictmri.io.dicom.export import MapSeries, decimals, set_values
from verdictmri.io.nifti import LPS_TO_RAS, Grid

_LEAST_PIXELS, _SCALE_ROWS = 512, 64
_OPACITY = 0.7
_COLOURS, _NOT_FITTED = matplotlib.colormaps["viridis"], (255, 0, 255)
_ONLY_OF_MR = """ScanningSequence SequenceVariant ScanOptions MRAcquisitionType RepetitionTime EchoTime EchoTrainLength
    MagneticFieldStrength RealWorldValueMappingSequence WindowCenter WindowWidth PixelPaddingValue""".split()  # noqa: SIM905


def overlay_images(
    series: MapSeries, images: list[Dataset], mask: np.ndarray, anatomy: np.ndarray, grid: Grid
) -> list[Dataset]:
    """`images` are the map's own MR images, and `mask` is cut as its values are. `anatomy` lies on `grid`.

    Each voxel becomes a block of pixels, so that the anatomy keeps its finer detail. The scale is below the image.
    """
    source, (slices, rows, columns) = series.source, series.values.shape
    zoom = -(-_LEAST_PIXELS // columns)
    from_pixels = np.diag([1, 1 / zoom, 1 / zoom, 1])
    from_pixels[1:3, 3] = (1 / zoom - 1) / 2
    to_patient = source.affine @ from_pixels
    to_anatomy = np.linalg.inv(grid.affine) @ LPS_TO_RAS @ to_patient
    greys = affine_transform(
        np.nan_to_num(anatomy, posinf=0, neginf=0),
        to_anatomy,
        0,
        (slices, zoom * rows, zoom * columns),
        order=1,
        mode="grid-constant",
    )
    greys = (255 / window_for(greys[:, ::zoom, ::zoom][mask]) * greys).clip(0, 255)
    low, high = series.display
    colours = _COLOURS((np.nan_to_num(series.values) - low) / (high - low), bytes=True)[..., :3]
    colours[np.isnan(series.values)] = _NOT_FITTED
    scale, anatomy_checksum, overlays = _scale(series, zoom * columns), sha256(greys.tobytes()).hexdigest(), []
    for number, image in enumerate(images):
        cover, colour = (
            part.repeat(zoom, 0).repeat(zoom, 1) for part in (_OPACITY * mask[number, ..., None], colours[number])
        )
        pixels = np.vstack([(cover * colour + (1 - cover) * greys[number, ..., None]).round().astype(np.uint8), scale])
        overlays.append(overlay := _as_colour_image(image, pixels))
        overlay.SeriesInstanceUID = series.uid("overlay", anatomy_checksum)
        overlay.SOPInstanceUID = series.uid("overlay", anatomy_checksum, number)
        overlay.SeriesNumber, overlay.SeriesDescription = series.number + 2000, series.description(kind="overlay")
        overlay.PixelSpacing = decimals(np.linalg.norm(to_patient[:3, 1:3], axis=0))
        overlay.ImagePositionPatient = decimals(to_patient[:3, 3] + number * to_patient[:3, 0])
    return overlays


def _as_colour_image(image: Dataset, pixels: np.ndarray) -> Dataset:
    overlay = deepcopy(image)
    for keyword in (keyword for keyword in (*_ONLY_OF_MR, "PixelData") if keyword in overlay):
        del overlay[keyword]
    set_values(
        overlay,
        {
            "PatientOrientation": None,
            "SOPClassUID": SecondaryCaptureImageStorage,
            "ConversionType": "WSD",
            "BurnedInAnnotation": "NO",  # the scale does not identify the patient
            "SamplesPerPixel": 3,
            "PhotometricInterpretation": "RGB",
            "PlanarConfiguration": 0,
            "Rows": pixels.shape[0],
            "Columns": pixels.shape[1],
            "BitsAllocated": 8,
            "BitsStored": 8,
            "HighBit": 7,
            "PixelRepresentation": 0,
        },
    )
    overlay.add_new("PixelData", "OB", pixels.tobytes())
    return overlay


def _scale(series: MapSeries, width: int) -> np.ndarray:
    """The colours as they look over a middle grey: (rows, width, 3)."""
    strip, left, right = np.zeros((_SCALE_ROWS, width, 3), np.uint8), 30, width - 30
    strip[24:40, left:right] = (
        _OPACITY * _COLOURS(np.linspace(0, 1, right - left), bytes=True)[:, :3] + (1 - _OPACITY) * 128
    )
    font = ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 14)
    pen = ImageDraw.Draw(picture := Image.fromarray(strip))
    unit = "" if series.quantity.unit == "1" else f", {series.quantity.unit}"
    pen.text((width / 2, 12), f"{series.quantity.description[:36]}{unit}. Research only.", "white", font, "mm")
    for place, value in zip(np.linspace(left, right, 5), np.linspace(*series.display, 5), strict=True):
        pen.text((place, 52), f"{value:.3g}", "white", font, "mm")
    return np.asarray(picture)
