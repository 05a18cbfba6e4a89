"""From a scan's files to one array on the grid of its first series, with the series aligned."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from verdictmri.acquisition.echoes import echo_labels
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, blaming
from verdictmri.io.bids.scans import Scan
from verdictmri.io.bids.series import Series
from verdictmri.io.nifti import MAX_VALUES, Grid
from verdictmri.large_arrays import copy_volumes, new_volumes, release
from verdictmri.preprocess.cleaning import denoise, unring
from verdictmri.preprocess.noise.given import NoiseOptions
from verdictmri.preprocess.noise.scan_noise import GivenNoise
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import in_threads
from verdictmri.voxel_table import VoxelTable, slice_axis

if TYPE_CHECKING:
    from verdictmri.preprocess.registration import Alignment


@dataclass(frozen=True)
class Assembled:
    grid: Grid
    signals: Signals
    alignments: "list[Alignment]"  # one per series; none if motion was not looked for


class Volumes(NamedTuple):
    """A scan as it was read."""

    data: np.ndarray  # (x, y, z, volumes) on the grid of the first series; still empty for a series on another
    slots: list[np.ndarray]  # each series' part of that
    natives: list[np.ndarray]  # each series on its own grid
    on_grid: list[bool]


def read_volumes(scan: Scan, threads: int) -> Volumes:
    grid, protocol = scan.series[0].image.grid, scan.protocol
    if np.prod(grid.shape, dtype=float) * len(protocol) > MAX_VALUES:
        raise InputError(f"{len(protocol)} volumes of shape {grid.shape} are above the limit of {MAX_VALUES:,} values.")
    data = new_volumes((*grid.shape, len(protocol)))
    slots = np.split(data, np.cumsum([len(series.protocol) for series in scan.series])[:-1], axis=3)
    on_grid = [series.image.grid.matches(grid) for series in scan.series]

    def read(number: int) -> np.ndarray:
        return scan.series[number].image.read(scan.series[number].volumes, slots[number] if on_grid[number] else None)

    largest_first = sorted(range(len(slots)), key=lambda number: -slots[number].shape[3])
    found = dict(zip(largest_first, in_threads(read, largest_first, threads), strict=True))
    return Volumes(data, slots, [found[number] for number in range(len(slots))], on_grid)


def assemble(
    scan: Scan,
    volumes: Volumes,
    given: GivenNoise,
    options: NoiseOptions,
    correct_motion: bool,
    threads: int,
    mask: np.ndarray | None,
) -> Assembled:
    grid, protocol, numbers = scan.series[0].image.grid, scan.protocol, range(len(scan.series))
    data, slots, natives, on_grid = volumes
    names = [f"{one.files.image}, volume {volume} (from 0)" for one in scan.series for volume in one.volumes]

    def place(number: int, matrix: np.ndarray, nearest: bool = False) -> None:
        from verdictmri.preprocess.registration import resample

        source = scan.series[number].image
        for volume in range(natives[number].shape[3]):
            slots[number][..., volume] = resample(natives[number][..., volume], source.grid, grid, matrix, nearest)
            release(natives[number])
            release(data)
        if np.isnan(slots[number][..., 0]).all():
            raise InputError(f"{source.path}: does not overlap {scan.series[0].name}. Check that both are of one scan.")

    # The noise is measured first, on values that no interpolation has smoothed.
    for number in numbers:
        if not on_grid[number]:
            place(number, np.eye(4), nearest=True)
    unmoved = Signals.of(data, protocol, given, mask, names, threads=threads)
    if unmoved.dropouts:
        copy_volumes(unmoved.table.unflatten(unmoved.table.data), target=data)

    def with_data_changed(protocol: Protocol) -> Signals:
        signals = Signals.of(data, protocol, unmoved.noise, mask, names, threads=threads)
        return replace(signals, saturated=signals.saturated | unmoved.saturated, dropouts=unmoved.dropouts)

    if options.denoise or options.unring:
        # Both keep the floor, and nearly all the noise of a shell's mean, so the noise as it was measured still holds.
        scatters = np.split(unmoved.noise.scatter, np.cumsum([part.shape[3] for part in slots])[:-1])
        for part, scatter in [(data, unmoved.noise.scatter)] if all(on_grid) else zip(natives, scatters, strict=True):
            if options.denoise:
                denoise(part, scatter, unmoved.foreground() if all(on_grid) else True)
            if options.unring:
                unring(part, slice_axis(part.shape[:3]))
        unmoved = with_data_changed(protocol)
    if all(on_grid) and (len(scan.series) == 1 or not correct_motion):
        return Assembled(grid, unmoved, [])

    from verdictmri.preprocess.registration import resample

    levels = unmoved.noise.of_series(protocol)
    alignments = _align_all(scan.series, natives, levels, threads, mask) if correct_motion else []
    matrices = [alignment.matrix for alignment in alignments] or [np.eye(4)] * len(numbers)
    moved = [n for n in numbers if not (on_grid[n] and np.array_equal(matrices[n], np.eye(4)))]
    if not moved:
        return Assembled(grid, unmoved, alignments)
    list(in_threads(lambda number: place(number, matrices[number]), moved, threads))
    # The anatomy turned under fixed gradients; once it is turned back, the gradients have turned the other way.
    turned = [series.protocol.rotated(matrix[:3, :3].T) for series, matrix in zip(scan.series, matrices, strict=True)]
    signals = with_data_changed(Protocol.join(turned))
    if unmoved.saturated.any():
        # Interpolation spreads a clipped value over its neighbours, where it can no longer be recognised.
        clipped = unmoved.table.unflatten(unmoved.saturated).astype(np.float32)
        spread = [resample(clipped, grid, grid, matrix) > 0 for matrix in matrices]
        signals = replace(signals, saturated=signals.table.flatten(np.any(spread, axis=0)))
    return Assembled(grid, signals, alignments)


def _align_all(
    series: list[Series], data: list[np.ndarray], sigma: np.ndarray, threads: int, mask: np.ndarray | None
) -> "list[Alignment]":
    from verdictmri.preprocess.registration import Alignment, Picture, align

    pictures = {}
    for number, one in enumerate(series):
        if one.protocol.is_b0.any():
            labels = echo_labels(one.protocol)
            b0s = np.flatnonzero(one.protocol.is_b0 & (labels == labels[one.protocol.is_b0].min()))
            table = VoxelTable(data[number])
            mean = table.unflatten(table.mean(b0s))
            pictures[number] = Picture(mean, one.image.grid, sigma[number] / np.sqrt(len(b0s)))

    def align_one(number: int) -> Alignment:
        if number not in pictures:
            return Alignment.unmoved("unchecked", reason="it has no b0 to register")
        if number == min(pictures):
            return Alignment.unmoved("reference")
        reference = pictures[min(pictures)]
        with blaming(series[number].files.image):
            return align(reference, pictures[number], mask if reference.grid.matches(series[0].image.grid) else None)

    return list(in_threads(align_one, range(len(series)), threads))


def motion_table(scan: Scan, assembled: Assembled) -> str:
    """TSV text with a row per series; empty if motion was not looked for."""
    if not assembled.alignments:
        return ""
    rows = [["series", "status", "trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "agreement"]]
    for series, alignment in zip(scan.series, assembled.alignments, strict=True):
        pose = np.array([*alignment.shift_mm(assembled.grid), *np.radians(alignment.turn_degrees)])
        numbers = [*(pose * np.nan if alignment.status == "unchecked" else pose), alignment.agreement]
        rows.append([series.name, alignment.status, *("n/a" if np.isnan(n) else f"{n:.5f}" for n in numbers)])
    return "".join("\t".join(row) + "\n" for row in rows)
