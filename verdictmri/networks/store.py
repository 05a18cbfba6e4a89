"""Finding the network for a protocol, and training it once if there is none."""

import os
import tempfile
from pathlib import Path

import torch
from platformdirs import user_cache_path

from verdictmri.atomic import staging
from verdictmri.errors import InputError
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import Progress, train
from verdictmri.networks.weights import Weights
from verdictmri.physics.models import SignalModel
from verdictmri.physics.protocol import Protocol
from verdictmri.runtime import log


def find_or_train(
    model: SignalModel, protocol: Protocol, recipe: Recipe, device: torch.device, study: Path | None = None
) -> Weights:
    """`study` is the folder of a study's own networks. It is searched first, so that a study keeps to one network."""
    cache = Path(os.environ.get("VERDICTMRI_CACHE") or user_cache_path("verdictmri", appauthor=False))
    folders = [folder for folder in (study, cache) if folder]
    if found := _find(folders, model, protocol, recipe):
        return found
    home = next(filter(_is_writable, reversed(folders)), None)
    if home is None:
        log.warning("%s is not writable, so the network is not kept. Set VERDICTMRI_CACHE to keep it.", cache)
        return Weights.of(train(model, protocol, recipe, device)[0])
    with staging(home, f"{recipe.architecture}_{model.name}") as scratch:
        # Another job may have trained it while this one waited for the lock.
        if found := _find(folders, model, protocol, recipe):
            return found
        log.info("No network is cached for this protocol: training one, to keep in %s", home)
        weights = Weights.of(train(model, protocol, recipe, device, Progress(home))[0])
        (scratch / weights.file_name).write_bytes(weights.content)
        (scratch / weights.file_name).replace(home / weights.file_name)
    return weights


def _find(folders: list[Path], model: SignalModel, protocol: Protocol, recipe: Recipe) -> Weights | None:
    for folder in folders:
        if not os.access(folder, os.R_OK | os.X_OK):
            continue
        # Oldest first, so that a later network for a near protocol never takes over.
        files = folder.glob(f"{recipe.architecture}_{model.name}_*.safetensors")
        for path in sorted(files, key=lambda path: (path.lstat().st_mtime_ns, path.name)):
            try:
                weights = Weights.read(path)
                if weights.file_name != path.name:
                    raise InputError(f"{path}: its content does not match the checksum in its name.")
            except InputError as error:
                log.warning("Passing over a stored network. %s", error)
                continue
            if weights.network.recipe == recipe and not weights.network.mismatches(model, protocol):
                return weights
    return None


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
