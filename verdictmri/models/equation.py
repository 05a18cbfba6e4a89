"""A model's signal: the sum of its compartments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.axes import axis_maps
from verdictmri.models.exchange import exchange_time, two_pools
from verdictmri.models.interpolation import Series
from verdictmri.models.parameters import Value
from verdictmri.models.shapes.base import Weighting
from verdictmri.models.signal_model import Compartment, SignalModel

# Each parameter of some voxels by name: (voxels,), and (voxels, 3) for the axis.
Values = dict[str, Tensor]


class Equation(ABC):
    """The sum, for any kind of `Value`. A subclass supplies the protocol: as arrays, or as code for the solver."""

    model: SignalModel
    te_ms: Value
    tr_ms: Value
    exchange_time: Value

    @abstractmethod
    def weighting(self, compartment: Compartment, values: Mapping[str, Value]) -> Weighting: ...

    def for_each_volume(self, isotropic: Value) -> Value:
        """What does not depend on the direction may have been computed only once for all directions."""
        return isotropic

    def attenuation(self, compartment: Compartment, values: Mapping[str, Value]) -> Value:
        """S/S0 of one compartment."""
        known = self.model.with_constants(values)
        arguments = {argument: known[name] for argument, name in compartment.arguments.items()}
        return compartment.shape.signal(self.weighting(compartment, values), **arguments)

    def total(self, values: Mapping[str, Value]) -> Value:
        """S/S0 = Σ f (1 − e^(−TR/T1)) e^(−TE/T2) E. Where the data are divided by their b0s, so is this."""
        known, shares = self.model.with_constants(values), {}
        for compartment in self.model.compartments:
            share = known[compartment.fraction]
            if compartment.t2:
                share = share * (-self.te_ms / known[compartment.t2]).exp()
            if compartment.t1:
                share = share * (1 - (-self.tr_ms / known[compartment.t1]).exp())
            shares[compartment.fraction] = share
        if self.model.has_relaxation and not self.model.fits_s0:
            b0 = sum(shares.values())
            shares = {name: share / b0 for name, share in shares.items()}

        isotropic, oriented, pools = [], [], self.model.exchange
        if pools:
            inner, outer = (shares[pool.fraction] for pool in pools)
            inner_signal, outer_signal = (self.attenuation(pool, values) for pool in pools)
            leaving = self.exchange_time / known[str(pools[0].lifetime)]
            isotropic.append(two_pools(inner, outer, inner_signal, outer_signal, leaving))
        for compartment in (one for one in self.model.compartments if one not in (pools or ())):
            share = shares[compartment.fraction]
            if compartment.shape.is_oriented:
                oriented.append(self.for_each_volume(share) * self.attenuation(compartment, values))
            else:
                isotropic.append(share * self.attenuation(compartment, values))
        parts = [self.for_each_volume(sum(isotropic[1:], isotropic[0]))] if isotropic else []
        first, *others = parts + oriented
        return sum(others, first)


class SignalEquation(Equation):
    """On arrays of the type and device of the tensor `like`, for values within the model's bounds.

    Inside, the voxels are on the last axis, and isotropic shapes are computed once for volumes that differ only in
    their direction.
    """

    def __init__(self, model: SignalModel, protocol: Protocol, like: Tensor) -> None:
        self.model, self.volumes = model, len(protocol)
        b = protocol.stated_bvals / 1000 if model.fits_s0 else protocol.b
        _, first, of_volume = np.unique(np.nan_to_num([b, *protocol.settings]), True, True, axis=1)
        distinct = protocol.select(first)
        self._of_volume = torch.from_numpy(of_volume).to(like.device)
        self._b, self._distinct_b = like.new_tensor(b)[:, None], like.new_tensor(b[first])[:, None]
        self._directions = like.new_tensor(protocol.bvecs)
        times = (distinct.te_ms, distinct.tr_ms, exchange_time(distinct))
        self.te_ms, self.tr_ms, self.exchange_time = (like.new_tensor(time)[:, None] for time in times)
        error = 1e-9 if like.dtype == torch.float64 else 2e-6
        self._series = {one.fraction: Series.of(model, one, distinct, error) for one in model.compartments}
        self._coefficients = {name: like.new_tensor(s.coefficients) for name, s in self._series.items() if s}

    def weighting(self, compartment: Compartment, values: Mapping[str, Tensor]) -> Weighting:
        def tabulated(variable: Tensor) -> Tensor:
            series, coefficients = self._series[compartment.fraction], self._coefficients[compartment.fraction]
            assert series
            if not series.is_constant:
                coefficients = coefficients @ _chebyshev_polynomials(series.position(variable), coefficients.shape[1])
            table = coefficients.exp()
            return self.for_each_volume(table) if compartment.shape.is_oriented else table

        if compartment.shape.is_oriented:
            return Weighting(self._b, self._directions @ values["axis"].T, tabulated)
        return Weighting(self._distinct_b, None, tabulated)

    def for_each_volume(self, isotropic: Tensor) -> Tensor:
        return isotropic.index_select(0, self._of_volume) if isotropic.ndim == 2 else isotropic

    def __call__(self, values: Values) -> Tensor:
        """S/S0, (voxels, volumes)."""
        return self.total(values).T

    def of_compartment(self, compartment: Compartment, values: Values) -> Tensor:
        """Its S/S0 without relaxation: (voxels, volumes), with one row if it has only constants."""
        attenuation = self.attenuation(compartment, values)
        return (attenuation if compartment.shape.is_oriented else self.for_each_volume(attenuation)).T

    def if_alone(self, compartment: Compartment, values: Values) -> Tensor:
        """The signal of voxels that hold only this compartment, with any relaxation: (voxels, volumes)."""
        like = values[compartment.fraction]
        if not self.model.has_relaxation:
            return self.of_compartment(compartment, values).expand(len(like), -1)
        return self(
            values | {name: like.new_full(like.shape, name == compartment.fraction) for name in self.model.fractions}
        )

    def scaled(self, values: Values, measured: Tensor) -> Tensor:
        """Times `s0`, for a model that fits it. If `values` has none, it gains the one that fits `measured` best."""
        signal = self(values)
        if not self.model.fits_s0:
            return signal
        if "s0" not in values:
            values["s0"] = (signal * measured).sum(1) / signal.square().sum(1)
        return signal * values["s0"][:, None]


def _chebyshev_polynomials(x: Tensor, count: int) -> Tensor:
    """The first few, (count, voxels). Their number doubles in each round, by T(n + k) = 2 T(n) T(k) − T(n − k)."""
    known = torch.stack([torch.ones_like(x), x])
    while (last := len(known) - 1) < count - 1:
        new = min(last, count - 1 - last)
        known = torch.cat(
            [known, torch.addcmul(known[last - new : last].flip(0).neg_(), known[1 : new + 1], known[last], value=2)]
        )
    return known


def derived_maps(model: SignalModel, values: Values, smallest_radius: float = 0) -> Values:
    """Those that follow from the parameters. They include the axis, turned upwards."""
    derived = axis_maps(values["axis"]) if model.has_axis else {}
    return derived | ({"cellularity": cellularity(model, values, smallest_radius)} if model.cells else {})


def cellularity(model: SignalModel, values: Values, smallest_radius: float) -> Tensor:
    """In 1/µm³; NaN for cells below `smallest_radius`, in µm."""
    assert model.cells
    fraction = values[model.cells.fraction]
    radius = model.with_constants(values)[model.cells.arguments["radius"]] + torch.zeros_like(fraction)
    return torch.where(radius < smallest_radius, torch.nan, fraction / radius**3)


def within_bounds(model: SignalModel, values: Values) -> Values:
    """The model's scalars, each brought within its bounds. The fractions must sum to 1 already."""
    values = dict(values)
    for parameter in sorted(model.parameters, key=lambda parameter: bool(parameter.share_of)):
        unit = model.with_constants(values)[parameter.share_of] if parameter.share_of else 1.0
        values[parameter.name] = (values[parameter.name] / (unit + 1e-30)).clamp(parameter.low, parameter.high) * unit
    if not (bounded := model.bounded_fraction):
        return values
    others = [name for name in model.fractions if name != bounded.name]
    own = values[bounded.name].clamp(bounded.low, bounded.high)
    shares = torch.stack([values[name] for name in others]).clamp_min(1e-9)
    return values | dict(zip(others, shares / shares.sum(0) * (1 - own), strict=True)) | {bounded.name: own}


def from_own_ranges(model: SignalModel, values: Mapping[str, Value]) -> dict[str, Value]:
    """Parameters whose bounds are shares of another, multiplied out."""
    known = model.with_constants(values)
    return {**values, **{p.name: values[p.name] * known[p.share_of] for p in model.parameters if p.share_of}}
