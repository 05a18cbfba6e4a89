"""The commands."""

import logging
from pathlib import Path
from textwrap import indent
from typing import Any

import click

import verdictmri
from verdictmri.cli import network_commands, options, result_commands, study_commands
from verdictmri.errors import InputError, listing
from verdictmri.fitting.options import METHODS, NOISE_MODELS, SOLVERS, FitOptions
from verdictmri.models import builtin
from verdictmri.runtime import is_out_of_memory

BAD_DATA, UNAVAILABLE, OUT_OF_MEMORY, CANNOT_WRITE = 65, 69, 71, 74


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


class _Application(click.Group):
    """Shows messages, and turns failures into one message and an exit status."""

    command_class = options.BidsCommand

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_app = {*args} & {*options.LEVELS} and args[0] not in self.commands
        return super().parse_args(ctx, ["", *args] if is_app else args)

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
        except ConnectionError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(UNAVAILABLE)
        except OSError as error:
            click.echo(f"Error: cannot write: {error}. Free space or grant access, then run this again.", err=True)
            ctx.exit(CANNOT_WRITE)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            click.echo("Error: Out of memory. Ask for less at a time, or use a machine with more.", err=True)
            ctx.exit(OUT_OF_MEMORY)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(
    cls=_Application,
    epilog="As a BIDS app: verdictmri BIDS OUT participant|group [OPTIONS]",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(verdictmri.__version__, prog_name="verdictmri")
def main() -> None:
    """VERDICT maps of cell fraction, cell size and vasculature from multi-shell diffusion MRI. For research only."""


@main.command("fit-dl")
@options.network("that of --weights, else resnet")
@click.option("--weights", type=options.ANY_PATH, metavar="FILE", help="A network from `train`, instead of the cache.")
@click.option("--self-supervised", is_flag=True, help="Train it further on the study's own voxels.")
@options.voxelwise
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
    help="The compiled solver, or scipy as a slow reference. Both run on the CPU.",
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


@main.command("fit-amico")
@options.fitting
def fit_amico(**given: Any) -> None:
    """Fit a model without an axis by a linear dictionary, as VERDICT-AMICO does."""
    _fit("amico", **given)


@main.command("fit-bayes")
@click.option(
    "--priors", type=options.ANY_PATH, metavar="FILE", help="For two exponentials, those of another output folder."
)
@options.voxelwise
@options.fitting
def fit_bayes(**given: Any) -> None:
    """Posterior estimates and their SDs, for small models without an axis."""
    _fit("bayes", **given)


def _fit(
    method: str, bids: Path, out: Path, overwrite: bool, no_report: bool, scheduler: str | None, **given: Any
) -> None:
    if scheduler:
        options.require_extra("cluster", "distributed")
    from verdictmri.workflows.fit.dataset import fit_dataset

    inputs, physics = options.take_inputs(bids, given), options.take_physics(given)
    given["network"] = given.pop("model", None)
    summary = fit_dataset(inputs, out, FitOptions(method, physics, **given), overwrite, not no_report, scheduler)
    counts = f"{len(summary.fitted)} fitted, {len(summary.skipped)} skipped as finished, {len(summary.failed)} failed."
    click.echo(f"Scans: {counts}", err=True)
    if summary.failed:
        raise InputError(*(f"{name} failed:\n{indent(why, '  ')}" for name, why in summary.failed.items()))


@main.command()
@click.argument("bids", type=options.SCANS, metavar="BIDS|FILE.nii[.gz]")
@options.physics()
@options.preparation
def inspect(bids: Path, nprocs: int | None, **given: Any) -> None:
    """Show series, shells, timings and problems; fit nothing."""
    from verdictmri.runtime import allotted_cores
    from verdictmri.workflows.inspection import inspect_dataset

    inputs = options.take_inputs(bids, given)
    if refused := inspect_dataset(inputs, options.take_physics(given), nprocs or allotted_cores(), click.echo):
        raise InputError(f"A fit would refuse {listing(refused, 50)}.")


@main.command()
@click.argument("name", type=click.Choice(builtin.NAMES), required=False, metavar="[NAME]")
def models(name: str | None) -> None:
    """List the signal models, or print one as a file to start from."""
    if name:
        click.echo(builtin.path_of(name).read_bytes(), nl=False)
        return
    for model in map(builtin.load, builtin.NAMES):
        methods = ", ".join(f"fit-{method}" for method in METHODS if not FitOptions(method).refusal(model))
        click.echo(f"{model.name}\n  {model.description}.\n  Free: {', '.join(model.free)}. Fitters: {methods}.")


main.add_command(study_commands.import_scans)
main.add_command(study_commands.design)
main.add_command(network_commands.train)
main.add_command(network_commands.benchmark)
main.add_command(result_commands.group)
main.add_command(result_commands.export_dicom)


@main.command(context_settings={"show_default": True})
@click.argument("out", type=options.OUTPUT_FOLDER)
@options.simulated_protocol
@options.physics()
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
@click.option("--pelvis", is_flag=True, help="Put the gland among muscle, fat, bone and a bladder.")
@options.scanner
@options.seed
def simulate(out: Path, protocol: str | None, **settings: Any) -> None:
    """Write a BIDS phantom with its true maps."""
    from verdictmri.simulation.scanner import Scanner
    from verdictmri.workflows.simulate import Simulation, simulate_dataset

    settings["scanner"] = Scanner(**{name: settings.pop(name) for name in vars(Scanner())})
    if settings["scanner"].denoised:
        options.require_extra("denoise", "dipy")
    physics = options.take_physics(settings)
    protocol = protocol or builtin.protocol_for(physics.model)
    simulate_dataset(out, verdictmri.Protocol.read(protocol), Simulation(physics, **settings))


@main.command()
@click.argument("out", type=options.OUTPUT_FOLDER)
def demo(out: Path) -> None:
    """Simulate a tumour scan, fit it and compare with the truth."""
    from verdictmri.workflows.demo import run_demo

    click.echo(run_demo(out))


_APP_OPTIONS = {p.name: p for c in (result_commands.group, fit_nlls, fit_bayes, fit_dl) for p in c.params}


@click.command(cls=options.BidsCommand, hidden=True, params=list(_APP_OPTIONS.values()))
@click.argument("level", type=click.Choice(options.LEVELS))
@click.option("--method", type=click.Choice(METHODS), default="dl", show_default=True, help="The fitter.")
def bids_app(level: str, method: str, **given: Any) -> None:
    """Run fit-METHOD, or group. Each level ignores the options of the other."""
    own = {parameter.name for parameter in result_commands.group.params}
    if level == "group":
        click.get_current_context().invoke(result_commands.group, **{k: v for k, v in given.items() if k in own})
    else:
        only_group = own - {parameter.name for parameter in fit_dl.params}
        _fit(method, **{name: value for name, value in given.items() if name not in only_group})


main.commands[""] = bids_app
