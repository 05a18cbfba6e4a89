"""The experiments of the AMICO and IVIM papers, and ours on clinical scans. Each returns the rows of a table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.atomic import SCRATCH, write_bytes
from verdictmri.devices import choose_device
from verdictmri.errors import InputError
from verdictmri.fitting.choice import Learned, choose_learned
from verdictmri.fitting.options import CLASSICAL_FITTERS, FitOptions
from verdictmri.models import builtin
from verdictmri.models.equation import within_bounds
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.recipe import SCAN_TRAINED, Recipe
from verdictmri.networks.self_supervision import Sample, train_on_study
from verdictmri.networks.store import find_or_train
from verdictmri.networks.training import train
from verdictmri.networks.weights import Weights
from verdictmri.pipeline import Pipeline, sample_voxels
from verdictmri.preprocess.noise.scan_noise import GivenNoise
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import log
from verdictmri.simulation.phantom import FULL_SIGNAL, Phantom, scan_anatomy
from verdictmri.simulation.training_signals import paper_signals
from verdictmri.stats.comparison import Arrays, Rows
from verdictmri.stats.repeatability import within_subject_cv
from verdictmri.table_writing import tsv_bytes
from verdictmri.workflows.benchmark.clinical import (
    EFFECTS,
    clinical_scan,
    clinical_settings,
    organ_regions,
    regional_scores,
)

_CLINICAL_SEED = 2027  # used for no tuning


@dataclass(frozen=True)
class Experiment:
    model: SignalModel
    protocol: Protocol
    recipes: list[Recipe]
    fitters: list[str]
    snr: float
    voxels: int
    repeats: int
    device: str

    def scan(self, seed: int) -> tuple[Signals, Arrays, dict[str, np.ndarray]]:
        """The same points of the phantom each time, their true values, and which belong to each larger tissue."""
        phantom, random = Phantom(self.model, np.full(3, 128.0), 0), np.random.default_rng(0)
        points = random.uniform(-64, 64, (4 * self.voxels + 100, 3))
        anatomy = phantom.at(points[phantom.at(points).labels > 0][: self.voxels])
        volumes, generator = np.arange(len(self.protocol)), torch.Generator().manual_seed(seed)
        data = scan_anatomy(self.model, anatomy, self.protocol, volumes, FULL_SIGNAL / self.snr, generator)
        tissues = {tissue.name: anatomy.labels == label for label, tissue in enumerate(phantom.tissues, start=1)}
        truth = {name: values.numpy() for name, values in anatomy.values.items()}
        return Signals.of(data, self.protocol), truth, {k: v for k, v in tissues.items() if v.mean() > 0.01}

    def prepared(self, entrant: Recipe | str, study: Signals, cached: bool = True) -> Callable[[Signals], Arrays]:
        """A fitter, with whatever it learns taken from `study`."""
        device, everything = choose_device(self.device), np.ones(study.table.grid, bool)

        samples = partial(_study, study, everything)
        learned: Learned | None
        if isinstance(entrant, str):
            options = FitOptions(device=self.device, **CLASSICAL_FITTERS[entrant])
            learned = choose_learned(options, self.model, self.protocol, samples)
        else:
            options = FitOptions("dl", network=entrant.network, device=self.device)
            if entrant.learns_from_scans:
                learned = Weights.of(
                    train_on_study(self.model, self.protocol, entrant, device, samples(self.model), None)[0]
                )
            elif cached:
                learned = find_or_train(self.model, self.protocol, entrant, device)
            else:
                learned = Weights.of(train(self.model, self.protocol, entrant, device)[0])
        pipeline = Pipeline(options, self.model, learned)
        return lambda signals: pipeline.run(signals, np.ones(signals.table.grid, bool)).maps

    @property
    def entrants(self) -> dict[str, Recipe | str]:
        return {name: name for name in self.fitters} | {recipe.network: recipe for recipe in self.recipes}


def amico(setup: Experiment) -> Rows:
    """Errors over 30 values each of the first two fractions and the radius, with Rician noise on all volumes."""
    model, steps = setup.model, (np.arange(30) + 0.5) / 30
    assert model.cells
    grid = np.array([point for point in product(steps, repeat=3) if point[0] + point[1] < 0.99])
    first, second, size = torch.from_numpy(np.tile(grid, (setup.repeats, 1)).T)
    generator = torch.Generator().manual_seed(0)
    truth = dict(zip(model.fractions, (first, second, 1 - first - second), strict=True))
    for parameter in model.parameters:
        is_radius = parameter.name == model.cells.arguments["radius"]
        truth[parameter.name] = parameter.at(size if is_radius else torch.rand(len(size), generator=generator).double())
    truth = within_bounds(model, truth)
    scans = {
        snr: Signals.of(
            paper_signals(model, setup.protocol, truth, snr, generator).numpy(), setup.protocol, GivenNoise((1 / snr,))
        )
        for snr in (20, 50, np.inf)
    }
    rows = []
    for name, entrant in setup.entrants.items():
        fit = setup.prepared(entrant, scans[50])
        for snr, maps in zip(scans, map(fit, scans.values()), strict=True):
            errors = {f"mae_{p}": float(np.nanmean(np.abs(maps[p] - truth[p].numpy()))) for p in model.free}
            rows.append({"model": name, "snr": f"{snr:g}"} | errors)
    return rows


def consistency(setup: Experiment) -> Rows:
    """How much each tissue's mean varies when a network is trained again, on the same scan with another seed."""
    signals, _, tissues = setup.scan(0)
    rows = []
    for recipe in setup.recipes:
        recipes = [replace(recipe, seed=(recipe.seed + repeat) % 2**32) for repeat in range(setup.repeats)]
        runs = [setup.prepared(one, signals, cached=False)(signals) for one in recipes]
        for tissue, inside in tissues.items():
            means = {name: [np.nanmean(maps[name][inside]) for maps in runs] for name in setup.model.free}
            spread = {f"cv_{name}": float(np.std(found, ddof=1) / np.mean(found)) for name, found in means.items()}
            rows.append({"model": recipe.network, "tissue": tissue} | spread)
    return rows


