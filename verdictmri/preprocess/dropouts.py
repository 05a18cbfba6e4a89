"""Slices and volumes whose signal dropped out, as it does when tissue moves during the diffusion gradients.

Each slice's mean signal is compared with what the other directions of its shell lead one to expect. A volume that has
no others is compared with the slices beside it.
"""

from typing import NamedTuple

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.large_arrays import copy_volumes, release
from verdictmri.models.rice import lift_of_magnitude
from verdictmri.preprocess.noise.scan_noise import ScanNoise
from verdictmri.preprocess.noise.scatter import even_polynomials, volume_groups
from verdictmri.voxel_table import VoxelTable, slice_axis

_LEAST_LOSS, _LEAST_LONE_LOSS = 0.2, 0.35  # as logarithms
_STANDARD_ERRORS = 6
_FEWEST_VOXELS, _VOXELS_PER_SLICE = 100, 600
_DIRECTIONS_FOR_ORDER = {4: 30, 2: 12, 0: 0}


class Dropout(NamedTuple):
    volume: int
    slices: list[int]
    is_replaced: bool  # by what the rest of its shell predicts, so that it adds nothing to the fit; else it is NaN


def find_dropouts(table: VoxelTable, protocol: Protocol, noise: ScanNoise, tissue: np.ndarray) -> list[Dropout]:
    """`tissue` says which rows count. Slices lie along the axis with the fewest voxels."""
    if len(table.grid) != 3:
        return []
    logs, errors = _slice_signals(table, noise, tissue)
    if not (seen := np.isfinite(logs).all(axis=1)).any():
        return []
    groups = volume_groups(protocol)
    gaps, spreads = np.zeros_like(logs), np.zeros_like(logs)
    for volumes in (volumes for volumes in groups if len(volumes) >= 3):
        own = np.ix_(seen, volumes)
        gaps[own], spreads[own] = _gaps(logs[own], protocol.bvecs[volumes])
    # With few directions, anisotropy looks like a loss. Unlike one, it shows in the same direction of other shells.
    few = np.concatenate([[], *(v for v in groups if 3 <= len(v) < _DIRECTIONS_FOR_ORDER[2])]).astype(int)
    if len(few):
        spreads[:, few] = 1.5 * np.median(np.abs(gaps[:, few]), axis=1, keepdims=True)
    allowed = np.maximum(_LEAST_LOSS, _STANDARD_ERRORS * np.maximum(errors, spreads))
    for volume in few[protocol.bvecs[few].any(axis=1)]:
        alike = few[(np.abs(protocol.bvecs[few] @ protocol.bvecs[volume]) > 0.9) & (few != volume)]
        allowed[:, volume] += 1.5 * (-gaps[:, alike].min(axis=1, initial=0)) if len(alike) else np.inf
    lost = gaps < -allowed
    # A whole volume shows in the median over its slices, where each alone may be too noisy.
    typical_error = np.median(errors[seen], axis=0) * (1 - 1.25 / np.sqrt(seen.sum())).clip(min=0)
    needed = np.maximum(np.median(allowed[seen], axis=0) - _STANDARD_ERRORS * typical_error, _LEAST_LOSS)
    lost[:, np.median(gaps[seen], axis=0) < -needed] = True

    # Anatomy changes all volumes of a slice, and does not come back in the next one.
    dips = np.minimum(logs[:-2], logs[2:]) - logs[1:-1]
    dips -= np.median(dips, axis=1, keepdims=True).clip(min=0)
    lost[1:-1] |= dips > np.maximum(_LEAST_LONE_LOSS, _STANDARD_ERRORS * 1.5 * errors[1:-1])
    found = []
    for volumes in groups:
        for volume in volumes[lost[:, volumes].any(axis=0)]:
            has_others = (~lost[lost[:, volume]][:, volumes]).any(axis=1).all()
            found.append(Dropout(int(volume), np.flatnonzero(lost[:, volume]).tolist(), bool(has_others)))
    return sorted(found)


