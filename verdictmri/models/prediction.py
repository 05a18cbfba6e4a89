"""From maps back to the signal that they stand for."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, listing
from verdictmri.large_arrays import new_volumes, release
from verdictmri.models.equation import SignalEquation, Values
from verdictmri.models.scaling import Scaling
from verdictmri.models.signal_model import SignalModel
from verdictmri.runtime import chunks
from verdictmri.voxel_table import VoxelTable

_VALUES_AT_A_TIME = 2**19


def predicted_signal(model: SignalModel, protocol: Protocol, maps: Mapping[str, ArrayLike]) -> np.ndarray:
    """S/S0 as float32, (..., volumes). It is 0 where all maps are, as outside a mask."""
    values, shape = _values(model, maps)
    is_empty = ~np.any([np.reshape(one != 0, (len(one), -1)).any(axis=1) for one in values.values()], axis=0)
    values = {name: one[~is_empty].astype(np.float32) for name, one in _with_all_fractions(model, values).items()}
    equation = SignalEquation(_covering(model, values), protocol, torch.zeros(()))
    signal, rows = np.zeros((len(is_empty), len(protocol)), np.float32), np.flatnonzero(~is_empty)
    for chunk in chunks(len(rows), max(1, _VALUES_AT_A_TIME // len(protocol))):
        signal[rows[chunk]] = equation({name: torch.from_numpy(one[chunk]) for name, one in values.items()}).numpy()
    return signal.reshape(*shape, len(protocol))


class PredictedImages:
    """The signal in the units of the measured images, and without their noise floor."""

    def __init__(self, model: SignalModel, protocol: Protocol, maps: Mapping[str, np.ndarray]) -> None:
        """`maps` have a value, or an axis, for each row of the images. They must be within the model's bounds."""
        self._model = model
        self._maps = {name: maps[name] for name in (*model.bounds, "s0", "axis") if name in maps}
        self._equation = SignalEquation(model, protocol, torch.zeros(()))
        is_scaled = model.fits_s0 and not model.is_log_linear
        echoes = Scaling.of(model, protocol).echoes if is_scaled else find_echoes(protocol)
        self._echoes = [] if model.needs_one_gain else [echo for echo in echoes if len(echo.b0s)]
        if model.is_log_linear:
            self._echoes.sort(key=lambda echo: np.nan_to_num(protocol.te_ms[echo.b0s[0]]))
        self._echo_of = torch.full((len(protocol),), len(self._echoes))
        for number, echo in enumerate(self._echoes):
            self._echo_of[[*echo.b0s, *echo.volumes]] = number

    def values_at(self, rows: np.ndarray) -> Values:
        """For `__call__`."""
        own = {name: one[rows] for name, one in self._maps.items()}
        values = _with_all_fractions(self._model, _values(self._model, own)[0])
        values |= {"s0": own["s0"]} if self._model.fits_s0 else {}
        return {name: torch.from_numpy(one.astype(np.float32)) for name, one in values.items()}

    def __call__(self, values: Values, measured: Tensor) -> Tensor:
        """Both are (voxels, volumes)."""
        signal = self._equation(values).T
        scales = [measured.T[echo.b0s].mean(0) / signal[echo.b0s].mean(0) for echo in self._echoes]
        if self._model.fits_s0:
            # S0 is that of the first echo. The others stand to it as their b0s do.
            scales = [values["s0"] * scale / scales[0] for scale in scales]
        without_b0 = values["s0"] if self._model.fits_s0 else torch.nan * signal[0]
        return (signal * torch.stack([*scales, without_b0]).index_select(0, self._echo_of)).T


def predicted_images(
    model: SignalModel, protocol: Protocol, maps: Mapping[str, np.ndarray], table: VoxelTable, mask: np.ndarray
) -> np.ndarray:
    """On the grid, (..., volumes), and 0 outside the mask. The table must be in Fortran's order."""
    predict = PredictedImages(model, protocol, {name: table.flatten(image) for name, image in maps.items()})
    images, inside = VoxelTable(new_volumes((*table.grid, len(protocol)))), table.flatten(mask)
    for chunk in chunks(len(table), max(1, 8 * _VALUES_AT_A_TIME // len(protocol))):
        images.data[chunk] = 0
        if len(rows := chunk.start + np.flatnonzero(inside[chunk])):
            images.data[rows] = predict(predict.values_at(rows), torch.from_numpy(table.rows(rows))).numpy()
        release(images.data)
    return images.unflatten(images.data)


def _with_all_fractions(model: SignalModel, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One that has no map follows from the others."""
    given = sum(values[name] for name in model.fractions if name in values)
    rest = np.broadcast_to(1 - given, len(next(iter(values.values()))))
    return dict.fromkeys(model.fractions, rest) | values


def _values(model: SignalModel, maps: Mapping[str, ArrayLike]) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """A row for each voxel, and the voxels' shape. A map of one of the model's constants takes its place."""
    needed = [*(name for name in model.scalars if model[name].is_free), *(["axis"] if model.has_axis else [])]
    missing = [name for name in needed if name not in maps]
    if missing and not (len(missing) == 1 and missing[0] in model.fractions):
        raise InputError(f"{model.name} needs the maps {listing(missing, 20)}. Give the signal_model of the fit.")
    arrays = {name: np.asarray(maps[name]) for name in model.all_parameters if name in maps}
    arrays = {name: np.asarray(model[name].low) for name in model.scalars if not model[name].is_free} | arrays
    axis = np.asarray(maps["axis"]) if model.has_axis else np.zeros(3)
    try:
        shape = np.broadcast_shapes(axis.shape[:-1], *(one.shape for one in arrays.values()))
        values: dict[str, np.ndarray] = {name: np.broadcast_to(one, shape).ravel() for name, one in arrays.items()}
        values |= {"axis": np.broadcast_to(axis, (*shape, 3)).reshape(-1, 3)} if model.has_axis else {}
    except ValueError as error:
        raise InputError(f"The maps differ in shape: {error}. The axis has one more, of 3.") from error
    return values, shape


def _covering(model: SignalModel, values: Mapping[str, np.ndarray]) -> SignalModel:
    """With bounds that hold these values, since its tables reach only as far as its bounds."""
    parameters = []
    for parameter in (*model.parameters, *model.constant_parameters):
        own = values.get(parameter.name, np.zeros(0))
        if not parameter.share_of:
            low = np.fmin.reduce(own, initial=parameter.low)
            high = np.fmax.reduce(own, initial=parameter.high)
            parameter = replace(parameter, low=max(float(low), parameter.kind.floor), high=float(high))
        parameters.append(parameter)
    count = len(model.parameters)
    return replace(model, parameters=tuple(parameters[:count]), constant_parameters=tuple(parameters[count:]))
