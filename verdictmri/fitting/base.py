"""What every fitter is, and the loop that feeds it voxels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol as Interface

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import elements_at_a_time, reproducible
from verdictmri.fitting.misfit import Misfit, goodness_of_fit, has_dropouts, highest_explained_misfit
from verdictmri.fusion.fused import Fusion
from verdictmri.models.equation import SignalEquation, Values, derived_maps
from verdictmri.models.noise import NoiseLevels
from verdictmri.models.normalisation import Normaliser, Voxels
from verdictmri.models.shapes.sphere import smallest_radius
from verdictmri.models.shell_summary import ShellSummary
from verdictmri.models.signal_model import SignalModel
from verdictmri.runtime import equal_chunks, in_threads, progress

_MODEST_CHANGE = 0.1  # of a parameter's range
_MOST_FUSED_VOXELS = 25_000


class Source(Interface):
    def __len__(self) -> int: ...

    def slabs(self) -> Iterator[slice]:
        """All voxels, a range at a time. Only those of the latest range can be asked for."""

    def __call__(self, chunk: slice) -> tuple[Tensor, NoiseLevels]:
        """These voxels' raw signals, and their noise."""


class Fitter(ABC):
    """Bound to one signal model and protocol; computes with the type and on the device of the tensor `like`."""

    fused_values = 2**19  # voxels × volumes of a chunk

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        self.model, self.protocol, self.like = model, protocol, like
        self.fused = Fusion()

    @abstractmethod
    def __call__(self, raw: Tensor, levels: NoiseLevels, judge: bool) -> tuple[Values, Tensor]:
        """The model's maps from what a `Source` gives, and which voxels could be fitted.

        The maps of the misfit may be left out, unless `judge` is set.
        """

    def misfit_to(self, values: Values, raw: Tensor, levels: NoiseLevels) -> Values:
        """The maps of the misfit, for other signals than those that were fitted. By default they stay as they are."""
        return {}

    def chunk_size(self) -> int:
        """About how many voxels are fitted at a time. This bounds memory."""
        volumes = len(self.protocol)
        if self.fused.is_on:
            # Fused code is done so soon that, with smaller chunks, threads would wait for the interpreter.
            return max(1, min(self.fused_values // volumes, _MOST_FUSED_VOXELS))
        return max(1, elements_at_a_time(self.like.device, 2**19, 2**25) // max(volumes, 64))

    def fit(
        self, source: Source, names: Sequence[str], nprocs: int, judged: Source | None = None
    ) -> dict[str, np.ndarray]:
        """These maps over all voxels of the source, NaN where a fit gave no finite result.

        If the source is pooled, the misfit is that to the voxels' own signals, `judged`.
        """
        voxels = len(source)
        maps = {name: np.empty((voxels, 3) if name == "axis" else voxels, np.float32) for name in names}
        self.fused.expect(voxels if self.like.device.type == "cpu" else 0)

        @torch.inference_mode()
        def fit_chunk(chunk: slice) -> int:
            raw, levels = source(chunk)
            values, usable = self(raw.to(self.like), levels.to(self.like), "chi2" in names)
            if judged:
                raw, levels = judged(chunk)
                values |= self.misfit_to(values, raw.to(self.like), levels.to(self.like))
            failed = np.flatnonzero(~usable.cpu().numpy())
            for name, target in maps.items():
                target[chunk] = values[name].cpu().numpy()
                target[chunk][failed] = np.nan
            return len(usable)

        threads = nprocs if self.like.device.type == "cpu" else 1
        with reproducible(), progress(f"Fitting {self.model.name}", voxels) as advance:
            for slab in source.slabs():
                for count in in_threads(fit_chunk, equal_chunks(slab, self.chunk_size()), threads):
                    advance(count)
        return maps


class CompartmentFitter(Fitter):
    """Normalises, leaves the parameters to `estimate`, and adds the maps that follow from them."""

    minimises_misfit = False

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        super().__init__(model, protocol, like)
        self.normaliser = Normaliser(model, protocol, like)
        self.equation = SignalEquation(model, self.normaliser.weighted, like)
        self._shells = ShellSummary(self.normaliser.weighted, like)
        # Whether the other scalars, too, lie far from any one solution: without an axis, several trade off freely.
        self.is_loose = not model.has_axis and sum(parameter.is_free for parameter in model.parameters) > 2
        self.smallest_radius = 0.0
        if model.cells:
            fastest = model.extremes(model.cells.arguments["diffusivity"])[1]
            self.smallest_radius = smallest_radius(self.normaliser.weighted, fastest)
        self._b0_equation = None
        if not model.fits_s0 and (weighted_b0s := self.normaliser.weighted_b0s()):
            self._b0_equation, self._b0_to_volumes = SignalEquation(model, weighted_b0s[0], like), weighted_b0s[1]

    @abstractmethod
    def estimate(self, voxels: Voxels) -> Values: ...

    def estimate_all(self, voxels: Voxels, threads: int = 1) -> Values:
        """The same for any number of voxels, from the CPU and back."""

        @torch.inference_mode()
        def of_chunk(chunk: slice) -> Values:
            return self.estimate(voxels.map(lambda part: part[chunk].to(self.like)))

        with reproducible():
            found = list(in_threads(of_chunk, equal_chunks(len(voxels.signal), self.chunk_size()), threads))
        return {name: torch.cat([values[name] for values in found]).cpu() for name in found[0]}

    def __call__(self, raw: Tensor, levels: NoiseLevels, judge: bool) -> tuple[Values, Tensor]:
        voxels, usable, first_b0 = self.fused(self._normalised, raw, levels)
        values = self.estimate(voxels := self._with_true_s0(voxels))
        if not judge:
            return values, usable
        maps, is_sound = self.fused(self._further_maps, values, voxels, first_b0)
        return values | maps, usable & is_sound

    def misfit_to(self, values: Values, raw: Tensor, levels: NoiseLevels) -> Values:
        tissue = {name: value for name, value in values.items() if name != "s0"}
        voxels = self._with_true_s0(self.fused(self._normalised, raw, levels)[0])
        maps, _ = self.fused(self._misfit_maps, tissue, voxels, False)
        return {name: value for name, value in maps.items() if name != "s0"}

    def _further_maps(self, values: Values, voxels: Voxels, first_b0: Tensor) -> tuple[Values, Tensor]:
        """All that follow from the estimates, and which voxels the misfit leaves usable."""
        maps, is_sound = self._misfit_maps(values, voxels, True)
        if self.model.fits_s0:
            maps["s0"] = maps["s0"] * first_b0
        return maps | derived_maps(self.model, values, self.smallest_radius), is_sound

    def _normalised(self, raw: Tensor, levels: NoiseLevels) -> tuple[Voxels, Tensor, Tensor]:
        """With which voxels are usable, and what their first echo was divided by."""
        raw = raw.T.contiguous().T  # array operations are faster along the voxels than along a few volumes
        usable = raw.sum(1).isfinite() & self.normaliser.has_b0s(raw)
        raw = torch.where(usable, raw.T, 1).T
        voxels = self.normaliser(raw, levels)
        if self.model.is_powder_average:
            voxels = voxels._replace(signal=(self._shells.members.T @ self._shells.mean(voxels.signal).T).T)
        return voxels, usable, self.normaliser.first_b0(raw)

    def _misfit_maps(self, values: Values, voxels: Voxels, were_fitted: bool) -> tuple[Values, Tensor]:
        """The misfit of the model rather than of the fitter, any `s0`, and which voxels it leaves usable.

        A network's or a posterior's mean of several solutions fits worse than any of them, by no fault of the model.
        So what `_modest_changes` would remove does not count. Voxels that were not fitted have only those as unknowns.
        """
        values = dict(values)  # it may gain an s0
        predicted = self.equation.scaled(values, voxels.signal)
        misfit = Misfit(voxels, predicted, self.normaliser.b0_sharing)
        changes = [] if were_fitted and self.minimises_misfit else self._modest_changes(values, predicted)
        chi2 = misfit.chi2_after(changes, _MODEST_CHANGE) if changes else misfit.chi2()
        unknowns = self.model.unknowns if were_fitted else len(changes) + self.model.fits_s0
        count = len(self._shells.members) if self.model.is_powder_average else predicted.shape[1]
        maps = goodness_of_fit(chi2, count, unknowns)
        maps["unexplained"] = maps["chi2"] > highest_explained_misfit(voxels.noise, count, unknowns)
        if self.model.fits_s0:
            maps["s0"] = values["s0"]
        return maps, chi2.isfinite() & ~has_dropouts(voxels.signal, predicted, voxels.noise)

    def _modest_changes(self, values: Values, predicted: Tensor) -> list[Tensor]:
        """Of the signal, towards each compartment but one: the fractions sum to 1, so that one follows."""
        others = sorted(self.model.compartments, key=lambda one: not one.shape.is_oriented)[1:]
        alone = [self.equation.if_alone(compartment, values) for compartment in others]
        scale = values["s0"][:, None] if self.model.fits_s0 else 1
        changes = [signal * scale - predicted for signal in alone]
        for parameter in (parameter for parameter in self.model.parameters if parameter.is_free and self.is_loose):
            value = values[parameter.name]
            lower = (value - _MODEST_CHANGE * (parameter.high - parameter.low)).maximum((value + parameter.low) / 2)
            changes.append((self.equation(values | {parameter.name: lower}) * scale - predicted) / _MODEST_CHANGE)
        return changes

    def _with_true_s0(self, voxels: Voxels) -> Voxels:
        """Signals that were divided by a weighted b0, times the attenuation of that b0 which their own fit predicts."""
        if not (b0_equation := self._b0_equation):
            return voxels

        def predicted(attenuation: Tensor) -> Tensor:
            return b0_equation(self.estimate(voxels.map(attenuation.mul))) @ self._b0_to_volumes

        attenuation = torch.ones_like(voxels.signal)
        for _ in range(2):
            # Each fit closes a steady share of the gap, so Aitken's extrapolation jumps to the end.
            once = predicted(attenuation)
            twice = predicted(once)
            rate = ((twice - once).sum(1) / (once - attenuation).sum(1)).nan_to_num(0).clamp(0, 0.8)[:, None]
            attenuation = (twice + (twice - once) * rate / (1 - rate)).clamp(0.3, 1)
        return voxels.map(attenuation.mul)
