"""The page of one scan: a reading station that the scripts in templates/viewer draw."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations

from verdictmri.io.nifti import Grid, mask_header
from verdictmri.models.parameters import Quantity
from verdictmri.models.signal_model import SignalModel
from verdictmri.report.packing import packed, packed_picture, packed_values, step_for
from verdictmri.report.pages import render
from verdictmri.runtime import in_threads
from verdictmri.stats.comparison import PRESENT

_PAGE_BYTES, _LEAST_ANATOMY_BYTES = 14_500_000, 1_500_000
_SIGNAL_STEP = 0.01  # of a b0
_HEADROOM = 2.0  # a picture keeps values up to this many times its window


class Picture(NamedTuple):
    title: str
    values: np.ndarray
    grid: Grid
    window: float  # from 0


class ShellSignals(NamedTuple):
    """Each shell's mean over its b0, for the voxels of the mask in Fortran's order: (shells, voxels)."""

    b: list[float]
    names: list[str]
    measured: np.ndarray
    fitted: np.ndarray


@dataclass(frozen=True)
class Images:
    grid: Grid
    maps: Mapping[str, np.ndarray]
    mask: np.ndarray
    clinical: dict[str, Quantity]  # of the maps that stand beside the model's own, in grey
    anatomy: Picture
    high_b: Picture
    shells: ShellSignals
    regions: Mapping[str, np.ndarray]  # the places of their voxels, in Fortran's order


def scan_page(model: SignalModel, images: Images, threads: int, **facts: Any) -> bytes:
    """`facts` are the text and tables that scan.html asks for. The shells' signals are overwritten, to save memory."""
    grid, panels = images.grid, _panels(model, images, facts["sidecar"]["NotDetermined"])
    inside = np.flatnonzero(images.mask.ravel("F"))
    jobs: dict[str, Callable[[], Any]] = {}

    def add_map(name: str, image: np.ndarray, step: float) -> None:
        jobs[name] = lambda: packed_values(image.ravel("F")[inside], step)

    for panel in (panel for panel in panels if panel["name"] != "axis"):
        add_map(panel["name"], images.maps[panel["name"]], panel["step"])
        if panel["sd"]:
            add_map(panel["sd"], images.maps[panel["sd"]], panel["step"])
    for along in range(3) if model.has_axis else ():
        add_map(f"_axis{along}", np.abs(images.maps["axis"][..., along]), 0.04)
    if "unexplained" in images.maps:
        add_map("unexplained", images.maps["unexplained"], 1)
    measured, misfit = images.shells.measured, images.shells.fitted
    for own, gap in zip(measured, misfit, strict=True):
        own[:] = (own.clip(-0.5, 2) / _SIGNAL_STEP).round() * _SIGNAL_STEP
        gap[:] = (gap - own).clip(-2, 2)
    jobs["_measured"] = partial(packed_values, measured, _SIGNAL_STEP)
    jobs["_misfit"] = partial(packed_values, misfit, _SIGNAL_STEP)
    layers = dict(zip(jobs, in_threads(lambda job: job(), list(jobs.values()), threads), strict=True))

    pictures = {"highb": _picture(images.high_b, images, np.inf)}
    used = sum(len(layer["codes"]) for layer in (*layers.values(), *pictures.values()))
    pictures["anatomy"] = _picture(images.anatomy, images, max(0.75 * (_PAGE_BYTES - used), _LEAST_ANATOMY_BYTES))
    marked = (np.isin(np.arange(images.mask.size), places) for places in images.regions.values())
    viewer = _geometry(grid) | {
        "panels": panels,
        "layers": layers,
        "pictures": pictures,
        "mask": packed(images.mask.ravel("F")),
        "shells": {"b": images.shells.b, "names": images.shells.names},
        "regions": [{"name": name, "mask": packed(own)} for name, own in zip(images.regions, marked, strict=True)],
        "header": base64.b64encode(mask_header(grid)).decode(),
        "scan": facts["name"],
    }
    return render("scan.html", model=model, viewer=viewer, **facts)


def _geometry(grid: Grid) -> dict[str, Any]:
    """Volumes stay as they are stored. `axes` has the stored axis that is nearest to right, anterior and superior."""
    turn = orientations.io_orientation(grid.affine)
    axes = turn[:, 0].argsort()
    shape, size = np.array(grid.shape)[axes], grid.voxel_size[axes]
    # It opens on the axial plane, unless the slices are plainly thick or few along another axis.
    across = size.argmax() if size.max() > 1.2 * np.median(size) else shape.argmin() if shape.min() < 4 else 2
    return {
        "shape": grid.shape,
        "size": grid.voxel_size.tolist(),
        "affine": grid.affine.tolist(),
        "voxelMl": abs(np.linalg.det(grid.affine)) / 1000,
        "axes": axes.tolist(),
        "signs": turn[axes, 1].tolist(),
        "across": int(across),
    }


def _picture(picture: Picture, images: Images, most_bytes: float) -> dict[str, Any]:
    """At its own resolution, but only as far as the maps reach."""
    from_maps = np.linalg.inv(picture.grid.affine) @ images.grid.affine
    corners = np.c_[list(product(*((-0.5, count - 0.5) for count in images.grid.shape))), np.ones(8)] @ from_maps.T
    starts = np.floor(corners[:, :3].min(axis=0)).astype(int).clip(0, np.subtract(picture.values.shape, 1))
    ends = np.maximum(np.ceil(corners[:, :3].max(axis=0)).astype(int) + 1, starts + 1)
    from_maps[:3, 3] -= starts
    cut = picture.values[tuple(map(slice, starts, ends))]
    described = {"title": picture.title, "range": (0, float(f"{picture.window:.3g}")), "fromMaps": from_maps.tolist()}
    return packed_picture(cut, _HEADROOM * picture.window, most_bytes) | described


def _panels(model: SignalModel, images: Images, not_determined: Mapping[str, str]) -> list[dict[str, Any]]:
    main, radius = model.main_map, model.cells.arguments["radius"] if model.cells else ""
    panels = []
    for name in dict.fromkeys([main, *images.clinical, *model.free, f"{main}sd", f"{radius}sd", "axis", "chi2"]):
        if name not in images.maps:
            continue
        quantity = images.clinical.get(name) or model.quantity(name)
        parameter = name if name in model.all_parameters else name.removesuffix("sd")
        fraction = model.fraction_holding(parameter)
        display = quantity.display if quantity.display[1] else (0, float(np.nanmax(images.maps[name])) or 1)
        panel = {
            "name": name,
            "title": "Axis" if name == "axis" else quantity.description.partition(": near")[0],
            "unit": "" if quantity.unit == "1" else quantity.unit,
            "range": display,
            "step": step_for(display if parameter == name else model.quantity(parameter).display),
            "sd": f"{name}sd" if f"{name}sd" in images.maps else None,
            "isRead": name in (*model.bounds, *images.clinical),  # in the line of values, and in a region's statistics
            "isOpen": parameter in not_determined,
            "fades": fraction,
            "faint": PRESENT * model.quantity(fraction).display[1] if fraction else 0,
            "grey": name in images.clinical or (model.is_log_linear and name == main),
        }
        panels.append(panel)
    return panels
