"""Rigid registration of two b0 images, and whether to believe it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from verdictmri.errors import InputError
from verdictmri.io.nifti import Grid

MAX_SHIFT_MM, MAX_TURN_DEGREES = 30.0, 15.0
_SMOOTHING_VOXELS = 1.0  # without it, interpolation averages noise and so favours half-voxel shifts
_SMALLEST_GRID = (4, 16, 16)
_SAMPLES = 12_000
_LEAST_STRUCTURE = 0.7  # the share of the reference's edges that must be anatomy rather than noise
_LEAST_AGREEMENT = 0.75
_LEAST_GAIN = 0.002
_LEAST_MOVEMENT_VOXELS = 0.15


@dataclass(frozen=True)
class Picture:
    """A b0 image, its grid and its noise level."""

    values: np.ndarray
    grid: Grid
    sigma: float

    @cached_property
    def as_reference(self) -> tuple["Picture", np.ndarray]:
        """Smoothed, and its edges. Every other series needs them."""
        smoothed = _smoothed(self, self.grid)
        return smoothed, _edges(smoothed.values, self.grid)


@dataclass(frozen=True)
class Alignment:
    status: str  # reference, still, corrected, or unchecked
    matrix: np.ndarray  # from a point of the anatomy in the reference to where it is in this series; RAS+, mm
    agreement: float = np.nan
    reason: str = ""

    @classmethod
    def unmoved(cls, status: str, agreement: float = np.nan, reason: str = "") -> "Alignment":
        return cls(status, np.eye(4), agreement, reason)

    def shift_mm(self, grid: Grid) -> np.ndarray:
        """Of the centre of the grid."""
        centre = grid.affine @ [*(np.subtract(grid.shape, 1) / 2), 1]
        return (self.matrix @ centre - centre)[:3]

    def size(self, grid: Grid) -> tuple[float, float]:
        """The shift in mm and the turn in degrees; NaN if they are not known."""
        if self.status == "unchecked":
            return np.nan, np.nan
        return float(np.linalg.norm(self.shift_mm(grid))), float(np.linalg.norm(self.turn_degrees))

    @property
    def turn_degrees(self) -> np.ndarray:
        """The rotation vector."""
        turn = sitk.VersorTransform()
        turn.SetMatrix(self.matrix[:3, :3].ravel().tolist())
        *axis, cosine = turn.GetVersor()  # of half the angle, as is the sine that is the axis's length
        return np.degrees(2 * np.array(axis) / np.sinc(np.arctan2(np.linalg.norm(axis), cosine) / np.pi))


def align(reference: Picture, series: Picture, mask: np.ndarray | None = None) -> Alignment:
    """Find how the anatomy moved. Raises an InputError if the images still disagree afterwards.

    The whole image proposes the motion, since a mask may hold too little to register. Where it holds enough, the motion
    is believed only if it improves the match there.
    """
    if any((np.sort(picture.grid.shape) < _SMALLEST_GRID).any() for picture in (reference, series)):
        return Alignment.unmoved("unchecked", reason="the image is too small to register")
    (fixed, edges), moving = reference.as_reference, _smoothed(series, reference.grid)
    noise, series_noise = _noise_edges(fixed), _noise_edges(moving)

    def has_structure(edges: np.ndarray) -> bool:
        return noise < (1 - _LEAST_STRUCTURE) * np.einsum("kv,kv->v", edges, edges).mean(dtype=float)

    def everywhere(matrix: np.ndarray) -> float:
        moved = resample(moving.values, moving.grid, fixed.grid, matrix)
        return _agreement(edges, _edges(moved, fixed.grid), noise, series_noise)

    def in_mask(matrix: np.ndarray) -> float:
        assert mask is not None
        moved = resample(series.values, series.grid, fixed.grid, matrix)
        return _agreement(masked_edges, _edges_within(moved, fixed.grid, mask), noise, series_noise)

    masked_edges = edges if mask is None else _edges_within(reference.values, fixed.grid, mask)
    agreement = in_mask if mask is not None and has_structure(masked_edges) else everywhere
    if agreement is everywhere and not has_structure(edges):
        return Alignment.unmoved("unchecked", reason="the reference b0 has too little structure to register")
    before = agreement(np.eye(4))
    matrix = rigid_transform(fixed, moving)
    tissue = np.argwhere(fixed.values > fixed.values.mean())[::7]
    in_voxels = np.linalg.inv(fixed.grid.affine) @ matrix @ fixed.grid.affine - np.eye(4)
    movement = np.linalg.norm(tissue @ in_voxels[:3, :3].T + in_voxels[:3, 3], axis=1).max(initial=0)
    found = Alignment.unmoved("still", before)
    if movement >= _LEAST_MOVEMENT_VOXELS and (after := agreement(matrix)) > before + _LEAST_GAIN:
        found = Alignment("corrected", matrix, after)
    if agreement is in_mask and found.agreement < _LEAST_AGREEMENT:
        found = replace(found, agreement=max(found.agreement, everywhere(found.matrix)))
    shift, turn = found.size(fixed.grid)
    if not (found.agreement >= _LEAST_AGREEMENT and shift <= MAX_SHIFT_MM and turn <= MAX_TURN_DEGREES):
        raise InputError(
            f"registration to the reference b0 failed: after a shift of {shift:.1f} mm and a turn of {turn:.1f}°, "
            f"edges agree by {found.agreement:.2f} ({_LEAST_AGREEMENT} is needed, within {MAX_SHIFT_MM:.0f} mm "
            f"and {MAX_TURN_DEGREES:.0f}°). Look at both images. Leave the series out or, if they do line up, give "
            "--no-motion-correction."
        )
    return found


def rigid_transform(fixed: Picture, moving: Picture) -> np.ndarray:
    """Maximise mutual information, which tolerates the other contrast of another echo time. Identity on failure."""
    images = [_to_itk(picture.values, picture.grid) for picture in (fixed, moving)]
    transform = sitk.Euler3DTransform()
    transform.SetCenter((fixed.grid.affine @ [*(np.subtract(fixed.grid.shape, 1) / 2), 1])[:3].tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, _SAMPLES / fixed.values.size), 1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    voxel = float(fixed.grid.voxel_size.min())
    method.SetOptimizerAsRegularStepGradientDescent(voxel, voxel / 200, 200, 0.7, 1e-12)
    # A radian moves the tissue about as far as the body's radius.
    radius = float(np.sort(fixed.grid.voxel_size * fixed.grid.shape)[1]) / 4
    method.SetOptimizerScales([radius**2] * 3 + [1.0] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    # One thread: sums over several come in no fixed order, and reruns must give the same maps.
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    try:
        method.Execute(*images)
    except RuntimeError:
        return np.eye(4)
    rotation, centre = np.reshape(transform.GetMatrix(), (3, 3)), np.array(transform.GetCenter())
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, centre + transform.GetTranslation() - rotation @ centre
    return matrix


def resample(values: np.ndarray, source: Grid, target: Grid, matrix: np.ndarray, nearest: bool = False) -> np.ndarray:
    """One volume on the target grid, where `matrix` leads from target to source space. NaN outside the source."""
    in_voxels = np.linalg.inv(source.affine) @ matrix @ target.affine
    if source.shape == target.shape and np.allclose(in_voxels, np.eye(4), rtol=0, atol=1e-9):
        return values
    image = sitk.GetImageFromArray(values.T)
    transform = sitk.AffineTransform(in_voxels[:3, :3].ravel().tolist(), in_voxels[:3, 3].tolist())
    # Splines ring at the body's edge; on phantoms they gave larger errors than linear interpolation.
    interpolator = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    resampler = sitk.ResampleImageFilter()
    resampler.SetSize(target.shape)
    resampler.SetTransform(transform)
    resampler.SetInterpolator(interpolator)
    resampler.SetDefaultPixelValue(np.nan)
    resampler.SetNumberOfThreads(1)
    return sitk.GetArrayFromImage(resampler.Execute(image)).T


def _to_itk(values: np.ndarray, grid: Grid) -> Any:
    """ITK takes its space for LPS, but any one frame serves if both images are in it."""
    image = sitk.GetImageFromArray(values.T)
    image.SetSpacing(grid.voxel_size.tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.voxel_size).ravel().tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())
    return image


def _smoothed(picture: Picture, like: Grid) -> Picture:
    """Blurred by the same distance as an image on the grid `like`, with spikes cut and NaNs filled from around."""
    valid = np.isfinite(picture.values)
    values = np.where(valid, picture.values, np.float32(0))
    values = values.clip(0, np.quantile(values[valid], 0.999) if valid.any() else 0)
    width = np.maximum(_SMOOTHING_VOXELS * like.voxel_size.min() / picture.grid.voxel_size, 0.6)
    blurred = ndimage.gaussian_filter(values, width)
    if not valid.all():
        blurred /= ndimage.gaussian_filter(valid.astype(np.float32), width).clip(min=0.01)
    return Picture(blurred, picture.grid, picture.sigma)


def _edges(values: np.ndarray, grid: Grid) -> np.ndarray:
    """The gradient, (3, voxels)."""
    return np.stack([slope.ravel("F") for slope in np.gradient(values, *grid.voxel_size.astype(np.float32))])


def _edges_within(values: np.ndarray, grid: Grid, mask: np.ndarray) -> np.ndarray:
    """The smoothed gradient, (3, voxels of the mask), from the values in the mask alone."""
    smoothed = _smoothed(Picture(np.where(mask, values, np.float32(np.nan)), grid, 0), grid)
    return _edges(smoothed.values, grid)[:, mask.ravel("F")]


def _noise_edges(picture: Picture) -> float:
    """The mean squared gradient that noise alone leaves after smoothing."""
    impulse = np.zeros((13, 13, 13), np.float32)
    impulse[6, 6, 6] = picture.sigma
    width = np.maximum(_SMOOTHING_VOXELS * picture.grid.voxel_size.min() / picture.grid.voxel_size, 0.6)
    return float(np.square(_edges(ndimage.gaussian_filter(impulse, width), picture.grid)).sum())


def _agreement(first: np.ndarray, second: np.ndarray, first_noise: float, second_noise: float) -> float:
    """1 if edges lie in the same places and directions, whichever side is brighter; about 0.4 for unrelated images."""
    shared = np.isfinite(second).all(axis=0)
    if shared.mean() < 0.1:
        return 0.0

    def mean_product(a: np.ndarray, b: np.ndarray) -> float:
        return np.abs(np.einsum("kv,kv->v", a, b))[shared].mean(dtype=float)

    powers = np.array([mean_product(first, first), mean_product(second, second)])
    # Noise is not held against an image, up to the point where it is most of the image.
    powers = np.maximum(powers - [first_noise, second_noise], 0.6 * powers)
    return float(mean_product(first, second) / np.sqrt(powers.prod() + 1e-300))
