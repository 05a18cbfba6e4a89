"""The fit of each region's pooled signal, from the dataset's own images."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from verdictmri.acquisition.protocol import SETTINGS, SHELL_KEYS, Protocol
from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import Selection, resolved
from verdictmri.io.bids.supplied_timings import ProtocolFile
from verdictmri.io.checksums import source_name
from verdictmri.io.nifti import ImageFile
from verdictmri.io.results import Result
from verdictmri.models.choice import ModelChoice
from verdictmri.models.signal_model import label_of
from verdictmri.preprocess.noise.given import NoiseOptions
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import allotted_cores
from verdictmri.workflows.preparation import Inputs, check_scan, prepare_scan

if TYPE_CHECKING:
    from verdictmri.fitting.region import Estimate

Fits = dict[str, dict[str, "Estimate"]]  # by region, and by the label of the map


def region_fits(bids: Path, places: Mapping[Result, Mapping[str, np.ndarray]]) -> tuple[dict[Result, Fits], list[str]]:
    """For each result that has regions and whose images are at hand; and notices for the others."""
    found, notices, last = {}, [], None
    for result in (result for result in places if places[result] and result.sources):
        try:
            reading = result.sources, _reading(result.sidecar)
            if not last or last[0] != reading:
                last = reading, _signals(_inputs(resolved(bids), result), result)
            found[result] = _fits(result, last[1], places[result])
        except InputError as error:
            notices.append(f"{result.title} has no region fits: {error.problems[0]}")
    return found, notices


def _reading(sidecar: dict[str, Any]) -> list[Any]:
    """Equal for results whose scans were read alike, so that several fitters' share one reading."""
    return [sidecar.get(key) for key in ("Shells", "NoiseSigma", "NoiseFloor", "LargestShiftMm", "VoxelsInMask")]


def _inputs(root: Path, result: Result) -> Inputs:
    """As the fit had them, as far as its sidecar tells."""
    sidecar, shells = result.sidecar, result.sidecar.get("Shells", [])
    sessions = (result.scan["ses"],) if "ses" in result.scan else ()
    keys = dict(zip((*SETTINGS, "averages"), (*SHELL_KEYS, "Averages"), strict=True))
    columns: dict[str, Any] = {name: np.array([s.get(key) for s in shells], float) for name, key in keys.items()}
    table = Protocol([shell["B"] for shell in shells], **columns) if shells else None
    sigma = tuple(sidecar["NoiseSigma"]) if sidecar.get("NoiseGiven") else ()
    return Inputs(
        Selection(root, (result.scan["sub"],), sessions, sidecar.get("Filter", {})),
        ProtocolFile("the fit's sidecar", table, lists_volumes=False) if table else None,
        result.mask_path if sidecar.get("MaskGiven") else None,
        sidecar.get("Model", {}).get("Options", {}).get("MotionCorrection", True),
        NoiseOptions(sigma, floor=sidecar.get("NoiseFloor")),
    )


def _signals(inputs: Inputs, result: Result) -> Signals:
    root, problems = inputs.selection.root, list[str]()
    # The table of shells may be ambiguous where the dataset itself is not.
    for tried in (inputs, replace(inputs, protocol=None)):
        for session in tried.sessions():
            problems += session.problems
            for scan in session.scans:
                if [source_name(series.files, root) for series in scan.series] == result.sources:
                    check_scan(scan, Inputs(inputs.selection), ModelChoice(result.signal_model))
                    return prepare_scan(scan, tried, allotted_cores(), may_be_all_noise=True).assembled.signals
    raise InputError(*problems, "Its series are no longer one scan of the dataset.")


def _fits(result: Result, signals: Signals, regions: Mapping[str, np.ndarray]) -> Fits:
    from verdictmri.region_fits import region_fit

    model = result.signal_model
    maps = {name: result.read(label_of(name)) for name in model.bounds}
    if model.has_axis:
        maps["axis"] = ImageFile.open(result.maps["axis"]).read()
    fits = {name: region_fit(model, signals, maps, places) for name, places in regions.items()}
    return {name: {label_of(param): estimate for param, estimate in own.items()} for name, own in fits.items()}
