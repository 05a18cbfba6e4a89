"""From a scan's signals to its maps: the one path that the API, the commands and the benchmarks all take."""

import threading
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import reproducible
from verdictmri.errors import InputError
from verdictmri.fitting.base import CompartmentFitter, Fitter
from verdictmri.fitting.choice import Learned, SourceCheck, Study, choose_learned, make_fitter
from verdictmri.fitting.options import FitOptions
from verdictmri.fitting.texture import fraction_texture
from verdictmri.fusion.fused import Fusion
from verdictmri.models.choice import ModelChoice
from verdictmri.models.equation import cellularity
from verdictmri.models.normalisation import Normaliser
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.self_supervision import Sample
from verdictmri.networks.weights import Weights
from verdictmri.preprocess.level import Maps, carried_moments, with_level
from verdictmri.preprocess.measured import Measured
from verdictmri.preprocess.signals import Signals
from verdictmri.preprocess.spatial import Pooled
from verdictmri.preprocess.suitability import require_suitable_signals
from verdictmri.runtime import chunks, in_threads, log

_SAMPLE_VOXELS, _SAMPLE_VALUES = 20_000, 4_000_000
_LEVELLED_AT_A_TIME = 2**15
_FITTERS_KEPT = 2  # one for the maps, and one for the report's ADC
_of_thread = threading.local()


class Fitted(NamedTuple):
    maps: dict[str, np.ndarray]  # on the grid: 0 outside the mask, and NaN for a voxel that could not be fitted
    protocol: Protocol  # as it was fitted


@dataclass(frozen=True)
class Pipeline:
    options: FitOptions
    model: SignalModel
    learned: Learned | None = None  # the network or the priors

    @classmethod
    def prepare(
        cls,
        options: FitOptions,
        protocol: Protocol,
        study: Study,
        kept: Path | None = None,
        is_current: SourceCheck | None = None,
    ) -> "Pipeline":
        """Check the options against the protocol, and find or learn what the method needs: see `choose_learned`."""
        model = options.physics.model_for(protocol)
        options.require_fit(model)
        require_support(protocol, model)
        return cls(options, model, choose_learned(options, model, protocol, study, kept, is_current))

    def fitter(self, protocol: Protocol) -> Fitter:
        return make_fitter(self.options, self.model, protocol, self.learned)

    def _fitter_for(self, protocol: Protocol, voxels: int) -> Fitter:
        """A thread keeps its latest fitters with their fused code, which a cohort's next scan needs again."""
        if not Fusion(voxels).is_on:
            return self.fitter(protocol)
        recent = vars(_of_thread).setdefault("fitters", [])
        columns = [getattr(protocol, column.name).tobytes() for column in fields(protocol)]
        settings = replace(self.options, physics=ModelChoice(), nprocs=None)  # the model holds all of the physics
        key = settings, self.model, columns, self.learned and self.learned.sha256
        fitter = next((fitter for known, fitter in recent if known == key), None) or self.fitter(protocol)
        recent[:] = [*(pair for pair in recent if pair[1] is not fitter), (key, fitter)][-_FITTERS_KEPT:]
        return fitter

    def run(self, signals: Signals, mask: np.ndarray, voxel_size: ArrayLike | None = None) -> Fitted:
        """`mask` has the shape of the grid. `voxel_size` is in mm; without it, the axes need not be space."""
        rows, threads = signals.fittable(mask), self.options.threads
        protocol = self._with_b0s_as_acquired(signals, rows)
        require_suitable_signals(signals, rows, self.model)
        self._require_known_noise(signals)
        fitter = self._fitter_for(protocol, len(rows))
        names = [name for name in self.options.maps(self.model) if name != "sigma"]
        measured, size = Measured(signals, rows), np.asarray(1 if voxel_size is None else voxel_size)
        pool = partial(Pooled, measured, size, self.model.is_log_linear, threads)
        if self.options.spatial:
            fitted = _with_texture(fitter, measured, pool(), names, threads)
        elif self.options.is_levelled(self.model) and voxel_size is not None:
            assert isinstance(fitter, CompartmentFitter)
            fitted = fitter.fit(measured, [*names, *self.model.scalars], threads)
            with reproducible():
                _level(fitter, fitted, pool(partial(carried_moments, self.model, fitted)), threads)
            fitted = {name: fitted[name] for name in names}
        else:
            fitted = fitter.fit(measured, names, threads)
        fitted["sigma"] = np.where(np.isnan(fitted["chi2"]), np.nan, signals.noise.sigma_map(protocol, rows))

        if len(rows) < len(signals.table):
            blank = np.where(signals.table.flatten(mask), np.float32(np.nan), np.float32(0))
            for name, values in fitted.items():
                fitted[name] = blank.copy() if values.ndim == 1 else np.repeat(blank[:, None], values.shape[1], axis=1)
                fitted[name][rows] = values
        return Fitted({name: signals.table.unflatten(values) for name, values in fitted.items()}, protocol)

    def _require_known_noise(self, signals: Signals) -> None:
        network = self.learned.network if isinstance(self.learned, Weights) else None
        if (
            network
            and signals.noise.floor is not None
            and not (network.knows_floor or network.recipe.learns_from_scans)
        ):
            raise InputError(
                "These weights were trained on plain Rician noise, but this scan's noise floor is not its scatter, as "
                "after averaging. Leave the weights out, or make new ones with `verdictmri train`."
            )

    def _with_b0s_as_acquired(self, signals: Signals, rows: np.ndarray) -> Protocol:
        """A b0 that is labelled 15 but has no direction, among volumes that have one, may have had no weighting at all.

        The two readings differ by about 0.05 in a fraction, so the one that least squares fits better is taken.
        """
        stated = signals.protocol
        in_doubt = stated.is_b0 & (stated.b > 0) & ~stated.bvecs.any(axis=1)
        if self.model.fits_s0 or not (in_doubt.any() and stated.bvecs.any()):
            return stated
        unweighted = replace(stated, stated_bvals=np.where(in_doubt, 0, stated.stated_bvals))
        some, reference = _some(rows, len(stated)), Pipeline(FitOptions("nlls"), self.model)
        as_stated, as_zero = (
            reference.fitter(protocol).fit(Measured(signals, some), ["chi2"], 1)["chi2"]
            for protocol in (stated, unweighted)
        )
        if np.nansum(np.log1p(as_zero) - np.log1p(as_stated)) >= 0:
            return stated
        log.warning(
            "Notice: the b0s are labelled b = %g, but have no direction and fit better as b = 0, which is used.",
            stated.stated_bvals[in_doubt].max(),
        )
        return unweighted


