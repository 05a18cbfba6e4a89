"""Measures of a scan and its fit, for `inspect`, sidecars and the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.signals import Signals
from verdictmri.voxel_table import slice_axis

_COLUMNS = {"B": "b (s/mm²)", "SmallDeltaMs": "δ (ms)", "BigDeltaMs": "Δ (ms)", "EchoTimeMs": "TE (ms)"}
_IF_KNOWN = {"Cycles": "cycles", "RiseTimeMs": "rise (ms)", "RepetitionTimeMs": "TR (ms)"}
_COLUMNS |= _IF_KNOWN | {"Volumes": "volumes", "Directions": "directions", "B0SNR": "b0 SNR", "SNR": "SNR"}
_COLUMNS |= {"FloorOverScatter": "floor / σ"}
_MIDDLE = 0.6  # of the body's radius within the slice
_FAT = 0.15  # µm²/ms; tissue is faster
_FEWEST_VOXELS = 100
_SAMPLE_VALUES = 500_000


def tissue_of_interest(signals: Signals, mask: np.ndarray) -> np.ndarray:
    """Where nobody has said: the middle of the body, without fat, whose water hardly diffuses. Or else the mask."""
    table, shell = signals.table, max(signals.protocol.shells, key=lambda shell: shell.b)
    rows = signals.fittable(mask)
    places = np.delete(np.unravel_index(rows, table.grid, order=table.order), slice_axis(table.grid), axis=0)
    # An even disc reaches to twice its SD.
    radii = np.hypot(*((places - places.mean(axis=1, keepdims=True)) / (2 * places.std(axis=1, keepdims=True) + 0.5)))
    echo = next(n for n, echo in enumerate(find_echoes(signals.protocol)) if shell.volumes[0] in echo.volumes)
    highest_b = table.mean(shell.volumes[:1])[rows]
    is_slow = highest_b > np.exp(-_FAT * shell.b / 1000) * signals.baselines.images[echo, rows]
    chosen = np.zeros(len(table), bool)
    chosen[rows[(radii < _MIDDLE) & ~is_slow]] = True
    return table.unflatten(chosen) if chosen.sum() >= _FEWEST_VOXELS else mask


def best_b0_snr(signals: Signals, tissue: np.ndarray) -> float | None:
    """The median in the echo where it is highest. None for data without noise."""
    if not signals.noise.scatter.all():
        return None
    baselines, noise, inside = signals.baselines, signals.noise, signals.table.flatten(tissue)
    echoes = range(len(baselines.images))
    return max(float(np.median(baselines.snr(echo, noise.scatter, noise.gain)[inside])) for echo in echoes)


def shell_table(signals: Signals, mask: np.ndarray) -> list[dict[str, Any]]:
    """Each shell, with the median SNR of the b0s that it is divided by, and of its own volumes, and its floor."""
    protocol, rows = signals.protocol, _some(signals.fittable(mask), len(signals.protocol))
    noise, b0_snr = signals.noise, np.full(len(protocol), np.nan)
    for number, echo in enumerate(find_echoes(protocol)):
        values = signals.baselines.snr(number, noise.scatter, noise.gain)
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
    """With the reason for each, at the typical brightness and noise of the tissue."""
    if model.is_log_linear:
        return {}
    from verdictmri.stats.determination import not_determined  # late, since it needs torch

    protocol, noise, baselines = signals.protocol, signals.noise, signals.baselines
    rows = _some(signals.fittable(mask), len(protocol))
    levels = np.median(baselines.images[:, rows] / noise.gain_of(rows), axis=1).clip(min=1e-30)
    b0 = np.full(len(protocol), levels.max(), float)
    for echo, level in zip(find_echoes(protocol), levels, strict=True):
        b0[echo.volumes] = b0[echo.b0s] = level
    return not_determined(model, protocol, b0, noise.scatter, noise.rician_floor)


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


def _some(rows: np.ndarray, volumes: int) -> np.ndarray:
    return np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_VALUES // volumes), replace=False)


def _rounded(values: np.ndarray) -> float | None:
    return round(float(values.mean()), 1) if np.isfinite(values).all() else None
