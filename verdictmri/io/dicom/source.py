"""The DICOM series that a scan was converted from. dcm2niix, which knows every vendor's geometry, places it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from verdictmri.errors import InputError, listing
from verdictmri.io.dicom.folder import convert, read_headers
from verdictmri.io.nifti import LPS_TO_RAS, Grid, ImageFile, is_relabelling
from verdictmri.io.texture import likeness, texture

_LEAST_LIKENESS = 0.8  # the same image gives 1, and a little less after denoising; another gives about 0.5


@dataclass(frozen=True, eq=False)
class Source:
    """A series whose pixels are the voxels of some maps."""

    headers: list[pydicom.Dataset]
    affine: np.ndarray  # from slice, row and column to the patient's LPS coordinates, in mm
    shape: tuple[int, ...]  # slices, rows, columns
    to_maps: np.ndarray  # from slice, row and column to the maps' voxel indices
    brightest: tuple[np.ndarray, Grid]  # of its volumes

    def cut(self, values: np.ndarray) -> np.ndarray:
        """A map as (slices, rows, columns)."""
        return _relabelled(values, self.to_maps, self.shape)

    def corner(self, number: int) -> np.ndarray:
        """Where the first pixel of a slice lies."""
        return self.affine[:3, 3] + number * self.affine[:3, 0]

    def header(self, number: int) -> pydicom.Dataset:
        """Of a file that holds this slice."""
        places = np.array([header.get("ImagePositionPatient") or [np.inf] * 3 for header in self.headers], float)
        return self.headers[int(np.linalg.norm(places - self.corner(number), axis=1).argmin())]


def find_sources(folder: Path, scans: list[tuple[Grid, str | None]]) -> list[Source]:
    """For each scan, given by its grid and its `texture`, the series below the folder that it was converted from."""
    headers = read_headers(folder)
    with tempfile.TemporaryDirectory() as scratch:
        images = [(headers[uid], path) for uid, path in convert(folder, headers, Path(scratch), ["-b", "n"])]
        return [_best_match(folder, images, grid, recorded) for grid, recorded in scans]


def _best_match(
    folder: Path, images: list[tuple[list[pydicom.Dataset], Path]], grid: Grid, recorded: str | None
) -> Source:
    matches: dict[Source, float] = {}
    for headers, path in images:
        try:
            image = ImageFile.open(path)
        except InputError:
            continue  # such as a screenshot in colour
        from_maps = np.linalg.inv(image.grid.affine) @ grid.affine
        if is_relabelling(from_maps, grid.shape, image.grid.shape):
            values = image.read()
            volumes = (_relabelled(volume, from_maps, grid.shape) for volume in np.moveaxis(values, 3, 0))
            found = max(likeness(recorded, texture(one, grid.affine)) for one in volumes) if recorded else 1.0
            brightest = values[..., np.nansum(values, axis=(0, 1, 2)).argmax()].copy()
            matches[_source(headers, brightest, image.grid, grid)] = found
    if not matches:
        shown = dict.fromkeys(repr(str(headers[0].get("SeriesDescription", ""))) for headers, _ in images)
        raise InputError(
            f"{folder}: no series has the geometry of the maps, {'×'.join(map(str, grid.shape))} voxels in their own "
            f"place and orientation. It has {listing(shown)}. Give all slices of the scan's first diffusion series."
        )
    if (best := max(matches.values())) < _LEAST_LIKENESS:
        raise InputError(
            f"{folder}: has a series with the geometry of the maps, but with other pixels: {best:.0%} of its detail "
            f"agrees with the scan's, where {_LEAST_LIKENESS:.0%} is needed. It may be another patient's. Give the "
            "files that the scan's first diffusion series was converted from."
        )
    sources = [source for source, found in matches.items() if found == best]
    if len({(s.headers[0].get("StudyInstanceUID"), s.headers[0].get("FrameOfReferenceUID")) for s in sources}) > 1:
        raise InputError(f"{folder}: series of several studies or frames of reference match the maps. Give only one.")
    if not sources[0].headers[0].get("StudyInstanceUID"):
        raise InputError(f"{folder}: has lost its study UID. Give the original files.")
    return sources[0]


def _source(headers: list[pydicom.Dataset], brightest: np.ndarray, converted: Grid, maps: Grid) -> Source:
    """dcm2niix stores columns first, and then rows from the bottom up."""
    columns, rows, slices = converted.shape
    to_converted = np.array([[0, 0, 1, 0], [0, -1, 0, rows - 1], [1, 0, 0, 0], [0, 0, 0, 1]])
    to_ras = converted.affine @ to_converted
    return Source(
        headers,
        LPS_TO_RAS @ to_ras,
        (slices, rows, columns),
        np.linalg.inv(maps.affine) @ to_ras,
        (brightest, converted),
    )


def _relabelled(values: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The array of this shape whose indices `matrix` takes to those of `values`, by reordering and reversing axes."""
    turn = matrix[:3, :3].round()
    reversed_axes = tuple(np.flatnonzero(turn.sum(axis=1) < 0).tolist())
    return np.flip(values, reversed_axes).transpose(np.abs(turn).argmax(axis=0)).reshape(shape)
