"""Pooling each voxel's signal with those of its neighbours that hold the same tissue.

Likeness is judged on a guide of a few numbers per voxel. One voxel's guide is too noisy to show a faint edge, so the
guide is itself pooled first, over a smaller neighbourhood.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from verdictmri.acquisition.echoes import echo_labels
from verdictmri.acquisition.protocol import DIRECTIONS_FOR_AN_AXIS, Protocol
from verdictmri.devices import reproducible
from verdictmri.models.axes import quadratic_terms
from verdictmri.models.noise import NoiseLevels
from verdictmri.preprocess.signals import Signals
from verdictmri.runtime import chunks, in_threads

_NEAR, _FAR, _REACH = 26, 120, 6  # neighbours for the guide and for the signal, and the most voxels along an axis
_DIMENSIONS = 6
# A weight falls to 1/e at this many times the squared distance that noise leaves, or at these relative differences.
_NOISE_MULTIPLE, _SHAPE_TOLERANCE, _GAIN_TOLERANCE = 2.0, 0.02, 0.2
_TAPER = 2.5  # the farthest neighbour weighs e^−2.5 of the nearest, so that thin regions keep their own value
_CHUNK = 1024


class Pooled:
    """A source of the voxels `rows` for a fitter. No other voxel contributes, so nothing leaks in past a mask.

    Magnitudes are averaged, which lowers the scatter and keeps the floor. For a log-linear fit, logarithms are
    (`in_logs`). The columns of `carried`, a row for each voxel, are averaged in the same way, into `carried_means`.
    """

    def __init__(
        self,
        signals: Signals,
        rows: np.ndarray,
        voxel_size: np.ndarray,
        in_logs: bool,
        threads: int,
        carried: np.ndarray | None = None,
    ) -> None:
        table, protocol, noise = signals.table, signals.protocol, signals.noise
        self._signals, self._rows, self._in_logs = signals, rows, in_logs
        self._taper = _TAPER if carried is None else 0  # what is carried mixes alike, which undoes the mixing
        # In an image that was interpolated, voxels are taken an acquired voxel apart, where their noise is independent.
        oversampling = np.ones(len(table.grid)) if noise.oversampling is None else noise.oversampling
        stride = np.floor(oversampling + 0.6).astype(int)
        self._correlation = float(np.maximum(oversampling / stride, 1).prod())
        self._window = _Window(table.unflatten(np.arange(len(table))), rows, voxel_size, stride)
        sigma = noise.scatter.clip(min=1e-6 * signals.baselines.images.max(axis=0)[rows].max())
        self._sigma = torch.tensor(sigma, dtype=torch.float32)
        carried = np.zeros((len(rows), 0), np.float32) if carried is None else carried
        self.carried_means = np.empty(carried.shape, np.float32)
        self.counts = np.ones(len(rows), np.float32)  # how many voxels each mean is worth
        means, projection = _summaries(protocol)
        # What is averaged, in units of the noise. The last row stands for every place without a voxel.
        # numpy's zeros cost nothing until the threads fill them.
        self._terms, summary, self._carried = (
            torch.from_numpy(np.zeros((len(rows) + 1, n), np.float32)) for n in (*projection.shape, carried.shape[1])
        )
        self._whole = torch.zeros(len(rows) + 1)

        def each(work: Callable[[slice], None]) -> None:
            list(in_threads(work, chunks(len(rows), _CHUNK), threads))

        def read(chunk: slice) -> None:
            snr = torch.from_numpy(table.rows(rows[chunk])).contiguous().div_(self._sigma)
            dropout = ((1 - snr.sign()) @ means > 0) & (snr @ means > 4)
            self._whole[chunk] = whole = (
                snr.sum(1) + torch.from_numpy(carried[chunk]).sum(1)
            ).isfinite() & ~dropout.any(1)
            snr[(~whole).nonzero()[:, 0]] = 0
            summary[chunk], self._carried[chunk] = snr @ projection, torch.from_numpy(carried[chunk]).nan_to_num()
            self._terms[chunk] = torch.where(snr > 0, snr, 0.3).log_() if in_logs else snr

        def pool_guide(chunk: slice) -> None:
            near, weights = self._weights(chunk, _NEAR)
            guide[chunk] = embedding_bag(near, self._guide, per_sample_weights=weights, mode="sum")
            variance[chunk] *= weights.square().sum(1)

        with reproducible():
            each(read)
            strength = summary.norm(dim=1, keepdim=True).clamp_min(1)
            shape = summary.div_(strength)
            self._guide = torch.cat([shape @ self._principal_components(shape, strength), strength.log()], dim=1)
            self._variance = strength[:, 0] ** -2
            self._variance[:-1] *= torch.as_tensor(noise.gain_of(rows)) ** 2
            guide, variance = self._guide.clone(), self._variance.clone()
            each(pool_guide)
            self._guide, self._variance = guide, variance

    def __call__(self, chunk: slice) -> tuple[Tensor, NoiseLevels]:
        """The signals, and the noise left in each voxel. One with a missing value is passed on as it is."""
        parts = [
            self._pool(slice(chunk.start + c.start, chunk.start + c.stop))
            for c in chunks(chunk.stop - chunk.start, _CHUNK)
        ]
        signal, left = map(torch.cat, zip(*parts, strict=True))
        broken = (self._whole[chunk] == 0).nonzero()[:, 0]
        signal[broken] = torch.from_numpy(self._signals.table.rows(self._rows[chunk][broken.numpy()]))
        scatter, floor, gain, _ = self._signals.noise.at(self._rows[chunk])
        lowered = left[:, 0].sqrt() * (1 if gain is None else gain)
        return signal, NoiseLevels(scatter, scatter if floor is None else floor, lowered, gain)

    def _pool(self, chunk: slice) -> tuple[Tensor, Tensor]:
        near, weights = self._weights(chunk, _FAR, self._taper)
        left = (weights.square().sum(1, keepdim=True) * self._correlation).clamp_max_(1)  # of the noise variance
        self.counts[chunk] = left[:, 0].reciprocal().numpy()
        if self.carried_means.size:
            self.carried_means[chunk] = embedding_bag(
                near, self._carried, per_sample_weights=weights, mode="sum"
            ).numpy()
        mean = embedding_bag(near, self._terms, per_sample_weights=weights, mode="sum")
        return (mean.exp_() if self._in_logs else mean).mul_(self._sigma), left

    def _principal_components(self, shape: Tensor, strength: Tensor) -> Tensor:
        """Those in which neighbours differ most beyond noise. The others would only add noise to the distances."""
        some = slice(0, len(self._rows), max(1, len(self._rows) // 30_000))
        far = self._window.neighbours(some, _NEAR)[:, -3:]
        scale = self._whole[far] * self._whole[some, None] * strength[some].minimum(strength[far, 0])
        gaps = ((shape[far] - shape[some, None]) * scale[..., None]).flatten(0, 1).double()
        return torch.linalg.eigh(gaps.T @ gaps)[1][:, -_DIMENSIONS:].float()

    def _weights(self, chunk: slice, count: int, taper: float = 0) -> tuple[Tensor, Tensor]:
        """Each voxel's neighbours, itself first, and their weights, which sum to 1."""
        near = self._window.neighbours(chunk, count)
        gaps = embedding(near, self._guide).sub_(self._guide[chunk, None]).square_()
        variance = _at(self._variance, near).add_(self._variance[chunk, None])
        of_shape = gaps.shape[2] - 1
        shape, gain = (torch.block_diag(torch.ones(1, of_shape), torch.ones(1, 1)) @ gaps.flatten(0, 1).T).view(
            2, *near.shape
        )
        distance = shape.div_(variance.mul(_NOISE_MULTIPLE * of_shape).add_(_SHAPE_TOLERANCE**2))
        distance.addcdiv_(gain, variance.mul_(4).add_(_GAIN_TOLERANCE**2))
        # Flat on top, so that like voxels count alike. The limit keeps clear of slow, subnormal numbers.
        weights = (
            distance.square_().clamp_max_(30).neg_().exp_().mul_(_at(self._whole, near).mul_(self._whole[chunk, None]))
        )
        if taper:
            distances = torch.from_numpy(self._window.distances[: near.shape[1]]).float()
            weights *= torch.exp(-taper * (distances / distances[-1].clamp_min(1)) ** 2)
        weights[:, 0] = 1
        return near, weights.div_(weights.sum(1, keepdim=True))


