"""The uses of neighbours, on phantoms: error beside voxelwise scipy, lesion contrast against size, and false lesions.

The noise level is estimated from the data. The method was tuned on seed 1, with other grids.
"""

from dataclasses import replace

import numpy as np
import torch
from common import BRAIN, OTHER_BRAIN_PROTOCOL, PROSTATE, header, rmse, row
from fitters import axis_error
from scipy import ndimage

import verdictmri
from verdictmri.models.choice import ModelChoice
from verdictmri.simulation.phantom import FULL_SIGNAL, Phantom, scan_anatomy

CASES = {
    "prostate20": (PROSTATE, 30, (112, 104, 14), (1.3, 1.3, 5.0)),
    "brain153": (BRAIN, 40, (72, 80, 44), (2.0, 2.0, 2.0)),
    "another brain protocol": (OTHER_BRAIN_PROTOCOL, 40, (80, 84, 30), (1.7, 1.7, 3.0)),
}
NAMES, SCIPY_VOXELS, LESION_MM = ("fic", "fee", "radius"), 1500, (3, 5, 8, 12)
WAYS = {"voxelwise": {"voxelwise": True}, "default": {}, "spatial": {"spatial": True}}


class Scene:
    def __init__(self, protocol, snr, shape, voxel_size, seed):
        self.protocol, self.snr, self.shape, self.voxel_size, self.seed = protocol, snr, shape, voxel_size, seed
        points = (np.indices(shape).reshape(3, -1).T - np.subtract(shape, 1) / 2) * voxel_size
        self.model = ModelChoice().model_for(protocol)
        self.anatomy = Phantom(self.model, np.multiply(shape, voxel_size), seed).at(points)
        self.inside, self.random = self.anatomy.labels > 0, np.random.default_rng(seed)
        self.points, self.labels = points[self.inside], self.anatomy.labels[self.inside]

    def changed(self, fic=0.0, radius=1.0, density=1.0, t2=1.0):
        """More cells at the cost of the space around them, and the rest scaled."""
        old = self.anatomy
        new_fic = (old.values["fic"] + torch.as_tensor(fic)).clamp(0, 0.85)
        values = {"fic": new_fic, "fee": 1 - new_fic - old.values["fvasc"]}
        values["radius"] = old.values["radius"] * torch.as_tensor(radius)
        density, t2 = old.density * torch.as_tensor(density), old.t2_ms * torch.as_tensor(t2)
        return replace(old, values=old.values | values, density=density, t2_ms=t2)

    def textured(self):
        """Each voxel differs from the next: by 0.03 in f_ic, and by 5% in radius, density and T2."""
        noise = self.random.normal(size=(4, len(self.points)))
        return self.changed(0.03 * noise[0], *(1 + 0.05 * noise[1:]))

    def lesions(self, diameter):
        """Balls in the core tissue, 20 mm apart and clear of other tissues."""
        lesions, core = np.zeros(len(self.points), bool), self.labels == 2
        for centre in self.random.permutation(self.points[core])[:400] + self.random.uniform(-0.5, 0.5, (400, 3)):
            distance = np.linalg.norm(self.points - centre, axis=1)
            if core[distance < 8].all() and not lesions[distance < 14].any():
                lesions |= distance < diameter / 2
        return lesions

    def scan(self, anatomy):
        volumes, generator = np.arange(len(self.protocol)), torch.Generator().manual_seed(self.seed)
        signals = scan_anatomy(self.model, anatomy, self.protocol, volumes, FULL_SIGNAL / self.snr, generator)
        return signals.reshape(*self.shape, -1), {name: value.numpy() for name, value in anatomy.values.items()}

    def fit(self, signals, method="dl", chosen=None, **options):
        mask = self.inside.copy()
        mask[self.inside] = True if chosen is None else chosen
        options |= {"mask": mask.reshape(self.shape), "voxel_size": self.voxel_size}
        maps = verdictmri.fit(signals, self.protocol, method, **options)
        return {name: image[mask.reshape(self.shape)] for name, image in maps.items()}


def errors(name, scene, anatomy):
    signals, truth = scene.scan(anatomy)
    chosen = scene.random.permutation(len(scene.points)) < SCIPY_VOXELS
    scipy = scene.fit(signals, "nlls", chosen, solver="scipy")
    reference = [rmse(scipy[p], truth[p][chosen]) for p in NAMES]
    row(name, "scipy", *(f"{error:.3f}" for error in reference), "", "")
    for method, way in (("dl", "voxelwise"), ("dl", "default"), ("dl", "spatial"), ("nlls", "spatial")):
        maps = scene.fit(signals, method, **WAYS[way])
        cells = [f"{(e := rmse(maps[p], truth[p])):.3f} ({e / r:.2f})" for p, r in zip(NAMES, reference, strict=True)]
        honesty = [f"{rmse((maps[p] - truth[p]) / maps[f'{p}sd'], 0):.1f}" for p in NAMES if method == "dl"]
        axis = f"{np.nanmean(axis_error(maps, truth)):.1f}°" if "axis" in truth else ""
        row("", f"{method}, {way}", *cells, ", ".join(honesty), axis)


def contrast_kept(scene, diameter, contrast, t2, **options):
    """Of lesions with so much more f_ic, against the same voxels without them."""
    lesions = scene.lesions(diameter)
    scans = scene.changed(contrast * lesions, t2=np.where(lesions, t2, 1)), scene.anatomy
    with_them, without = (scene.fit(scene.scan(anatomy)[0], **options)["fic"][lesions].mean() for anatomy in scans)
    return (with_them - without) / contrast


def false_lesions(scene, **options):
    """The share of voxels whose f_ic is too high by 0.15: against the truth, and against the map's own level."""
    signals, truth = scene.scan(scene.anatomy)
    errors = scene.fit(signals, **options)["fic"] - truth["fic"]
    labels = scene.anatomy.labels[scene.anatomy.labels > 0]
    levels = ndimage.median(errors, labels, np.arange(labels.max() + 1))[labels]
    return f"{np.mean(errors > 0.15):.1%}, {np.mean(errors - levels > 0.15):.1%}"


if __name__ == "__main__":
    scenes = {name: Scene(*case, seed=23) for name, case in CASES.items()}
    header("Phantom", "Fitter", *(f"RMSE {name} (/ scipy's)" for name in NAMES), "RMS error / SD", "Mean axis error")
    for name, scene in scenes.items():
        errors(name, scene, scene.anatomy)
        errors(f"{name}, textured", scene, scene.textured())
    header("Phantom", "More f_ic, and the lesion's T2", *(f"{mm} mm" for mm in LESION_MM))
    for name, scene in scenes.items():
        for label, *lesion in (("0.3, 25% shorter", 0.3, 0.75), ("0.3, the same", 0.3, 1), ("0.1, the same", 0.1, 1)):
            row(name, label, *(f"{contrast_kept(scene, mm, *lesion, spatial=True):.0%}" for mm in LESION_MM))
    header("Phantom", "Contrast of 5 mm with 0.1 more f_ic, over voxelwise", *(f"False lesions, {way}" for way in WAYS))
    for name, scene in scenes.items():
        # The same lesions for both, in several rounds, since a few voxels are noisy.
        kept = np.zeros(2)
        for seed in range(6):
            for number, way in enumerate(("default", "voxelwise")):
                scene.random = np.random.default_rng(seed)
                kept[number] += contrast_kept(scene, 5, 0.1, 1, **WAYS[way])
        row(name, f"{kept[0] / kept[1]:.0%}", *(false_lesions(scene, **way) for way in WAYS.values()))
