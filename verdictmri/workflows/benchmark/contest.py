"""Simulated test sets, and each network or classical fitter run on them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from verdictmri.acquisition.protocol import Protocol
from verdictmri.devices import reproducible
from verdictmri.fitting.base import CompartmentFitter
from verdictmri.fitting.choice import choose_learned
from verdictmri.fitting.options import CLASSICAL_FITTERS, FitOptions
from verdictmri.models.equation import Values
from verdictmri.models.noise import NoiseLevels
from verdictmri.models.normalisation import Normaliser, Voxels
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.checkpoints import Round
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.self_supervision import Sample
from verdictmri.networks.training import Progress, train, train_on_paper_data
from verdictmri.networks.weights import Weights
from verdictmri.pipeline import Pipeline
from verdictmri.runtime import progress
from verdictmri.simulation.paper_targets import PaperTargets
from verdictmri.simulation.priors import sample_parameters
from verdictmri.simulation.training_signals import paper_signals, voxels_at_snr
from verdictmri.stats.comparison import Entry

TREND_SNRS = (10.0, 20.0, 50.0, 100.0)


@dataclass(frozen=True)
class TestSet:
    voxels: Voxels
    every_volume: Tensor | None = None  # what networks see of the paper's data


class Contest:
    """The same tissue at several SNRs."""

    def __init__(
        self,
        model: SignalModel,
        protocol: Protocol,
        paper_data: bool,
        snr: float,
        voxels: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.protocol, self.snr, self.device = model, protocol, snr, device
        self.paper = PaperTargets(model) if paper_data else None
        # A stream of its own, so that no test voxel is a training voxel.
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, 2**31]).generate_state(1)[0]))
        if self.paper:
            values = self.paper.values(self.paper.sample(voxels, generator))
        else:
            values = sample_parameters(model, voxels, generator)
        self.truth = self._arrays(values)
        self._sets = {level: self._simulate(values, level, generator) for level in sorted({snr, *TREND_SNRS})}

    def _simulate(self, values: Values, snr: float, generator: torch.Generator) -> TestSet:
        if not self.paper:
            return TestSet(voxels_at_snr(self.model, self.protocol, values, generator, snr))
        signals = paper_signals(self.model, self.protocol, values, snr, generator)
        with_exact_b0s = torch.where(torch.from_numpy(self.protocol.is_b0 & (not self.model.fits_s0)), 1, signals)
        sigma = NoiseLevels(signals.new_full((1, len(self.protocol)), 1 / snr))
        return TestSet(Normaliser(self.model, self.protocol, signals)(with_exact_b0s, sigma), signals)

    def _arrays(self, values: Values) -> dict[str, np.ndarray]:
        if self.paper and self.paper.names[0] not in values:
            values = values | dict(zip(self.paper.names, self.paper.targets(values).T, strict=True))
        return {name: value.cpu().numpy() for name, value in values.items()}

    def network(self, recipe: Recipe, kept: Progress) -> tuple[Entry, Weights | None]:
        """Train and run a network. Those for the paper's data have no weights that could fit a scan."""
        if not (paper := self.paper):
            network, curve = train(self.model, self.protocol, recipe, self.device, kept)
            pipeline = Pipeline(FitOptions("dl", device=str(self.device)), self.model, weights := Weights.of(network))
            return _trained(self._run_pipeline(recipe.network, pipeline), network.regressor, curve), weights
        regressor, curve = train_on_paper_data(self.model, self.protocol, recipe, self.device, self.snr, kept)

        def estimate(test: TestSet) -> Values:
            assert test.every_volume is not None
            targets = regressor(test.every_volume.to(self.device)).cpu()
            return paper.values(targets) | dict(zip(paper.names, targets.T, strict=True))

        return _trained(self._run(recipe.network, estimate), regressor, curve), None

    def classical(self, name: str) -> Entry:
        options = FitOptions(device=str(self.device), **CLASSICAL_FITTERS[name])
        sample = Sample(self._sets[self.snr].voxels, self.protocol)
        learned = choose_learned(options, self.model, self.protocol, lambda _: [sample])
        return self._run_pipeline(name, Pipeline(options, self.model, learned))

    def _run_pipeline(self, name: str, pipeline: Pipeline) -> Entry:
        """The test sets are normalised already, and their noise is known."""
        fitter = pipeline.fitter(self.protocol)
        assert isinstance(fitter, CompartmentFitter)
        return self._run(name, lambda test: fitter.estimate_all(test.voxels))

    def _run(self, name: str, estimate: Callable[[TestSet], Values]) -> Entry:
        estimates, times, count = {}, [], len(self.truth[self.model.free[0]])
        with reproducible(), torch.inference_mode(), progress(f"Testing {name}", len(self._sets)) as advance:
            for snr, test in self._sets.items():
                start = time.perf_counter()
                values = estimate(test)
                times.append(time.perf_counter() - start)
                estimates[snr] = self._arrays(values)
                advance(1)
        return Entry(name, estimates, float(np.median(times)) / count)


def _trained(entry: Entry, regressor: nn.Module, curve: list[Round]) -> Entry:
    columns = dict(zip(Round._fields, np.array(curve).T, strict=True))
    weights = sum(weight.numel() for weight in regressor.parameters())
    return Entry(entry.name, entry.estimates, entry.seconds_per_voxel, weights, curve[-1].seconds, columns)
