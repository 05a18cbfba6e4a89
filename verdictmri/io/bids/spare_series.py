"""Series that are named as diffusion series but enter no fit: the scanner's own maps, and b0s that nothing needs."""

import re

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import B0_THRESHOLD, Protocol, Shell, same_shell
from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import SeriesFiles
from verdictmri.io.bids.series import Series
from verdictmri.io.bids.sidecars import Sidecar

_MAP_TYPES = {"ADC", "EADC", "EXP", "FA", "COLFA", "TENSOR", "TENSOR_B0", "CALC_BVALUE", "CALC_BVAL"}
_TRACE_TYPES = {"TRACEW", "TRACE", "ISOTROPIC", "ISODWI"}
_OPPOSITE_LABELS = ({"AP", "PA"}, {"LR", "RL"}, {"SI", "IS"})


def is_scanner_map(files: SeriesFiles, sidecar: Sidecar) -> bool:
    """An ADC map or the like, or a trace image that the converter gave no b-values."""
    if not sidecar.image_type:
        return bool(re.fullmatch(r"(?i)(.*[^a-z]|d?e?|exp)adc|(col)?fa", files.entities.get("acq", "")))
    is_derived = "DERIVED" in sidecar.image_type
    return is_derived and bool(
        sidecar.image_type & _MAP_TYPES or (sidecar.image_type & _TRACE_TYPES and not files.bval)
    )


def is_trace_of_others(series: Series, session: list[Series]) -> bool:
    """Whether each of its shells is an average of directions that another series holds one by one."""

    def is_trace(one: Series) -> bool:
        return bool(one.sidecar.image_type & _TRACE_TYPES) or not one.protocol.bvecs.any()

    def is_source(shell: Shell, other: Series) -> bool:
        # What is known of the trace must be known of its source, or an unrelated DTI scan could pass for that.
        same_scan = series.sidecar.multipart_id in (None, other.sidecar.multipart_id)
        has_timings = other.protocol.has_timings or not series.protocol.has_timings
        richer = any(same_shell(shell, own) and len(own.volumes) > len(shell.volumes) for own in other.protocol.shells)
        return same_scan and has_timings and richer

    originals = [other for other in session if not is_trace(other)]
    shells = series.protocol.shells
    return bool(shells) and is_trace(series) and all(any(is_source(s, other) for other in originals) for s in shells)


def spare_b0s(scan: list[Series]) -> dict[str, str]:
    """By file name, why a series of b0s alone is left out."""
    weighted = [series for series in scan if series.protocol.shells]
    if not weighted:
        return {}
    spare = {
        series.name: "only b0s, with another phase encoding than the shells"
        for series in scan
        if series not in weighted and distorted_differently(series, weighted[0])
    }
    rest = [series for series in scan if series.name not in spare]
    protocol = Protocol.join([series.protocol for series in rest])
    echoes = find_echoes(protocol, is_b0=protocol.stated_bvals <= B0_THRESHOLD)
    lenders = {number for echo in echoes for number in protocol.series[echo.b0s]}
    for number, series in enumerate(rest):
        # To IVIM, a b-value of 2 or 5 is a shell.
        is_low_shell = series.protocol.stated_bvals.any() and protocol.stated_bvals.min() == 0
        if series not in weighted and number not in lenders and not is_low_shell:
            spare[series.name] = "only b0s, which no shell is divided by"
    return spare


def require_one_distortion(scan: list[Series]) -> None:
    for series in scan[1:]:
        is_preprocessed = "desc" in series.files.entities or "space" in series.files.entities
        if distorted_differently(series, scan[0]) and not is_preprocessed:
            raise InputError(
                f"{series.files.image}: has another phase-encoding direction than {scan[0].name}, so the two are "
                "distorted differently. Correct the distortion and name them desc-preproc, or choose one direction "
                "with --bids-filter-file."
            )


def distorted_differently(first: Series, second: Series) -> bool:
    ours, theirs = (series.sidecar.phase_encoding(series.image.grid.affine) for series in (first, second))
    if ours is None or theirs is None:
        return {series.files.entities.get("dir", "").upper() for series in (first, second)} in _OPPOSITE_LABELS
    return bool(np.dot(ours, theirs) < 0.8)
