"""From maps back to the signal that they stand for."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, listing
from verdictmri.models.equation import SignalEquation
from verdictmri.models.scaling import Scaling
from verdictmri.models.signal_model import SignalModel
from verdictmri.runtime import chunks

_VALUES_AT_A_TIME = 2**19


def predicted_signal(model: SignalModel, protocol: Protocol, maps: Mapping[str, ArrayLike]) -> np.ndarray:
    """S/S0 as float32, (..., volumes). It is 0 where all maps are, as outside a mask."""
    values, shape = _values(model, maps)
    is_empty = ~np.any([np.reshape(one != 0, (len(one), -1)).any(axis=1) for one in values.values()], axis=0)
    unmapped = [name for name in model.fractions if name not in values]
    values |= dict.fromkeys(
        unmapped, 1 - sum((values[name] for name in model.fractions if name in values), 0 * is_empty)
    )
    values = {name: one[~is_empty].astype(np.float32) for name, one in values.items()}
    equation = SignalEquation(_covering(model, values), protocol, torch.zeros(()))
    signal, rows = np.zeros((len(is_empty), len(protocol)), np.float32), np.flatnonzero(~is_empty)
    for chunk in chunks(len(rows), max(1, _VALUES_AT_A_TIME // len(protocol))):
        signal[rows[chunk]] = equation({name: torch.from_numpy(one[chunk]) for name, one in values.items()}).numpy()
    return signal.reshape(*shape, len(protocol))


def predicted_images(
    model: SignalModel, protocol: Protocol, maps: Mapping[str, np.ndarray], measured: np.ndarray
) -> np.ndarray:
    """The same in the units of the images `measured`, (..., volumes), and without their noise floor."""
    signal = predicted_signal(model, protocol, maps)
    if model.needs_one_gain:
        return signal * maps["s0"][..., None]
    echoes = Scaling.of(model, protocol).echoes if model.fits_s0 and not model.is_log_linear else find_echoes(protocol)
    echoes = [echo for echo in echoes if len(echo.b0s)]
    if model.is_log_linear:
        echoes.sort(key=lambda echo: np.nan_to_num(protocol.te_ms[echo.b0s[0]]))
    with np.errstate(invalid="ignore", divide="ignore"):
        scales = [measured[..., echo.b0s].mean(axis=-1) / signal[..., echo.b0s].mean(axis=-1) for echo in echoes]
        if model.fits_s0:
            # S0 is that of the first echo. The others stand to it as their b0s do.
            scales = [maps["s0"] * scale / scales[0] for scale in scales]
    of_volume = {
        volume: scale for echo, scale in zip(echoes, scales, strict=True) for volume in (*echo.b0s, *echo.volumes)
    }
    for volume in range(len(protocol)):
        scale = of_volume.get(volume, maps["s0"] if model.fits_s0 else np.nan)
        signal[..., volume] *= np.where(signal[..., volume] == 0, 0, scale)
    return signal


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
