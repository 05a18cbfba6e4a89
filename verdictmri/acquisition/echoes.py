"""Which b0s each diffusion-weighted volume is divided by."""

from dataclasses import dataclass, replace

import numpy as np

from verdictmri.acquisition.protocol import Protocol

TE_TOLERANCE_MS = 0.05


@dataclass(frozen=True, eq=False)
class Echo:
    """The diffusion-weighted volumes of one series at one echo time, and the b0s that give their scale."""

    series: int
    volumes: np.ndarray
    b0s: np.ndarray


def find_echoes(protocol: Protocol, is_b0: np.ndarray | None = None, fitted: np.ndarray | None = None) -> list[Echo]:
    """Group the volumes. An echo with no b0 in its series takes those of other series, or is left without."""
    labels = echo_labels(protocol)
    is_b0 = protocol.is_b0 if is_b0 is None else is_b0
    weighted = ~is_b0 if fitted is None else fitted
    in_b0_only_series = ~np.isin(protocol.series, protocol.series[~is_b0])
    echoes = []
    for series, label in sorted(set(zip(protocol.series[weighted].tolist(), labels[weighted].tolist(), strict=True))):
        in_series, b0s = protocol.series == series, is_b0 & (labels == label)
        choices = (b0s & in_series, b0s & in_b0_only_series, b0s)
        chosen = next((choice for choice in choices if choice.any()), b0s)
        echoes.append(Echo(series, np.flatnonzero(weighted & in_series & (labels == label)), np.flatnonzero(chosen)))
    return echoes


def echo_labels(protocol: Protocol) -> np.ndarray:
    """Equal for volumes of the same echo time.

    Where TE is unknown, only volumes of the same series are taken to share it, and only with the same gradients.
    """
    known = np.isfinite(protocol.te_ms)
    times = np.unique(protocol.te_ms[known])
    starts = times[np.diff(times, prepend=-np.inf) > TE_TOLERANCE_MS]
    labels = np.searchsorted(starts, protocol.te_ms[known], side="right") - 1
    if known.all():
        return labels
    keys = np.zeros((len(protocol), 4))
    keys[known, 0] = labels
    pulses = np.nan_to_num(np.stack([protocol.small_delta_ms, protocol.big_delta_ms, protocol.cycles], axis=1))
    for series in np.unique(protocol.series[~known]):
        unknown = ~known & (protocol.series == series)
        keys[unknown, 0] = -1 - series
        if len(np.unique(pulses[unknown & ~protocol.is_b0], axis=0)) > 1:
            keys[unknown, 1:] = pulses[unknown]
    return np.unique(keys, axis=0, return_inverse=True)[1]


def lacks_b0s_by_unknown_te(protocol: Protocol) -> bool:
    """Whether it has b0s, which would serve every volume if they were known to share an echo time."""
    is_unknown = np.isnan(protocol.te_ms).all() and protocol.has_timings and protocol.is_b0.any()
    return bool(is_unknown) and not all(len(echo.b0s) for echo in find_echoes(protocol))


def as_one_echo_if_divided(protocol: Protocol, b0s: np.ndarray) -> Protocol:
    """Signals whose `b0s`, (..., b0s), are 1 have no T2 decay left. They get the shortest echo time that suits all."""
    means = b0s.mean(axis=-1)
    means = means[np.isfinite(means) & (means != 0)]
    if not means.size or not np.allclose(means, 1, atol=1e-3):
        return protocol
    return replace(protocol, te_ms=np.full(len(protocol), np.nanmax(protocol.small_delta_ms + protocol.big_delta_ms)))
