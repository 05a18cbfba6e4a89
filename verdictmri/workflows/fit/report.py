"""Gathering what the page of a scan shows."""

from dataclasses import replace
from typing import Any

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.fitting.options import FitOptions
from verdictmri.io.bids.anatomy import read_anatomy
from verdictmri.io.bids.scans import Scan
from verdictmri.models import builtin
from verdictmri.models.scaling import log_linear_groups
from verdictmri.models.signal_model import SignalModel
from verdictmri.pipeline import Pipeline
from verdictmri.report.scan import Images, scan_page
from verdictmri.workflows.preparation import Prepared, scan_notices
from verdictmri.workflows.quality import measured_and_fitted, shares_at_a_bound, shell_rows

_CLINICAL_B = 1500.0


def scan_report(
    scan: Scan,
    prepared: Prepared,
    model: SignalModel,
    options: FitOptions,
    maps: dict[str, np.ndarray],
    sidecar: dict[str, Any],
) -> bytes:
    grid, signals, mask = prepared.assembled.grid, prepared.assembled.signals, prepared.mask
    fitted, shown, adc_b = mask & np.isfinite(maps["chi2"]), dict(maps), 0.0
    clinical = {}
    found = _adc_model(signals.protocol)
    if found and not model.is_log_linear and found[0].main_map not in maps:
        (adc, adc_b), plain = found, FitOptions("nlls", device=options.device, nprocs=options.nprocs)
        shown[adc.main_map] = Pipeline(plain, adc).run(signals, mask).maps[adc.main_map]
        clinical[adc.main_map] = adc.quantity(adc.main_map)
    anatomy = read_anatomy(scan, grid, mask) if not model.is_log_linear else None
    background = anatomy[1] if anatomy else signals.table.unflatten(signals.baselines.brightness)
    return scan_page(
        model,
        Images(grid, shown, mask, background, clinical),
        measured_and_fitted(model, signals, maps, fitted),
        name=scan.name,
        options=options,
        sidecar=sidecar,
        background=f"{anatomy[0].name}, placed by its coordinates and not registered" if anatomy else "the b0",
        adc_b=adc_b,
        at_a_bound=shares_at_a_bound(model, maps, fitted),
        notices=scan_notices(scan, model) + prepared.notices,
        shells=shell_rows(sidecar["Shells"]),
        series=[[one.name, *(source or "not given" for source in one.timing_sources[:3])] for one in scan.series],
        motion=[
            [one.name, alignment.status, *alignment.size(grid)]
            for one, alignment in zip(scan.series, prepared.assembled.alignments, strict=False)
        ],
    )


def _adc_model(protocol: Protocol) -> tuple[SignalModel, float] | None:
    """Over clinical b-values if the protocol has them, and the highest b that it uses."""
    for b_range in ((0, _CLINICAL_B), None):
        model = replace(builtin.load(builtin.ONE_EXPONENTIAL), b_range=b_range)
        try:
            return model, float(protocol.bvals[np.concatenate(log_linear_groups(model, protocol))].max())
        except InputError:
            continue
    return None
