"""Writing a phantom as a BIDS dataset, with its true maps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.atomic import SCRATCH, staging, write_bytes
from verdictmri.errors import InputError
from verdictmri.io.bids.gradients import bvec_to_scanner, format_rows
from verdictmri.io.bids.sidecars import setting_fields
from verdictmri.io.derivatives import DESCRIPTION, ResultSet, dataset_description, derivative_files
from verdictmri.io.nifti import MAX_VALUES, Grid, write_image
from verdictmri.models.choice import ModelChoice, describe_model
from verdictmri.models.equation import derived_maps
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.preprocess.cleaning import denoise
from verdictmri.runtime import log
from verdictmri.simulation.examination import Examination
from verdictmri.simulation.phantom import Anatomy, Phantom, is_for_the_brain
from verdictmri.simulation.scanner import Scanner
from verdictmri.text import json_bytes, read_json

TRUTH = Path("derivatives/truth")


@dataclass(frozen=True)
class Simulation:
    physics: ModelChoice = field(default_factory=ModelChoice)
    shape: tuple[int, int, int] = (64, 64, 24)
    voxel_size: tuple[float, float, float] = (2.0, 2.0, 2.0)
    snr: float = 40.0
    participants: int = 1
    motion: tuple[float, float] = (0.0, 0.0)  # the largest shift in mm and turn in degrees
    seed: int = 0
    pelvis: bool = False
    scanner: Scanner = field(default_factory=Scanner)

    @property
    def grid(self) -> Grid:
        """Centred on the origin, and stored right to left as dcm2niix does."""
        affine = np.diag([*np.multiply(self.voxel_size, [-1, 1, 1]), 1.0])
        affine[:3, 3] = -affine[:3, :3] @ (np.subtract(self.shape, 1) / 2)
        return Grid(self.shape, affine)

    def examination(self, model: SignalModel, seed: int) -> Examination:
        affine = self.grid.affine
        points = np.moveaxis(np.indices(self.shape), 0, 3) @ affine[:3, :3].T + affine[:3, 3]
        phantom = Phantom(model, np.multiply(self.shape, self.voxel_size), seed, self.pelvis)
        return Examination(phantom, points, self.snr, self.scanner, self.motion)


def stored_series(
    examination: Examination, protocol: Protocol, still: Anatomy
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As `Examination.series`, after what is done to the finished images."""
    series: Iterable[tuple[np.ndarray, np.ndarray]] = examination.series(protocol, still)
    if examination.scanner.denoised:
        volumes, parts = zip(*series, strict=True)
        denoise(joined := np.concatenate(parts, axis=3), np.ones(1))
        series = zip(volumes, np.split(joined, np.cumsum([part.shape[3] for part in parts])[:-1], axis=3), strict=True)
    for own, images in series:
        if examination.scanner.zeroed_air:
            images[still.labels.reshape(images.shape[:3], order="F") == 0] = 0
        yield own, images


