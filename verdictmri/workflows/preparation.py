"""All that comes before a fit. `inspect` runs the same steps, so it finds whatever a fit would refuse."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.errors import InputError, Problems, listing
from verdictmri.io.bids.discovery import Selection
from verdictmri.io.bids.scans import Scan, Session, find_sessions
from verdictmri.io.bids.supplied_timings import ProtocolFile, require_all_shells
from verdictmri.io.masks import find_mask, read_mask, require_own_mask
from verdictmri.io.nifti import ImageFile
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice
from verdictmri.models.requirements import require_support
from verdictmri.models.scaling import Scaling, in_b_range, log_linear_groups
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.assembly import Assembled, Volumes, assemble, read_volumes
from verdictmri.preprocess.noise.given import NoiseOptions
from verdictmri.preprocess.noise.scan_noise import GivenNoise
from verdictmri.preprocess.signals import Signals
from verdictmri.workflows.quality import tissue_of_interest

_NO_TIMINGS = """{path}: has no SmallDelta and BigDelta, which {model} needs; converters rarely write them, and \
b-values do not identify them. Take δ and Δ from the scanner's protocol, then either add them, in seconds, to the \
sidecar of each series, as in
    {{"SmallDelta": 0.0114, "BigDelta": 0.0313, "EchoTime": 0.065}}
