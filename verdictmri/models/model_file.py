"""Model files: TOML that is only ever data. Built-in models, and those in stored files, are read here too."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from verdictmri.errors import InputError, blaming, listing
from verdictmri.models.parameters import DIFFUSIVITY, FRACTION, LIFETIME, OTHER_MAPS, T1, T2, Kind, Parameter
from verdictmri.models.shapes import SHAPES
from verdictmri.models.signal_model import OPTIONAL_KEYS, Compartment, SignalModel, label_of
from verdictmri.text import read_text, require_content

MAX_BYTES, MAX_COMPARTMENTS, MAX_UNKNOWNS = 64 << 10, 8, 16
_KEYS = (
    "name",
    "description",
    "source",
    "scaling",
    "main",
    "log_linear",
    "powder_average",
    "compartment",
    "parameters",
    "details",
)
_DETAILS = ("description", "display", "scale", "below", "map")
_NAME, _MODEL_NAME = "[A-Za-z][A-Za-z0-9_]{0,23}", "[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"
_WIDE_RANGE = 50  # a diffusivity whose bounds differ by this factor is on a log scale, unless the file says otherwise


def read_model(path: Path) -> SignalModel:
    if require_content(path) > MAX_BYTES:
        raise InputError(f"{path}: is above the limit of {MAX_BYTES >> 10} KiB for a model file.")
    text = read_text(path)
    with blaming(path):
        try:
            return model_from(tomllib.loads(text))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"is not valid TOML: {error}. `verdictmri models NAME` prints an example.") from error


def model_from(content: dict[str, Any]) -> SignalModel:
    """From the content of a model file. Each refusal names its key."""
    _require_known("the file", content, _KEYS)
    name = _word("name", content.get("name"), _MODEL_NAME)
    if (scaling := content.get("scaling", "b0")) not in ("b0", "s0"):
        raise InputError(f'scaling is {scaling!r}. Give "b0" or "s0".')
    entries = content.get("compartment")
    if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_COMPARTMENTS:
        raise InputError(f"compartment: give 1 to {MAX_COMPARTMENTS} tables, each under [[compartment]].")
    compartments = [_compartment(f"compartment {number}", entry) for number, entry in enumerate(entries, start=1)]
    values, details = (_table(key, content.get(key, {})) for key in ("parameters", "details"))
    parameters = _parameters(compartments, values, details)

    def order(compartment: Compartment) -> tuple[Any, ...]:
        ranges = [(parameters[name].high, parameters[name].low) for name in compartment.parameter_names]
        return list(SHAPES).index(compartment.shape_name), ranges, compartment.fraction

    compartments.sort(key=order)
    names = dict.fromkeys(name for compartment in compartments for name in compartment.parameter_names)
    model = SignalModel(
        name,
        _text("description", content.get("description", "")),
        scaling,
        tuple(compartments),
        tuple(parameters[compartment.fraction] for compartment in compartments),
        tuple(parameters[name] for name in names if isinstance(values[name], list)),
        tuple(parameters[name] for name in names if not isinstance(values[name], list)),
        main_map="",
        source=_text("source", content.get("source", "")),
        is_log_linear=_flag("log_linear", content.get("log_linear", False)),
        is_powder_average=_flag("powder_average", content.get("powder_average", False)),
    )
    require_consistent(model)
    if (main := content.get("main", model.free[0])) not in tuple(model.bounds):
        raise InputError(f"main is {main!r}. Give one of the maps: {listing(model.bounds, 30)}.")
    return replace(model, main_map=main)


def content_of(model: SignalModel) -> dict[str, Any]:
    """The reverse of `model_from`, with nothing left to a default."""
    values: dict[str, Any] = dict(model.constants)
    values |= {p.name: [p.low, p.share_of or p.high] for p in model.parameters}
    values |= {p.name: [p.low, p.high] for p in filter(None, [model.bounded_fraction])}
    details = {}
    for p in model.all_parameters.values():
        own = {"description": p.description, "display": p.display and list(p.display), "below": p.below}
        own |= {"scale": "log" if p.on_log_scale else "linear"}
        details[p.name] = {key: value for key, value in own.items() if value} | {"map": p.has_map}
    compartments = [
        {"fraction": one.fraction, "shape": one.shape_name} | one.arguments | one.options for one in model.compartments
    ]
    heading = {"name": model.name, "description": model.description, "source": model.source, "scaling": model.scaling}
    heading_too = {"main": model.main_map, "log_linear": model.is_log_linear}
    heading_too |= {"powder_average": True} if model.is_powder_average else {}
    return heading | heading_too | {"compartment": compartments, "parameters": values, "details": details}


def with_bounds(parameter: Parameter, low: float, high: float) -> Parameter:
    """The limits of each kind catch values in mm²/s, metres or seconds."""
    kind = parameter.kind
    is_zero = low == high == 0 and not kind.floor
    if not (0 <= low <= high <= kind.most and (high >= kind.least or is_zero)) or (kind is FRACTION and low == 1):
        found = " to ".join(dict.fromkeys(f"{value:g}" for value in (low, high)))
        raise InputError(
            f"{parameter.name} cannot be {found}: give values from {kind.least:g} to {kind.most:g}, the lower first. "
            "Units are µm, ms and µm²/ms (10⁻³ mm²/s)."
        )
    return replace(parameter, low=max(low, kind.floor), high=high)


def require_consistent(model: SignalModel) -> None:
    bounded = [p.name for p in model.fraction_parameters if (p.low, p.high) != (0, 1)]
    if len(bounded) > min(1, len(model.fractions) - 1):
        raise InputError(f"{listing(bounded)}: one fraction of several can be held or bounded; the rest fill up to 1.")
    if len(unmapped := [p.name for p in model.fraction_parameters if not p.has_map]) > 1:
        raise InputError(f"details: {listing(unmapped)} have map = false. Only one fraction follows from the others.")
    if not model.free or model.unknowns > MAX_UNKNOWNS:
        raise InputError(f"parameters: a model needs a free scalar, and can have at most {MAX_UNKNOWNS} unknowns.")
    for parameter in model.all_parameters.values():
        for other in filter(None, [parameter.share_of, parameter.below]):
            target = model.all_parameters.get(other)
            if not target or target is parameter or target.share_of or target.kind.unit != parameter.kind.unit:
                raise InputError(f"{parameter.name} is bounded by {other!r}. Name a plain parameter of the same unit.")
    _require_one_exchange(model)
    if model.is_powder_average and model.has_axis:
        raise InputError("powder_average needs shapes without an axis. Give astrosticks for sticks.")
    is_one_ball = [one.shape_name for one in model.compartments] == ["ball"] and len(model.parameters) == 1
    if model.is_log_linear and not (is_one_ball and model.fits_s0 and not model.has_relaxation):
        raise InputError('log_linear needs scaling = "s0" and a single ball with a free diffusivity.')


def _require_one_exchange(model: SignalModel) -> None:
    leaking = [one for one in model.compartments if one.lifetime or one.exchanges_with]
    if not leaking:
        return
    inner, outer = model.exchange or (leaking[0], leaking[0])
    if len(leaking) > 1 or inner is outer or not inner.lifetime:
        raise InputError("Give one compartment both a lifetime and exchanges_with, which names another's fraction.")
    if not {inner.shape_name, outer.shape_name} <= {"sphere", "ball", "dot"}:
        raise InputError("exchanges_with: water can pass only between spheres, balls and dots.")
    if (inner.t2, inner.t1) != (outer.t2, outer.t1):
        raise InputError("exchanges_with: the two compartments must share their t2 and t1, or have none.")


def _compartment(where: str, entry: Any) -> Compartment:
    entry = _table(where, entry)
    if not isinstance(shape := entry.get("shape"), str) or shape not in SHAPES:
        raise InputError(f"{where}: shape is {shape!r}. Choose from: {', '.join(SHAPES)}.")
    _require_known(f"{where} ({shape})", entry, ("fraction", "shape", *SHAPES[shape].arguments, *OPTIONAL_KEYS))
    arguments = {key: _word(f"{where}: {key}", entry.get(key), _NAME) for key in SHAPES[shape].arguments}
    options = {key: _word(f"{where}: {key}", entry[key], _NAME) for key in OPTIONAL_KEYS if key in entry}
    return Compartment(_word(f"{where}: fraction", entry.get("fraction"), _NAME), shape, arguments, **options)


def _parameters(
    compartments: list[Compartment], values: dict[str, Any], details: dict[str, Any]
) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    for compartment in compartments:
        shape = compartment.shape
        uses: list[tuple[str, str, Kind]] = [(compartment.fraction, "", FRACTION)]
        uses += [(name, argument, shape.arguments[argument]) for argument, name in compartment.arguments.items()]
        times = ((compartment.t2, T2), (compartment.t1, T1), (compartment.lifetime, LIFETIME))
        uses += [(name, "", kind) for name, kind in times if name]
        for name, argument, kind in uses:
            if name in found and (kind is FRACTION or found[name].kind.unit != kind.unit):
                raise InputError(f"{name} names two different things. Only arguments of one unit can share a name.")
            if name not in found or kind.floor:
                noun = f"{argument} diffusivity".capitalize() if argument in ("parallel", "transverse") else kind.noun
                found[name] = Parameter(
                    name,
                    kind,
                    0.0,
                    1.0,
                    f"{noun} of the {shape.name}",
                    has_map=len(compartments) > 1 or kind is not FRACTION,
                )
    _require_known("parameters", values, tuple(found))
    _require_known("details", details, tuple(found))
    labels = [label_of(name + ending).lower() for name in found for ending in ("", "sd")] + [*OTHER_MAPS]
    if clashing := [name for name in found if labels.count(label_of(name).lower()) > 1]:
        raise InputError(f"{listing(clashing)}: would share its file name with another map. Choose another name.")
    return {name: _detailed(_bounded(one, values.get(name)), details.get(name, {})) for name, one in found.items()}


def _bounded(parameter: Parameter, value: Any) -> Parameter:
    if value is None and parameter.kind is FRACTION:
        return parameter
    low, high = value if isinstance(value, list) and len(value) == 2 else (value, value)
    if isinstance(high, str) and _is_number(low) and low == 0 and parameter.kind is DIFFUSIVITY:
        return replace(parameter, share_of=high)
    if not (_is_number(low) and _is_number(high)):
        found = "is missing" if value is None else f"is {value!r}"
        raise InputError(
            f"parameters.{parameter.name} {found}. Give a number for a constant, or bounds as [low, high]."
        )
    with blaming("parameters"):
        parameter = with_bounds(parameter, float(low), float(high))
    is_wide = parameter.kind is DIFFUSIVITY and parameter.low >= 1 and high >= _WIDE_RANGE * low
    return replace(parameter, on_log_scale=is_wide)


def _detailed(parameter: Parameter, given: Any) -> Parameter:
    where = f"details.{parameter.name}"
    _require_known(where, given := _table(where, given), _DETAILS)
    display, scale = given.get("display"), given.get("scale", "log" if parameter.on_log_scale else "linear")
    if display is not None and not (
        isinstance(display, list) and len(display) == 2 and all(map(_is_number, display)) and display[0] < display[1]
    ):
        raise InputError(f"{where}.display is {display!r}. Give [low, high].")
    if scale not in ("log", "linear") or (scale == "log" and (not parameter.low or parameter.kind is FRACTION)):
        raise InputError(f'{where}.scale is {scale!r}. Give "linear" or, with a lower bound above 0, "log".')
    if not (has_map := _flag(f"{where}.map", given.get("map", parameter.has_map))) and parameter.kind is not FRACTION:
        raise InputError(f"{where}.map: only a fraction can go without a map.")
    return replace(
        parameter,
        description=_text(f"{where}.description", given.get("description", parameter.description)),
        display=(display[0], display[1]) if display else None,
        below=_word(f"{where}.below", given["below"], _NAME) if "below" in given else None,
        on_log_scale=scale == "log",
        has_map=has_map,
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _require_known(where: str, table: dict[str, Any], known: tuple[str, ...]) -> None:
    if unknown := [key for key in table if key not in known]:
        raise InputError(
            f"{where}: has the key {listing(unknown)}, which nothing uses. Its keys are {listing(known, 40)}."
        )


def _table(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} is {value!r}. It must be a table of keys and values.")
    return value


def _word(where: str, value: Any, form: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(form, value):
        found = "is missing" if value is None else f"is {value!r}"
        raise InputError(f"{where} {found}. Give a short name of letters, digits and underscores, in quotation marks.")
    return value


def _text(where: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where} is {value!r}. Give text in quotation marks.")
    return " ".join(value.split())


def _flag(where: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{where} is {value!r}. Give true or false.")
    return value
