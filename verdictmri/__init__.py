"""VERDICT tumour microstructure maps from multi-shell diffusion MRI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from verdictmri.errors import InputError
from verdictmri.version import __version__

if TYPE_CHECKING:
    from verdictmri.acquisition.protocol import Protocol
    from verdictmri.api import fit, predict
    from verdictmri.workflows.loading import load

__all__ = ["InputError", "Protocol", "__version__", "fit", "load", "predict"]

# Imported on first use: torch takes a second or two, and `--help` should not wait for it.
_HOMES = {
    "Protocol": "verdictmri.acquisition.protocol",
    "fit": "verdictmri.api",
    "predict": "verdictmri.api",
    "load": "verdictmri.workflows.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'verdictmri' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