def repeatability(setup: Experiment) -> Rows:
    """The voxelwise wCV of two scans that differ only in noise, the bias as a share of the true mean, and RMSE."""
    (scan, truth, _), (rescan, _, _) = setup.scan(0), setup.scan(1)
    rows = []
    for name, entrant in setup.entrants.items():
        first, second = map(setup.prepared(entrant, scan), (scan, rescan))
        both, row = np.isfinite(first["chi2"] + second["chi2"]), {}
        for p in setup.model.free:
            row[f"wcv_{p}"] = within_subject_cv(first[p][both], second[p][both])
            row[f"bias_{p}"] = float((first[p] + second[p])[both].mean() / 2 / truth[p][both].mean() - 1)
            row[f"rmse_{p}"] = float(np.sqrt(np.square(first[p] - truth[p])[both].mean()))
        rows.append({"model": name} | row)
    return rows


def clinical(setup: Experiment) -> Rows:
    """Each fitter's regional bias, voxel error and SD coverage, for each effect of a scanner and each SNR."""
    model, regions, rows = setup.model, organ_regions(setup.model), []
    entrants = {name: FitOptions(device=setup.device, **CLASSICAL_FITTERS[name]) for name in setup.fitters}
    for recipe in setup.recipes:
        usual = FitOptions("dl", network=recipe.network, device=setup.device, seed=recipe.seed)
        for flag in ("", "voxelwise", "spatial"):
            entrants[f"{recipe.network} {flag}".strip()] = replace(
                usual, voxelwise=flag == "voxelwise", spatial=flag == "spatial"
            )
    for effect, (scanner, snrs) in EFFECTS.items():
        if (scanner.trace and model.has_axis) or (scanner.denoised and not find_spec("dipy")):
            log.info("Left out: %s, which needs %s", effect, "a model without an axis" if scanner.trace else "dipy")
            continue
        for snr in snrs:
            settings = clinical_settings(model, scanner, snr, seed=_CLINICAL_SEED)
            data, protocol, anatomy = clinical_scan(model, setup.protocol, settings)
            mask = (signals := Signals.of(data, protocol)).foreground()
            for name, options in entrants.items():
                learned = choose_learned(options, model, protocol, partial(_study, signals, mask))
                maps = Pipeline(options, model, learned).run(signals, mask, settings.voxel_size).maps
                scores = regional_scores(model, maps, mask, anatomy, regions)
                rows.append({"model": name, "effect": effect, "snr": f"{snr:g}"} | scores)
    return rows


def _study(signals: Signals, mask: np.ndarray, model: SignalModel) -> list[Sample]:
    return [sample_voxels(model, signals, mask)]


@dataclass(frozen=True)
class Design:
    """An experiment, and what it takes unless the user says otherwise."""

    run: Callable[[Experiment], Rows]
    protocol: str
    signal_model: str
    networks: tuple[str, ...]
    repeats: int = 1


DESIGNS = {
    "clinical": Design(clinical, "prostate20", builtin.WITHOUT_AXIS, ("resnet",)),
    "amico": Design(amico, "prostate20", builtin.WITHOUT_AXIS, ("resnet",), repeats=10),
    "consistency": Design(consistency, "neck12", builtin.TWO_EXPONENTIALS, tuple(SCAN_TRAINED), repeats=20),
    "repeatability": Design(repeatability, "neck12", builtin.TWO_EXPONENTIALS, (*SCAN_TRAINED, "resnet")),
}


def run_experiment(out: Path, name: str, setup: Experiment, overwrite: bool) -> bytes:
    """Write the table and return it."""
    require_support(setup.protocol, setup.model)
    for recipe in setup.recipes:
        FitOptions("dl", network=recipe.network).require_fit(setup.model)
    if name == "amico" and (setup.model.has_axis or not setup.model.cells or len(setup.model.fractions) != 3):
        raise InputError(f"This experiment needs a sphere and two isotropic compartments, unlike {setup.model.name}.")
    if (path := out / f"{name}.tsv").exists() and not overwrite:
        raise InputError(f"{path}: exists. Give --overwrite to replace it.")
    write_bytes(path, table := tsv_bytes(DESIGNS[name].run(setup)), out / SCRATCH)
    return table
