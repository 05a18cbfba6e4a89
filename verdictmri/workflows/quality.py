"""Measures of a scan and its fit, for `inspect`, sidecars and the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.scaling import log_linear_groups
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.signals import Signals

_COLUMNS = {"B": "b (s/mm²)", "SmallDeltaMs": "δ (ms)", "BigDeltaMs": "Δ (ms)", "EchoTimeMs": "TE (ms)"}
_IF_KNOWN = {"Cycles": "cycles", "RiseTimeMs": "rise (ms)", "RepetitionTimeMs": "TR (ms)"}
_COLUMNS |= _IF_KNOWN | {"Volumes": "volumes", "Directions": "directions", "B0SNR": "b0 SNR", "SNR": "SNR"}
_COLUMNS |= {"FloorOverScatter": "floor / σ"}
_SAMPLE_VALUES = 500_000


def shell_table(signals: Signals, mask: np.ndarray) -> list[dict[str, Any]]:
    """Each shell, with the median SNR of the b0s that it is divided by, and of its own volumes, and its floor."""
    protocol, rows = signals.protocol, _some(signals.fittable(mask), len(signals.protocol))
    noise, b0_snr = signals.noise, np.full(len(protocol), np.nan)
    for echo, values in zip(find_echoes(protocol), signals.baselines.snr(noise.scatter, noise.gain), strict=True):
        b0_snr[echo.volumes] = np.median(values[rows]) if len(echo.b0s) else np.nan
    scatter = np.where(noise.scatter > 0, noise.scatter, np.nan)
    columns = {
        "B0SNR": b0_snr,
        "SNR": np.median(np.nan_to_num(signals.table.rows(rows).T / noise.gain_of(rows), posinf=0), axis=1) / scatter,
        "FloorOverScatter": (scatter if noise.floor is None else noise.floor) / scatter,
    }
    return [
        shell.describe() | {name: _rounded(values[shell.volumes]) for name, values in columns.items()}
        for shell in protocol.shells
    ]


def shell_rows(shells: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The headings and cells of such a table."""
    keys = [key for key in _COLUMNS if key not in _IF_KNOWN or any(shell[key] for shell in shells)]
    return [_COLUMNS[key] for key in keys], [[shell.get(key) for key in keys] for shell in shells]


def undetermined_parameters(model: SignalModel, signals: Signals, mask: np.ndarray) -> dict[str, str]:
    """With the reason for each, at the typical brightness and noise of the brighter half of the mask."""
    from verdictmri.stats.determination import not_determined

    protocol, noise, baselines = signals.protocol, signals.noise, signals.baselines
    rows = _some(signals.fittable(mask), len(protocol))
    rows = rows[baselines.brightness[rows] >= np.median(baselines.brightness[rows])]
    levels = np.median(baselines.images[:, rows] / noise.gain_of(rows), axis=1).clip(min=1e-30)
    b0 = np.full(len(protocol), levels.max(), float)
    for echo, level in zip(find_echoes(protocol), levels, strict=True):
        b0[echo.volumes] = b0[echo.b0s] = level
    return not_determined(model, protocol, b0, noise.scatter, noise.scatter if noise.floor is None else noise.floor)


def low_shells(protocol: Protocol, as_stated: bool) -> list[dict[str, Any]]:
    """The volumes that are in no shell, by b-value. Those up to 10 count as 0, unless they are taken as stated."""
    b = protocol.stated_bvals if as_stated else 1000 * protocol.b
    values, counts = np.unique(b[protocol.is_b0].round(1), return_counts=True)
    return [{"B": float(value), "Volumes": int(count)} for value, count in zip(values, counts, strict=True)]


def shares_at_a_bound(model: SignalModel, maps: Mapping[str, np.ndarray], fitted: np.ndarray) -> dict[str, float]:
    relative = {p.name: p.share_of for p in model.parameters if p.share_of}
    shares, known = {}, model.constants | {name: maps[name][fitted] for name in model.bounds}
    for name in () if model.is_log_linear else model.free:
        low, high = model.bounds[name]
        values = maps[name][fitted] / (known[relative[name]] if name in relative else 1)
        shares[name] = float(np.mean(np.abs((values - low) / (high - low) - 0.5) > 0.499))
    return shares


def measured_and_fitted(
    model: SignalModel, signals: Signals, maps: Mapping[str, np.ndarray], fitted: np.ndarray
) -> tuple[list[float], list[tuple[np.ndarray, np.ndarray]]]:
    """The shells' b-values, and their mean S/S0 as measured and as fitted, in each third of the main map's values."""
    import torch

    from verdictmri.models.noise import expected_magnitude
    from verdictmri.models.normalisation import Normaliser
    from verdictmri.models.prediction import predicted_signal

    table, protocol = signals.table, signals.protocol
    rows = _some(np.flatnonzero(table.flatten(fitted)), len(protocol))
    places = np.unravel_index(rows, table.grid, order=table.order)
    raw, values = torch.from_numpy(table.rows(rows)), {name: torch.from_numpy(maps[name][places]) for name in maps}
    if not model.is_log_linear:
        normaliser = Normaliser(model, protocol, raw)
        (measured, _, floor, _), seen = normaliser(raw, signals.noise.at(rows)), normaliser.weighted
        predicted = torch.from_numpy(predicted_signal(model, seen, values))
        if model.fits_s0:
            predicted *= ((predicted * measured).sum(1) / predicted.square().sum(1))[:, None]
        predicted = expected_magnitude(predicted, floor.clamp_min(1e-9))
    else:
        volumes = log_linear_groups(model, protocol)[0]
        measured, seen = raw[:, volumes] / values["s0"][:, None], protocol.select(volumes).with_b0s_as_shells()
        predicted = torch.exp(-values[model.free[0]][:, None] * raw.new_tensor(seen.b))
    shells = sorted(seen.shells, key=lambda shell: shell.b)
    thirds = [
        third
        for third in torch.from_numpy(maps[model.main_map][places]).argsort(stable=True).tensor_split(3)
        if len(third)
    ]

    def means(signal: "torch.Tensor", third: "torch.Tensor") -> np.ndarray:
        return np.array([signal[third][:, shell.volumes].mean() for shell in shells])

    return [shell.b for shell in shells], [(means(measured, third), means(predicted, third)) for third in thirds]


def _some(rows: np.ndarray, volumes: int) -> np.ndarray:
    return np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_VALUES // volumes), replace=False)


def _rounded(values: np.ndarray) -> float | None:
    return round(float(values.mean()), 1) if np.isfinite(values).all() else None
