"""The commands that carry maps further."""

from pathlib import Path
from typing import Any

import click

from verdictmri.cli import options


@click.command(cls=options.BidsCommand)
@click.argument("bids", type=options.SCANS)
@click.argument("out", type=options.DATASET)
@options.rois("Default: each fit's mask.")
@click.option("--by", metavar="COLUMN", help="Compare the groups in this column of participants.tsv.")
@click.option(
    "--control", metavar="GROUP", help="The group that others are compared with. Default: the first in order."
)
@click.option(
    "--statistic",
    type=click.Choice(["median", "mean", "fit"]),
    default="median",
    show_default=True,
    help="What stands for a region: of its voxels, or the fit of its pooled signal.",
)
@click.option(
    "--covariate", "covariates", multiple=True, metavar="COLUMN", help="Adjust the comparisons for it; repeatable."
)
@options.labels
@options.overwrite
def group(bids: Path, out: Path, overwrite: bool, **given: Any) -> None:
    """Statistics by region, comparisons, repeatability and quality."""
    from verdictmri.workflows.group.analysis import Analysis, analyse_group

    analysis = Analysis(*options.take_labels(given), **given)
    click.echo(f"Open {analyse_group(bids, out, analysis, overwrite)} in a browser. The tables are beside it.")


@click.command("export-dicom", cls=options.BidsCommand)
@click.argument("out", type=options.DATASET)
@click.argument("dest", type=options.OUTPUT_FOLDER)
@click.option("--source", type=options.DATASET, required=True, help="The DICOM files that the scan was converted from.")
@click.option(
    "--param",
    multiple=True,
    metavar="NAME",
    help="A map, or `overlay`; repeatable. Default: those of tissue, the main SD and the overlay.",
)
@click.option("--parametric-map", is_flag=True, help="Also write each map as a DICOM Parametric Map.")
@options.labels
@options.overwrite
def export_dicom(
    out: Path, dest: Path, source: Path, param: tuple[str, ...], parametric_map: bool, overwrite: bool, **given: Any
) -> None:
    """Write one participant's maps as DICOM series."""
    options.require_extra("dicom", "pydicom", "highdicom", "dcm2niix")
    from verdictmri.io.results import find_results
    from verdictmri.workflows import export

    results = find_results(out, *options.take_labels(given))
    folders = export.export_dicom(out, results, dest, source, param, parametric_map, overwrite)
    click.echo(f"Wrote {len(folders)} series to {dest}. They name the patient.", err=True)
