"""A body of several tissues with lesions, defined at every point in space so that it can be scanned in any pose."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.equation import Values, within_bounds
from verdictmri.models.noise import add_rician_noise
from verdictmri.models.signal_model import Compartment, SignalModel
from verdictmri.runtime import chunks
from verdictmri.simulation.training_signals import relaxed_signal

FULL_SIGNAL = 1000.0  # the b0 of typical tissue at the shortest echo time; SNR is this over σ
_SLOWEST_FREE_WATER = 2.9  # µm²/ms
_VARIATION = 0.12  # the largest relative drift of a parameter within a tissue


class Tissue(NamedTuple):
    name: str
    density: float
    t2_ms: float
    fic: float
    fvasc: float
    radius: float
    dic: float = 2.0
    dpar: float = 2.0
    dtra: float = 2.0
    dee: float = 2.0
    ffw: float = 0.0
    dp: float = 30.0


# Plausible rather than measured. In the order of the labels: rim, core, fluid, surround, tumour, then the lesions.
_BRAIN = (
    Tissue("grey matter", 1.05, 95, 0.35, 0.06, 7.0, 1.8, 1.3, 0.85),
    Tissue("white matter", 0.9, 75, 0.25, 0.03, 3.5, 1.2, 1.9, 0.35),
    Tissue("fluid", 1.5, 380, 0.03, 0.05, 10.0, 1.5, 2.65, 2.3, ffw=0.6),
    Tissue("oedema", 1.2, 160, 0.12, 0.04, 6.0, 1.5, 2.1, 1.1, ffw=0.25),
    Tissue("tumour", 1.15, 120, 0.55, 0.12, 10.0, 1.5, 1.7, 1.0),
    Tissue("lesion 12 mm", 1.1, 110, 0.6, 0.1, 8.0, 1.3, 1.6, 0.9),
    Tissue("lesion 8 mm", 1.1, 110, 0.6, 0.08, 7.0, 1.3, 1.6, 0.9),
    Tissue("lesion 5 mm", 1.1, 110, 0.6, 0.08, 7.0, 1.3, 1.6, 0.9),
)
_PROSTATE = (
    Tissue("peripheral zone", 1.15, 130, 0.15, 0.1, 9.0),
    Tissue("transition zone", 0.95, 85, 0.3, 0.2, 8.0, dee=1.6, dp=20),
    Tissue("fluid", 1.5, 380, 0.03, 0.12, 10.0, dee=2.6),
    Tissue("inflammation", 1.05, 105, 0.22, 0.25, 6.0),
    Tissue("tumour", 0.85, 65, 0.58, 0.15, 10.5, dee=1.4, dp=50),
    Tissue("lesion 12 mm", 0.85, 65, 0.6, 0.12, 9.5),
    Tissue("lesion 8 mm", 0.85, 70, 0.6, 0.12, 9.0),
    Tissue("lesion 5 mm", 0.85, 70, 0.6, 0.12, 9.0),
)
_AROUND_THE_GLAND = (
    Tissue("muscle", 0.55, 35, 0.03, 0.12, 12.0, dee=1.6),
    Tissue("fat", 0.15, 80, 0.2, 0.05, 4.0),  # suppressed
    Tissue("bone", 0.04, 40, 0.1, 0.1, 6.0),
    Tissue("bladder", 1.7, 500, 0.001, 0.001, 10.0, dee=3.0),
)
_GLAND = np.array([0.5, 0.45, 0.9])  # its size, as a share of the pelvis


@dataclass(frozen=True)
class Anatomy:
    """The phantom at some points. All but `labels` cover only the points inside the body."""

    labels: np.ndarray  # 0 outside, else 1 + the index of the tissue
    values: Values
    density: torch.Tensor
    t2_ms: torch.Tensor


def is_for_the_brain(model: SignalModel) -> bool:
    return model.has_axis or model.is_powder_average


def typical_tissues(model: SignalModel) -> dict[str, dict[str, float]]:
    """The model's scalars in the phantom's outer tissue and in its tumour, and `t2` in ms."""
    organ, found = _BRAIN if is_for_the_brain(model) else _PROSTATE, {}
    for name, tissue in {"benign": organ[0], "malignant": organ[4]}.items():
        fields = {key: torch.tensor([getattr(tissue, key)], dtype=torch.float64) for key in Tissue._fields[1:]}
        found[name] = {"t2": float(tissue.t2_ms)} | {key: float(v) for key, v in _model_values(model, fields).items()}
    return found


class Phantom:
    def __init__(self, model: SignalModel, extent_mm: np.ndarray, seed: int, in_pelvis: bool = False) -> None:
        """The body is centred on the origin and nearly fills `extent_mm` along right, anterior and superior."""
        self.model, self.seed = model, seed
        self.organ = _BRAIN if is_for_the_brain(model) else _PROSTATE
        self.tissues = self.organ + (_AROUND_THE_GLAND if in_pelvis else ())
        self._half = np.asarray(extent_mm) * [0.4, 0.44, 0.44] * (_GLAND if in_pelvis else 1)

    def at(self, points_mm: np.ndarray) -> Anatomy:
        """`points_mm` is (n, 3), in RAS+."""
        random = np.random.default_rng(self.seed)
        labels = self._labels(points_mm / self._half, random)
        place = points_mm[labels > 0] / self._half
        fields = {}
        for name in Tissue._fields[1:]:
            drift = np.sin(place @ random.normal(0, 2, (3, 3)) + random.uniform(0, 2 * np.pi, 3)).mean(axis=1)
            typical = np.array([getattr(tissue, name) for tissue in self.tissues])[labels[labels > 0] - 1]
            fields[name] = torch.from_numpy(typical * (1 + _VARIATION * drift))
        values = _model_values(self.model, fields)
        if self.model.has_axis:
            # Fibres circle the centre, and tilt from front to back.
            x, y, _ = place.T
            axis = np.stack([-y, x, 0.25 + 0.6 * y], axis=1)
            values["axis"] = torch.from_numpy(axis / np.linalg.norm(axis, axis=1, keepdims=True))
        return Anatomy(labels, values, fields["density"], fields["t2_ms"])

    def _labels(self, place: np.ndarray, random: np.random.Generator) -> np.ndarray:
        def within(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...] | float) -> np.ndarray:
            return np.square((place - centre) / radii).sum(axis=1) < 1

        def near(*centre: float) -> np.ndarray:
            return centre + random.uniform(-0.04, 0.04, 3)

        radius = np.linalg.norm(place, axis=1)
        folds = 0.06 * np.sin(7 * np.arctan2(place[:, 1], place[:, 0]) + random.uniform(0, 6)) * np.cos(4 * place[:, 2])
        tumour = near(-0.42, 0.22, 0)
        regions = [
            radius < 1,
            radius < 0.78 + folds,
            within((0.1, -0.1, 0.1), (0.09, 0.3, 0.35)) | within((-0.12, -0.2, 0.1), (0.08, 0.22, 0.3)),
            within(tumour, (0.34, 0.34, 0.5)),
            within(tumour, (0.23, 0.22, 0.34)),
            within(near(0.42, 0.3, 0), 6 / self._half),
            within(near(0.4, -0.35, 0), 4 / self._half),
            within(near(-0.35, -0.45, 0), 2.5 / self._half),
        ]
        labels = np.zeros(len(place), np.uint8)
        for label, region in enumerate(regions, start=1):
            labels[region & regions[0]] = label
        if self.tissues != self.organ:
            x, y, z = (place * _GLAND).T
            bladder = np.square([x / 0.35, (y - 0.66) / 0.17, z / 1.1]).sum(axis=0) < 1
            around = [np.hypot(x, y) < 0.92, np.hypot(x, y) < 1.08, np.hypot(np.abs(x) - 0.72, y) < 0.15, bladder]
            for number in (2, 3, 0, 1):
                labels[around[number] & (labels == 0)] = len(self.organ) + 1 + number
        return labels


def _model_values(model: SignalModel, tissue: Values) -> Values:
    """Any model's parameters in this tissue. Each compartment takes the part that its shape and its speed suggest."""
    parts = [_part_played(model, compartment) for compartment in model.compartments]
    amounts = {"cells": tissue["fic"], "vessels": tissue["fvasc"], "free water": tissue["ffw"]}
    amounts["trapped water"] = tissue["fic"] / 5
    amounts["neurites"] = 0.7 * (1 - tissue["fic"]) * (1 - tissue["dtra"] / tissue["dpar"]).clamp_min(0.05)
    named = [amount for part, amount in amounts.items() if part in parts]
    amounts["extracellular"] = (1 - sum(named, 0 * tissue["fic"])).clamp_min(0.02)
    total = sum(amounts[part] for part in dict.fromkeys(parts))
    # In a model without cells, they slow the water around them instead.
    hindered = tissue["dee"] if "cells" in parts else tissue["dee"] * (1 - tissue["fic"]) ** 1.5
    speeds = {"cells": tissue["dic"], "vessels": tissue["dp"], "free water": 3 + 0 * hindered}
    speeds["neurites"] = tissue["dpar"]
    if "neurites" in parts:
        hindered = (tissue["dpar"] + 2 * tissue["dtra"]) / 3

    values = {}
    for compartment, part in zip(model.compartments, parts, strict=True):
        values[compartment.fraction] = amounts[part] / parts.count(part) / total
        typical = {"radius": tissue["radius"], "parallel": tissue["dpar"], "transverse": tissue["dtra"]}
        typical["diffusivity"] = speeds.get(part, hindered)
        values |= {name: typical[argument] for argument, name in compartment.arguments.items()}
        if compartment.t2:
            values[compartment.t2] = tissue["t2_ms"] * (0.7 if part == "cells" else 2.5)
        if compartment.t1:
            values[compartment.t1] = 1500 * (tissue["t2_ms"] / 100) ** 0.5
        if compartment.lifetime:
            values[compartment.lifetime] = 300 - 300 * tissue["fic"]  # tumour cells leak most
    for parameter in (parameter for parameter in model.parameters if not parameter.share_of):
        # A value outside the bounds is moved inside, where it still varies.
        own = values[parameter.name]
        middle = (parameter.low + parameter.high) / 2
        is_outside = (own < parameter.low) | (own > parameter.high)
        values[parameter.name] = torch.where(is_outside, parameter.at(own / (own + middle)), own)
    return within_bounds(model, {name: values[name] for name in model.scalars})


