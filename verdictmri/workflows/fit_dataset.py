"""Fitting a dataset, scan by scan. One that fails does not stop the others."""

import json
from dataclasses import dataclass, field
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np

import verdictmri
from verdictmri.atomic import write_bytes
from verdictmri.errors import InputError
from verdictmri.fitting.options import FitOptions
from verdictmri.io.derivatives import NETWORKS, PRIORS, SCRATCH, ResultSet, describe_output, require_usable_output
from verdictmri.io.masks import find_mask
from verdictmri.io.scans import Scan
from verdictmri.io.text import require_content
from verdictmri.physics.models import SignalModel
from verdictmri.preprocess.assembly import motion_table
from verdictmri.runtime import allotted_cores, choose_device, log
from verdictmri.workflows.preparation import Inputs, check_scan, prepare_scan, scan_notices


@dataclass
class Summary:
    fitted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # name: why


def fit_dataset(inputs: Inputs, out: Path, options: FitOptions, overwrite: bool = False) -> Summary:
    require_usable_output(out, inputs.selection.root)
    if options.device != "auto":
        choose_device(options.device)
    if options.weights:
        from verdictmri.fitting.choice import with_network_of_weights

        options = with_network_of_weights(options)
    summary = Summary()

    def fail(name: str, why: object) -> None:
        log.info("%s: failed; the reason follows at the end", name)
        summary.failed[name] = str(why)

    for session in inputs.sessions():
        for name, why in session.left_out.items():
            log.info("Left out %s: %s.", name, why)
        if session.problems:
            fail(session.name, InputError(*session.problems))
        elif not session.scans:
            log.info("%s: no diffusion series to fit", session.name)
        for scan in session.scans:
            try:
                (summary.fitted if fit_scan(scan, inputs, out, options, overwrite) else summary.skipped).append(
                    scan.name
                )
            except InputError as error:
                fail(scan.name, error)
            except MemoryError as error:
                fail(scan.name, f"Out of memory ({error}). Crop the images, or use a machine with more.")
    return summary


def fit_scan(scan: Scan, inputs: Inputs, out: Path, options: FitOptions, overwrite: bool) -> bool:
    """Write the scan's maps, and return False if they were there already."""
    model = check_scan(scan, inputs, options.physics)
    options.require_fit(model)
    results = ResultSet(out, scan.entities, model, options.label, options.maps(model))
    fingerprint = _fingerprint(scan, model, inputs, options)
    if not overwrite and results.folder.exists():
        with results.locked():
            if results.is_finished(fingerprint):
                log.info("%s: finished already; skipped", scan.name)
                return False
    log.info(
        "%s: fitting %s with %s (%d volumes in %d series)",
        scan.name,
        model.name,
        options.label,
        len(scan.protocol),
        len(scan.series),
    )
    threads = options.nprocs or allotted_cores()
    prepared = prepare_scan(scan, inputs, options.sigma, threads)
    for notice in scan_notices(scan, model) + prepared.notices:
        log.info("Notice: %s", notice)

    from verdictmri.api import fit_signals
    from verdictmri.fitting.choice import choose_learned, make_fitter
    from verdictmri.workflows.study import study_samples

    signals = prepared.assembled.signals
    kept, study = (
        out / (NETWORKS if options.method == "dl" else PRIORS),
        partial(study_samples, inputs, model, scan.protocol, options.sigma, threads),
    )
    learned = choose_learned(options, model, scan.protocol, study, kept)
    maps = fit_signals(
        make_fitter(options, model, signals.protocol, learned),
        signals,
        prepared.mask,
        options,
        prepared.assembled.grid.voxel_size,
    )
    total, unfitted = int(prepared.mask.sum()), int(np.isnan(maps["chi2"]).sum())
    unexplained = int(np.nansum(maps.get("unexplained", 0)))
    if unfitted == total:
        raise InputError(f"None of the {total} voxels could be fitted: each has a zero, negative or missing value.")
    sources = [series.files.image.relative_to(inputs.selection.root.resolve()).as_posix() for series in scan.series]
    sidecar: dict[str, Any] = {
        "Model": model.describe() | {"Options": options.describe(model) | {"MotionCorrection": inputs.correct_motion}},
        "Sources": [f"bids:raw:{source}" for source in sources],
        "Shells": [str(shell) for shell in signals.protocol.shells],
        "NoiseSigma": [float(f"{sigma:.5g}") for sigma in signals.sigma],
        "VoxelsInMask": total,
        "VoxelsNotFitted": unfitted,
        **({"VoxelsUnexplained": unexplained} if model.compartments else {}),
        "SoftwareVersion": verdictmri.__version__,
        "Fingerprint": fingerprint,
    }
    describe_output(out, inputs.selection.root)
    if learned:
        sidecar["NetworkSHA256" if options.method == "dl" else "PriorsSHA256"] = learned.sha256
        write_bytes(kept / learned.file_name, learned.content, out / SCRATCH)
    with results.locked() as scratch:
        # Another job may have written these files meanwhile.
        if overwrite or not results.is_finished(fingerprint):
            results.write(
                scratch, maps, prepared.mask, prepared.assembled.grid, sidecar, motion_table(scan, prepared.assembled)
            )
    log.info(
        "%s: %d voxels, of which %d could not be fitted (NaN). Maps are in %s",
        scan.name,
        total,
        unfitted,
        results.folder,
    )
    if unexplained:
        log.info(
            "%s: the maps do not explain the signal of %d voxels; see the map `unexplained`", scan.name, unexplained
        )
    return True


def _fingerprint(scan: Scan, model: SignalModel, inputs: Inputs, options: FitOptions) -> str:
    """Stands for the content of the inputs and the options that shape the maps; not for paths, times or cores."""
    files = [series.files.image for series in scan.series]
    files += [path for path in (inputs.mask and find_mask(inputs.mask, scan), options.weights, options.priors) if path]
    parts = [model.describe(), options.describe(model), options.sigma, inputs.correct_motion, scan.protocol.digest]
    return sha256(json.dumps([*parts, *map(_digest, files)]).encode()).hexdigest()


def _digest(path: Path) -> str:
    require_content(path)
    try:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
