"""The choices that, with the signal model and the protocol, decide a network's weights."""

from dataclasses import dataclass

from verdictmri.errors import InputError

# The module in this package, and the class in it. Named rather than imported, so that help does not wait for torch.
ARCHITECTURES = {"resnet": "ResNet"}
DEFAULT_STEPS = 12_000
MAX_STEPS = 200_000


@dataclass(frozen=True)
class Recipe:
    architecture: str = "resnet"
    seed: int = 0
    steps: int = DEFAULT_STEPS

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise InputError(f"There is no network '{self.architecture}'. Choose from: {', '.join(ARCHITECTURES)}.")
        if not (1 <= self.steps <= MAX_STEPS and 0 <= self.seed < 2**32):
            raise InputError(f"Steps must be 1 to {MAX_STEPS} and the seed 0 to {2**32 - 1}, unlike {self}.")
