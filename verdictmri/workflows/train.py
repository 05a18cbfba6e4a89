"""Training a network into a file."""

from pathlib import Path

from verdictmri.atomic import replace_bytes
from verdictmri.errors import InputError
from verdictmri.networks.identity import ProtocolIdentity
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import Progress, train
from verdictmri.networks.weights import Weights
from verdictmri.physics.models import SignalModel, choose_model
from verdictmri.physics.protocol import Protocol
from verdictmri.physics.requirements import require_support
from verdictmri.runtime import choose_device, log
from verdictmri.workflows.preparation import Inputs, check_scan


def dataset_protocol(inputs: Inputs, signal_model: str | None) -> Protocol:
    """The one protocol of the chosen scans."""
    first: tuple[str, SignalModel, Protocol] | None = None
    for session in inputs.sessions():
        session.problems.refuse_if_any()
        for scan in session.scans:
            model = check_scan(scan, inputs, signal_model)
            name, first_model, protocol = first = first or (scan.name, model, scan.protocol)
            ours, theirs = (ProtocolIdentity.of(p, first_model) for p in (protocol, scan.protocol))
            if found := ours.differences(theirs):
                raise InputError(
                    f"A network for {name} would not serve {scan.name}: {found[0]}. Choose scans of one protocol "
                    "with --participant-label, --session-label or --bids-filter-file."
                )
    if first is None:
        raise InputError(f"{inputs.selection.root}: has no scan to take the protocol from.")
    return first[2]


def train_to_file(
    path: Path, protocol: Protocol, signal_model: str | None, recipe: Recipe, device: str, overwrite: bool
) -> None:
    protocol = protocol.select(~protocol.is_derived_trace)
    model = choose_model(signal_model, protocol)
    require_support(protocol, model)
    if path.exists() and not overwrite:
        raise InputError(f"{path}: exists. Give --overwrite to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    progress = Progress(path.parent, path.with_name(f"{path.stem}_curve.tsv"))
    weights = Weights.of(train(model, protocol, recipe, choose_device(device), progress)[0])
    replace_bytes(path, weights.content)
    log.info("Wrote a %s for %s to %s (SHA-256 %s)", recipe.network, model.name, path, weights.sha256)