class _Window:
    """The nearest voxels in millimetres, as places in `rows`; `len(rows)` where there is none."""

    def __init__(self, numbers: np.ndarray, rows: np.ndarray, voxel_size: np.ndarray, stride: np.ndarray) -> None:
        steps = np.minimum(np.subtract(numbers.shape, 1) // stride, _REACH)
        offsets, reach = (np.indices(2 * steps + 1).reshape(numbers.ndim, -1).T - steps) * stride, steps * stride
        distances = np.linalg.norm(offsets * voxel_size / voxel_size.min(), axis=1).round(3)
        order = np.argsort(distances, kind="stable")
        place = np.full(numbers.size, len(rows), np.int32)
        place[rows] = np.arange(len(rows))
        padded = np.asfortranarray(np.pad(place[numbers], np.c_[reach, reach], constant_values=len(rows)))
        found = np.flatnonzero((lookup := padded.ravel("F")) < len(rows))
        self.distances, self._lookup = distances[order], torch.from_numpy(lookup)
        self._centres = torch.from_numpy(found[np.argsort(lookup[found])])
        self._steps = torch.from_numpy(offsets[order] @ np.cumprod([1, *padded.shape[:-1]]))

    def neighbours(self, chunk: slice, least: int) -> Tensor:
        """The voxel and at least so many others, nearest first. All ties are taken, for symmetry."""
        count = np.searchsorted(self.distances, self.distances[: least + 1][-1], side="right")
        return _at(self._lookup, self._centres[chunk, None] + self._steps[:count])


def _at(values: Tensor, places: Tensor) -> Tensor:
    """As `values[places]`, and faster."""
    return values.index_select(0, places.flatten()).view(places.shape)


def _summaries(protocol: Protocol) -> tuple[Tensor, Tensor]:
    """Matrices for the means of shells and of b0s; and, orthonormal, for those and each shell's anisotropy."""
    labels, everything = echo_labels(protocol), np.arange(len(protocol))
    b0s = [protocol.is_b0 & (labels == label) for label in np.unique(labels[protocol.is_b0])]
    members = np.stack([*(np.isin(everything, shell.volumes) for shell in protocol.shells), *b0s], axis=1)
    columns = [members / np.sqrt(members.sum(0))]
    for shell in protocol.shells:
        if shell.distinct_directions >= DIRECTIONS_FOR_AN_AXIS:
            terms = quadratic_terms(torch.tensor(shell.directions)).numpy()
            columns.append(np.zeros((len(protocol), 5)))
            columns[-1][shell.volumes] = np.linalg.svd(terms - terms.mean(axis=0), full_matrices=False)[0][:, :5]
    return torch.tensor(members / members.sum(0)).float(), torch.tensor(np.hstack(columns)).float()
