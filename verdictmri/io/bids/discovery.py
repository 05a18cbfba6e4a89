"""Finding a participant's diffusion series. Each file in `dwi` is used, left out with a reason, or refused."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verdictmri.errors import InputError, Problems, listing
from verdictmri.io.bids.names import LABEL, applies_to, entities_of, same_label, suffix_and_extension
from verdictmri.runtime import log
from verdictmri.text import natural_order, read_json

LOOSE_LABEL = "01"
_IMAGES, _COMPANIONS = (".nii", ".nii.gz"), (".json", ".bval", ".bvec")
# Suffixes of images that may have gradient files and yet are no diffusion series.
_OTHER_IMAGES = ("adc", "expadc", "trace", "fa", "colfa", "s0map", "sbref", "epi", "dwiref", "dwimap", "mask", "dseg")
# Filter files name entities as pybids does.
_LONG_NAMES = {"subject": "sub", "session": "ses", "acquisition": "acq", "reconstruction": "rec", "direction": "dir"}
_LONG_NAMES |= {name: name for name in ("run", "echo", "part", "chunk", "task", "space", "res", "desc", "proc")}
_LONG_NAMES |= {"ceagent": "ce", "suffix": "suffix", "datatype": "datatype", "extension": "extension"}


@dataclass(frozen=True)
class SeriesFiles:
    image: Path
    sidecars: list[Path]  # from the top of the dataset down
    bval: Path | None
    bvec: Path | None
    filtered_out: bool
    is_loose: bool = False  # it lies in no dataset, so its name means nothing

    @property
    def entities(self) -> dict[str, str]:
        return {"sub": LOOSE_LABEL} if self.is_loose else entities_of(self.image)


@dataclass
class SessionFiles:
    series: list[SeriesFiles] = field(default_factory=list)  # magnitude images, in natural order
    left_out: dict[str, str] = field(default_factory=dict)  # file name: why
    problems: Problems = field(default_factory=Problems)


@dataclass(frozen=True)
class Selection:
    """Which part of a dataset to use, or one image outside any. Labels are without `sub-` and `ses-`."""

    root: Path
    participants: tuple[str, ...] = ()
    sessions: tuple[str, ...] = ()
    filters: dict[str, Any] = field(default_factory=dict)

    def participant_labels(self) -> list[str]:
        if self.participants:
            return list(dict.fromkeys(self.participants))
        if not self.root.is_dir():
            return [LOOSE_LABEL]
        if not (labels := list(_labelled_folders(self.root, "sub"))):
            raise InputError(f"{self.root}: has no sub-* folder. Give the top folder of a BIDS dataset.")
        return labels

    def files_of(self, participant: str) -> dict[str | None, SessionFiles]:
        """By the label of each chosen session. No other participant's folder is opened."""
        if not self.root.is_dir():
            if participant != LOOSE_LABEL or self.sessions or self.filters:
                raise InputError(
                    f"{self.root}: is one image, and is written as sub-{LOOSE_LABEL}. Give no labels or filter."
                )
            return {None: SessionFiles([loose_series(self.root)])}
        if not (home := self.root / f"sub-{participant}").is_dir():
            present = listing(Selection(self.root).participant_labels())
            raise InputError(f"{self.root}: has no participant '{participant}'. It has {present}.")
        if (description := self.root / "dataset_description.json").exists():
            read_json(description)
        sessions: dict[str | None, SessionFiles] = {}
        for label, visit in [(None, home), *_labelled_folders(home, "ses").items()]:
            above = dict.fromkeys([self.root, home, visit])
            inherited = [path for folder in above for path in _entries(folder, "*[dD][wW][iI].*")]
            for folder in (folder for folder in _entries(visit, "[dD][wW][iI]") if folder.is_dir()):
                self._sort_folder(folder, {"sub": participant} | ({"ses": label} if label else {}), inherited, sessions)
        return {label: files for label, files in sessions.items() if not self.sessions or label in self.sessions}

    def _sort_folder(
        self, folder: Path, owner: dict[str, str], inherited: list[Path], sessions: dict[str | None, SessionFiles]
    ) -> None:
        entries = _entries(folder, "*")
        companions = [path for path in inherited + entries if _is(path, _COMPANIONS)]
        for path in entries:
            session = sessions.setdefault(owner.get("ses") or entities_of(path).get("ses"), SessionFiles())
            filtered_out = not self._chooses(path, owner)
            try:
                if reason := _reason_to_leave_out(path, entries, owner):
                    session.left_out[path.name] = reason
                elif _is(path, _IMAGES):
                    session.series.append(_with_companions(path, companions, filtered_out))
            except InputError as error:
                if filtered_out:
                    session.left_out[path.name] = "not chosen by the filter"
                else:
                    session.problems.extend(error.problems)

    def _chooses(self, path: Path, owner: dict[str, str]) -> bool:
        found = owner | entities_of(path) | {"suffix": "dwi", "datatype": "dwi"}
        extension = suffix_and_extension(path)[1]
        for name, wanted in self.filters.items():
            key, choices = _LONG_NAMES[name], wanted if isinstance(wanted, list) else [wanted]
            if key == "extension":
                matches = extension not in _IMAGES or any(
                    f".{str(one).lstrip('.')}" in (extension, ".*") for one in choices
                )
            else:
                labels = [None if one is None else str(one) for one in choices]
                matches = ("*" in labels and key in found) or any(
                    same_label(key, one, found.get(key)) for one in labels
                )
            if not matches:
                return False
        return True


def resolved(root: Path) -> Path:
    """An image may be a link into a store, as in DataLad, but its gradient files lie beside the link."""
    return root.resolve() if root.is_dir() else root.parent.resolve() / root.name


