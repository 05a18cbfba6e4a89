"""The choices that, with the signal model and the protocol, decide a network's weights."""

from dataclasses import dataclass

from verdictmri.errors import InputError

# The module in `architectures`, and the class in it. Named rather than imported, so that help does not wait for torch.
ARCHITECTURES = {
    "resnet": "ResNet",
    "mlp": "MLP",
    "cnn": "CNN",
    "rnn": "RNN",
    "transformer": "Transformer",
    "vae": "VAE",
    "moe": "MixtureOfExperts",
    "tabnet": "TabNet",
}
# These learn from scans alone, through the signal equation.
SCAN_TRAINED = {"ivim-net": "IvimNet", "ivim-net-mod": "IvimNetMod"}
NETWORK_NAMES = (*ARCHITECTURES, *SCAN_TRAINED)
RECIPES = ("default", "paper")
LIMITS = {"steps": (1, 200_000), "samples": (100, 10_000_000), "epochs": (1, 10_000), "seed": (0, 2**32 - 1)}


@dataclass(frozen=True)
class Recipe:
    """None stands for the recipe's own number."""

    network: str = "resnet"  # an architecture, with any settings as in "rnn:cell=gru,layers=1"
    seed: int = 0
    name: str = "default"
    samples: int | None = None
    steps: int | None = None
    epochs: int | None = None
    self_supervised: bool = False  # trained, or trained further, on a study's own voxels
    start: str | None = None  # the checksum of weights that were given to go on from

    def __post_init__(self) -> None:
        if self.architecture not in NETWORK_NAMES:
            raise InputError(f"There is no network '{self.architecture}'. Choose from: {', '.join(NETWORK_NAMES)}.")
        object.__setattr__(self, "self_supervised", self.self_supervised or self.learns_from_scans)
        if not all(self.settings.values()):
            raise InputError(f"Write the settings of '{self.network}' as NAME=VALUE, as in rnn:cell=gru,layers=1.")
        if self.name not in RECIPES:
            raise InputError(f"There is no recipe '{self.name}'. Choose from: {', '.join(RECIPES)}.")
        for name, (low, high) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"{name} is {value}. Give {low:,} to {high:,}.")
        if self.steps and (self.epochs or self.is_paper):
            raise InputError("Give the length of training as epochs or, for the default recipe only, as steps.")

    @property
    def in_words(self) -> str:
        given = [f"{count:,} {name}" for name in ("steps", "epochs", "samples") if (count := getattr(self, name))]
        own = "the paper's recipe" if self.is_paper else "the default recipe"
        return f"a training of {' and '.join(given)}, which departs from {own}" if given else own

    @property
    def is_paper(self) -> bool:
        return self.name == "paper"

    @property
    def learns_from_scans(self) -> bool:
        return self.architecture in SCAN_TRAINED

    @property
    def architecture(self) -> str:
        return self.network.partition(":")[0]

    @property
    def settings(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in self.network.partition(":")[2].split(",") if item)
        return {name.strip(): value.strip() for name, _, value in pairs}
