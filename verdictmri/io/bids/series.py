"""One diffusion series: its image, gradients and timings, checked against one another."""

from dataclasses import dataclass

import numpy as np

from verdictmri.acquisition.echoes import as_one_echo_if_divided, lacks_b0s_by_unknown_te
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, Problems, blaming, listing
from verdictmri.io.bids.discovery import SeriesFiles
from verdictmri.io.bids.gradients import bvec_to_scanner, read_bvals, read_bvecs
from verdictmri.io.bids.sidecars import Sidecar
from verdictmri.io.bids.supplied_timings import (
    ProtocolFile,
    fill_timings,
    lists_these_volumes,
    rows_for,
    stated_averages,
)
from verdictmri.io.nifti import ImageFile


@dataclass(frozen=True, eq=False)
class Series:
    files: SeriesFiles
    sidecar: Sidecar
    image: ImageFile
    volumes: np.ndarray  # those of the image that are used
    protocol: Protocol  # of those, with directions in scanner RAS+ coordinates
    timing_sources: tuple[str, ...]
    notices: list[str]

    @property
    def name(self) -> str:
        return self.files.image.name


def read_series(files: SeriesFiles, sidecar: Sidecar, supplied: ProtocolFile | None) -> Series:
    image = ImageFile.open(files.image)
    notices: list[str] = []
    problems = Problems()
    with problems.gathering():
        if not files.bval:
            raise InputError(f"{files.image}: has no .bval file. Add one, with a b-value for each volume (0 for a b0).")
        bvals = read_bvals(files.bval, image.volumes)
        with blaming(files.bval):
            Protocol(bvals)
    with problems.gathering():
        bvecs = read_bvecs(files.bvec, image.volumes) if files.bvec else None
    with problems.gathering():
        timings = sidecar.timings(image.volumes, notices)
    problems.refuse_if_any()
    with problems.gathering(), blaming(files.bvec):
        Protocol(bvals, bvecs)
    with problems.gathering(), blaming(files.sidecars[-1] if files.sidecars else files.image):
        timed = Protocol(bvals, **timings.columns)
    problems.refuse_if_any()

    averages = None
    with blaming(files.image):
        if supplied and (timed.shells or not timings.sources[2]):
            table = rows_for(supplied, files.entities.get("acq"), timed)
            timings = fill_timings(timed, timings, table, supplied.name)
            averages = stated_averages(Protocol(bvals, **timings.columns), table, supplied.name)
            if bvecs is None and supplied.lists_volumes and lists_these_volumes(table, timed):
                bvecs = table.bvecs
        protocol = Protocol(
            bvals, bvecs, averages=averages, likely_averages=sidecar.averages, **timings.columns
        ).rotated(bvec_to_scanner(image.grid.affine))
    if lacks_b0s_by_unknown_te(protocol):
        protocol = as_one_echo_if_divided(protocol, image.read(np.flatnonzero(protocol.is_b0)))
        if np.isfinite(protocol.te_ms).all():
            notices.append(f"{files.image.name}: is divided by S0 already, so its echo time is only nominal.")
    derived = protocol.is_derived_trace
    if derived.any():
        notices.append(
            f"{files.image.name}: dropped volume {listing(np.flatnonzero(derived))} (from 0), an isotropic image "
            "with b > 0 and no direction."
        )
    return Series(files, sidecar, image, np.flatnonzero(~derived), protocol.select(~derived), timings.sources, notices)