def loose_series(image: Path) -> SeriesFiles:
    """An image with the files of the same name beside it."""
    stem, found = re.subn(r"(?i)\.nii(\.gz)?$", "", image.name)
    if not found:
        raise InputError(f"{image}: is no NIfTI image (.nii or .nii.gz). For DICOM, use `verdictmri import`.")
    beside = [path for path in _entries(image.parent, "*") if path.stem == stem]
    sidecars, bvals, bvecs = (
        [path for path in beside if path.suffix.lower() in (ending, f"{ending}s")] for ending in _COMPANIONS
    )
    if twins := next((paths for paths in (sidecars, bvals, bvecs) if len(paths) > 1), None):
        raise InputError(f"{twins[0]}: and {twins[1].name} both describe {image.name}. Remove one.")
    return SeriesFiles(image, sidecars, next(iter(bvals), None), next(iter(bvecs), None), False, is_loose=True)


def read_filters(path: Path) -> dict[str, Any]:
    """The `dwi` entry of a BIDS filter file. A file of entities alone is taken to be that entry."""
    content = read_json(path)
    filters = content.get("dwi", content)
    values = filters.values() if isinstance(filters, dict) else [filters, {}]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not all(item is None or isinstance(item, str | int) for item in items):
        raise InputError(f'{path}: has no filter for diffusion series. Write it as {{"dwi": {{"acquisition": "a"}}}}.')
    if unknown := [key for key in filters if key not in _LONG_NAMES]:
        raise InputError(f"{path}: names {listing(unknown)}. Use the long names: {', '.join(_LONG_NAMES)}.")
    return filters


def _entries(folder: Path, pattern: str) -> list[Path]:
    """In natural order, and without hidden files."""
    try:
        found = [path for path in folder.iterdir() if path.match(pattern) and not path.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}.") from error
    return sorted(found, key=lambda path: natural_order(path.name.lower()))


def _labelled_folders(parent: Path, key: str) -> dict[str, Path]:
    folders = {}
    for path in (path for path in _entries(parent, f"{key}-*") if path.is_dir()):
        if re.fullmatch(f"{key}-{LABEL}", path.name):
            folders[path.name.removeprefix(f"{key}-")] = path
        else:
            log.info("Left out %s: a label has only letters and digits.", path)
    return folders


def _is(path: Path, extensions: tuple[str, ...]) -> bool:
    suffix, extension = suffix_and_extension(path)
    return suffix == "dwi" and extension in extensions


def _reason_to_leave_out(path: Path, entries: list[Path], owner: dict[str, str]) -> str | None:
    """None for a series and for any file that goes with an image. Refuses what may be a series gone astray."""
    entities, (suffix, extension) = entities_of(path), suffix_and_extension(path)
    if path.is_dir():
        return "a folder within dwi"
    if _is(path, _IMAGES):
        _require_owner(path, owner)
        return None if entities.get("part", "mag") == "mag" else "not a magnitude image"
    if _is(path, _COMPANIONS):
        if not any(_is(image, _IMAGES) and applies_to(entities, entities_of(image)) for image in entries):
            raise InputError(f"{path}: has no image. Put its .nii or .nii.gz file back, or remove this one.")
        return None

    def has_twin(*extensions: str) -> bool:
        stem = path.name.lower().removesuffix(extension)
        return any(other.name.lower() == stem + ending for other in entries for ending in extensions)

    if extension in _COMPANIONS and (suffix in _OTHER_IMAGES or has_twin(*_IMAGES)):
        return None
    has_gradients = has_twin(".bval", ".bvals", ".bvec", ".bvecs")
    looks_like_a_series = "dwi" in path.name.lower() and re.search(r"(?i)\.(nii|mif|nrrd|mgz|img)\b", path.name)
    if (
        suffix not in _OTHER_IMAGES
        and (has_gradients or looks_like_a_series)
        and not (suffix == "dwi" and has_twin(*_IMAGES))
    ):
        raise InputError(
            f"{path}: may be part of a diffusion series, but its name does not end in _dwi.nii[.gz], _dwi.bval or "
            "_dwi.bvec. Rename it, or move it out of the folder."
        )
    return "not a diffusion series"


def _require_owner(image: Path, owner: dict[str, str]) -> None:
    entities = entities_of(image)
    if not re.fullmatch(r"([a-z]+-[^_\s]+_)+(?i:dwi)\..*", image.name):
        raise InputError(f"{image}: is not a BIDS name. Name it as sub-{owner['sub']}_acq-LABEL_dwi.nii.gz.")
    for key, label in owner.items():
        # Only the participant must be named; the folder is enough to tell the session.
        if entities.get(key, label if key == "ses" else None) != label:
            raise InputError(f"{image}: lies in the folder of {key}-{label}, but is not named so. Move or rename it.")


def _with_companions(image: Path, companions: list[Path], filtered_out: bool) -> SeriesFiles:
    applying = [path for path in companions if applies_to(entities_of(path), entities_of(image))]
    applying.sort(key=lambda path: (len(path.parts), len(entities_of(path))))
    nearest: dict[str, Path] = {}
    for path in applying:
        extension = suffix_and_extension(path)[1]
        rival = nearest.get(extension)
        if rival and rival.parent == path.parent and entities_of(rival).keys() == entities_of(path).keys():
            raise InputError(f"{path}: and {rival.name} both describe {image.name}. Remove one.")
        nearest[extension] = path
    sidecars = [path for path in applying if _is(path, (".json",))]
    return SeriesFiles(image, sidecars, nearest.get(".bval"), nearest.get(".bvec"), filtered_out)
