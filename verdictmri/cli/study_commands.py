"""The commands that come before a fit: planning a protocol, and bringing scans in."""

from pathlib import Path
from typing import Any

import click

import verdictmri
from verdictmri.cli import options
from verdictmri.models import builtin


@click.command("import", cls=options.BidsCommand)
@click.argument("source", type=options.DATASET)
@click.argument("bids", type=options.OUTPUT_FOLDER)
@click.option("--participant-label", "--participant_label", required=True, metavar="LABEL", help="Letters and digits.")
@click.option("--session-label", "--session_label", metavar="LABEL", help="For one of several visits.")
@click.option(
    "--protocol",
    metavar="FILE|PRESET",
    help="Timings from a table, a Camino scheme or a preset. Default: those last given for this dataset.",
)
@options.overwrite
def import_scans(
    source: Path, bids: Path, participant_label: str, session_label: str | None, protocol: str | None, overwrite: bool
) -> None:
    """Add a folder of DICOM files, or one from dcm2niix, to a BIDS dataset."""
    from verdictmri.workflows.importing.participant import import_visit

    visit = {"sub": participant_label.removeprefix("sub-")}
    visit |= {} if session_label is None else {"ses": session_label.removeprefix("ses-")}
    click.echo(import_visit(source, bids, visit, protocol, overwrite))


@click.command(cls=options.BidsCommand)
@click.argument("out", type=options.OUTPUT_FOLDER)
@options.simulated_protocol
@options.physics()
@click.option(
    "--snr",
    type=click.FloatRange(min=0, min_open=True),
    default=40,
    show_default=True,
    help="Of one excitation's b0 at the shortest echo time.",
)
@click.option(
    "--tissue",
    multiple=True,
    metavar="NAME=VALUE,...",
    help="The free parameters less one fraction, and perhaps t2 in ms and a name; repeatable. Default: a benign and a "
    "malignant one.",
)
@click.option("--keep", type=click.IntRange(min=1), metavar="N", help="Find the best N shells.")
@options.overwrite
def design(
    out: Path,
    protocol: str | None,
    snr: float,
    tissue: tuple[str, ...],
    keep: int | None,
    overwrite: bool,
    **given: Any,
) -> None:
    """How precisely a protocol gives each parameter, and what each shell adds."""
    from verdictmri.workflows.design import PAGE, write_design

    physics = options.take_physics(given)
    planned = verdictmri.Protocol.read(protocol or builtin.protocol_for(physics.model))
    planned = planned.select(~planned.is_derived_trace)
    click.echo(write_design(out, physics.model_for(planned), planned, snr, tissue, keep, overwrite))
    click.echo(f"Open {out / PAGE} in a browser. The tables are beside it.")
