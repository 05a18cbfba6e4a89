"""Options that several commands share."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from os.path import lexists
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from verdictmri.acquisition.presets import PRESETS
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice, load_model
from verdictmri.networks.recipe import LIMITS, NETWORK_NAMES, RECIPES, Recipe

if TYPE_CHECKING:
    from verdictmri.preprocess.noise.given import NoiseOptions
    from verdictmri.workflows.preparation import Inputs

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

ANY_PATH = click.Path(path_type=Path, readable=False)
DATASET = click.Path(exists=True, file_okay=False, path_type=Path)
SCANS = click.Path(exists=True, path_type=Path)  # a dataset, or one image
OUTPUT_FOLDER = click.Path(file_okay=False, path_type=Path)
LEVELS = ("participant", "group")
_LABEL_OPTIONS = {f"--{kind}{mark}label" for kind in ("participant", "session") for mark in "-_"}


class BidsCommand(click.Command):
    """Takes `--participant-label 01 02`, as BIDS apps do, where click wants the option repeated.

    It refuses any other option that is repeated by mistake, where click would keep the last.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        option = None
        for word in args:
            is_label = re.fullmatch(r"(sub|ses)-[\w+]+/?", word) or (
                re.fullmatch(r"[\w+]+", word) and word not in LEVELS and not Path(word).is_dir()
            )
            if option and expanded[-1] != option and is_label:
                expanded.append(option)
            elif not option or expanded[-1] != option:
                option = name if (name := word.partition("=")[0]) in _LABEL_OPTIONS else None
            expanded.append(word)
        given = self.make_parser(ctx).parse_args(list(expanded))[2]
        for parameter in given:
            takes_one = isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag)
            if takes_one and given.count(parameter) > 1:
                raise click.UsageError(f"{parameter.opts[0]} is given more than once, but takes one value.", ctx)
        return super().parse_args(ctx, expanded)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _range(text: str) -> tuple[float, float]:
    low, colon, high = text.partition(":")
    if not colon:
        raise ValueError(f"'{text}' is not of the form LOW:HIGH.")
    return float(low or 0), float(high or "inf")


