"""What each shell of a protocol adds to the precision of some tissues' parameters, and which shells to keep."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from math import comb

import numpy as np

from verdictmri.acquisition.echoes import find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.stats.precision import Sensitivity, information_of

_MOST_SUBSETS = 3000  # that are all tried
Subset = tuple[int, ...]  # places in `Protocol.shells`


class Design:
    def __init__(
        self, model: SignalModel, protocol: Protocol, tissues: Mapping[str, Mapping[str, float]], snr: float
    ) -> None:
        """A tissue has the model's scalars, and `t2` in ms. `snr` is that of one excitation's b0 at the shortest TE."""
        self.model, self.protocol, self.tissues = model, protocol, tissues
        self.everything = tuple(range(len(protocol.shells)))
        self._echoes = find_echoes(protocol)
        self._sensitivities = [Sensitivity(model, protocol, tissue) for tissue in tissues.values()]
        delay = np.nan_to_num(protocol.te_ms - np.fmin.reduce(protocol.te_ms))
        floor = np.full(len(protocol), 1 / snr)
        self._scores = []
        for tissue, sensitivity in zip(tissues.values(), self._sensitivities, strict=True):
            s0 = sensitivity.relaxed_s0(delay, tissue["t2"])
            self._scores.append(sensitivity.scores(s0, floor / np.sqrt(np.nan_to_num(protocol.averages, nan=1)), floor))

    def volumes(self, shells: Iterable[int]) -> np.ndarray:
        """Those of these shells, with the b0s of their echo times."""
        weighted = np.concatenate([np.zeros(0, int), *(self.protocol.shells[shell].volumes for shell in shells)])
        b0s = [echo.b0s for echo in self._echoes if np.isin(echo.volumes, weighted).any()]
        return np.unique(np.concatenate([weighted, *b0s]))

    def deviations(self, shells: Iterable[int]) -> np.ndarray:
        """The SD in one voxel with only these shells, (tissues, free parameters)."""
        volumes = self.volumes(shells)
        pairs = zip(self._sensitivities, self._scores, strict=True)
        return np.array([sensitivity.deviations(information_of(scores[:, volumes])) for sensitivity, scores in pairs])

    def losses(self) -> np.ndarray:
        """Each SD without each shell over that with it, in the tissue where it grows most: (shells, parameters)."""
        without = [self.deviations(set(self.everything) - {shell}) for shell in self.everything]
        return (np.array(without) / self.deviations(self.everything)).max(axis=1)

    def spread(self, shells: Iterable[int]) -> float:
        """What is minimised: the root mean square of the SDs, each over its parameter's range."""
        return float(np.sqrt(np.square(self.deviations(shells) / self._sensitivities[0].ranges).mean()))

    def best(self, count: int) -> Subset:
        """Of the sets of so many shells that can be fitted."""
        if not 1 <= count <= len(self.everything):
            raise InputError(f"{count} shells cannot be kept: the protocol has {len(self.everything)}.")
        is_small = comb(len(self.everything), count) <= _MOST_SUBSETS
        candidates = list(combinations(self.everything, count)) if is_small else self._around_an_optimum(count)
        refusals = []
        for subset in sorted(candidates, key=self.spread):
            try:
                require_support(self.protocol.select(self.volumes(subset)), self.model)
            except InputError as error:
                refusals.append(error)
            else:
                return subset
        raise InputError(f"No {count} of the shells can be fitted. Keep more. Of the best: {refusals[0]}")

    def _around_an_optimum(self, count: int) -> list[Subset]:
        """Drop the least useful shell in turn, then swap one for another while that helps. All swaps are returned."""
        kept = self.everything
        while len(kept) > count:
            kept = min(combinations(kept, len(kept) - 1), key=self.spread)
        while True:
            spare = [shell for shell in self.everything if shell not in kept]
            swaps = [kept, *(tuple(sorted([*rest, new])) for rest in combinations(kept, count - 1) for new in spare)]
            if (better := min(swaps, key=self.spread)) == kept:
                return swaps
            kept = better
