"""The output folder: file names after the BEP016 draft, and a scan's results written as one set."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import relpath
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from verdictmri.atomic import SCRATCH, staging, swap_in, write_bytes
from verdictmri.errors import InputError
from verdictmri.io.bids.discovery import resolved
from verdictmri.io.checksums import file_checksum
from verdictmri.io.nifti import Grid, ImageFile, write_image
from verdictmri.io.results import RESULT_IMAGES, Result, results_in, sidecar_path
from verdictmri.models.signal_model import SignalModel, label_of
from verdictmri.runtime import in_threads
from verdictmri.text import json_bytes, read_json
from verdictmri.version import __version__

BIDS_VERSION = "1.11.0"
DESCRIPTION = "dataset_description.json"
NETWORKS, PRIORS = "networks", "priors"


def dataset_description(name: str, raw: str | None) -> dict[str, Any]:
    """Of a derivative of the dataset at the relative path `raw` or, without one, of a raw dataset."""
    description = {
        "Name": name,
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative" if raw else "raw",
        "GeneratedBy": [{"Name": "verdictmri", "Version": __version__}],
    }
    return description | ({"DatasetLinks": {"raw": raw}} if raw else {})


def derivative_files(name: str, raw: str) -> dict[str, bytes]:
    """What stands at the top of a derivative. The validator does not know `dwimap` and its entities yet."""
    ignored = ["*_model-*", "figures", "group", NETWORKS, PRIORS, ""]
    return {".bidsignore": "\n".join(ignored).encode(), DESCRIPTION: json_bytes(dataset_description(name, raw))}


def require_usable_output(out: Path, bids: Path) -> None:
    if out.resolve() == bids.resolve():
        raise InputError(f"{out}: is the input dataset. Give another folder, such as {out / 'derivatives/verdictmri'}.")
    if (out / DESCRIPTION).exists():
        description = read_json(out / DESCRIPTION)
        if description.get("DatasetType") != "derivative" or "verdictmri" not in str(description.get("GeneratedBy")):
            raise InputError(f"{out}: holds a dataset that is not verdictmri's output. Give a folder of its own.")


def describe_output(out: Path, bids: Path) -> None:
    """Write the dataset's description, unless there is one: users add to it."""
    try:
        raw = Path(relpath(resolved(bids), out.resolve())).as_posix()
    except ValueError:  # on Windows, no relative path leads to another drive
        raw = resolved(bids).as_uri()
    for name, content in derivative_files("verdictmri maps", raw).items():
        write_bytes(out / name, content, out / SCRATCH, replace=False)
    if (linked := raw_dataset(out)) and linked.is_file() and linked != resolved(bids):
        # The maps of another single image are being replaced.
        description = read_json(out / DESCRIPTION) | {"DatasetLinks": {"raw": raw}}
        write_bytes(out / DESCRIPTION, json_bytes(description), out / SCRATCH)


def raw_dataset(out: Path) -> Path | None:
    """The dataset or image that an output folder was made from, if it is still where it was."""
    links = read_json(out / DESCRIPTION).get("DatasetLinks") if (out / DESCRIPTION).exists() else None
    if not isinstance(links, dict) or not isinstance(link := links.get("raw"), str):
        return None
    from urllib.request import url2pathname  # late, since it brings in all of HTTP

    raw = Path(url2pathname(urlsplit(link).path)) if link.startswith("file:") else out.resolve() / link
    return resolved(raw) if raw.exists() else None


