"""How a model's signal meets the data: which volumes are fitted, and which b0s each is divided by first."""

from dataclasses import dataclass, replace

import numpy as np

from verdictmri.acquisition.echoes import Echo, echo_labels, find_echoes
from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError, Problems, listing
from verdictmri.models.signal_model import SignalModel


def as_seen(model: SignalModel, protocol: Protocol) -> Protocol:
    """A model that fits S0 takes every b-value as stated, 0 too, and tells shells apart only by what it depends on."""
    protocol = (
        protocol
        if model.has_t1 or np.isnan(protocol.tr_ms).all()
        else replace(protocol, tr_ms=np.full(len(protocol), np.nan))
    )
    if not model.fits_s0:
        return protocol
    return protocol.with_b0s_as_shells(model.needs_timings, model.needs_timings or model.has_relaxation, model.has_axis)


def in_b_range(model: SignalModel, protocol: Protocol) -> np.ndarray:
    """By the nominal b of each shell, so that jitter does not split one."""
    if not model.b_range:
        return np.ones(len(protocol), bool)
    low, high = model.b_range
    b = np.zeros(len(protocol))
    for shell in as_seen(model, protocol).shells:
        b[shell.volumes] = shell.b
    return (b >= 0.98 * low) & (b <= 1.02 * high)


@dataclass(frozen=True, eq=False)
class Scaling:
    """A model's use of a protocol.

    With "b0" scaling, each echo time of each series is divided by its own b0s, which takes out T2 and the gain. A model
    that fits S0 is divided in the same way, to put its series on one scale, but its b0s are data too. If it describes
    T2 itself, all volumes are divided by one number, so that the decay between echo times stays.
    """

    volumes: np.ndarray  # those that are fitted, shell after shell
    fitted: Protocol  # of those, as the model sees them
    echoes: list[Echo]

    @classmethod
    def of(cls, model: SignalModel, protocol: Protocol) -> "Scaling":
        volumes, fitted = fitted_volumes(model, protocol)
        is_fitted = np.isin(np.arange(len(protocol)), volumes)
        if not model.fits_s0:
            echoes = [echo for echo in find_echoes(protocol) if is_fitted[echo.volumes].any()]
        else:
            # Without a b0, the lowest b-value stands in.
            is_b0 = protocol.stated_bvals == 0
            if not is_b0.any():
                is_b0 = protocol.is_b0 if model.needs_timings else protocol.stated_bvals <= 1.05 * fitted.bvals.min()
            echoes = find_echoes(protocol, is_b0, is_fitted)
            if model.has_relaxation and is_b0.any():
                echo_times = np.nan_to_num(protocol.te_ms)
                first = np.flatnonzero(is_b0 & (echo_times == echo_times[is_b0].min()))
                echoes = [Echo(echo.series, echo.volumes, first) for echo in echoes]
        Problems(_lack_of_b0s(echo, protocol) for echo in echoes if not len(echo.b0s)).refuse_if_any()
        return cls(volumes, fitted, echoes)


def fitted_volumes(model: SignalModel, protocol: Protocol) -> tuple[np.ndarray, Protocol]:
    """The volumes that a model is fitted to, shell after shell, and their protocol as it sees them."""
    seen = as_seen(model, protocol)
    order = np.concatenate([shell.volumes for shell in seen.shells])
    if not len(order := order[in_b_range(model, protocol)[order]]):
        raise InputError(f"No shell lies in the range of b {model.b_range}. The data have {listing(seen.shells)}.")
    return order, seen.select(order)


def _lack_of_b0s(echo: Echo, protocol: Protocol) -> str:
    shells = listing(shell for shell in protocol.shells if np.isin(shell.volumes, echo.volumes).any())
    remedy = "Add it, or leave the shell out."
    if np.isnan(protocol.te_ms[echo.volumes[0]]):
        remedy = "The echo time is unknown: give it for every volume (EchoTime, or te_ms). Signals that are "
        remedy += "divided by S0 need none, but they need one b0 that is 1."
    return f"{shells} has no b0 of its own echo time, so its T2 decay cannot be divided out. {remedy}"


def log_linear_groups(model: SignalModel, protocol: Protocol) -> list[np.ndarray]:
    """Sets of volumes that share an S0 and span several b-values, so that each tells of ADC. Shortest TE first."""
    labels, chosen = echo_labels(protocol), in_b_range(model, protocol)
    if not (oscillates := protocol.cycles > 0)[~protocol.is_b0].all():
        chosen &= protocol.is_b0 | ~oscillates  # those give another diffusivity than pulses do
    shell_of = np.zeros(len(protocol), dtype=int)
    for number, shell in enumerate(protocol.shells, start=1):
        shell_of[shell.volumes] = number

    def spans(volumes: np.ndarray) -> bool:
        return len(np.unique(shell_of[volumes])) > 1 and np.ptp(protocol.bvals[volumes]) > 0

    groups: list[np.ndarray] = []
    for label in np.unique(labels):
        same_te = np.flatnonzero((labels == label) & chosen)
        by_series = [same_te[protocol.series[same_te] == series] for series in np.unique(protocol.series[same_te])]
        standing_alone = all(spans(volumes) for volumes in by_series if not protocol.is_b0[volumes].all())
        groups += filter(spans, by_series if standing_alone else [same_te])
    if not groups:
        found = listing(protocol.shells) or "b0s"
        raise InputError(f"{model.name} needs two b-values at one echo time, but the data have only {found}.")
    return groups


def shared_s0s(model: SignalModel, protocol: Protocol) -> tuple[np.ndarray, np.ndarray]:
    """Which volumes inform the fit, and a label that is equal for those which share an S0."""
    if model.is_log_linear:
        labels = np.full(len(protocol), -1)
        for number, volumes in enumerate(log_linear_groups(model, protocol)):
            labels[volumes] = number
        return labels >= 0, labels
    scaling = Scaling.of(model, protocol)
    b0s = [] if model.fits_s0 else [echo.b0s for echo in scaling.echoes]
    is_used = np.isin(np.arange(len(protocol)), np.concatenate([scaling.volumes, *b0s]))
    if model.needs_one_gain:
        return is_used, np.zeros(len(protocol), int)
    echo_of = -1 - echo_labels(protocol)
    for echo in (echo for echo in scaling.echoes if len(echo.b0s)):
        echo_of[echo.volumes] = echo_of[echo.b0s] = echo.b0s[0]
    return is_used, echo_of
