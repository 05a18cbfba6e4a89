"""Fitting one scan, from its files to its maps and report."""

import json
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from verdictmri.atomic import SCRATCH, staging, write_bytes
from verdictmri.errors import InputError
from verdictmri.fitting.options import REVISION, FitOptions
from verdictmri.io.bids.scans import Scan
from verdictmri.io.checksums import are_unchanged, file_checksum, source_checksums
from verdictmri.io.derivatives import NETWORKS, PRIORS, ResultSet, describe_output
from verdictmri.io.regions import read_regions
from verdictmri.io.results import SOURCE_PREFIX
from verdictmri.io.texture import texture
from verdictmri.models import builtin
from verdictmri.models.choice import describe_model
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.assembly import motion_table, read_volumes
from verdictmri.runtime import in_background, log
from verdictmri.text import read_json
from verdictmri.version import __version__
from verdictmri.workflows.fit.quality_checks import quality_checks, quality_verdict
from verdictmri.workflows.preparation import (
    Inputs,
    Prepared,
    check_scan,
    describe_dropouts,
    mask_file,
    prepare_scan,
    scan_notices,
)
from verdictmri.workflows.quality import best_b0_snr, low_shells, shell_table, undetermined_parameters

if TYPE_CHECKING:
    from verdictmri.pipeline import Fitted


def fit_scan(scan: Scan, inputs: Inputs, out: Path, options: FitOptions, overwrite: bool, report: bool) -> bool:
    """Write the scan's maps, and return False if they were there already."""
    model = check_scan(scan, inputs, options.physics)
    options.require_fit(model)
    root = inputs.selection.root
    results = ResultSet(
        out, scan.entities, model, options.label, (*options.maps(model), *(["predicted"] if options.predicted else []))
    )
    threads = options.threads
    fingerprint = in_background(partial(_fingerprint, scan, model, inputs, options), threads)
    regions = read_regions(inputs.rois, scan.entities, scan.series[0].image.grid) if inputs.rois else {}
    marked = sha256(json.dumps({name: places.tolist() for name, places in regions.items()}).encode()).hexdigest()
    if inputs.rois and not regions:
        log.info("Notice: %s has no region in %s.", scan.name, inputs.rois)

    def is_finished() -> bool:
        revision = results.finished_revision([fingerprint()])
        if revision not in (None, REVISION):
            log.info("%s: its maps are of an earlier revision of the method; --overwrite renews them", scan.name)
            return True
        if report and regions and revision and read_json(results.mask_sidecar).get("RegionsSHA256") != marked:
            return False  # the maps would be the same, but the page would not
        is_asked = {results.report_path: report, results.map_path("predicted"): options.predicted}
        return revision is not None and all(path.exists() for path in is_asked if is_asked[path])

    if not overwrite and results.folder.exists():
        with results.locked():
            if is_finished():
                log.info("%s: finished already; skipped", scan.name)
                return False
    size = f"{len(scan.protocol)} volumes in {len(scan.series)} series"
    log.info("%s: fitting %s with %s (%s)", scan.name, model.name, options.label, size)
    volumes = in_background(partial(read_volumes, scan, threads), threads)
    # These load torch and ITK, which take as long as reading a brain.
    from verdictmri.models.prediction import predicted_images
    from verdictmri.pipeline import Pipeline
    from verdictmri.workflows.fit.report import Review, scan_report
    from verdictmri.workflows.fit.study import study_samples

    if inputs.correct_motion and len(scan.series) > 1:
        import_module("verdictmri.preprocess.registration")
    prepared = prepare_scan(scan, inputs, threads, may_be_all_noise=model.is_log_linear, volumes=volumes())
    del volumes  # it holds any series that lay on another grid
    fingerprint()  # now, so that it is of the files that were read
    for notice in scan_notices(scan, model) + prepared.notices:
        log.info("Notice: %s", notice)

    signals, grid = prepared.assembled.signals, prepared.assembled.grid
    kept = out / (NETWORKS if options.method == "dl" else PRIORS)
    study = partial(study_samples, inputs, protocol=scan.protocol, threads=threads)
    # Jobs that start together may not share a cache, but they do share the output: the first learns for all.
    may_learn = options.method in ("dl", "bayes") and (
        options.self_supervised or not (options.weights or options.priors)
    )
    with staging(out / SCRATCH, f"learning_{options.method}_{model.name}") if may_learn else nullcontext():
        is_current = partial(are_unchanged, root=root) if overwrite else None
        pipeline = Pipeline.prepare(options, scan.protocol, study, kept, is_current)
        if learned := pipeline.learned:
            write_bytes(kept / learned.file_name, learned.content, out / SCRATCH)
    fitted = pipeline.run(signals, prepared.mask, grid.voxel_size)
    maps = fitted.maps
    sidecar = _sidecar(scan, inputs, prepared, model, options, fitted)
    tissue, judged_in = _tissue_to_judge(prepared, regions, is_mask_given=bool(inputs.mask))
    checks = quality_checks(model, maps, tissue, best_b0_snr(signals, tissue), sidecar)
    sidecar["Quality"] = quality_verdict(model, checks, sidecar["NotDetermined"]) | {"JudgedIn": judged_in}
    sidecar |= {"Fingerprint": fingerprint()} | ({"RegionsSHA256": marked} if regions else {})
    if learned:
        sidecar["NetworkSHA256" if options.method == "dl" else "PriorsSHA256"] = learned.sha256
    page = (
        scan_report(scan, prepared, model, options, maps, sidecar, Review(regions, tissue, checks)) if report else b""
    )
    if options.predicted:
        maps["predicted"] = predicted_images(model, fitted.protocol, maps, signals.table, prepared.mask)
    with results.locked() as scratch:
        # Another job may have written these files meanwhile.
        if overwrite or not is_finished():
            describe_output(out, root)
            motion = motion_table(scan, prepared.assembled).encode()
            results.write(
                scratch, maps, prepared.mask, grid, sidecar, motion, page, threads, root if overwrite else None
            )
    counts = "{VoxelsInMask} voxels, of which {VoxelsNotFitted} could not be fitted (NaN)".format(**sidecar)
    log.info("%s: %s. Maps are in %s", scan.name, counts, results.folder)
    log.info("%s: quality: %s. %s", scan.name, sidecar["Quality"]["Verdict"], " ".join(sidecar["Quality"]["Reasons"]))
    if unexplained := sidecar.get("VoxelsUnexplained"):
        log.info("%s: the model does not explain the signal of %d voxels (`unexplained`)", scan.name, unexplained)
    return True