def _named(convert: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        if not equals:
            raise ValueError(f"'{text}' has no name before an equals sign.")
        return name.strip().lower(), convert(value)

    return parse


def _model_source(text: str) -> str:
    if text not in builtin.NAMES and not lexists(text):
        raise ValueError(f"'{text}' is neither a file nor one of {', '.join(builtin.NAMES)}.")
    return text


def physics() -> Decorator:
    return together(
        click.option(
            "--signal-model",
            type=_model_source,
            metavar="NAME|FILE.toml",
            help=f"The physics: {', '.join(builtin.NAMES)}, or a model file. Default: {builtin.OSCILLATING} for "
            f"oscillating gradients, {builtin.WITH_AXIS} if a shell has six or more directions, else "
            f"{builtin.WITHOUT_AXIS}.",
        ),
        click.option(
            "--fix",
            type=_named(float),
            multiple=True,
            metavar="NAME=VALUE",
            help="Hold a parameter, in µm, ms or µm²/ms.",
        ),
        click.option(
            "--bounds",
            type=_named(_range),
            multiple=True,
            metavar="NAME=LOW:HIGH",
            help="Other bounds. They free a constant.",
        ),
        click.option("--b-range", type=_range, metavar="LOW:HIGH", help="Fit only these b-values, in s/mm²."),
    )


def take_physics(given: dict[str, Any]) -> ModelChoice:
    """Remove the options of `physics` from `given`, and return them as one."""
    fix, bounds = given.pop("fix"), given.pop("bounds")
    if any(len(set(pairs)) > len(dict(pairs)) for pairs in (fix, bounds)):
        raise click.UsageError("--fix or --bounds gives two values for one name.")
    source = given.pop("signal_model")
    return ModelChoice(source and load_model(source), dict(fix), dict(bounds), given.pop("b_range"))


def _network_name(value: str) -> str:
    return Recipe(value).network  # click turns its InputError, a ValueError, into a usage error


def network(otherwise: str, **options: Any) -> Decorator:
    return click.option(
        "--model",
        type=_network_name,
        metavar="NAME[:KEY=VALUE,...]",
        help=f"The network: {', '.join(NETWORK_NAMES)}, with any settings as in rnn:cell=gru. Default: {otherwise}.",
        **options,
    )


def rois(use: str) -> Decorator:
    return click.option("--rois", type=DATASET, help=f"A folder with *_label-NAME_mask or *_dseg images. {use}")


def _count(name: str, meaning: str) -> Decorator:
    return click.option(f"--{name}", type=click.IntRange(*LIMITS[name]), help=f"{meaning} Default: the recipe's.")


seed = click.option(
    "--seed", type=click.IntRange(*LIMITS["seed"]), default=0, show_default=True, help="The random seed."
)
device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace existing results.")
labels = together(
    click.option(
        "--participant-label",
        "--participant_label",
        multiple=True,
        metavar="LABEL...",
        help="Only these participants, with or without sub-.",
    ),
    click.option(
        "--session-label",
        "--session_label",
        multiple=True,
        metavar="LABEL...",
        help="Only these sessions, with or without ses-.",
    ),
)
selection = together(
    labels,
    click.option(
        "--bids-filter-file",
        type=ANY_PATH,
        metavar="FILE",
        help='JSON that chooses series, as in {"dwi": {"acquisition": ["b90", "b500"]}}.',
    ),
    click.option(
        "--protocol",
        metavar="FILE|PRESET",
        help=f"Timings from a table, a Camino scheme or a preset ({', '.join(PRESETS)}).",
    ),
)
preparation = together(
    selection,
    click.option("--mask", type=ANY_PATH, help="A mask, or a derivatives folder of masks. Default: all tissue."),
    click.option(
        "--sigma",
        multiple=True,
        metavar="VALUE|IMAGE",
        help="The scatter of a b0 in image units: once, once per series, or as an image. Default: estimated.",
    ),
    click.option(
        "--noise-floor",
        type=click.FloatRange(min=0),
        metavar="VALUE",
        help="The σ of one excitation in image units, or 0 for real values. Default: estimated.",
    ),
    click.option("--no-motion-correction", is_flag=True, help="Do not register the series to one another."),
    click.option(
        "--nprocs", "--n_cpus", type=click.IntRange(min=1), help="Cores to use. Default: all that are allotted."
    ),
)
training = together(
    click.option("--bids", type=DATASET, help="Take the protocol from this dataset."),
    selection,
    physics(),
    click.option(
        "--recipe",
        type=click.Choice(RECIPES),
        default=RECIPES[0],
        show_default=True,
        help="How to train: our way, or as in the network's paper, which can take hours.",
    ),
    _count("samples", "Simulated voxels, of which a fifth are held out."),
    _count("epochs", "Passes over them."),
    _count("steps", "Training steps, instead of --epochs."),
    device,
    seed,
    overwrite,
)
simulated_protocol = click.option(
    "--protocol",
    metavar="FILE|PRESET",
    help="A table, a Camino scheme or a preset. Default: brain153, or the preset that the model needs.",
)
voxelwise = click.option(
    "--voxelwise", is_flag=True, help="Fit each voxel alone, which leaves the prior's pull in a region's level."
)
scanner = together(
    click.option(
        "--averages",
        type=click.IntRange(1, 64),
        nargs=2,
        default=(1, 1),
        metavar="LOW HIGH",
        help="Magnitudes averaged up to b = 100, and from b = 900.",
    ),
    click.option("--complex-averages", is_flag=True, help="Average complex values instead."),
    click.option("--coils", type=click.IntRange(1, 128), default=1, help="Joined by a sum of squares."),
    click.option(
        "--uneven-noise",
        type=click.FloatRange(0.1, 10),
        default=1,
        help="The noise at the centre over that at the edge.",
    ),
    click.option(
        "--zero-filling",
        type=click.FloatRange(1, 4),
        default=1,
        help="Stored voxels per acquired voxel, for the noise.",
    ),
    click.option("--trace", is_flag=True, help="Store each shell's geometric mean."),
    click.option("--real-valued", is_flag=True, help="Store real values, with Gaussian noise."),
    click.option("--denoised", is_flag=True, help="Apply MP-PCA. It needs the extra `denoise`."),
    click.option("--zeroed-air", is_flag=True, help="Set the air to 0."),
    click.option("--dropout", is_flag=True, help="Leave one volume of the highest shell 40% of its signal."),
)
fitting = together(
    click.argument("bids", type=SCANS, metavar="BIDS|FILE.nii[.gz]"),
    click.argument("out", type=OUTPUT_FOLDER),
    physics(),
    preparation,
    click.option(
        "--spatial", is_flag=True, help="Pool each voxel with its neighbours of the same tissue, for less noise."
    ),
    click.option("--denoise", is_flag=True, help="Denoise by MP-PCA first. It needs the extra `denoise`."),
    click.option("--unring", is_flag=True, help="Remove Gibbs ringing first. It needs the extra `denoise`."),
    rois("Regions to outline, tabulate and fit in the report."),
    click.option("--predicted", is_flag=True, help="Also write the fitted signal, as a 4-D image."),
    click.option(
        "--label", "suffix", default="", metavar="TEXT", help="Letters and digits to end the maps' desc with."
    ),
    click.option("--no-report", is_flag=True, help="Write no HTML page."),
    click.option("--scheduler", metavar="ADDRESS", help="Spread participants over this Dask cluster."),
    device,
    seed,
    overwrite,
)


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise click.UsageError(f"This needs {' and '.join(modules)}: pip install 'verdictmri[{extra}]'.")


def take_labels(given: dict[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Remove the participants and the sessions from `given`, and return them without their prefixes."""

    def take(option: str, prefix: str) -> tuple[str, ...]:
        words = " ".join(given.pop(option)).replace(",", " ").split()
        return tuple(word.removeprefix(prefix).rstrip("/") for word in words)

    return take("participant_label", "sub-"), take("session_label", "ses-")


def take_inputs(bids: Path, given: dict[str, Any]) -> "Inputs":
    """Remove the options that say what to read from `given`, and return them as one."""
    from verdictmri.io.bids.discovery import Selection, read_filters, resolved
    from verdictmri.io.bids.supplied_timings import ProtocolFile
    from verdictmri.workflows.preparation import Inputs

    filter_file, protocol = given.pop("bids_filter_file"), given.pop("protocol")
    filters = read_filters(filter_file) if filter_file else {}
    return Inputs(
        Selection(resolved(bids), *take_labels(given), filters),
        ProtocolFile.read(protocol) if protocol else None,
        given.pop("mask", None),
        not given.pop("no_motion_correction", False),
        _take_noise(given),
        given.pop("rois", None),
    )


def _take_noise(given: dict[str, Any]) -> "NoiseOptions":
    from verdictmri.preprocess.noise.given import NoiseOptions

    words, image = given.pop("sigma", ()), None
    try:
        sigma = tuple(map(float, words))
    except ValueError:
        sigma, image = (), Path(words[0]).resolve()
        if len(words) > 1 or not image.is_file():
            raise click.BadParameter(
                f"{' '.join(words)}: give numbers, or one image file.", param_hint="--sigma"
            ) from None
    if any(level < 0 for level in sigma):
        raise click.BadParameter("it cannot be negative.", param_hint="--sigma")
    flags = {name: given.pop(name, False) for name in ("denoise", "unring")}
    if any(flags.values()):
        require_extra("denoise", "dipy")
    return NoiseOptions(sigma, image, given.pop("noise_floor", None), **flags)