def _with_texture(fitter: Fitter, own: Measured, pooled: Pooled, names: list[str], threads: int) -> Maps:
    """The maps of the pooled signal, with SDs that also cover how the fractions differ between the pooled voxels."""
    model = fitter.model
    if not isinstance(fitter, CompartmentFitter) or model.deviations[0] not in names:
        return fitter.fit(pooled, names, threads, own)
    maps = fitter.fit(pooled, [*names, *model.scalars], threads, own)
    some = _some(np.flatnonzero(np.isfinite(maps["chi2"])), len(fitter.protocol))
    values = {
        name: torch.from_numpy(maps[name][some]).to(fitter.like)
        for name in (*model.scalars, *["axis"] * model.has_axis)
    }
    raw, levels = Measured(own.signals, own.rows[some])(slice(None))
    with reproducible():
        for name, spread in fraction_texture(fitter, raw.to(fitter.like), levels.to(fitter.like), values).items():
            maps[f"{name}sd"] = np.hypot(maps[f"{name}sd"], np.float32(spread))
    return {name: maps[name] for name in names}


def _level(fitter: CompartmentFitter, maps: Maps, pooled: Pooled, threads: int) -> None:
    """Take the prior's pull out of plain maps, in place. The misfit stays that of the voxel's own fit."""
    model, voxels = fitter.model, len(maps["chi2"])
    of_pooled = fitter.fit(pooled, [name for name in (*model.free, *model.deviations) if name in maps], threads)

    def level(chunk: slice) -> None:
        plain, smooth = ({name: values[chunk] for name, values in some.items()} for some in (maps, of_pooled))
        levelled = with_level(model, plain, smooth, pooled.carried_means[chunk], pooled.counts[chunk])
        if model.cells:
            values = {name: torch.from_numpy(levelled[name]) for name in model.scalars}
            levelled["cellularity"] = cellularity(model, values, fitter.smallest_radius).numpy()
        for name in levelled.keys() & maps.keys():
            maps[name][chunk] = levelled[name]

    list(in_threads(level, chunks(voxels, _LEVELLED_AT_A_TIME), threads))


def sample_voxels(model: SignalModel, signals: Signals, mask: np.ndarray) -> Sample:
    """Some whole voxels of the mask, to learn from."""
    rows = _some(signals.fittable(mask), len(signals.protocol))
    raw = torch.from_numpy(signals.table.rows(rows))
    normaliser = Normaliser(model, signals.protocol, raw)
    if not (whole := raw.isfinite().all(1) & normaliser.has_b0s(raw)).any():
        raise InputError("No voxel can be learned from: each has a missing value, or a b0 of zero or less.")
    return Sample(normaliser(raw[whole], signals.noise.at(rows[whole.numpy()])), normaliser.weighted)


def _some(rows: np.ndarray, volumes: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[: min(_SAMPLE_VOXELS, _SAMPLE_VALUES // volumes)]
