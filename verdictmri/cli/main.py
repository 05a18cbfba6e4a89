"""The commands."""

import logging
from pathlib import Path
from textwrap import indent
from typing import Any

import click

import verdictmri
from verdictmri.cli import options
from verdictmri.errors import InputError, listing
from verdictmri.fitting.options import CLASSICAL_FITTERS, NOISE_MODELS, SOLVERS, FitOptions
from verdictmri.networks.recipe import ARCHITECTURES, Recipe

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
@options.network("that of --weights, else resnet")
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
@options.network("resnet", default=Recipe.network)
@options.training
def train(out: Path, model: str, signal_model: str | None, device: str, overwrite: bool, **given: Any) -> None:
    """Train a network for --protocol or for the protocol of --bids. An interrupted run resumes."""
    if not given["bids"] and not given["protocol"]:
        raise click.UsageError("Give --protocol or --bids.")
    recipe = _recipe(model, given)
    from verdictmri.workflows.train import train_to_file

    train_to_file(out, _protocol(signal_model, given), signal_model, recipe, device, overwrite)


@main.command()
@click.argument("out", type=options.OUTPUT_FOLDER)
@options.network("all, one after another; repeat the option to choose some", multiple=True)
@click.option(
    "--fitter",
    type=click.Choice(list(CLASSICAL_FITTERS)),
    multiple=True,
    default=["nlls", "nllsgaussian"],
    show_default=True,
    help="A classical fitter to put beside the networks; repeatable.",
)
@click.option("--paper-data", is_flag=True, help="The paper's prior, inputs and targets. Implied by --recipe paper.")
@click.option("--snr", type=click.FloatRange(1, 1e6), default=40, show_default=True, help="Of the test set.")
@click.option("--test-voxels", type=click.IntRange(100, 100_000), default=10_000, show_default=True, help="Its size.")
@options.training
def benchmark(
    out: Path, model: tuple[str, ...], fitter: tuple[str, ...], signal_model: str | None, **given: Any
) -> None:
    """Compare networks and classical fitters on simulations of --protocol (default: brain153) or --bids."""
    recipes = [_recipe(network, given) for network in dict.fromkeys(model or ARCHITECTURES)]
    from verdictmri.workflows.benchmark import PAGE, Benchmark, run_benchmark

    if not given["bids"]:
        given["protocol"] = given["protocol"] or "brain153"
    source, paper_data = (
        Path(given["bids"] or given["protocol"]).resolve().name,
        given["paper_data"] or recipes[0].is_paper,
    )
    settings = Benchmark(
        recipes, list(dict.fromkeys(fitter)), signal_model, paper_data, given["snr"], given["test_voxels"]
    )
    comparison = run_benchmark(
        out, _protocol(signal_model, given), source, settings, given["device"], given["overwrite"]
    )
    for row in comparison.tables["ranking"]:
        click.echo("{position:>2}  mean R² {r2:6.3f} ({r2_low:.3f} to {r2_high:.3f})  {model}".format(**row))
    click.echo(f"Open {out / PAGE} in a browser.")


def _recipe(network: str, given: dict[str, Any]) -> Recipe:
    return Recipe(network, given["seed"], given["recipe"], given["samples"], given["steps"], given["epochs"])


def _protocol(signal_model: str | None, given: dict[str, Any]) -> "verdictmri.Protocol":
    if not given["bids"]:
        return verdictmri.Protocol.read(given["protocol"])
    from verdictmri.workflows.train import dataset_protocol

    return dataset_protocol(options.take_inputs(given["bids"], given), signal_model)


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
