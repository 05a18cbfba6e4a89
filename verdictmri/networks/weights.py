"""The weights file: safetensors, with the protocol and signal model inside. Nothing is unpickled."""

import json
import re
from dataclasses import asdict, dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.models.choice import describe_model, described_model
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.architectures.base import complete_settings, without_weights
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.network import Network
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.regressor import Regressor

# Format 1 had no checksum, and named a built-in signal model without defining it. Formats 1 and 2 knew no noise floor.
# Format 4 adds waveforms, TR, T1 and exchange.
FORMAT_VERSION = 4
MAX_BYTES = 256 << 20
_KEY = "verdictmri"  # one key, because safetensors writes several in no fixed order


@dataclass(frozen=True)
class Weights:
    """A network and the exact bytes of its file."""

    network: Network
    content: bytes

    @classmethod
    def of(cls, network: Network) -> "Weights":
        description = {
            "FormatVersion": FORMAT_VERSION,
            "SignalModel": describe_model(network.model),
            "Recipe": asdict(network.recipe),
            "Settings": network.regressor.settings,
            "Protocol": network.identity.to_json(),
            "Sources": network.sources,
            "KnowsFloor": network.knows_floor,
        }
        description["Checksum"] = _checksum(description, network.state_dict())
        return cls(network, safetensors.torch.save(network.state_dict(), {_KEY: json.dumps(description)}))

    @classmethod
    def read(cls, path: Path) -> "Weights":
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError("it holds no protocol")
            content = path.read_bytes()
            # Format 1 has no checksum inside, but the store puts one in the name.
            named = re.search("_([0-9a-f]{16})$", path.stem)
            if named and not sha256(content).hexdigest().startswith(named[1]):
                raise ValueError("it is damaged, since its content does not match the checksum in its name")
            return cls(_parsed(metadata[_KEY], content), content)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path}: cannot be used as weights: {error}. Use a file from `verdictmri train`."
            ) from error

    def mismatches(self, model: SignalModel, protocol: Protocol) -> list[str]:
        return self.network.identity.mismatches(self.network.model, model, protocol)

    def serves(self, recipe: Recipe, model: SignalModel, protocol: Protocol) -> bool:
        is_current = self.network.knows_floor or recipe.learns_from_scans or bool(recipe.start)
        return is_current and self.network.recipe == recipe and not self.mismatches(model, protocol)

    @property
    def sources(self) -> dict[str, str]:
        return self.network.sources

    @property
    def sha256(self) -> str:
        return sha256(self.content).hexdigest()

    @property
    def file_name(self) -> str:
        return f"{self.network.recipe.architecture}_{self.network.model.name}_{self.sha256[:16]}.safetensors"


def _checksum(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> str:
    digest = sha256(json.dumps({key: value for key, value in description.items() if key != "Checksum"}).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


@lru_cache(maxsize=4)
def _parsed(description: str, content: bytes) -> Network:
    """Each scan of a study reads the same file. Whoever changes a network copies it first."""
    return _network(json.loads(description), safetensors.torch.load(content))


def _network(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Network:
    if description["FormatVersion"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format version is {description['FormatVersion']}, which needs a newer verdictmri")
    has_checksum = description["FormatVersion"] > 1 or "Checksum" in description
    if has_checksum and description.get("Checksum") != _checksum(description, tensors):
        raise ValueError("it is damaged, since its content does not match its checksum")
    model = described_model(description["SignalModel"])
    if not model.summary().items() <= description["SignalModel"].items():
        raise ValueError(f"its signal model is not {model.name} as this release knows it")
    if not all(t.isfinite().all() for t in tensors.values()):
        raise ValueError("it is damaged")
    identity, recipe = ProtocolIdentity.from_json(description["Protocol"]), Recipe(**description["Recipe"])
    settings = complete_settings(recipe.architecture, description["Settings"])
    features, inputs = tensors["regressor.whitening"].shape
    with without_weights():
        regressor = Regressor(recipe.architecture, settings, features, inputs, len(tensors["regressor.target_mean"]))
        network = Network(
            model, identity, recipe, regressor, description.get("Sources"), description.get("KnowsFloor", False)
        )
    network.load_state_dict(tensors, assign=True)
    return network.float().eval().requires_grad_(False)
