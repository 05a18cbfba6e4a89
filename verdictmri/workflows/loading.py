"""A scan's files as arrays, for Python."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, listing
from verdictmri.io.bids.discovery import Selection, resolved
from verdictmri.io.bids.supplied_timings import ProtocolFile
from verdictmri.large_arrays import copy_volumes, is_on_disk
from verdictmri.runtime import allotted_cores, log
from verdictmri.text import require_content
from verdictmri.workflows.preparation import Inputs, prepare_scan


@dataclass(frozen=True, eq=False)
class LoadedScan:
    name: str
    signals: np.ndarray  # float32, (x, y, z, volumes)
    protocol: Protocol  # with directions in scanner RAS+ coordinates
    affine: np.ndarray  # from voxel indices to RAS+, in mm
    voxel_size: tuple[float, ...]  # mm
    mask: np.ndarray  # the tissue that a command would fit


def load(
    source: str | PathLike[str],
    participant: str | None = None,
    session: str | None = None,
    *,
    name: str | None = None,
    protocol: str | PathLike[str] | None = None,
    motion_correction: bool = True,
) -> LoadedScan:
    """Read one scan as the commands do: its series joined, checked and aligned.

    Args:
        source: a NIfTI file with its .bval, .bvec and perhaps .json beside it; or a BIDS dataset.
        participant, session: labels, where the dataset has several.
        name: the scan's, such as "sub-01_run-2", where a session has several.
        protocol: timings from a table, a Camino scheme or a preset.

    Raises:
        InputError: the files are not one usable scan; the message says why.
    """
    if not (root := Path(source)).is_dir():
        require_content(root)
    labels = [
        () if label is None else (str(label).removeprefix(key),)
        for label, key in ((participant, "sub-"), (session, "ses-"))
    ]
    selection = Selection(resolved(root), labels[0], labels[1])
    if len(found := selection.participant_labels()) > 1:
        raise InputError(f"{root}: has the participants {listing(found)}. Give one as participant.")
    inputs = Inputs(selection, ProtocolFile.read(fspath(protocol)) if protocol else None, None, motion_correction)
    scans = []
    for visit in inputs.sessions():
        visit.problems.refuse_if_any()
        scans += visit.scans
    if len(chosen := [scan for scan in scans if name in (None, scan.name)]) != 1:
        raise InputError(f"{root}: has the scans {listing(scan.name for scan in scans)}. Give one's session, or name.")
    prepared = prepare_scan(chosen[0], inputs, allotted_cores(), may_be_all_noise=True)
    for notice in [notice for series in chosen[0].series for notice in series.notices] + prepared.notices:
        log.info("Notice: %s", notice)
    signals, grid = prepared.assembled.signals, prepared.assembled.grid
    data = signals.table.unflatten(signals.table.data)
    if is_on_disk(data):
        data = copy_volumes(data, target=np.empty_like(data))
    data[signals.table.unflatten(signals.saturated)] = np.nan  # after motion correction they could not be recognised
    return LoadedScan(
        chosen[0].name, data, signals.protocol, grid.affine, tuple(grid.voxel_size.tolist()), prepared.mask
    )
