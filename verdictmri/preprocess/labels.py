"""Whether the images are what their b-values say, and which voxels the scanner clipped."""

from collections.abc import Sequence

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, Problems, listing
from verdictmri.runtime import log
from verdictmri.voxel_table import Volumes, VoxelTable

_FEW_VOXELS = 20  # fewer may all be of one odd tissue, so only gross faults are held against them
_ENOUGH_VOXELS = 500
_DARKEST_B0 = 0.75  # of the brightest of its fellows; drift and T1 saturation do less
_GROSSLY_BRIGHT = 1.15
# The brightest that tissue can be, over its b0, at these b-values. Even fixed tissue loses this much.
_B_VALUES, _BRIGHTEST = (0, 50, 80, 300), (_GROSSLY_BRIGHT, 1.05, 0.995, 0.97)
_FREE_WATER = 3.0  # µm²/ms
_SCANNER_CEILINGS = (4095, 32767, 65535)


def saturated_voxels(table: VoxelTable, b0s: list[Volumes], inside: np.ndarray) -> np.ndarray:
    """Which rows have a b0 at the top of the scanner's range, where values pile up. Only rows `inside` count."""
    counted = slice(None) if inside.all() else inside

    def clipped_rows(image: np.ndarray) -> np.ndarray:
        values = image[counted]
        top = np.fmax.reduce(values)
        at_top = np.count_nonzero(values == top)
        if (top in _SCANNER_CEILINGS and at_top < len(values) / 2) or (at_top >= 5 and _piles_up(values)):
            return np.flatnonzero(inside & (image == top))
        return np.zeros(0, int)

    saturated = np.zeros(len(table), bool)
    for rows in table.each(clipped_rows, [image for of_echo in b0s for image in of_echo]):
        saturated[rows] = True
    return saturated


def _piles_up(values: np.ndarray) -> bool:
    """A phantom without noise also repeats its highest value, but has few others, or repeats those too."""
    counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    return len(counts) > 20 and bool(counts[-1] > 4 * counts[-11:-1].mean())


def require_no_blank_volume(rows: np.ndarray, names: Sequence[str]) -> None:
    """`rows` is (voxels, volumes), of bright tissue; `names` says where each volume is."""
    blank = np.flatnonzero(np.mean((rows == 0) | ~np.isfinite(rows), axis=0) > 0.9)
    if len(rows) >= _FEW_VOXELS and len(blank):
        raise InputError(
            f"{listing(names[volume] for volume in blank.tolist())}: is blank. Convert the series again, or remove "
            "the volume from the image and from its .bval and .bvec."
        )


def require_true_labels(rows: np.ndarray, protocol: Protocol, names: Sequence[str]) -> None:
    """b0s must be alike, and weighting must take signal away, but no more than from free water."""
    rows = rows[:: len(rows) // _ENOUGH_VOXELS + 1]
    problems, b0_of = Problems(), np.full(rows.shape, np.nan)
    remedy = "Check that the b-values are in the order of the volumes, and that all volumes have one gain."
    for echo in (echo for echo in find_echoes(protocol) if len(echo.b0s)):
        b0_of[:, echo.volumes] = rows[:, echo.b0s].mean(axis=1, keepdims=True)
        for series in np.unique(protocol.series[echo.b0s]):
            b0s = echo.b0s[protocol.series[echo.b0s] == series]
            levels = _medians(rows[:, b0s])
            for volume, share in zip(b0s, levels / levels.max(), strict=True):
                if share < (_DARKEST_B0 if len(rows) >= _FEW_VOXELS else 0.4):
                    problems.append(
                        f"{names[volume]}: is a b0, but only {share:.2f} times as bright as another. {remedy}"
                    )
    problems.refuse_if_any()

    if len(protocol.shells) == 1 and (rows == rows[:, :1]).all():
        log.warning("Notice: all volumes are the same image, as in a scanner's test pattern. Nothing seems to diffuse.")
        return
    ratios = rows / b0_of
    levels = _medians(ratios)
    doubt = 3 * _medians(np.abs(ratios - levels)) / np.sqrt(len(rows))  # about two standard errors
    for shell in protocol.shells:
        brightest = np.interp(shell.b, _B_VALUES, _BRIGHTEST) + doubt[shell.volumes]
        darkest = 0.3 * np.exp(-_FREE_WATER * shell.b / 1000)
        if len(rows) < _FEW_VOXELS:
            brightest, darkest = np.full(len(shell.volumes), _GROSSLY_BRIGHT + 1 / np.sqrt(len(rows))), -np.inf
        own = levels[shell.volumes]
        if (wrong := (own > brightest) | (own < darkest - doubt[shell.volumes])).any():
            found = listing(f"{ratio:.2f}" for ratio in own[wrong])
            where = listing((names[volume] for volume in shell.volumes[wrong]), 3)
            problems.append(f"{where}: is {found} times as bright as its b0, which no tissue is at {shell}. {remedy}")
    problems.refuse_if_any()


def _medians(rows: np.ndarray) -> np.ndarray:
    """Of each volume. Sorting is several times faster than `np.median`. A volume is all NaN or not at all."""
    ordered = np.sort(np.ascontiguousarray(rows.T))
    return (ordered[:, len(rows) // 2] + ordered[:, (len(rows) - 1) // 2]) / 2


def require_tissue_only(rows: np.ndarray, protocol: Protocol) -> None:
    """In images that were divided by their b0, air is as bright as tissue, so no mask can be found."""
    if not protocol.is_b0.any() or len(rows) < _FEW_VOXELS:
        return
    are_divided = np.allclose(rows[:, protocol.is_b0].mean(axis=1), 1, atol=1e-3)
    if are_divided and np.mean(rows[:, protocol.bvals >= 0.9 * protocol.bvals.max()].mean(axis=1) > 1) > 0.05:
        raise InputError("The images are divided by their b0 already, so air cannot be told from tissue. Give a mask.")
