"""Finding the network or priors for a protocol, and making them once if there are none."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol as Interface

import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.atomic import cache_folder, staging
from verdictmri.errors import InputError
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import Progress, train
from verdictmri.networks.weights import Weights
from verdictmri.runtime import log


class Storable(Interface):
    @property
    def content(self) -> bytes: ...

    @property
    def file_name(self) -> str:
        """It ends in the start of the content's checksum."""


def find_or_train(
    model: SignalModel, protocol: Protocol, recipe: Recipe, device: torch.device, study: Path | None = None
) -> Weights:
    """`study` is the folder of a study's own networks. It is searched first, so that a study keeps to one network."""
    cache = cache_folder()
    folders = [folder for folder in (study, cache) if folder]

    def make() -> Weights:
        if home := _home(folders):
            log.info("No network is cached for this protocol: training one, to keep in %s", home)
        else:
            log.warning("%s is not writable, so the network is not kept. Set VERDICTMRI_CACHE to keep it.", cache)
        return Weights.of(train(model, protocol, recipe, device, Progress(home) if home else None)[0])

    name = f"{recipe.architecture}_{model.name}"
    return find_or_make(folders, name, Weights.read, lambda weights: weights.serves(recipe, model, protocol), make)


def find_or_make[Stored: Storable](
    folders: list[Path],
    name: str,
    read: Callable[[Path], Stored],
    serves: Callable[[Stored], bool],
    make: Callable[[], Stored],
) -> Stored:
    """Look through the files that start with `name`. What is made goes into the last folder that can be written."""

    def find() -> Stored | None:
        for folder in filter(lambda folder: os.access(folder, os.R_OK | os.X_OK), folders):
            # Oldest first, so that a later one for a near protocol never takes over.
            for path in sorted(folder.glob(f"{name}_*"), key=lambda path: (path.lstat().st_mtime_ns, path.name)):
                try:
                    if (stored := read(path)).file_name != path.name:
                        raise InputError(f"{path}: its content does not match the checksum in its name.")
                except InputError as error:
                    log.warning("Passing over a stored file. %s", error)
                    continue
                if serves(stored):
                    return stored
        return None

    if found := find():
        return found
    if not (home := _home(folders)):
        return make()
    with staging(home, name) as scratch:
        # Another job may have made it while this one waited for the lock.
        if found := find():
            return found
        made = make()
        (scratch / made.file_name).write_bytes(made.content)
        (scratch / made.file_name).replace(home / made.file_name)
    return made


def _home(folders: list[Path]) -> Path | None:
    for folder in reversed(folders):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    return None