def simulate_dataset(out: Path, protocol: Protocol, settings: Simulation) -> SignalModel:
    """Write the dataset, or complete one that the same settings began. Any other content of `out` is refused."""
    model = settings.physics.model_for(protocol)
    require_support(settings.scanner.stored_protocol(protocol), model)
    if settings.pelvis and is_for_the_brain(model):
        raise InputError(f"The phantom of {model.name} is a brain. Give a protocol or model without an axis.")
    if np.prod(settings.shape, dtype=float) * len(protocol) > MAX_VALUES:
        raise InputError(
            f"Shape {settings.shape} × {len(protocol)} volumes is above the limit of {MAX_VALUES:,} values."
        )
    if not (settings.snr > 0 and np.isfinite([*settings.voxel_size, *settings.motion]).all()):
        raise InputError(f"The SNR must be positive, and voxel size and motion finite, unlike in {settings}.")
    description = dataset_description("verdictmri phantom", raw=None)
    record = {key: str(value) for key, value in vars(settings).items()}
    record |= {"physics": str(model.summary() | model.physics()), "protocol": protocol.digest}
    description["Simulation"] = record
    begun = (out / DESCRIPTION).exists() and read_json(out / DESCRIPTION).get("Simulation") == record
    if not begun and any(path.name != SCRATCH for path in out.glob("*")):
        raise InputError(f"{out}: is not empty, and holds no phantom with these settings. Give a new folder.")

    labels = [f"{number:02}" for number in range(1, settings.participants + 1)]
    tissues = Phantom(model, np.ones(3), 0, settings.pelvis).tissues
    tables: dict[str | Path, bytes] = {
        DESCRIPTION: json_bytes(description),
        "README": b"Diffusion scans made by `verdictmri simulate`. The true maps are in derivatives/truth.\n",
        "participants.tsv": "\n".join(["participant_id", *(f"sub-{label}" for label in labels), ""]).encode(),
        **{TRUTH / name: content for name, content in derivative_files("True maps of the phantom", "../..").items()},
        TRUTH / "dseg.tsv": "".join(
            ["index\tname\n", *(f"{i}\t{t.name}\n" for i, t in enumerate(tissues, 1))]
        ).encode(),
    }
    for path, content in tables.items():
        write_bytes(out / path, content, out / SCRATCH, replace=False)
    for number, label in enumerate(labels):
        with staging(out / SCRATCH, f"sub-{label}") as scratch:
            seed = int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])
            if not (out / f"sub-{label}").exists():
                _write_participant(scratch, label, model, protocol, settings, seed)
                for folder in (TRUTH / f"sub-{label}", Path(f"sub-{label}")):
                    if not (out / folder).exists():
                        (scratch / folder).replace(out / folder)
    log.info("A %s phantom is in %s, and its true maps in %s", model.name, out, out / TRUTH)
    return model


def _write_participant(
    root: Path, label: str, model: SignalModel, protocol: Protocol, settings: Simulation, seed: int
) -> None:
    grid, examination = settings.grid, settings.examination(model, seed)
    _write_truth(ResultSet(root / TRUTH, {"sub": label}, model, "truth"), still := examination.anatomy(), grid)
    (folder := root / f"sub-{label}" / "dwi").mkdir(parents=True)
    in_scanner = protocol.rotated(bvec_to_scanner(grid.affine))
    for number, (volumes, images) in enumerate(stored_series(examination, in_scanner, still), start=1):
        stem, stored = (
            folder / f"sub-{label}_acq-echo{number:02}_dwi",
            settings.scanner.stored_protocol(protocol.select(volumes)),
        )
        write_image(stem.with_suffix(".nii.gz"), images, grid)
        stem.with_suffix(".bval").write_text(format_rows(stored.stated_bvals))
        stem.with_suffix(".bvec").write_text(format_rows(stored.bvecs.T))
        stem.with_suffix(".json").write_bytes(json_bytes({"MultipartID": "verdict"} | setting_fields(stored)))


def _write_truth(results: ResultSet, anatomy: Anatomy, grid: Grid) -> None:
    results.folder.mkdir(parents=True)
    inside = anatomy.labels > 0
    for name, values in (anatomy.values | derived_maps(results.model, anatomy.values)).items():
        if name not in results.model.maps:
            continue
        image = np.zeros((len(inside), *values.shape[1:]), np.float32)
        image[inside] = values.numpy()
        write_image(results.map_path(name), image.reshape(grid.shape + image.shape[1:], order="F"), grid)
        sidecar = results.model.quantity(name).describe() | {"Model": describe_model(results.model)}
        (results.folder / f"{results.stem('dwimap', name)}.json").write_bytes(json_bytes(sidecar))
    for suffix, image in (("mask", inside.astype(np.uint8)), ("dseg", anatomy.labels)):
        write_image(results.folder / f"{results.stem(suffix)}.nii.gz", image.reshape(grid.shape, order="F"), grid)
