"""Fitting arrays."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from verdictmri.errors import InputError
from verdictmri.fitting.base import Fitter
from verdictmri.fitting.choice import choose_weights, make_fitter
from verdictmri.fitting.options import FitOptions
from verdictmri.physics.models import choose_model
from verdictmri.physics.protocol import Protocol
from verdictmri.physics.requirements import require_support
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import allotted_cores, single_threaded


def fit(
    signals: ArrayLike,
    protocol: Protocol,
    method: str = "dl",
    *,
    signal_model: str | None = None,
    model: str | None = None,
    weights: str | PathLike[str] | None = None,
    solver: str = "batched",
    noise_model: str = "rician",
    mask: ArrayLike | None = None,
    sigma: float | Sequence[float] | None = None,
    device: str = "auto",
    nprocs: int | None = None,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Fit raw magnitude signals of shape (..., volumes), and return float32 maps of shape (...) by name.

    Args:
        method: "dl" for a network, trained and cached on first use, or "nlls" for least squares.
        signal_model: the physics. By default `verdict-brain` if a shell has six directions, else `verdict-prostate`.
        model, weights, seed: the network (by default "resnet"), a file from `verdictmri train`, and the training seed.
        solver, noise_model: for "nlls": "batched" or "scipy", and "rician" or "gaussian".
        mask: of shape (...). Maps are 0 outside it. By default all voxels are fitted.
        sigma: the noise level in the units of the signals, for all series or for each. By default it is estimated.
        device, nprocs: "auto", "cpu" or "cuda", and the number of cores, by default all that are allotted.

    A voxel that cannot be fitted is NaN. Networks add an SD map for each scalar, such as `ficsd`.
    The map `axis` has shape (..., 3), in the frame of the protocol's directions.

    Raises:
        InputError: the input cannot give a trustworthy map; the message says why.
    """
    levels = () if sigma is None else tuple(np.ravel(sigma).astype(float).tolist())
    weights_path = None if weights is None else Path(weights)
    options = FitOptions(method, signal_model, model, weights_path, solver, noise_model, levels, device, nprocs, seed)
    data = np.asarray(signals)
    if data.shape[-1:] != (len(protocol),) or not data.size or data.dtype.kind not in "fiu":
        raise InputError(
            f"The signals have shape {data.shape} and type {data.dtype}. Give real magnitudes, with the protocol's "
            f"{len(protocol)} volumes on the last axis."
        )
    inside = np.ones(data.shape[:-1], dtype=bool) if mask is None else np.asarray(mask) > 0
    if inside.shape != data.shape[:-1]:
        raise InputError(f"The mask has shape {inside.shape}, but the signals need {data.shape[:-1]}.")
    if protocol.is_derived_trace.any():
        data, protocol = data[..., ~protocol.is_derived_trace], protocol.select(~protocol.is_derived_trace)
    physics = choose_model(signal_model, protocol)
    require_support(protocol, physics)
    with single_threaded():
        prepared = Signals.of(data, protocol, levels)
    fitter = make_fitter(options, physics, protocol, choose_weights(options, physics, protocol))
    return fit_signals(fitter, prepared, inside, options)


def fit_signals(fitter: Fitter, signals: Signals, mask: np.ndarray, options: FitOptions) -> dict[str, np.ndarray]:
    """Maps on the grid: 0 outside the mask, and NaN for a voxel inside it that could not be fitted."""
    rows = signals.fittable(mask)
    blank = np.where(signals.table.flatten(mask), np.float32(np.nan), np.float32(0))
    maps = {}
    fitted = fitter.fit(
        signals.table, rows, signals.sigma, options.maps(fitter.model), options.nprocs or allotted_cores()
    )
    for name, values in fitted.items():
        image = blank.copy() if values.ndim == 1 else np.repeat(blank[:, None], values.shape[1], axis=1)
        image[rows] = values
        maps[name] = signals.table.unflatten(image)
    return maps
