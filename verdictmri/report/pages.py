"""Offline HTML pages: one file, with its figures inside."""

import base64
import io
import math
from functools import cache
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verdictmri.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _as_url(figure: "Figure") -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "n/a" if not math.isfinite(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else "n/a" if value is None else value


def _rounded(value: float | None, step: float) -> str:
    return "n/a" if value is None else f"{value:.{max(0, -round(math.log10(step)))}f}"


@cache
def _environment() -> Environment:
    environment = Environment(loader=PackageLoader("verdictmri.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"url": _as_url, "cell": _cell, "rounded": _rounded}
    return environment


def render(template: str, **content: Any) -> bytes:
    # Part by part: as one string, a single Greek letter would double the size of all the images' text.
    parts = _environment().get_template(template).generate(version=__version__, **content)
    return b"".join(part.encode() for part in parts)