@dataclass(frozen=True)
class ResultSet:
    """The files of one scan, signal model and fitter. Each sidecar carries the fingerprint of inputs and options."""

    out: Path
    entities: dict[str, str]
    model: SignalModel
    desc: str
    maps: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.out.joinpath(*(f"{k}-{self.entities[k]}" for k in ("sub", "ses") if k in self.entities), "dwi")

    def stem(self, suffix: str, param: str | None = None) -> str:
        entities = {key: value for key, value in self.entities.items() if key != "desc"}
        entities |= {"model": label_of(self.model.name)} | ({"param": label_of(param)} if param else {})
        entities["desc"] = self.entities.get("desc", "") + self.desc
        return "_".join([*(f"{key}-{value}" for key, value in entities.items()), suffix])

    def map_path(self, param: str) -> Path:
        return self.folder / f"{self.stem('dwimap', param)}.nii.gz"

    @property
    def mask_sidecar(self) -> Path:
        return self._pairs[-1][1]

    @property
    def report_path(self) -> Path:
        return self.out / f"{self.stem('').rstrip('_')}.html"

    @property
    def _pairs(self) -> list[tuple[Path, Path]]:
        """Each image and its sidecar; the mask is last."""
        stems = [*(self.stem("dwimap", name) for name in self.maps), self.stem("mask")]
        return [(self.folder / f"{stem}.nii.gz", self.folder / f"{stem}.json") for stem in stems]

    @contextmanager
    def locked(self) -> Iterator[Path]:
        with staging(self.out / SCRATCH, self.stem("maps")) as scratch:
            yield scratch

    def _neighbours(self) -> list[Result]:
        """The results of this signal model and fitter that the session has now."""
        _, _, ending = self.stem("").partition("_model-")
        found = results_in(self.folder.glob(RESULT_IMAGES))
        return [result for result in found if f"{result.model}_desc-{result.desc}_" == ending]

    def _files_named(self, stem: str) -> list[Path]:
        """Those that are there of the result whose mask has this stem, whichever maps it had."""
        start, _, end = stem.removesuffix("_mask").rpartition("_desc-")
        maps = sorted(self.folder.glob(f"{start}_param-*_desc-{end}_dwimap.*"))
        others = [self.folder / f"{start}_desc-{end}_{name}" for name in ("motion.tsv", "mask.json", "mask.nii.gz")]
        return [path for path in [self.out / f"{start}_desc-{end}.html", *maps, *others] if path.exists()]

    def finished_revision(self, fingerprints: Collection[str]) -> int | None:
        """The method's revision, if a whole result with one of these fingerprints is there. Call it under the lock.

        Refuses if a file is from other inputs or options, or is not as it was written.
        """
        remedy = "Give --overwrite to replace it, or another output folder."
        images = [path for path in self._files_named(self.stem("mask")) if path.name.endswith(".nii.gz")]
        sidecar: dict[str, Any] = {}
        for image in images:
            sidecar = read_json(sidecar_path(image)) if sidecar_path(image).exists() else {}
            if sidecar.get("Fingerprint") not in fingerprints:
                raise InputError(f"{image}: was made from other inputs or options. {remedy}")
            if "SHA256" not in sidecar:
                ImageFile.open(image).read()  # format 1 has only gzip's checksum
            elif not image.stat().st_size or file_checksum(image) != sidecar["SHA256"]:
                raise InputError(f"{image}: is damaged, or was changed after the fit. {remedy}")
        needed = [self._pairs[-1][0], *map(self.map_path, sidecar.get("Maps", []))]
        return sidecar.get("Revision", 1) if all(path in images for path in needed) else None

    def write(
        self,
        scratch: Path,
        maps: dict[str, np.ndarray],
        mask: np.ndarray,
        grid: Grid,
        shared: dict[str, Any],
        motion: bytes,
        report: bytes,
        threads: int,
        raw: Path | None,
    ) -> None:
        """Write everything to `scratch`, and only then swap it for what was there. Call it under the lock.

        If the dataset `raw` is given, a result of the same series under a name that the scan had before goes too.
        """
        shared = shared | {"Maps": list(self.maps)}
        only_once = {"SourceTexture": shared.pop("SourceTexture")}
        contents = [(maps[name], self.model.quantity(name).describe()) for name in self.maps]
        contents.append((mask.astype(np.uint8), {"Description": "Voxels given to the fit", "Type": "ROI"} | only_once))

        def write_pair(number: int) -> None:
            (image, sidecar), (data, own) = self._pairs[number], contents[number]
            write_image(scratch / image.name, data, grid)
            (scratch / sidecar.name).write_bytes(
                json_bytes(own | shared | {"SHA256": file_checksum(scratch / image.name)})
            )

        list(in_threads(write_pair, range(len(contents)), threads))
        extras = {self.folder / f"{self.stem('motion')}.tsv": motion, self.report_path: report}
        for path, content in extras.items():
            if content:
                (scratch / path.name).write_bytes(content)
        # No image is ever without its sidecar, so a killed run leaves nothing that the next one cannot place.
        new = [*extras, *(path for pair in self._pairs for path in reversed(pair))]
        old = self._files_named(self.stem("mask"))
        for result in self._neighbours():
            if raw and result.mask_path != new[-1] and _shares_a_series(result, shared, raw):
                old += self._files_named(result.mask_path.name.removesuffix(".nii.gz"))
        swap_in(scratch, [path for path in old if path not in new] + new, self.out)


def _shares_a_series(result: Result, sidecar: dict[str, Any], raw: Path) -> bool:
    """By its name or, if it was renamed, by its content."""
    ours = sidecar["SourceSHA256"]
    try:
        theirs = {source: result.sidecar.get("SourceSHA256", {}).get(source) for source in result.sources}
    except InputError:
        return False
    renamed = [checksum for source, checksum in theirs.items() if not (raw / source).exists()]
    return bool(theirs.keys() & ours.keys() or set(renamed) & set(ours.values()))