def without_dropouts(data: np.ndarray, protocol: Protocol, dropouts: list[Dropout]) -> np.ndarray:
    """A copy of the array (x, y, z, volumes)."""
    data = copy_volumes(data)
    slices, groups = np.moveaxis(data, slice_axis(data.shape[:3]), 0), volume_groups(protocol)
    for volume, numbers, is_replaced in dropouts:
        shell = next(volumes for volumes in groups if volume in volumes)
        for number in numbers:
            kept = ~np.isin(shell, [other.volume for other in dropouts if number in other.slices])
            if not is_replaced:
                slices[number, ..., volume] = np.nan
            else:
                terms = _terms(protocol.bvecs[shell], int(kept.sum()))
                weights = terms[shell == volume][0] @ np.linalg.pinv(terms[kept], rcond=1e-3)
                slices[number, ..., volume] = slices[number][..., shell[kept]] @ weights
            release(data)
    return data


def intact_volumes(protocol: Protocol, dropouts: list[Dropout]) -> tuple[np.ndarray, np.ndarray]:
    """The volumes without a dropout, and for every volume the place among them of one from its shell.

    A shell that has none keeps all of its volumes.
    """
    lost, stand_ins = [dropout.volume for dropout in dropouts], np.arange(len(protocol))
    for volumes in volume_groups(protocol):
        if len(others := np.setdiff1d(volumes, lost)):
            stand_ins[np.intersect1d(volumes, lost).astype(int)] = others[0]
    return np.unique(stand_ins, return_inverse=True)


def _slice_signals(table: VoxelTable, noise: ScanNoise, tissue: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(slices, volumes): the logarithm of the tissue's mean signal, and its standard error. NaN if there is little."""
    numbers = np.moveaxis(table.unflatten(np.arange(len(table))), slice_axis(table.grid), 0)
    logs, errors = np.full((2, len(numbers), len(noise.scatter)), np.nan)
    correlation = 1 if noise.oversampling is None else noise.oversampling.prod()
    in_tissue = (rows[tissue[rows]] for rows in numbers)
    chosen = [rows[:: len(rows) // _VOXELS_PER_SLICE + 1].copy() for rows in in_tissue]
    by_slice = np.split(table.rows(np.concatenate(chosen)), np.cumsum([len(rows) for rows in chosen])[:-1])
    for number, (rows, values) in enumerate(zip(chosen, by_slice, strict=True)):
        if len(values := values[np.isfinite(values).all(axis=1)]) < _FEWEST_VOXELS:
            continue
        gain, mean = float(np.mean(noise.gain_of(rows))), values.mean(axis=0, dtype=float).clip(min=1e-15)
        floor2 = np.square(gain * noise.rician_floor)
        power = np.maximum(mean**2 - floor2 * lift_of_magnitude(mean**2, floor2), 0.25 * floor2 + 1e-30)
        logs[number] = np.log(power) / 2
        errors[number] = gain * noise.scatter * np.sqrt(correlation / len(values)) * mean / power
    return logs, errors


def _terms(directions: np.ndarray, count: int) -> np.ndarray:
    """Even polynomials of the direction, of as high an order as `count` directions support."""
    order = next(order for order, fewest in _DIRECTIONS_FOR_ORDER.items() if count >= fewest)
    return even_polynomials(directions, order)


def _gaps(logs: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one shell, (slices, volumes): how far each lies from a robust fit over the directions; and the usual gap."""
    if len(directions) < _DIRECTIONS_FOR_ORDER[2]:
        return logs - np.median(logs, axis=1, keepdims=True), np.zeros((len(logs), 1))
    terms, weights = _terms(directions, len(directions)), np.ones_like(logs)
    for _ in range(5):
        weighted = terms.T * weights[:, None]
        coefficients = np.linalg.solve(weighted @ terms + 1e-8 * np.eye(terms.shape[1]), weighted @ logs[..., None])
        gaps = logs - (terms @ coefficients)[..., 0]
        weights = 1 / (1 + (gaps / 0.05) ** 2)
    return gaps, 2 * np.median(np.abs(gaps), axis=1, keepdims=True)