def _part_played(model: SignalModel, compartment: Compartment) -> str:
    if compartment.shape.is_restricted:
        return "cells"
    if not compartment.arguments:
        return "trapped water"
    if model.is_blood(compartment):
        return "vessels"
    if model.is_powder_average and compartment.shape_name == "astrosticks":
        return "neurites"
    name = compartment.arguments.get("diffusivity")
    return "free water" if name and model.extremes(name)[0] >= _SLOWEST_FREE_WATER else "extracellular"


def scan_anatomy(
    model: SignalModel,
    anatomy: Anatomy,
    protocol: Protocol,
    volumes: np.ndarray,
    sigma: float,
    generator: torch.Generator,
) -> np.ndarray:
    """Magnitudes (points, volumes) of some of the protocol's volumes, with T2 decay and Rician noise."""
    inside = np.flatnonzero(anatomy.labels)
    signals = np.zeros((len(anatomy.labels), len(volumes)), np.float32, order="F")
    for chunk in chunks(len(inside), max(1, 2**20 // len(protocol))):
        values = {name: value[chunk] for name, value in anatomy.values.items()}
        clean = relaxed_signal(model, protocol, values, anatomy.t2_ms[chunk], volumes)
        signals[inside[chunk]] = (FULL_SIGNAL * anatomy.density[chunk, None] * clean).numpy()
    for volume in signals.T if sigma else ():
        volume[:] = add_rician_noise(torch.from_numpy(volume), sigma, generator).numpy()
    return signals
