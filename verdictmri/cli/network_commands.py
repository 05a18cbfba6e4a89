"""The commands that train and compare."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import verdictmri
from verdictmri.cli import options
from verdictmri.fitting.options import CLASSICAL_FITTERS, FitOptions
from verdictmri.models import builtin
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.recipe import ARCHITECTURES, Recipe


@click.command(cls=options.BidsCommand)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), metavar="OUT.safetensors")
@options.network("resnet", default=Recipe.network)
@options.training
def train(out: Path, model: str, **given: Any) -> None:
    """Train a network for --protocol or for the protocol of --bids. An interrupted run resumes."""
    recipe = _recipe(model, given)
    if not given["bids"] and (recipe.learns_from_scans or not given["protocol"]):
        raise click.UsageError(f"Give {'' if recipe.learns_from_scans else '--protocol or '}--bids.")
    fit = FitOptions("dl", options.take_physics(given), model, device=given["device"])
    from verdictmri.workflows.train import dataset_protocol, train_to_file

    inputs = given["bids"] and options.take_inputs(given["bids"], given)
    protocol = dataset_protocol(inputs, fit.physics) if inputs else verdictmri.Protocol.read(given["protocol"])
    train_to_file(out, protocol, inputs, fit, recipe, given["overwrite"])


@click.command(cls=options.BidsCommand)
@click.argument("out", type=options.OUTPUT_FOLDER)
@click.option(
    "--experiment",
    type=click.Choice(["networks", "clinical", "amico", "consistency", "repeatability"]),
    default="networks",
    show_default=True,
    help="The comparison of networks; regional bias with a scanner's effects; errors on the AMICO paper's grid; "
    "variation over retrainings; scan and rescan.",
)
@options.network("all that suit the experiment; repeat the option to choose some", multiple=True)
@click.option(
    "--fitter",
    type=click.Choice(list(CLASSICAL_FITTERS)),
    multiple=True,
    help="A classical fitter to put beside the networks; repeatable. Default: all that suit the model, but scipy.",
)
@click.option("--paper-data", is_flag=True, help="The paper's prior, inputs and targets. Implied by --recipe paper.")
@click.option("--snr", type=click.FloatRange(1, 1e6), default=40, show_default=True, help="Of the test set.")
@click.option("--test-voxels", type=click.IntRange(100, 100_000), default=10_000, show_default=True, help="Its size.")
@click.option("--repeats", type=click.IntRange(2, 100), help="Retrainings (20), or noise instances for amico (10).")
@options.training
def benchmark(out: Path, experiment: str, model: tuple[str, ...], fitter: tuple[str, ...], **given: Any) -> None:
    """Compare networks and classical fitters on simulations of --protocol or of the protocol of --bids."""
    from verdictmri.workflows.benchmark.experiments import DESIGNS, Experiment, run_experiment
    from verdictmri.workflows.benchmark.networks import PAGE, Benchmark, run_benchmark
    from verdictmri.workflows.train import dataset_protocol

    design, physics = DESIGNS.get(experiment), options.take_physics(given)
    recipes = [_recipe(name, given) for name in dict.fromkeys(model or (design.networks if design else ARCHITECTURES))]
    physics = replace(physics, model=physics.model or (builtin.load(design.signal_model) if design else None))
    source = given["bids"] or given["protocol"] or (design.protocol if design else builtin.protocol_for(physics.model))
    protocol = dataset_protocol(options.take_inputs(given["bids"], given), physics) if given["bids"] else _read(source)
    signal_model = physics.model_for(protocol)
    fitters, snr, voxels = _fitters(fitter, signal_model), given["snr"], given["test_voxels"]
    if design:
        repeats = given["repeats"] or design.repeats
        setup = Experiment(signal_model, protocol, recipes, fitters, snr, voxels, repeats, given["device"])
        click.echo(run_experiment(out, experiment, setup, given["overwrite"]), nl=False)
        return
    settings = Benchmark(recipes, fitters, given["paper_data"] or recipes[0].is_paper, snr, voxels)
    name = Path(source).resolve().name
    comparison = run_benchmark(out, signal_model, protocol, name, settings, given["device"], given["overwrite"])
    for row in comparison.tables["ranking"]:
        click.echo(
            "{position:>2}  mean R² {r2:6.3f} ({r2_low:.3f} to {r2_high:.3f})  {model}".format(**row)
            + " (tie)" * (row["tied"] == "yes")
        )
    click.echo(f"Open {out / PAGE} in a browser.")


def _read(source: str) -> "verdictmri.Protocol":
    protocol = verdictmri.Protocol.read(source)
    return protocol.select(~protocol.is_derived_trace)


def _fitters(chosen: tuple[str, ...], model: SignalModel) -> list[str]:
    fitters = {name: FitOptions(**given) for name, given in CLASSICAL_FITTERS.items()}
    for name in chosen:
        fitters[name].require_fit(model)
    usual = (name for name, fit in fitters.items() if fit.solver != "scipy" and not fit.refusal(model))
    return list(dict.fromkeys(chosen or usual))


def _recipe(network: str, given: dict[str, Any]) -> Recipe:
    return Recipe(network, given["seed"], given["recipe"], given["samples"], given["steps"], given["epochs"])
