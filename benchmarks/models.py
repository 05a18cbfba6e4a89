"""The further models: least squares beside scipy on one core, the network's error, and what each assumption costs."""

from pathlib import Path

import numpy as np
import torch
from common import FURTHER_PROTOCOLS, describe_machine, header, phantom_voxels, rmse, row, timed

import verdictmri
from verdictmri import Protocol
from verdictmri.models.choice import ModelChoice, load_model
from verdictmri.models.noise import add_rician_noise
from verdictmri.simulation.scanner import Scanner
from verdictmri.simulation.training_signals import relaxed_signal
from verdictmri.workflows.benchmark.clinical import clinical_scan, clinical_settings

SNR, SCIPY_VOXELS, VOXELS = 40, 500, 40_000
FIXED_TISSUE = str(Path(__file__).parent.parent / "docs/examples/fixed-tissue.toml")


def speed(name, protocol):
    signals = phantom_voxels(protocol, VOXELS, SNR, signal_model=name)[0]
    options = {"signal_model": name, "nprocs": 1, "device": "cpu"}
    some = signals[:SCIPY_VOXELS]
    batched = verdictmri.fit(some, protocol, "nlls", sigma=1000 / SNR, **options)
    seconds, scipy = timed(verdictmri.fit, some, protocol, "nlls", solver="scipy", sigma=1000 / SNR, **options)
    own, network = (timed(verdictmri.fit, signals, protocol, way, repeats=3, **options)[0] for way in ("nlls", "dl"))
    agreeing = np.mean(batched["chi2"] <= 1.01 * scipy["chi2"])
    times_scipy = seconds / SCIPY_VOXELS / (own / VOXELS)
    return f"{own / VOXELS * 1e6:.1f}", f"{times_scipy:,.0f}", f"{agreeing:.1%}", f"{network / VOXELS * 1e6:.1f}"


def errors(name, protocol):
    """The mean over the free parameters of the network's RMSE over that of least squares; and the main map's RMSEs."""
    model = load_model(name)
    settings = clinical_settings(model, Scanner(), SNR, 11)
    signals, protocol, anatomy = clinical_scan(model, protocol, settings)
    labels = anatomy.labels.reshape(signals.shape[:3], order="F")
    organ = anatomy.labels[anatomy.labels > 0] <= 8
    options = {"signal_model": name, "mask": (labels > 0) & (labels <= 8), "voxel_size": settings.voxel_size}
    found = []
    for way in ({"method": "nlls"}, {}, {"voxelwise": True}):
        maps = verdictmri.fit(signals, protocol, **options, **way)
        fitted = {p: maps[p].ravel("F")[anatomy.labels > 0] for p in model.free}
        found.append(np.array([rmse(fitted[p][organ], anatomy.values[p].numpy()[organ]) for p in model.free]))
    ratios = [f"{np.mean(own / found[0]):.2f}" for own in found[1:]]
    return *ratios, f"{found[0][0]:.3f}, {found[1][0]:.3f}"


def lesion(true_model, tissue, protocol, fitted_models):
    """The medians that `fit-dl` gives of a uniform region of 4,000 voxels."""
    model = ModelChoice(load_model(true_model)).model_for(protocol)
    values = {name: torch.full((4000,), float(value)) for name, value in tissue.items()}
    clean = relaxed_signal(model, protocol, values, torch.full((4000,), 100.0))
    signals = add_rician_noise(clean, 1 / SNR, torch.Generator().manual_seed(3)).numpy().reshape(20, 20, 10, -1)
    for name in fitted_models:
        maps = verdictmri.fit(signals, protocol, signal_model=name, voxel_size=(2, 2, 2))
        row(Path(name).stem, *(f"{np.median(maps[p]):.2f}" for p in ("fic", "radius", "chi2")))


if __name__ == "__main__":
    describe_machine()
    header("Model", "Volumes", "nlls, µs", "× scipy", "Cost within 1%", "dl, µs", "Error ratio", "Voxelwise", "RMSE")
    for name, protocol in FURTHER_PROTOCOLS.items():
        row(name, len(protocol), *speed(name, protocol), *errors(name, protocol))
    header("A lesion with f_ic 0.55 and a radius of 8 µm, fitted by", "fic", "radius", "chi2")
    cells = {"fic": 0.55, "radius": 8, "fee": 0.45, "dee": 2}
    relaxing = cells | {"fee": 0.35, "fvasc": 0.1, "t2ic": 60, "t2ve": 300, "t1": 1800}
    lesion("verdict-relaxation", relaxing, Protocol.read("relaxation20"), ["verdict-prostate", "verdict-relaxation"])
    for tau in (500, 100):
        lesion("joint", cells | {"tau": tau}, Protocol.read("oscillating57"), ["impulsed", "joint"])
    lesion(FIXED_TISSUE, cells | {"dee": 0.9}, Protocol.read("prostate20"), ["verdict-prostate", FIXED_TISSUE])
