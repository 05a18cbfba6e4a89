"""Fitting arrays, and the signal that maps stand for."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from verdictmri.acquisition.echoes import as_one_echo_if_divided, lacks_b0s_by_unknown_te
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, listing
from verdictmri.fitting.choice import with_network_of_weights
from verdictmri.fitting.options import FitOptions
from verdictmri.models.choice import ModelChoice, load_model
from verdictmri.models.prediction import predicted_signal
from verdictmri.models.requirements import require_settings, require_support
from verdictmri.pipeline import Pipeline, sample_voxels
from verdictmri.preprocess.noise.given import NoiseOptions
from verdictmri.preprocess.noise.scan_noise import GivenNoise
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import log

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage


def fit(
    signals: "ArrayLike | SpatialImage",
    protocol: Protocol,
    method: str = "dl",
    *,
    signal_model: str | PathLike[str] | None = None,
    fix: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    b_range: tuple[float, float] | None = None,
    model: str | None = None,
    weights: str | PathLike[str] | None = None,
    self_supervised: bool = False,
    solver: str = "batched",
    noise_model: str = "rician",
    priors: str | PathLike[str] | None = None,
    mask: "ArrayLike | SpatialImage | None" = None,
    sigma: "ArrayLike | SpatialImage | None" = None,
    noise_floor: float | None = None,
    spatial: bool = False,
    voxelwise: bool = False,
    voxel_size: Sequence[float] | None = None,
    device: str = "auto",
    nprocs: int | None = None,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Fit raw magnitude signals of shape (..., volumes), and return float32 maps of shape (...) by name.

    Args:
        signals: an array, or a nibabel image, which also gives the voxel size.
        method: "dl" for a network, trained and cached on first use; "nlls" for least squares; "amico"; or "bayes".
        signal_model: the name of a built-in model, or a model file. By default, one that suits the directions.
        fix, bounds, b_range: its constants and bounds by name, and the lowest and highest b that are fitted.
        model, weights, seed: the network (by default "resnet"), a file from `verdictmri train`, and the training seed.
        self_supervised: train the network further on these signals.
        priors: for "bayes" with two exponentials, a file that `fit-bayes` wrote, instead of learning them here.
        solver, noise_model: for "nlls": "batched" or "scipy", and "rician" or "gaussian".
        mask: of shape (...), or an image. Maps are 0 outside it. By default all voxels are fitted; with a voxel
            size, all tissue, and the rest is NaN.
        sigma: the scatter of a b0 in the units of the signals: for all series, for each, or as an image of shape (...).
        noise_floor: the σ of one excitation, or 0 for real values. By default, both are estimated.
        voxel_size: in mm. It makes the signals an image, in which neighbours take the prior's pull out of "dl" and
            "bayes", and dropouts are looked for.
        spatial, voxelwise: pool like neighbours first, in cubic voxels by default; or use none even in an image.
        device, nprocs: "auto", "cpu" or "cuda", and the number of cores, by default all that are allotted.

    A voxel that cannot be fitted is NaN. Supervised networks, "nlls" and "bayes" add SD maps, such as `ficsd`.
    The map `axis` has shape (..., 3), in the frame of the protocol's directions.

    Raises:
        InputError: the input cannot give a trustworthy map; the message says why.
    """
    if any(hasattr(given, "dataobj") for given in (signals, mask, sigma)):
        from verdictmri.io.image_arguments import as_arrays  # late, since arrays need no imaging library

        signals, mask, sigma, voxel_size = as_arrays(signals, mask, sigma, voxel_size)
    levels = np.asarray(() if sigma is None else sigma, dtype=float)
    is_image = levels.ndim > 1 or (levels.size > protocol.series_count and levels.shape == np.shape(signals)[:-1])
    noise = NoiseOptions(() if is_image else tuple(levels.ravel().tolist()), floor=noise_floor)
    choice = ModelChoice(None if signal_model is None else load_model(signal_model), fix or {}, bounds or {}, b_range)
    weights_path, priors_path = (None if path is None else Path(path) for path in (weights, priors))
    options = with_network_of_weights(
        FitOptions(
            method,
            choice,
            model,
            weights_path,
            self_supervised,
            solver,
            noise_model,
            priors_path,
            device,
            nprocs,
            seed,
            spatial,
            voxelwise,
        )
    )
    data = np.asarray(signals)
    if data.shape[-1:] != (len(protocol),) or not data.size or data.dtype.kind not in "fiu":
        raise InputError(
            f"The signals have shape {data.shape} and type {data.dtype}. Give real magnitudes, with the protocol's "
            f"{len(protocol)} volumes on the last axis."
        )
    inside = np.ones(data.shape[:-1], dtype=bool) if mask is None else np.asarray(mask) > 0
    if inside.shape != data.shape[:-1]:
        raise InputError(f"The mask has shape {inside.shape}, but the signals need {data.shape[:-1]}.")
    if is_image and levels.shape != inside.shape:
        raise InputError(f"sigma has shape {levels.shape}, but the signals need {inside.shape}.")
    size = np.ones(inside.ndim) if voxel_size is None else np.asarray(voxel_size, dtype=float)
    is_spatial = spatial or (voxel_size is not None and inside.ndim in (2, 3))
    if is_spatial and not (
        inside.ndim in (2, 3) and size.shape == (inside.ndim,) and (np.isfinite(size) & (size > 0)).all()
    ):
        raise InputError(
            f"spatial needs an image of 2 or 3 dimensions, and a positive voxel size for each. The image has shape "
            f"{inside.shape}, and voxel_size is {voxel_size}."
        )
    if protocol.is_derived_trace.any():
        data, protocol = data[..., ~protocol.is_derived_trace], protocol.select(~protocol.is_derived_trace)
    if lacks_b0s_by_unknown_te(protocol):
        protocol = as_one_echo_if_divided(protocol, data[..., protocol.is_b0])
    # Before the signals are blamed for what the protocol lacks.
    require_support(protocol, options.physics.model_for(protocol))
    prepared = Signals.of(
        data,
        protocol,
        GivenNoise(noise.sigma, levels if is_image else None, noise.floor),
        None if mask is None else inside,
        is_image=is_spatial,
        threads=options.threads,
    )
    for volume, slices, _ in prepared.dropouts:
        log.warning(
            "Notice: volume %d dropped out in slice %s (from 0), and is left out there.", volume, listing(slices)
        )
    # As in the commands, the air must not be among the neighbours.
    chosen = prepared.foreground() if is_spatial and mask is None else inside
    pipeline = Pipeline.prepare(options, protocol, lambda physics: [sample_voxels(physics, prepared, chosen)])
    maps = pipeline.run(prepared, chosen, size if is_spatial else None).maps
    for values in maps.values() if chosen is not inside else ():
        values[~chosen] = np.nan
    return maps


def predict(
    maps: Mapping[str, ArrayLike],
    protocol: Protocol,
    signal_model: str | PathLike[str] | None = None,
    *,
    fix: Mapping[str, float] | None = None,
) -> np.ndarray:
    """S/S0 of these maps for each volume of the protocol: float32, (..., volumes).

    Args:
        maps: as `fit` returns them, or numbers. One fraction may be left out, and follows from the others.
        protocol: any, not only that of the fit.
        signal_model, fix: as they were given to `fit`.

    S0 is the b0 of each echo time. For a model that fits `s0`, it is that map, so any T2 and T1 are included.
    """
    model = ModelChoice(None if signal_model is None else load_model(signal_model), fix or {}).model_for(protocol)
    require_settings(protocol, model)
    if strangers := [name for name in maps if f"{name}sd" in maps and name not in model.all_parameters]:
        raise InputError(f"{model.name} has no {listing(strangers)}. Give the signal_model of the fit.")
    return predicted_signal(model, protocol, maps)
