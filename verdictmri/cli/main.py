"""The commands."""

import logging
from pathlib import Path
from textwrap import indent
from typing import Any

import click

import verdictmri
from verdictmri.cli import options
from verdictmri.errors import InputError, listing
from verdictmri.fitting.options import NOISE_MODELS, SOLVERS, FitOptions
from verdictmri.networks.recipe import DEFAULT_STEPS, MAX_STEPS, Recipe

BAD_DATA, CANNOT_WRITE = 65, 74


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


class _Application(click.Group):
    """Shows messages, and turns failures into one message and an exit status."""

    command_class = options.BidsCommand

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("verdictmri"), _ToStandardError()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(BAD_DATA)
        except BrokenPipeError:
            raise
        except OSError as error:
            click.echo(f"Error: cannot write: {error}. Free space or grant access, then run this again.", err=True)
            ctx.exit(CANNOT_WRITE)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(cls=_Application, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(verdictmri.__version__, prog_name="verdictmri")
def main() -> None:
    """VERDICT maps of cell fraction, cell size and vasculature from multi-shell diffusion MRI. For research only."""


@main.command("fit-dl")
@options.network
@click.option("--weights", type=options.ANY_PATH, metavar="FILE", help="A network from `train`, instead of the cache.")
@options.fitting
def fit_dl(**given: Any) -> None:
    """Fit with a network, trained first if need be."""
    _fit("dl", **given)


@main.command("fit-nlls")
@click.option(
    "--solver",
    type=click.Choice(SOLVERS),
    default=SOLVERS[0],
    show_default=True,
    help="All voxels at once, or scipy on each as a slow reference.",
)
@click.option(
    "--noise-model",
    type=click.Choice(NOISE_MODELS),
    default=NOISE_MODELS[0],
    show_default=True,
    help="Weighted with a noise floor, or plain least squares.",
)
@options.fitting
def fit_nlls(**given: Any) -> None:
    """Fit by least squares."""
    _fit("nlls", **given)


def _fit(method: str, bids: Path, out: Path, overwrite: bool, **given: Any) -> None:
    from verdictmri.workflows.fit_dataset import fit_dataset

    inputs = options.take_inputs(bids, given)
    summary = fit_dataset(inputs, out, FitOptions(method, **given), overwrite)
    counts = f"{len(summary.fitted)} fitted, {len(summary.skipped)} skipped as finished, {len(summary.failed)} failed."
    click.echo(f"Scans: {counts}", err=True)
    if summary.failed:
        raise InputError(*(f"{name} failed:\n{indent(why, '  ')}" for name, why in summary.failed.items()))


@main.command()
@click.argument("bids", type=options.DATASET)
@options.signal_model()
@options.preparation
def inspect(bids: Path, signal_model: str | None, sigma: tuple[float, ...], nprocs: int | None, **given: Any) -> None:
    """Show series, shells, timings and problems; fit nothing."""
    from verdictmri.runtime import allotted_cores
    from verdictmri.workflows.inspection import inspect_dataset

    inputs = options.take_inputs(bids, given)
    if refused := inspect_dataset(inputs, signal_model, sigma, nprocs or allotted_cores(), click.echo):
        raise InputError(f"A fit would refuse {listing(refused, 50)}.")


@main.command()
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), metavar="OUT.safetensors")
@click.option("--bids", type=options.DATASET, help="Take the protocol from this dataset.")
@options.selection
@options.signal_model(verdict_only=True)
@options.network
@click.option(
    "--steps", type=click.IntRange(1, MAX_STEPS), default=DEFAULT_STEPS, show_default=True, help="Training steps."
)
@options.together(options.device, options.seed, options.overwrite)
def train(
    out: Path,
    bids: Path | None,
    signal_model: str | None,
    model: str,
    steps: int,
    device: str,
    seed: int,
    overwrite: bool,
    **given: Any,
) -> None:
    """Train a network for --protocol or for the protocol of --bids."""
    if not bids and not given["protocol"]:
        raise click.UsageError("Give --protocol or --bids.")
    from verdictmri.workflows.train import dataset_protocol, train_to_file

    protocol = (
        dataset_protocol(options.take_inputs(bids, given), signal_model)
        if bids
        else verdictmri.Protocol.read(given["protocol"])
    )
    train_to_file(out, protocol, signal_model, Recipe(model, seed, steps), device, overwrite)


@main.command(context_settings={"show_default": True})
@click.argument("out", type=options.OUTPUT_FOLDER)
@click.option("--protocol", default="brain153", metavar="FILE|PRESET", help="A table, a Camino scheme or a preset.")
@options.signal_model(verdict_only=True)
@click.option("--shape", type=click.IntRange(min=1), nargs=3, default=(64, 64, 24), metavar="X Y Z", help="Voxels.")
@click.option(
    "--voxel-size", type=click.FloatRange(min=0.01), nargs=3, default=(2, 2, 2), metavar="X Y Z", help="In mm."
)
@click.option(
    "--snr",
    type=click.FloatRange(min=0, min_open=True),
    default=40,
    help="Of the b0 at the shortest echo time; inf for no noise.",
)
@click.option(
    "--motion",
    type=click.FloatRange(min=0),
    nargs=2,
    default=(0, 0),
    metavar="MM DEGREES",
    help="The largest shift and turn between series.",
)
@click.option(
    "--participants", type=click.IntRange(1, 10_000), default=1, help="How many phantoms, each a little different."
)
@options.seed
def simulate(out: Path, protocol: str, **settings: Any) -> None:
    """Write a BIDS phantom with its true maps."""
    from verdictmri.workflows.simulate import Simulation, simulate_dataset

    simulate_dataset(out, verdictmri.Protocol.read(protocol), Simulation(**settings))


@main.command()
@click.argument("out", type=options.OUTPUT_FOLDER)
def demo(out: Path) -> None:
    """Simulate a tumour scan, fit it and compare with the truth."""
    from verdictmri.workflows.demo import run_demo

    click.echo(run_demo(out))
