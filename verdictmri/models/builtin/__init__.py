"""The models that come with the package, and which of them serves where the user names none."""

from functools import cache
from pathlib import Path

from verdictmri.models.model_file import read_model
from verdictmri.models.signal_model import SignalModel

NAMES = (
    "verdict-brain",
    "verdict-brain-fw",
    "verdict-prostate",
    "verdict-prostate-dee",
    "verdict-relaxation",
    "verdict-colorectal",
    "impulsed",
    "joint",
    "sandi",
    "ivim",
    "adc",
)
WITH_AXIS, WITHOUT_AXIS, OSCILLATING = "verdict-brain", "verdict-prostate", "impulsed"
TWO_EXPONENTIALS, ONE_EXPONENTIAL = "ivim", "adc"
# The preset to simulate, where the user names a model and no protocol.
_PROTOCOLS = {"verdict-relaxation": "relaxation20", "impulsed": "oscillating57", "joint": "oscillating57"}


def protocol_for(model: SignalModel | None) -> str:
    return _PROTOCOLS.get(model.name if model else "", "brain153")


def path_of(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.toml")


@cache
def load(name: str) -> SignalModel:
    return read_model(path_of(name))
