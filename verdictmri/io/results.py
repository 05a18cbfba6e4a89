"""Reading an output folder back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.errors import InputError, blaming, listing
from verdictmri.io.bids.names import entities_of, name_of
from verdictmri.io.checksums import file_checksum
from verdictmri.io.nifti import Grid, ImageFile
from verdictmri.models import builtin
from verdictmri.models.choice import described_model
from verdictmri.models.parameters import OTHER_MAPS, Quantity
from verdictmri.models.signal_model import SignalModel, label_of
from verdictmri.runtime import log
from verdictmri.text import natural_order, read_json

SOURCE_PREFIX = "bids:raw:"


def sidecar_path(image: Path) -> Path:
    return image.with_name(image.name.removesuffix(".nii.gz") + ".json")


@dataclass(frozen=True, eq=False)
class Result:
    """The maps of one scan, signal model and fitter."""

    scan: dict[str, str]  # its entities
    model: str
    desc: str
    maps: dict[str, Path]  # by the label in their names
    mask_path: Path

    @property
    def name(self) -> str:
        return name_of(self.scan)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.model}, {self.desc})"

    @property
    def report_name(self) -> str:
        return self.mask_path.name.replace("_mask.nii.gz", ".html")

    @property
    def visit(self) -> str:
        """The start of the name: the participant and any session."""
        return name_of({key: self.scan[key] for key in ("sub", "ses") if key in self.scan})

    @cached_property
    def sidecar(self) -> dict[str, Any]:
        """The mask's, which is written last; else that of the first map."""
        paths = [sidecar_path(image) for image in (self.mask_path, *self.maps.values())]
        return read_json(next((path for path in paths if path.exists()), paths[0]))

    @property
    def sources(self) -> list[str]:
        """The series that were fitted, by their paths within the dataset."""
        return [str(source).removeprefix(SOURCE_PREFIX) for source in self.sidecar.get("Sources", [])]

    @cached_property
    def signal_model(self) -> SignalModel:
        """From the sidecar or, if that names none, from the files' names."""
        description = self.sidecar.get("Model", {})
        with blaming(sidecar_path(self.mask_path)):
            if "Name" not in description and (names := [n for n in builtin.NAMES if label_of(n) == self.model]):
                return builtin.load(names[0])
            return described_model(description)

    @cached_property
    def _names(self) -> dict[str, str]:
        """Of all the maps that the model can have, by their labels, in the order of tables."""
        model = self.signal_model
        return {label_of(name): name for name in (*model.bounds, *OTHER_MAPS, *sorted(model.deviations))}

    def quantity(self, label: str) -> Quantity:
        return self.signal_model.quantity(self._names[label])

    def is_determined(self, label: str) -> bool:
        """False for a map of a parameter that the scan left open, and for its SD."""
        return not self.sidecar.get("NotDetermined", {}).keys() & {
            self._names[label],
            self._names[label].removesuffix("sd"),
        }

    def describes_tissue(self, label: str) -> bool:
        return self._names[label] in (*self.signal_model.free, "cellularity")

    @cached_property
    def grid(self) -> Grid:
        return ImageFile.open(next(iter(self.maps.values()))).grid

    def read(self, param: str) -> np.ndarray:
        return self._on_grid(self.maps[param])

    def mask(self) -> np.ndarray:
        return self._on_grid(self.mask_path) > 0

    def _on_grid(self, path: Path) -> np.ndarray:
        if not (image := ImageFile.open(path)).grid.matches(self.grid):
            raise InputError(f"{path}: is not on the grid of the other maps. Fit the scan again with --overwrite.")
        return image.read()[..., 0]

    def require_whole(self) -> list[str]:
        """Refuses a result that lacks a map. Drops those that are not its own, sorts the rest, and returns notices."""
        notices = []
        for param, path in list(self.maps.items()):
            own = read_json(sidecar_path(path))
            if own.get("Fingerprint") != self.sidecar.get("Fingerprint"):
                notices.append(f"{path.name} is left out: it remains from an earlier fit.")
                del self.maps[param]
            elif param not in self._names:
                notices.append(f"{path.name} is left out: {self.signal_model.name} has no such map.")
                del self.maps[param]
            elif "SHA256" in own and own["SHA256"] != file_checksum(path):
                notices.append(f"{path.name} was changed after the fit.")
        if (
            missing := [param for param in self.sidecar.get("Maps", []) if label_of(param) not in self.maps]
        ) or not self.maps:
            raise InputError(f"{self.mask_path.parent}: {self.title} lacks the maps {listing(missing)}. Fit it again.")
        for label in (label for label in self._names if label in self.maps):
            self.maps[label] = self.maps.pop(label)
        return notices


def results_in(images: Iterable[Path]) -> list[Result]:
    """Those that these maps and masks belong to."""
    found: dict[tuple[Path, tuple[tuple[str, str], ...]], dict[str, Path]] = defaultdict(dict)
    for path in sorted(images, key=lambda path: natural_order(path.name)):
        entities = entities_of(path)
        if param := entities.pop("param", None):
            found[path.parent, tuple(entities.items())][param] = path
        elif path.name.endswith("_mask.nii.gz"):
            found[path.parent, tuple(entities.items())] |= {}
    results = []
    for (folder, key), maps in found.items():
        scan = dict(key)
        mask = folder / f"{name_of(scan)}_mask.nii.gz"
        results.append(Result(scan, scan.pop("model"), scan.pop("desc"), maps, mask))
    return results


RESULT_IMAGES = "sub-*_model-*_desc-*.nii.gz"


def find_results(out: Path, participants: tuple[str, ...], sessions: tuple[str, ...]) -> list[Result]:
    results = []
    for result in results_in([*out.glob(f"sub-*/dwi/{RESULT_IMAGES}"), *out.glob(f"sub-*/ses-*/dwi/{RESULT_IMAGES}")]):
        folder = result.mask_path.parent.relative_to(out)
        if "_".join(folder.parts[:-1]) != result.visit:
            log.info("Left out %s in %s: the folder is not named after it.", result.title, folder)
        elif result.scan["sub"] in (participants or [result.scan["sub"]]):
            results += [result] if not sessions or result.scan.get("ses") in sessions else []
    missing = [f"sub-{label}" for label in participants if all(result.scan["sub"] != label for result in results)]
    if missing or not results:
        chosen = f" of {listing(missing)}" * bool(missing) + f" in session {listing(sessions)}" * bool(sessions)
        raise InputError(f"{out}: has no maps{chosen}. Give the output folder of a fit.")
    return results
