"""Adding one visit to a BIDS dataset."""

import re
import tempfile
from pathlib import Path

from verdictmri.acquisition.protocol import protocol_columns
from verdictmri.acquisition.protocol_files import table_rows
from verdictmri.atomic import SCRATCH, staging, swap_in, write_bytes
from verdictmri.errors import InputError, blaming, listing
from verdictmri.io.bids.names import name_of
from verdictmri.io.bids.participants import with_participant
from verdictmri.io.bids.supplied_timings import ProtocolFile
from verdictmri.io.derivatives import DESCRIPTION, dataset_description
from verdictmri.table_writing import tsv_bytes
from verdictmri.text import json_bytes, read_json
from verdictmri.workflows.importing.anonymous import write_anatomy, write_diffusion
from verdictmri.workflows.importing.sorting import Sorted, sort_images
from verdictmri.workflows.importing.source import read_source

REMEMBERED = Path("code/protocol.tsv")
_README = (
    b"Diffusion and T2-weighted scans that `verdictmri import` converted. Only technical fields of the scanner's\n"
    b"headers were kept. The images themselves are unchanged, so one of a head may still show the face.\n"
)


def import_visit(source: Path, bids: Path, visit: dict[str, str], protocol: str | None, overwrite: bool) -> str:
    """`visit` has the labels `sub` and perhaps `ses`. Returns what was taken and left, as text."""
    _require_usable(source, bids, visit)
    stored = str(bids / REMEMBERED) if (bids / REMEMBERED).exists() else None
    supplied = ProtocolFile.read(table) if (table := protocol or stored) else None
    with tempfile.TemporaryDirectory() as converted:
        images, unconverted = read_source(source, bids, Path(converted))
        with blaming(source):
            found = sort_images(images, supplied)
        with staging(bids / SCRATCH, "import") as scratch:
            participants = with_participant(bids / "participants.tsv", visit["sub"])
            names = _write_files(scratch, visit, found)
            is_new = _place(scratch, bids, visit, overwrite)
            _describe_dataset(bids, participants, protocol)
    lines = [f"Took {title} as {name}" for name, title in names.items()]
    lines += [f"Left {title}: {why}" for title, why in (found.left | unconverted).items()]
    lines += [f"Notice: {notice}" for one in found.diffusion for notice in one.series.notices]
    if supplied:
        lines.append(f"The timings are from {table}. The next import takes them from {bids / REMEMBERED}.")
    elif not found.diffusion[0].series.protocol.has_timings:
        lines.append("VERDICT needs δ and Δ, which the files do not give. Run this again with --protocol to add them.")
    return "\n".join([*lines, f"{name_of(visit)} {'is' if is_new else 'was already'} in {bids}."])


def _require_usable(source: Path, bids: Path, visit: dict[str, str]) -> None:
    for label in visit.values():
        if not re.fullmatch("[A-Za-z0-9]{1,64}", label):
            raise InputError(f"The label {label!r} cannot be used. Give letters and digits, and no name of a patient.")
    if source.resolve().is_relative_to(bids.resolve()) and "sourcedata" not in source.resolve().parts:
        raise InputError(f"{source}: lies in the dataset, which must not name the patient. Move it out.")
    if (bids / DESCRIPTION).exists() and read_json(bids / DESCRIPTION).get("DatasetType") == "derivative":
        raise InputError(f"{bids}: holds derivatives. Give the folder of the raw dataset, or a new one.")


def _write_files(scratch: Path, visit: dict[str, str], found: Sorted) -> dict[str, str]:
    """The title of each image, by the name that it gets."""
    names = {}
    for taken in found.diffusion:
        write_diffusion(stem := scratch / f"{name_of(visit | taken.entities)}_dwi", taken)
        is_apart = taken.scan.startswith("other")
        names[stem.name + ", apart from the VERDICT series" * is_apart] = taken.source.title
    if found.anatomy:
        write_anatomy(stem := scratch / f"{name_of(visit)}_T2w", found.anatomy)
        names[stem.name] = found.anatomy.title
    return names


def _place(scratch: Path, bids: Path, visit: dict[str, str], overwrite: bool) -> bool:
    """Swap the files in, unless they are there already. The same images may gain timings without `overwrite`."""
    home = bids.joinpath(*(f"{key}-{label}" for key, label in visit.items()))
    new = {home / ("dwi" if "_dwi." in path.name else "anat") / path.name: path for path in sorted(scratch.iterdir())}
    old = [*home.glob("dwi/sub-*_dwi.*"), *home.glob(f"anat/{name_of(visit)}_T2w.*")]
    if not overwrite:
        by_content = {path.read_bytes(): path for path in new.values() if path.name.endswith(".nii.gz")}
        for image in (path for path in old if ".nii" in path.suffixes):
            if not (same := by_content.get(image.read_bytes())):
                raise InputError(
                    f"{image}: is another image than any in the source. Give --session-label to add a visit, another "
                    "--participant-label, or --overwrite to replace it."
                )
            _keep_edits(*(path.with_name(path.name.removesuffix(".nii.gz")) for path in (image, same)))
    if {*old} == {*new} and all(path.read_bytes() == staged.read_bytes() for path, staged in new.items()):
        return False
    # The images go in last, so that a killed run leaves none without its gradients.
    swap_in(scratch, sorted({*old, *new}, key=lambda path: (".nii" in path.suffixes, path)), bids)
    return True


def _keep_edits(old: Path, new: Path) -> None:
    """Of two stems. Fields that were added to the old sidecar go into the new one; other changes are not undone."""
    sidecar = new.with_suffix(".json")
    ours = read_json(sidecar)
    theirs = read_json(old.with_suffix(".json")) if old.with_suffix(".json").exists() else {}
    if "SmallDelta" in ours and "SmallDelta" not in theirs:
        theirs.pop("MultipartID", None)  # only now is it known which series belong together
    elif "MultipartID" in theirs:
        ours.pop("MultipartID", None)
    changed = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    for ending in (".bval", ".bvec"):
        if (
            old.with_suffix(ending).exists()
            and old.with_suffix(ending).read_bytes() != new.with_suffix(ending).read_bytes()
        ):
            changed.append(ending)
    if changed:
        raise InputError(
            f"{old}: was imported before, with another {listing(changed)}. Give --overwrite to replace it."
        )
    sidecar.write_bytes(json_bytes(theirs | ours))


def _describe_dataset(bids: Path, participants: bytes, protocol: str | None) -> None:
    scratch = bids / SCRATCH
    write_bytes(bids / DESCRIPTION, json_bytes(dataset_description("VERDICT study", raw=None)), scratch, replace=False)
    if not any(bids.glob("README*")):
        write_bytes(bids / "README", _README, scratch)
    write_bytes(bids / "participants.tsv", participants, scratch)
    if protocol:
        write_bytes(bids / REMEMBERED, tsv_bytes(table_rows(protocol_columns(protocol))), scratch)