def _tissue_to_judge(prepared: Prepared, regions: dict[str, np.ndarray], is_mask_given: bool) -> tuple[np.ndarray, str]:
    """With words for it."""
    marked = np.zeros(prepared.mask.size, bool)
    marked[np.concatenate([np.zeros(0, int), *regions.values()])] = True
    if (in_regions := marked.reshape(prepared.mask.shape, order="F") & prepared.mask).any():
        return in_regions, "the given regions"
    is_all = is_mask_given or prepared.tissue is prepared.mask
    return prepared.tissue, "the whole mask" if is_all else "the middle of the body, without fat"


def _sidecar(
    scan: Scan, inputs: Inputs, prepared: Prepared, model: SignalModel, options: FitOptions, fitted: "Fitted"
) -> dict[str, Any]:
    maps = fitted.maps
    assembled, chi2 = prepared.assembled, maps["chi2"][prepared.mask]
    if np.isnan(chi2).all():
        raise InputError(f"None of the {len(chi2)} voxels could be fitted: each has a zero, negative or missing value.")
    sources, table = source_checksums(scan, inputs.selection.root), assembled.signals.table
    shifts = [alignment.size(assembled.grid)[0] for alignment in assembled.alignments]
    return {
        "Model": describe_model(model)
        | {"Options": options.describe(model) | inputs.noise.describe() | {"MotionCorrection": inputs.correct_motion}},
        "Revision": REVISION,
        "Levelled": options.is_levelled(model),
        "Sources": [SOURCE_PREFIX + source for source in sources],
        "SourceSHA256": sources,
        "SourceTexture": texture(table.unflatten(table.data[:, 0]), assembled.grid.affine),
        "Filter": inputs.selection.filters,
        "LowShells": low_shells(fitted.protocol, as_stated=model.fits_s0),
        "Shells": shell_table(assembled.signals, prepared.tissue),
        "MaskGiven": bool(inputs.mask),
        "NoiseFloor": inputs.noise.floor,
        "NoiseGiven": bool(inputs.noise.sigma or inputs.noise.sigma_image),
        **assembled.signals.noise.describe(scan.protocol, assembled.signals.fittable(prepared.mask)),
        "NotDetermined": undetermined_parameters(model, assembled.signals, prepared.tissue),
        "Dropouts": describe_dropouts(scan, assembled.signals),
        "LargestShiftMm": round(max(shifts), 2) if shifts and np.isfinite(shifts).all() else None,
        "MedianChi2": float(f"{np.nanmedian(chi2):.3g}"),
        "VoxelsInMask": len(chi2),
        "VoxelsNotFitted": int(np.isnan(chi2).sum()),
        **({"VoxelsUnexplained": int((maps["unexplained"] == 1).sum())} if "unexplained" in maps else {}),
        "SoftwareVersion": __version__,
    }


def _fingerprint(scan: Scan, model: SignalModel, inputs: Inputs, options: FitOptions) -> str:
    """Stands for the content of the inputs and the options that shape the maps; not for paths, times or cores."""
    files = [series.files.image for series in scan.series]
    files += [
        path
        for path in (
            inputs.mask and mask_file(scan, inputs.mask),
            options.weights,
            options.priors,
            inputs.noise.sigma_image,
        )
        if path
    ]
    # A built-in model counts as in format 1, so that finished work of that format is still recognised.
    is_built_in = model.name in builtin.NAMES and options.physics.model in (None, builtin.load(model.name))
    parts = [
        model.summary() if is_built_in else model.summary() | model.physics(),
        options.describe(model),
        inputs.noise.sigma,
        inputs.correct_motion,
        scan.protocol.digest,
    ]
    if inputs.noise.describe() or np.isfinite(scan.protocol.averages).any():
        parts += [inputs.noise.describe(), inputs.noise.floor, scan.protocol.averages.tolist()]
    if model.has_t1:
        parts.append(scan.protocol.tr_ms.tolist())
    return sha256(json.dumps([*parts, *map(file_checksum, files)]).encode()).hexdigest()
