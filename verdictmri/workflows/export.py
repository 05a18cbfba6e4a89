"""One participant's maps as DICOM series of the study that they came from."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from verdictmri.atomic import traceless_staging
from verdictmri.errors import InputError, listing
from verdictmri.io.bids.anatomy import read_anatomy
from verdictmri.io.checksums import series_by_source
from verdictmri.io.derivatives import DESCRIPTION, raw_dataset
from verdictmri.io.dicom.export import MapSeries, mr_images, parametric_map
from verdictmri.io.dicom.overlay import overlay_images
from verdictmri.io.dicom.source import find_sources
from verdictmri.io.nifti import ImageFile
from verdictmri.io.results import Result
from verdictmri.io.texture import texture
from verdictmri.models.signal_model import label_of
from verdictmri.runtime import log
from verdictmri.workflows.freshness import current_results

OVERLAY = "overlay"  # the main map in colour over the anatomy
_FIRST_SERIES_NUMBER = 5001


def export_dicom(
    out: Path,
    results: list[Result],
    dest: Path,
    source: Path,
    params: tuple[str, ...],
    parametric: bool,
    overwrite: bool,
) -> list[Path]:
    """Write a folder for each map, and return them. All is checked before any is written."""
    raw = raw_dataset(out)
    for folder in (dest.resolve(), *dest.resolve().parents):
        if folder in (out.resolve(), raw) or (folder / DESCRIPTION).exists():
            raise InputError(f"{dest}: lies in {folder}. DICOM files name the patient: give a folder outside it.")
    if len(visits := dict.fromkeys(result.visit for result in results)) > 1:
        raise InputError(
            f"{out}: has maps of {listing(visits)}, but the source is of one visit. Choose it with --participant-label "
            "and --session-label."
        )
    results, notices = current_results(raw, results)
    for notice in notices:
        log.info("Notice: %s", notice)
    params = tuple(map(label_of, params))
    offered = dict.fromkeys(label for result in results for label in result.maps if label not in ("axis", "predicted"))
    if unknown := [param for param in params if param not in (*offered, OVERLAY)]:
        raise InputError(f"{out}: has no map {listing(unknown)} that DICOM can hold. It has {listing(offered, 40)}.")
    sources = find_sources(source, [(result.grid, _texture(result, raw)) for result in results])
    planned: dict[Path, Callable[[], dict[str, Dataset]]] = {}
    number = _FIRST_SERIES_NUMBER - 1
    for result, own in zip(results, sources, strict=True):
        fitter = f"{result.model} {result.desc}" + result.name.removeprefix(result.visit).replace("_", " ")
        usual = map(label_of, [*result.signal_model.bounds, f"{result.signal_model.main_map}sd"])
        main = label_of(result.signal_model.main_map)
        wanted = dict.fromkeys(main if param == OVERLAY else param for param in params or usual)
        for param in (param for param in wanted if param in result.maps):
            if not params and not result.is_determined(param):
                log.info("Left out %s of %s: the scan does not determine it. --param exports it.", param, result.title)
                continue
            name, values = result.maps[param].name.removesuffix("_dwimap.nii.gz"), own.cut(result.read(param))
            number += 1
            series = MapSeries(param, result.quantity(param), fitter, number, own, values)
            if not params or param in params:
                planned[dest / name] = partial(_map_files, series, parametric)
            if param == main and (not params or OVERLAY in params):
                overlay = name.replace(f"_param-{param}", "") + f"_{OVERLAY}"
                planned[dest / overlay] = partial(_overlay_files, series, result, raw)
    if not planned:
        raise InputError(f"{out}: has no map that its scan determines. Name the maps to export with --param.")
    if not overwrite and (existing := [folder.name for folder in planned if folder.exists()]):
        raise InputError(f"{dest}: has {listing(existing, 3)} already. Give --overwrite, or another folder.")
    for folder, make in planned.items():
        with warnings.catch_warnings(action="ignore"):
            _write(folder, make())
    return list(planned)


def _texture(result: Result, raw: Path | None) -> str | None:
    """Results of format 1 have none on record, so it is taken from their dataset."""
    if "SourceTexture" in result.sidecar:
        return result.sidecar["SourceTexture"]
    if raw and result.sources and (raw / result.sources[0]).exists():
        image = ImageFile.open(raw / result.sources[0])
        return texture(image.read(np.array([0]))[..., 0], image.grid.affine)
    log.warning("Only the geometry ties the source to %s, since its dataset is not at hand.", result.title)
    return None


def _numbered(images: list[Dataset]) -> dict[str, Dataset]:
    return {f"{number:04}.dcm": image for number, image in enumerate(images, start=1)}


def _map_files(series: MapSeries, parametric: bool) -> dict[str, Dataset]:
    images = mr_images(series)
    return _numbered(images) | ({"parametric.dcm": parametric_map(series, images)} if parametric else {})


def _overlay_files(series: MapSeries, result: Result, raw: Path | None) -> dict[str, Dataset]:
    """Over the dataset's anatomical image or, without one, the source's brightest volume."""
    mask = result.mask() if result.mask_path.exists() else np.ones(result.grid.shape, bool)
    anatomy = None
    if raw and result.sources and (files := series_by_source(raw, result.scan["sub"]).get(result.sources[0])):
        anatomy = read_anatomy(files, result.scan, result.grid, mask)
    values, grid = (anatomy.values, anatomy.grid) if anatomy else series.source.brightest
    return _numbered(overlay_images(series, mr_images(series), series.source.cut(mask), values, grid))


def _write(folder: Path, files: dict[str, Dataset]) -> None:
    # An archive refuses a folder that holds other files, so staging must leave none.
    with traceless_staging(folder.parent) as scratch:
        (scratch / "new").mkdir()
        for name, image in files.items():
            image.save_as(scratch / "new" / name, enforce_file_format=True)
        if folder.exists():
            folder.replace(scratch / "old")
        try:
            (scratch / "new").replace(folder)
        except OSError:
            if folder.exists():
                return  # another export has just written the same series
            if (scratch / "old").exists():
                (scratch / "old").replace(folder)
            raise
