"""Pooling each voxel's signal with those of its neighbours that hold the same tissue.

Likeness is judged on a guide of a few numbers per voxel. One voxel's guide is too noisy to show a faint edge, so the
guide is itself pooled first, over a smaller neighbourhood.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from verdictmri.acquisition.echoes import echo_labels
from verdictmri.acquisition.protocol import DIRECTIONS_FOR_AN_AXIS, Protocol
from verdictmri.devices import reproducible
from verdictmri.fusion.fused import Fusion
from verdictmri.models.axes import quadratic_terms
from verdictmri.models.noise import NoiseLevels
from verdictmri.preprocess.measured import Measured
from verdictmri.preprocess.neighbours import Neighbours
from verdictmri.runtime import chunks, in_threads

_NEAR, _FAR = 26, 120  # neighbours for the guide and for the signal
_DIMENSIONS = 6
# A weight falls to 1/e at this many times the squared distance that noise leaves, or at these relative differences.
_NOISE_MULTIPLE, _SHAPE_TOLERANCE, _GAIN_TOLERANCE = 2.0, 0.02, 0.2
_TAPER = 2.5  # the farthest neighbour weighs e^−2.5 of the nearest, so that thin regions keep their own value
_CHUNK, _SLAB_VALUES = 2000, 2**25
# The columns of the guide: the shape of the signal, and then these. A voxel is whole if it lacks no value.
_SHAPE, _LOG_STRENGTH, _VARIANCE, _IS_WHOLE = slice(-3), -3, -2, -1


class Pooled:
    """A `fitting.base.Source` of the same voxels. No other voxel contributes, so nothing leaks in past a mask.

    Magnitudes are averaged, which lowers the scatter and keeps the floor. For a log-linear fit, logarithms are
    (`in_logs`). The columns that `carried` gives for some voxels are averaged in the same way, into `carried_means`.
    """

    def __init__(
        self,
        measured: Measured,
        voxel_size: np.ndarray,
        in_logs: bool,
        threads: int,
        carried: Callable[[slice], np.ndarray] | None = None,
    ) -> None:
        signals, rows = measured.signals, measured.rows
        table, noise = signals.table, signals.noise
        self._measured, self._in_logs, self._threads = measured, in_logs, threads
        self._carried = carried or (lambda chunk: np.zeros((chunk.stop - chunk.start, 0), np.float32))
        self._taper = 0 if carried else _TAPER  # what is carried mixes alike, which undoes the mixing
        self._fused = Fusion(len(rows))
        # In an image that was interpolated, voxels are taken an acquired voxel apart, where their noise is independent.
        oversampling = np.ones(len(table.grid)) if noise.oversampling is None else noise.oversampling
        stride = np.floor(oversampling + 0.6).astype(int)
        self._correlation = float(np.maximum(oversampling / stride, 1).prod())
        self._neighbours = Neighbours(table, rows, voxel_size, stride)
        sigma = noise.scatter.clip(min=1e-6 * signals.baselines.images.max(axis=0)[rows].max())
        self._sigma = torch.tensor(sigma, dtype=torch.float32)
        self._means, self._projection = _summaries(signals.protocol)
        self.carried_means = np.empty((len(rows), self._carried(slice(0, 1)).shape[1]), np.float32)
        self.counts = np.ones(len(rows), np.float32)  # how many voxels each mean is worth
        with reproducible():
            self._guide = self._first_guide()
            self._guide = self._pooled_guide()

    def __len__(self) -> int:
        return len(self._measured)

    def slabs(self) -> Iterator[slice]:
        """Only one slab's signals, and those around it, are held at a time."""
        volumes = len(self._sigma)
        columns = volumes + self.carried_means.shape[1]
        slabs = chunks(len(self), math.ceil(len(self) / math.ceil(len(self) * columns / _SLAB_VALUES)))
        held = [self._neighbours.around(slab, _FAR) for slab in slabs]
        # The last row stands for every place without a voxel. numpy's zeros cost nothing until the threads fill them.
        self._terms = torch.from_numpy(np.zeros((max(one.stop - one.start for one in held) + 1, columns), np.float32))

        def read(chunk: slice) -> None:
            terms = self._terms[chunk.start - self._held.start : chunk.stop - self._held.start]
            raw = self._measured(chunk)[0]
            terms[:, :volumes] = torch.where(raw > 0, raw, 0.3 * self._sigma).log_() if self._in_logs else raw
            terms[:, volumes:] = torch.from_numpy(self._carried(chunk))
            terms[self._broken(chunk)] = 0

        for slab, self._held in zip(slabs, held, strict=True):
            self._each(read, self._held)
            yield slab
        del self._terms

    def __call__(self, chunk: slice) -> tuple[Tensor, NoiseLevels]:
        """The signals, and the noise left in each voxel. One with a missing value is passed on as it is."""
        signal = torch.cat([self._pool(part) for part in chunks(chunk, _CHUNK)])
        signals, rows, broken = self._measured.signals, self._measured.rows[chunk], self._broken(chunk)
        signal[broken] = torch.from_numpy(signals.table.rows(rows[broken.numpy()]))
        scatter, floor, gain, _ = signals.noise.at(rows)
        lowered = torch.from_numpy(self.counts[chunk]).rsqrt() * (1 if gain is None else gain)
        return signal, NoiseLevels(scatter, scatter if floor is None else floor, lowered, gain)

    def _each(self, work: Callable[[slice], None], voxels: slice | None = None) -> None:
        list(in_threads(work, chunks(voxels or len(self), _CHUNK), self._threads))

    def _broken(self, chunk: slice) -> Tensor:
        return (self._guide[chunk, _IS_WHOLE] == 0).nonzero()[:, 0]

    def _pool(self, chunk: slice) -> Tensor:
        near, weights, left = self._weighted_neighbours(chunk, _FAR, self._taper)
        self.counts[chunk] = (left * self._correlation).reciprocal_().clamp_min_(1).numpy()
        near = near.sub_(self._held.start).clamp_max_(len(self._terms) - 1)
        means, volumes = embedding_bag(near, self._terms, per_sample_weights=weights, mode="sum"), len(self._sigma)
        self.carried_means[chunk] = means[:, volumes:].numpy()
        return means[:, :volumes].exp() if self._in_logs else means[:, :volumes]

    def _first_guide(self) -> Tensor:
        """A row for each voxel, and a last one for every place without a voxel."""
        shape = torch.from_numpy(np.zeros((len(self) + 1, self._projection.shape[1]), np.float32))
        strength, whole = torch.ones(len(self) + 1), torch.zeros(len(self) + 1)

        def read(chunk: slice) -> None:
            carried = torch.from_numpy(self._carried(chunk)).sum(1)
            shape[chunk], strength[chunk], whole[chunk] = self._fused(self._summary, self._measured(chunk)[0], carried)

        self._each(read)
        components = self._principal_components(shape, strength, whole)
        variance = strength**-2
        variance[:-1] *= torch.as_tensor(self._measured.signals.noise.gain_of(self._measured.rows)) ** 2
        return torch.column_stack([shape @ components, strength.log(), variance, whole])

    def _summary(self, raw: Tensor, carried: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The direction and the length of the signal's summary in units of the noise, and whether it is whole."""
        snr = raw / self._sigma
        dropout = ((1 - snr.sign()) @ self._means > 0) & (snr @ self._means > 4)
        whole = (snr.sum(1) + carried).isfinite() & ~dropout.any(1)
        summary = torch.where(whole[:, None], snr @ self._projection, 0)
        strength = summary.square().sum(1).sqrt().clamp_min(1)
        return summary / strength[:, None], strength, whole

    def _principal_components(self, shape: Tensor, strength: Tensor, whole: Tensor) -> Tensor:
        """Those in which neighbours differ most beyond noise. The others would only add noise to the distances."""
        some = slice(0, len(self), max(1, len(self) // 30_000))
        far = self._neighbours.of(some, _NEAR)[:, -3:]
        scale = whole[far] * whole[some, None] * strength[some, None].minimum(strength[far])
        gaps = ((shape[far] - shape[some, None]) * scale[..., None]).flatten(0, 1).double()
        return torch.linalg.eigh(gaps.T @ gaps)[1][:, -_DIMENSIONS:].float()

    def _pooled_guide(self) -> Tensor:
        guide = self._guide.clone()

        def pool(chunk: slice) -> None:
            near, weights, left = self._weighted_neighbours(chunk, _NEAR, 0)
            means = embedding_bag(near, self._guide, per_sample_weights=weights, mode="sum")
            guide[chunk, :_VARIANCE] = means[:, :_VARIANCE]
            guide[chunk, _VARIANCE] *= left

        self._each(pool)
        return guide

    def _weighted_neighbours(self, chunk: slice, count: int, taper: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each voxel's neighbours, itself first; their weights; and the share of the noise variance that is left."""
        near = self._neighbours.of(chunk, count)
        weights, left = self._fused(self._weights, embedding(near, self._guide), count, taper)
        return near, weights.contiguous(), left

    def _weights(self, guides: Tensor, count: int, taper: float) -> tuple[Tensor, Tensor]:
        """From (voxels, neighbours, columns). They sum to 1."""
        own = guides[:, :1]
        gaps = (guides[..., _SHAPE] - own[..., _SHAPE]).square_()
        variance = guides[..., _VARIANCE] + own[..., _VARIANCE]
        distance = gaps.sum(2) / (_NOISE_MULTIPLE * gaps.shape[2] * variance + _SHAPE_TOLERANCE**2)
        distance += (guides[..., _LOG_STRENGTH] - own[..., _LOG_STRENGTH]) ** 2 / (4 * variance + _GAIN_TOLERANCE**2)
        # Flat on top, so that like voxels count alike. The limit keeps clear of slow, subnormal numbers.
        weights = distance.square_().clamp_max_(30).neg_().exp_() * guides[..., _IS_WHOLE] * own[..., _IS_WHOLE]
        if taper:
            distances = torch.from_numpy(self._neighbours.distances(count)).float()
            weights *= torch.exp(-taper * (distances / distances[-1].clamp_min(1)) ** 2)
        weights = torch.cat([torch.ones_like(weights[:, :1]), weights[:, 1:]], dim=1)
        weights = weights * weights.sum(1, keepdim=True).reciprocal()
        return weights, weights.square().sum(1)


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
