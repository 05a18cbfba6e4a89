"""One participant's maps as DICOM series of the study that they came from."""

import warnings
from pathlib import Path

import numpy as np

from verdictmri.atomic import traceless_staging
from verdictmri.errors import InputError, listing
from verdictmri.io.derivatives import DESCRIPTION, raw_dataset
from verdictmri.io.dicom.export import MapSeries, mr_images, parametric_map
from verdictmri.io.dicom.source import find_sources
from verdictmri.io.nifti import ImageFile
from verdictmri.io.results import Result
from verdictmri.io.texture import texture
from verdictmri.models.signal_model import label_of
from verdictmri.runtime import log
from verdictmri.workflows.freshness import current_results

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
    if unknown := [param for param in params if param not in offered]:
        raise InputError(f"{out}: has no map {listing(unknown)} that DICOM can hold. It has {listing(offered, 40)}.")
    sources = find_sources(source, [(result.grid, _texture(result, raw)) for result in results])
    planned: dict[Path, MapSeries] = {}
    for result, own in zip(results, sources, strict=True):
        fitter = f"{result.model} {result.desc}" + result.name.removeprefix(result.visit).replace("_", " ")
        usual = map(label_of, [*result.signal_model.bounds, f"{result.signal_model.main_map}sd"])
        for param in (param for param in params or usual if param in result.maps):
            if not params and not result.is_determined(param):
                log.info("Left out %s of %s: the scan does not determine it. --param exports it.", param, result.title)
                continue
            name, values = result.maps[param].name.removesuffix("_dwimap.nii.gz"), own.cut(result.read(param))
            planned[dest / name] = MapSeries(
                param, result.quantity(param), fitter, _FIRST_SERIES_NUMBER + len(planned), own, values
            )
    if not overwrite and (existing := [folder.name for folder in planned if folder.exists()]):
        raise InputError(f"{dest}: has {listing(existing, 3)} already. Give --overwrite, or another folder.")
    for folder, series in planned.items():
        _write(folder, series, parametric)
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


def _write(folder: Path, series: MapSeries, parametric: bool) -> None:
    # An archive refuses a folder that holds other files, so staging must leave none.
    with traceless_staging(folder.parent) as scratch, warnings.catch_warnings(action="ignore"):
        images = mr_images(series)
        files = {f"{number:04}.dcm": image for number, image in enumerate(images, start=1)}
        files |= {"parametric.dcm": parametric_map(series, images)} if parametric else {}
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
