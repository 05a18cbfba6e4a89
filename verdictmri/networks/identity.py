"""What a network needs a protocol to be, and how another protocol differs from that."""

from dataclasses import asdict, dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from verdictmri.acquisition.echoes import echo_labels
from verdictmri.acquisition.protocol import SETTINGS, Protocol, shell_differences
from verdictmri.errors import listing
from verdictmri.models.choice import model_differences
from verdictmri.models.scaling import fitted_volumes
from verdictmri.models.signal_model import SignalModel

_TURN_DEGREES = 7.0  # how far motion correction may have turned each direction
_TR_TOLERANCE = 0.005


@dataclass(frozen=True)
class ShellIdentity:
    b: float
    small_delta_ms: float | None
    big_delta_ms: float | None
    te_ms: float | None
    echo: int  # equal for shells of one echo time
    b0s: int  # at that echo time, in all series
    directions: list[list[float]]  # zeros for a model without an axis
    cycles: float = 0.0
    rise_ms: float = 0.0
    tr_ms: float | None = None  # only for a model with a T1

    def __str__(self) -> str:
        return f"b = {self.b:.0f}"

    @property
    def settings(self) -> list[float]:
        return [np.nan if (setting := getattr(self, name)) is None else setting for name in SETTINGS]


@dataclass(frozen=True)
class ProtocolIdentity:
    shells: list[ShellIdentity]

    @classmethod
    def of(cls, protocol: Protocol, model: SignalModel) -> "ProtocolIdentity":
        """The same for any order of the volumes, and any way to split them into series."""
        (order, seen), labels = fitted_volumes(model, protocol), echo_labels(protocol)
        scaling = protocol.is_b0
        if model.fits_s0:
            # Its b0s are a shell, unless the range of b leaves them to give only the scale.
            scaling, labels = (protocol.stated_bvals == 0) & ~np.isin(range(len(protocol)), order), 0 * labels
        numbers: dict[int, int] = {}
        shells = []
        for shell in seen.shells:
            label = labels[order[shell.volumes[0]]]
            small_delta, big_delta, te, cycles, rise, tr = (None if np.isnan(one) else one for one in shell.settings)
            echo, b0s = numbers.setdefault(label, len(numbers)), int((scaling & (labels == label)).sum())
            directions = sorted((np.round(shell.directions * model.has_axis, 4) + 0.0).tolist())
            b, waveform = round(shell.b, 1), (cycles or 0.0, rise or 0.0)
            shells.append(ShellIdentity(b, small_delta, big_delta, te, echo, b0s, directions, *waveform, tr))
        return cls(shells)

    @classmethod
    def from_json(cls, shells: list[dict[str, Any]]) -> "ProtocolIdentity":
        return cls([ShellIdentity(**shell) for shell in shells])

    def to_json(self) -> list[dict[str, Any]]:
        """Square pulses and an unused TR are left out."""
        return [{k: v for k, v in asdict(shell).items() if v or k not in SETTINGS[3:]} for shell in self.shells]

    def protocol(self, series_per_shell: bool) -> Protocol:
        """A protocol of this identity: one series per echo time, or one per shell with its share of the b0s."""
        parts = [[shell] for shell in self.shells]
        if not series_per_shell:
            parts = [[s for s in self.shells if s.echo == echo] for echo in sorted({s.echo for s in self.shells})]
        rows = []
        for series, shells in enumerate(parts):
            at_echo = sum(len(s.directions) for s in self.shells if s.echo == shells[0].echo)
            b0s = max(min(1, shells[0].b0s), round(shells[0].b0s * sum(len(s.directions) for s in shells) / at_echo))
            rows += [(0, 0, 0, 0, *shells[0].settings, series)] * b0s
            rows += [(s.b, *direction, *s.settings, series) for s in shells for direction in s.directions]
        table = np.array(rows)
        columns: dict[str, Any] = dict(zip(SETTINGS, table[:, 4:-1].T, strict=True))
        return Protocol(table[:, 0], table[:, 1:4], series=table[:, -1], **columns)

    def mismatches(self, made_for: SignalModel, model: SignalModel, protocol: Protocol) -> list[str]:
        """Why what was made for this identity and a signal model cannot serve a scan; empty if it can."""
        if found := model_differences(made_for, model):
            what, theirs, ours = found[0]
            return [f"it was made with the {what} {theirs}, not {ours}"]
        return self.differences(ProtocolIdentity.of(protocol, model))

    def differences(self, scan: "ProtocolIdentity") -> list[str]:
        if self == scan:
            return []
        if len(self.shells) != len(scan.shells):
            return [
                f"it has {len(self.shells)} shells ({listing(self.shells, 20)}), "
                f"the data {len(scan.shells)} ({listing(scan.shells, 20)})"
            ]
        found = []
        for ours, theirs in zip(self.shells, scan.shells, strict=True):
            counts: list[tuple[str, float, float]] = [
                ("the number of volumes", len(ours.directions), len(theirs.directions)),
                ("the number of b0s", ours.b0s, theirs.b0s),
            ]
            if ours.tr_ms and theirs.tr_ms and abs(theirs.tr_ms / ours.tr_ms - 1) > _TR_TOLERANCE:
                counts.append(("TR", ours.tr_ms, theirs.tr_ms))
            found += [
                f"at {ours}, {name} is {trained:g} in the file and {given:g} in the data"
                for name, trained, given in shell_differences(ours, theirs) + counts
                if trained != given
            ]
        return found or self._direction_differences(scan)

    def _direction_differences(self, scan: "ProtocolIdentity") -> list[str]:
        """Rotation and order leave the sorted angles between directions alone, and a turn of each moves them little."""
        for first, second in combinations_with_replacement(range(len(self.shells)), 2):
            ours, theirs = (_sorted_angles(side.shells[first], side.shells[second]) for side in (self, scan))
            if (gap := np.abs(ours - theirs).max()) > 2 * _TURN_DEGREES:
                where = " and ".join(dict.fromkeys(str(self.shells[index]) for index in (first, second)))
                return [f"the angles between the gradient directions at {where} differ by up to {gap:.0f}°"]
        return []


def _sorted_angles(first: ShellIdentity, second: ShellIdentity) -> np.ndarray:
    cosines = np.abs(np.array(first.directions) @ np.array(second.directions).T)
    return np.degrees(np.arccos(np.sort(cosines, axis=None).clip(max=1)))
