"""Priors for two exponentials, learned from a study: log-normal diffusivities, and a beta fast fraction."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from json import dumps, loads
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.models.choice import describe_model, described_model
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.identity import ProtocolIdentity

FORMAT_VERSION = 2
FEWEST_VOXELS = 100  # fewer say nothing of a population, so the priors stay uniform
_MAX_BYTES = 16 << 20
# Estimates on a bound would otherwise decide the fit. The least spread keeps uniform tissue from excluding any other.
_LOWEST_DIFFUSIVITY, _LEAST_LOG_SD, _LEAST_FRACTION_SD = 0.1, 0.2, 0.03


@dataclass(frozen=True)
class Priors:
    """`content` is the file: JSON with the distributions, the signal model and the protocol."""

    content: bytes

    @classmethod
    def fitted_to(
        cls, estimates: dict[str, np.ndarray], model: SignalModel, protocol: Protocol, sources: Mapping[str, str]
    ) -> "Priors":
        distributions: dict[str, Any] = {}
        fraction, *rates = _names(model)
        if len(estimates[fraction]) >= FEWEST_VOXELS:
            for name in (name for name in rates if name in estimates):
                logs = np.log(estimates[name].clip(min=_LOWEST_DIFFUSIVITY), dtype=float)
                distributions[name] = {"LogMean": logs.mean(), "LogSD": max(logs.std(), _LEAST_LOG_SD)}
            mean = float(estimates[fraction].mean().clip(0.01, 0.99))
            size = mean * (1 - mean) / max(float(estimates[fraction].std()), _LEAST_FRACTION_SD) ** 2 - 1
            # Below 1 the density is infinite at the bound, and every mode would lie there.
            distributions[fraction] = {"Alpha": max(mean * size, 1.0), "Beta": max((1 - mean) * size, 1.0)}
        description = {
            "FormatVersion": FORMAT_VERSION,
            "Voxels": len(estimates[fraction]),
            "Distributions": distributions,
        }
        description |= {
            "SignalModel": describe_model(model),
            "Protocol": ProtocolIdentity.of(protocol, model).to_json(),
        }
        return cls(dumps(description | {"Sources": sources}, indent=1).encode())

    @classmethod
    def read(cls, path: Path) -> "Priors":
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {_MAX_BYTES >> 20} MiB")
            priors = cls(path.read_bytes())
            if (version := priors._description["FormatVersion"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format version is {version}, which needs a newer verdictmri")
            ProtocolIdentity.from_json(priors._description["Protocol"])
            if not priors.model.slow_and_fast or not np.isfinite(priors.log_density_factors()).all():
                raise ValueError("its distributions are impossible")
        except (OSError, ValueError, KeyError, TypeError, ArithmeticError) as error:
            raise InputError(f"{path}: cannot be used as priors: {error}. Use a file that fit-bayes wrote.") from error
        return priors

    @property
    def _description(self) -> dict[str, Any]:
        return loads(self.content)

    @cached_property
    def model(self) -> SignalModel:
        return described_model(self._description["SignalModel"])

    @property
    def distributions(self) -> dict[str, dict[str, float]]:
        return self._description["Distributions"]

    @property
    def sources(self) -> dict[str, str]:
        """The checksum of each series that they were learned from, by its path in the dataset."""
        return self._description.get("Sources", {})

    @property
    def sha256(self) -> str:
        return sha256(self.content).hexdigest()

    @property
    def file_name(self) -> str:
        return f"bayes_{self.model.name}_{self.sha256[:16]}.json"

    def mismatches(self, model: SignalModel, protocol: Protocol) -> list[str]:
        identity = ProtocolIdentity.from_json(self._description["Protocol"])
        return identity.mismatches(self.model, model, protocol)

    def log_density_factors(self) -> np.ndarray:
        """Of ln v, ln(1 − v) and (ln v)²: a row for the fast fraction, and for each diffusivity in µm²/ms."""
        given, (fraction_name, *rate_names) = self.distributions, _names(self.model)
        factors = np.zeros((3, 3))
        if beta := given.get(fraction_name):
            factors[0] = beta["Alpha"] - 1, beta["Beta"] - 1, 0
        for number, name in enumerate(rate_names, start=1):
            if normal := given.get(name):
                precision = 1 / normal["LogSD"] ** 2
                factors[number] = normal["LogMean"] * precision - 1, 0, -precision / 2
        return factors


def _names(model: SignalModel) -> tuple[str, str, str]:
    slow, fast = model.compartments
    return fast.fraction, slow.arguments["diffusivity"], fast.arguments["diffusivity"]
