"""Scoring maps as a study would: by the bias of each region's median, on scans with a scanner's effects."""

from collections.abc import Mapping

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.signal_model import SignalModel
from verdictmri.simulation.phantom import Anatomy, Phantom, is_for_the_brain
from verdictmri.simulation.scanner import Scanner
from verdictmri.stats.comparison import Arrays
from verdictmri.workflows.simulate import Simulation, stored_series

SMALLEST_REGION = 200  # voxels
_AVERAGES = (6, 18)
# Each effect, and its SNRs for one excitation.
EFFECTS: dict[str, tuple[Scanner, tuple[float, ...]]] = {
    "none": (Scanner(), (20, 40, 80)),
    "averages": (Scanner(_AVERAGES), (12, 20)),
    "all": (Scanner(_AVERAGES, trace=True, zero_filling=2, uneven_noise=2, zeroed_air=True), (12, 20)),
    "complex averages": (Scanner(_AVERAGES, complex_averages=True), (12, 20)),
    "zero-filling": (Scanner(zero_filling=2), (20, 40)),
    "uneven noise": (Scanner(uneven_noise=2), (20, 40)),
    "trace": (Scanner(trace=True), (20, 40)),
    "32 coils": (Scanner(coils=32), (80, 160)),
    "real values": (Scanner(real_valued=True), (20, 40)),
    "denoised": (Scanner(denoised=True), (20, 40)),
    "dropout": (Scanner(dropout=True), (20, 40)),
}


def clinical_settings(model: SignalModel, scanner: Scanner, snr: float, seed: int) -> Simulation:
    if is_for_the_brain(model):
        return Simulation(shape=(56, 60, 22), voxel_size=(2.0, 2.0, 2.5), snr=snr, seed=seed, scanner=scanner)
    return Simulation(shape=(132, 120, 12), voxel_size=(1.3, 1.3, 5), snr=snr, seed=seed, scanner=scanner, pelvis=True)


def clinical_scan(model: SignalModel, protocol: Protocol, settings: Simulation) -> tuple[np.ndarray, Protocol, Anatomy]:
    """The signals (x, y, z, volumes), their protocol as stored, and the truth."""
    examination = settings.examination(model, settings.seed)
    anatomy = examination.anatomy()
    volumes, images = zip(*stored_series(examination, protocol, anatomy), strict=True)
    parts = [settings.scanner.stored_protocol(protocol.select(own)) for own in volumes]
    return np.asfortranarray(np.concatenate(images, axis=3)), Protocol.join(parts), anatomy


def organ_regions(model: SignalModel) -> dict[str, int]:
    """The label of each tissue of the phantom's brain or gland, by name."""
    return {tissue.name: label for label, tissue in enumerate(Phantom(model, np.ones(3), 0).organ, start=1)}


def regional_scores(
    model: SignalModel, maps: Arrays, mask: np.ndarray, anatomy: Anatomy, regions: Mapping[str, int]
) -> dict[str, float]:
    """For each free parameter: the largest bias of a region's median, the tumour's, the RMSE and the SDs' coverage.

    `regions` gives the label of each by name. Voxels that were not fitted are counted, and not scored.
    """
    labels, fitted = anatomy.labels[anatomy.labels > 0], mask.ravel("F")
    scored = np.isin(labels, list(regions.values()))
    inside = {
        name: np.where(mask, maps[name], np.nan).ravel("F")[anatomy.labels > 0] for name in maps if name != "axis"
    }
    is_fitted = np.isfinite(inside["chi2"]) & scored
    large = [
        own for own in (is_fitted & (labels == label) for label in regions.values()) if own.sum() >= SMALLEST_REGION
    ]
    tumour, scores = is_fitted & (labels == regions["tumour"]), dict[str, float]()
    for name in model.free:
        found, truth = inside[name], anatomy.values[name].numpy()
        biases = [float(np.median(found[own]) - np.median(truth[own])) for own in (tumour, *large)]
        errors = (found - truth)[is_fitted]
        scores |= {f"bias_{name}": max(biases, key=abs), f"tumour_bias_{name}": biases[0]}
        scores[f"rmse_{name}"] = float(np.sqrt(np.mean(errors**2)))
        ratio = np.abs(errors) / inside.get(f"{name}sd", found * np.nan)[is_fitted].clip(min=1e-9)
        scores[f"error_over_sd_{name}"] = float(np.sqrt(np.mean(ratio**2)))
        scores[f"coverage_{name}"] = float(np.mean(np.where(np.isnan(ratio), np.nan, ratio < 1.96)))
    return scores | {
        "median_chi2": float(np.median(inside["chi2"][is_fitted])),
        "tissue_fitted": float(is_fitted.sum() / scored.sum()),
        "air_fitted": float(fitted[anatomy.labels == 0].mean()),
    }
