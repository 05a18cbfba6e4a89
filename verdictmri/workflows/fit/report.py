"""Gathering what the page of a scan shows."""

from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.fitting.options import FitOptions
from verdictmri.io.bids.anatomy import read_anatomy, window_for
from verdictmri.io.bids.scans import Scan
from verdictmri.models import builtin
from verdictmri.models.scaling import log_linear_groups
from verdictmri.models.signal_model import SignalModel
from verdictmri.pipeline import Pipeline
from verdictmri.region_fits import region_fit
from verdictmri.report.methods import Methods
from verdictmri.report.scan import Images, Picture, scan_page
from verdictmri.runtime import in_background
from verdictmri.workflows.fit.quality_checks import Check
from verdictmri.workflows.fit.shell_signals import means_by_third, shell_signals
from verdictmri.workflows.preparation import Prepared, scan_notices
from verdictmri.workflows.quality import shares_at_a_bound, shell_rows

_CLINICAL_B = 1500.0
MAX_REGIONS = 24  # on a page


class Review(NamedTuple):
    """What a reader wants judged, and how it fared."""

    regions: dict[str, np.ndarray]  # the places of their voxels, in Fortran's order
    tissue: np.ndarray  # marks the voxels of interest
    checks: list[Check]


def scan_report(
    scan: Scan,
    prepared: Prepared,
    model: SignalModel,
    options: FitOptions,
    maps: dict[str, np.ndarray],
    sidecar: dict[str, Any],
    review: Review,
) -> bytes:
    grid, signals, mask = prepared.assembled.grid, prepared.assembled.signals, prepared.mask
    threads, shown, adc_b, clinical = options.threads, dict(maps), 0.0, {}
    pictures = in_background(lambda: (*_anatomy(scan, prepared), _high_b(prepared)), threads)
    found = _adc_model(signals.protocol)
    if found and not model.is_log_linear and found[0].main_map not in maps:
        (adc, adc_b), plain = found, FitOptions("nlls", device=options.device, nprocs=options.nprocs)
        shown[adc.main_map] = Pipeline(plain, adc).run(signals, mask).maps[adc.main_map]
        clinical[adc.main_map] = adc.quantity(adc.main_map)
    shells, notices = shell_signals(model, signals, maps, mask, threads), scan_notices(scan, model) + prepared.notices
    regions = dict(islice(review.regions.items(), MAX_REGIONS))
    if len(review.regions) > MAX_REGIONS:
        notices.append(f"Only the first {MAX_REGIONS} regions are shown. `verdictmri group` takes them all.")
    anatomy, background, high_b = pictures()
    alignments, inside = prepared.assembled.alignments, mask.ravel("F")
    return scan_page(
        model,
        Images(grid, shown, mask, clinical, anatomy, high_b, shells, regions),
        threads,
        name=scan.name,
        options=options,
        sidecar=sidecar,
        checks=review.checks,
        curves=means_by_third(shells, maps[model.main_map].ravel("F")[inside], review.tissue.ravel("F")[inside]),
        lesions=[{"name": name} | _lesion(model, prepared, shown, places) for name, places in regions.items()],
        methods=Methods(model, options, signals.protocol, sidecar, [one.status for one in alignments], bool(regions)),
        background=background,
        adc_b=adc_b,
        at_a_bound=shares_at_a_bound(model, maps, mask & np.isfinite(maps["chi2"])),
        notices=notices,
        shells=shell_rows(sidecar["Shells"]),
        series=[[one.name, *(source or "not given" for source in one.timing_sources[:3])] for one in scan.series],
        motion=[[one.name, own.status, *own.size(grid)] for one, own in zip(scan.series, alignments, strict=False)],
    )


def _lesion(model: SignalModel, prepared: Prepared, maps: dict[str, np.ndarray], places: np.ndarray) -> dict[str, Any]:
    inside = places[prepared.mask.ravel("F")[places]]
    values = {name: image.ravel("F")[inside] for name, image in maps.items() if image.ndim == 3}
    medians = {name: float(np.nanmedian(own)) for name, own in values.items() if np.isfinite(own).any()}
    fits = region_fit(model, prepared.assembled.signals, maps, inside)
    return {"voxels": len(places), "fitted": int(np.isfinite(values["chi2"]).sum()), "medians": medians, "fits": fits}


def _anatomy(scan: Scan, prepared: Prepared) -> tuple[Picture, str]:
    """With words for what it is."""
    grid, signals = prepared.assembled.grid, prepared.assembled.signals
    if not (found := read_anatomy(scan.series[0].files, scan.entities, grid, prepared.mask)):
        b0 = signals.table.unflatten(signals.baselines.images[signals.baselines.images.mean(axis=1).argmax()])
        return Picture("b0", b0, grid, window_for(b0[prepared.mask])), "the b0"
    window = window_for(found.at(grid, prepared.mask))
    picture = Picture(found.kind, found.values, found.grid, window)
    return picture, f"{found.path.name}, placed by its coordinates and not registered"


def _high_b(prepared: Prepared) -> Picture:
    """Windowed to the tissue of interest, since fat would be far brighter."""
    signals = prepared.assembled.signals
    shell = max(signals.protocol.shells, key=lambda shell: shell.b)
    mean = signals.table.unflatten(signals.table.mean(shell.volumes))
    return Picture(f"b = {shell.b:.0f} s/mm²", mean, prepared.assembled.grid, 1.2 * window_for(mean[prepared.tissue]))


def _adc_model(protocol: Protocol) -> tuple[SignalModel, float] | None:
    """Over clinical b-values if the protocol has them, and the highest b that it uses."""
    for b_range in ((0, _CLINICAL_B), None):
        model = replace(builtin.load(builtin.ONE_EXPONENTIAL), b_range=b_range)
        try:
            return model, float(protocol.bvals[np.concatenate(log_linear_groups(model, protocol))].max())
        except InputError:
            continue
    return None
