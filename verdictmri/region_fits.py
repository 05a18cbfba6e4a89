"""From a scan's signals and a region's voxels to that region's own fit."""

from collections.abc import Mapping

import numpy as np

from verdictmri.devices import reproducible
from verdictmri.fitting.region import Estimate, Region, fit_region
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import chunks

_SAMPLE = 32  # voxels that stand for a region's spread of brightness, noise and axes
_CHUNK = 20_000


def region_fit(
    model: SignalModel, signals: Signals, maps: Mapping[str, np.ndarray], places: np.ndarray
) -> dict[str, Estimate]:
    """`places` are the region's voxels, in Fortran's order. Only those that have a value in `maps` are pooled."""
    table, noise = signals.table, signals.noise
    voxels = np.unravel_index(places[np.isfinite(maps[model.main_map].ravel("F")[places])], table.grid, order="F")
    if not len(rows := np.atleast_1d(np.ravel_multi_index(voxels, table.grid, order=table.order))):
        return {}
    mean = sum(table.rows(rows[chunk]).sum(axis=0, dtype=float) for chunk in chunks(len(rows), _CHUNK)) / len(rows)
    if not np.isfinite(mean).all():
        return {}
    brightness, gain = signals.baselines.brightness[rows], np.broadcast_to(noise.gain_of(rows), len(rows))
    independent = max(1, len(rows) / (1 if noise.oversampling is None else noise.oversampling.prod()))
    sample = brightness.argsort(kind="stable")[((np.arange(_SAMPLE) + 0.5) / _SAMPLE * len(rows)).astype(int)]
    region = Region(
        np.asarray(mean),
        noise.scatter * np.sqrt(np.square(gain).mean() / independent),
        noise.rician_floor,
        brightness[sample].astype(float) / brightness[sample].mean(),
        gain[sample].astype(float),
        maps["axis"][voxels][sample].astype(float) if model.has_axis else np.zeros((1, 3)),
    )
    with reproducible():
        return fit_region(
            model, signals.protocol, region, {name: float(np.median(maps[name][voxels])) for name in model.bounds}
        )