or give --protocol with a table of b, small_delta_ms, big_delta_ms and te_ms. Models without cells need no timings: \
fit-nlls --signal-model {others}."""


@dataclass(frozen=True)
class Inputs:
    """What to read, and how."""

    selection: Selection
    protocol: ProtocolFile | None = None
    mask: Path | None = None
    correct_motion: bool = True
    noise: NoiseOptions = field(default_factory=NoiseOptions)
    rois: Path | None = None

    def sessions(self) -> Iterator[Session]:
        """Participant by participant, so that memory does not grow with the cohort."""
        selection, found, seen = self.selection, False, set()
        labels = selection.participant_labels()
        if self.mask:
            require_own_mask(self.mask, labels)
        if self.noise.sigma_image and len(labels) > 1:
            raise InputError(f"{self.noise.sigma_image}: a sigma image is of one scan. Give --participant-label.")
        for participant in labels:
            sessions = find_sessions(selection, participant, self.protocol)
            seen |= {session.name.partition("_ses-")[2] for session in sessions}
            if not any(session.scans or session.problems for session in sessions):
                sessions = sessions or [Session(f"sub-{participant}")]
                if selection.participants:
                    sessions[0].problems.append(self._nothing_in(selection.root / f"sub-{participant}"))
            found |= any(session.scans or session.problems for session in sessions)
            yield from sessions
        if not found:
            yield Session("the dataset", problems=Problems([self._nothing_in(selection.root)]))
        elif missing := [label for label in selection.sessions if label not in seen]:
            problem = f"{selection.root}: no chosen participant has diffusion series in session {listing(missing)}."
            yield Session("the dataset", problems=Problems([problem]))

    def _nothing_in(self, folder: Path) -> str:
        sessions = f" in session {listing(self.selection.sessions)}" if self.selection.sessions else ""
        filters = f" that the filter {self.selection.filters} chooses" if self.selection.filters else ""
        return f"{folder}: has no diffusion series (dwi/*_dwi.nii[.gz]){sessions}{filters}."


def check_scan(scan: Scan, inputs: Inputs, physics: ModelChoice) -> SignalModel:
    """The signal model for the scan, if its protocol supports it. Reads no voxels."""
    protocol = scan.protocol
    model = physics.model_for(protocol)
    if model.needs_timings and not protocol.has_timings:
        others = ", or ".join(name for name in builtin.NAMES if not builtin.load(name).needs_timings)
        raise InputError(
            _NO_TIMINGS.format(path=listing(s.files.image for s in scan.series), model=model.name, others=others)
        )
    problems = Problems()
    with problems.gathering():
        require_support(protocol, model)
    if inputs.protocol:
        with problems.gathering():
            require_all_shells(inputs.protocol, protocol)
    if problems:
        where = f"{scan.series[0].files.image.parent} ({listing((series.name for series in scan.series), 3)})"
        raise InputError(*(f"{where}: {problem}" for problem in problems))
    return model


def scan_notices(scan: Scan, model: SignalModel) -> list[str]:
    notices = [notice for series in scan.series for notice in series.notices]
    protocol = scan.protocol
    if model.is_log_linear:
        used = np.concatenate([*log_linear_groups(model, protocol), np.flatnonzero(~in_b_range(model, protocol))])
        if unused := [shell for shell in protocol.shells if not np.isin(shell.volumes, used).any()]:
            notices.append(
                f"Not used, having no other b-value of the same echo time, or oscillating: {listing(unused)}."
            )
    elif not model.needs_one_gain:
        for echo in Scaling.of(model, protocol).echoes:
            if lenders := [scan.series[n].name for n in np.unique(protocol.series[echo.b0s]) if n != echo.series]:
                borrower = scan.series[echo.series].name
                notices.append(f"{borrower}: has no b0 of its own; using {listing(lenders)}, assumed of equal gain.")
    return list(dict.fromkeys(notices))


@dataclass(frozen=True)
class Prepared:
    assembled: Assembled
    mask: np.ndarray
    tissue: np.ndarray  # the part of it in which quality is judged
    notices: list[str]


def prepare_scan(
    scan: Scan, inputs: Inputs, threads: int, may_be_all_noise: bool = False, volumes: Volumes | None = None
) -> Prepared:
    """With `may_be_all_noise`, images in which nothing stands out of the noise are taken as they are.

    `volumes` are the scan's, if they have been read already.
    """
    given = read_mask(mask_file(scan, inputs.mask), scan.series[0].image.grid) if inputs.mask else None
    noise, volumes = _given_noise(scan, inputs.noise), volumes or read_volumes(scan, threads)
    assembled = assemble(scan, volumes, noise, inputs.noise, inputs.correct_motion, threads, given)
    signals = assembled.signals
    mask = signals.foreground() if given is None else given
    notices = []
    if may_be_all_noise and not inputs.noise.sigma and not mask.any() and given is None:
        signals, mask = replace(signals, lowest_snr=0), signals.table.unflatten(signals.baselines.brightness > 0)
        assembled = replace(assembled, signals=signals)
        notices.append("No tissue stands out of the noise. All voxels are taken, but their values mean nothing.")
    signals.fittable(mask)
    if clipped := int(signals.saturated.sum()):
        notices.append(f"{clipped} voxels are saturated, and are not fitted.")
    if signals.noise.is_floor_assumed:
        notices.append(
            "No air or empty tissue shows the noise floor, so it is taken to be that of images without averages. "
            "If magnitudes were averaged, give the uncropped images, a protocol with `averages`, or --noise-floor."
        )
    for found in describe_dropouts(scan, signals):
        slices = (
            "all slices" if len(found["Slices"]) == min(signals.table.grid) else f"slice {listing(found['Slices'])}"
        )
        outcome = "It is left out of the fit" if found["RestOfShellUsed"] else "Those slices are not fitted"
        notices.append(f"{found['Series']}: volume {found['Volume']} dropped out in {slices} (from 0). {outcome}.")
    for series, alignment in zip(scan.series, assembled.alignments, strict=False):
        shift, turn = alignment.size(assembled.grid)
        if alignment.status == "corrected":
            notices.append(f"{series.name}: corrected a shift of {shift:.1f} mm and a turn of {turn:.1f}°.")
    for reason in dict.fromkeys(alignment.reason for alignment in assembled.alignments if alignment.reason):
        names = [s.name for s, a in zip(scan.series, assembled.alignments, strict=True) if a.reason == reason]
        notices.append(f"{listing(names, 3)}: not checked for motion, because {reason}.")
    return Prepared(assembled, mask, tissue_of_interest(signals, mask) if given is None else mask, notices)


def mask_file(scan: Scan, source: Path) -> Path:
    """A file outside a dataset is only called sub-01, so the name of its mask tells nothing."""
    return source if scan.is_loose and not source.is_dir() else find_mask(source, scan.entities)


def describe_dropouts(scan: Scan, signals: Signals) -> list[dict[str, Any]]:
    """Volumes are numbered as in their files."""
    origins = [{"Series": one.name, "Volume": int(volume)} for one in scan.series for volume in one.volumes]
    return [origins[volume] | {"Slices": slices, "RestOfShellUsed": used} for volume, slices, used in signals.dropouts]


def _given_noise(scan: Scan, options: NoiseOptions) -> GivenNoise:
    image = None
    if options.sigma_image:
        file = ImageFile.open(options.sigma_image)
        if file.volumes != 1 or not file.grid.matches(scan.series[0].image.grid):
            raise InputError(f"{file.path}: is not one volume on the grid of {scan.series[0].name}, as sigma must be.")
        image = file.read()[..., 0]
    return GivenNoise(options.sigma, image, options.floor)
