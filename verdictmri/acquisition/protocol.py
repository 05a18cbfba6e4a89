"""What was measured: b-values, directions and timings per volume, and the shells that they form."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any
from typing import Protocol as Interface

import numpy as np
from numpy.typing import ArrayLike

from verdictmri.acquisition.column_checks import checked_bvals, per_volume, timing_problems, unit_directions
from verdictmri.acquisition.presets import PRESETS, ShellPlan, shell_rows
from verdictmri.acquisition.protocol_files import TIMINGS, ProtocolColumns, read_columns
from verdictmri.acquisition.units import to_milliseconds
from verdictmri.acquisition.waveforms import cycles_of
from verdictmri.errors import InputError, Problems, blaming, listing

B0_THRESHOLD = 10.0  # s/mm²; scanners write b0s as anything from 0 to 5 or 10
LOWEST_SHELL = 49.5  # s/mm²; a lower b can stand in for the b0 of an echo time that has none
LOWEST_B = 0.5  # s/mm²; from here on, a model that fits S0 takes b-values as stated
DIRECTIONS_FOR_AN_AXIS = 6
# The settings of a volume: its timings, the shape of its gradients, and TR.
SETTINGS = (*TIMINGS, "cycles", "rise_ms", "tr_ms")
SETTING_SYMBOLS = ("δ", "Δ", "TE", "cycles", "rise", "TR")
SHELL_KEYS = ("SmallDeltaMs", "BigDeltaMs", "EchoTimeMs", "Cycles", "RiseTimeMs", "RepetitionTimeMs")  # in sidecars
# What rounding in a sidecar or table can do. TR follows the number of slices, and matters only to a model with a T1.
SETTING_TOLERANCES = (0.06, 0.06, 0.6, 0.0, 0.02, np.inf)
_SAME_DIRECTION_DEGREES = 8.0


def b_jitter(b: ArrayLike) -> np.ndarray:
    """How far apart, in s/mm², the b-values of one shell may lie."""
    b = np.asarray(b, dtype=float)
    return np.maximum(0.05 * b, np.minimum(10.0, 0.2 * b))


def same_b(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Whether two shells have one nominal b-value."""
    return np.abs(np.subtract(first, second)) <= b_jitter(np.minimum(first, second)) / 2


class HasShell(Interface):
    @property
    def b(self) -> float: ...

    @property
    def settings(self) -> Sequence[float]: ...


def shell_differences(first: HasShell, second: HasShell) -> list[tuple[str, float, float]]:
    """The symbol and the two values of each thing that differs. A setting that is unknown differs from none.

    This is the one rule for "the same shell": of two series, two scans, a scan and a table, or a scan and a network.
    """
    found = [] if same_b(first.b, second.b) else [("b", first.b, second.b)]
    settings = zip(SETTING_SYMBOLS, first.settings, second.settings, SETTING_TOLERANCES, strict=True)
    return found + [(symbol, ours, theirs) for symbol, ours, theirs, limit in settings if abs(ours - theirs) > limit]


def same_shell(first: HasShell, second: HasShell) -> bool:
    return not shell_differences(first, second)


@dataclass(frozen=True, eq=False)
class Shell:
    """The diffusion-weighted volumes that share b and all settings. One that is unknown is NaN."""

    b: float
    small_delta_ms: float
    big_delta_ms: float
    te_ms: float
    cycles: float
    rise_ms: float
    tr_ms: float
    volumes: np.ndarray
    directions: np.ndarray
    averages: float

    @property
    def settings(self) -> tuple[float, ...]:
        return tuple(getattr(self, name) for name in SETTINGS)

    @cached_property
    def distinct_directions(self) -> int:
        """Repeats, opposites and near-repeats count once; trace-weighted volumes have no direction."""
        left, count = self.directions[self.directions.any(axis=1)], 0
        while len(left):
            left, count = left[np.abs(left @ left[0]) < np.cos(np.radians(_SAME_DIRECTION_DEGREES))], count + 1
        return count

    def describe(self) -> dict[str, Any]:
        """For sidecars."""
        settings = {key: None if np.isnan(t) else t for key, t in zip(SHELL_KEYS, self.settings, strict=True)}
        settings |= {"Averages": self.averages} if np.isfinite(self.averages) else {}
        return {"B": round(self.b), **settings, "Volumes": len(self.volumes), "Directions": self.distinct_directions}

    def __str__(self) -> str:
        timings = zip(SETTING_SYMBOLS[:3], self.settings, strict=False)
        known = ", ".join(f"{name} {value:g}" for name, value in timings if np.isfinite(value))
        return (
            f"b = {self.b:.0f}"
            + (f" ({known} ms)" if known else "")
            + (f" of {self.cycles:g} cycle{'s' * (self.cycles != 1)}" if self.cycles > 0 else "")
        )


@dataclass(frozen=True, eq=False, init=False)
class Protocol:
    """One row per volume.

    Args:
        bvals: b-values in s/mm². Those up to 10 are b0s, except to a model that fits S0. An echo time without any
            takes its lowest b-value as its b0, if that is under 50.
        bvecs: unit directions, (volumes, 3). Zeros, or None, for trace-weighted volumes.
        small_delta_ms, big_delta_ms, te_ms: δ, Δ and TE, as one number or one per volume. None or NaN where unknown.
        series: a label per volume. Each series has its own gain and noise level.
        tr_ms: the repetition time, likewise, for models with a T1.
        averages: the number of magnitudes that each volume is the mean of. By default, the images show it.
        waveform, cycles, rise_ms: "pgse" or "cosine", a cosine's cycles in each lobe, and the rise time of the
            gradients. By default they are square pulses.
        likely_averages: as a sidecar states them, which leaves open whether magnitudes were averaged.
        stated_bvals: for copies of a protocol. If it is given, only a b-value of 0 is a b0.
    """

    bvals: np.ndarray
    bvecs: np.ndarray
    small_delta_ms: np.ndarray
    big_delta_ms: np.ndarray
    te_ms: np.ndarray
    series: np.ndarray
    tr_ms: np.ndarray
    averages: np.ndarray
    likely_averages: np.ndarray
    cycles: np.ndarray  # 0 for a pulse; this and the rise time count as 0 where they are NaN
    rise_ms: np.ndarray
    stated_bvals: np.ndarray

    def __init__(
        self,
        bvals: ArrayLike,
        bvecs: ArrayLike | None = None,
        small_delta_ms: ArrayLike | None = None,
        big_delta_ms: ArrayLike | None = None,
        te_ms: ArrayLike | None = None,
        series: ArrayLike = 0,
        tr_ms: ArrayLike | None = None,
        averages: ArrayLike | None = None,
        stated_bvals: np.ndarray | None = None,
        waveform: ArrayLike = "",
        cycles: ArrayLike | None = None,
        rise_ms: ArrayLike | None = None,
        likely_averages: ArrayLike | None = None,
    ) -> None:
        b = checked_bvals(bvals)
        columns = {}
        for name, given in zip(TIMINGS, (small_delta_ms, big_delta_ms, te_ms), strict=True):
            # Rounding lets 0.0039 s and 3.9 ms be the same timing. Camino writes a b0's unknown timings as 0.
            timing = np.round(per_volume(name, np.nan if given is None else given, len(b)).astype(float), 3)
            columns[name] = np.where((timing == 0) & (b < LOWEST_SHELL), np.nan, timing)
        for name, given in (("tr_ms", tr_ms), ("averages", averages), ("likely_averages", likely_averages)):
            columns[name] = per_volume(name, np.nan if given is None else given, len(b)).astype(float)
            if (columns[name] <= 0).any() or np.isinf(columns[name]).any():
                raise InputError(f"{name} holds {listing(np.unique(columns[name]))}. Give positive numbers.")
        for name, given in (("cycles", cycles), ("rise_ms", rise_ms)):
            columns[name] = per_volume(name, np.nan if given is None else given, len(b)).astype(float).round(3)
        columns["cycles"] = cycles_of(per_volume("waveform", waveform, len(b)), columns["cycles"])
        columns["cycles"][(b <= B0_THRESHOLD) & (columns["cycles"] < 0)] = np.nan
        columns["series"] = _numbered(per_volume("series", series, len(b)))
        if stated_bvals is None:
            stated_bvals = np.where(b < LOWEST_B, 0.0, b)
            b = np.where((b <= B0_THRESHOLD) | _stands_in_for_b0(b, columns), 0.0, b)
        columns |= {"bvals": b, "stated_bvals": stated_bvals}
        problems = Problems(timing_problems(b, *(columns[name] for name in SETTINGS[:5])))
        with problems.gathering():
            columns["bvecs"] = unit_directions(bvecs, b, stated_bvals > B0_THRESHOLD)
        problems.refuse_if_any()
        self._set(columns)

    def _set(self, columns: dict[str, np.ndarray]) -> None:
        for name, column in columns.items():
            column.flags.writeable = False
            object.__setattr__(self, name, column)

    @classmethod
    def read(cls, source: str | PathLike[str]) -> "Protocol":
        """Read a protocol table or a Camino scheme, or take the preset of that name.

        A table of shells stands for three orthogonal directions in each, and a b0 before each set of timings.
        """
        columns = protocol_columns(source)
        with blaming(source):
            if columns.directions is None and not _has_own_b0s(columns):
                columns = _as_volumes(columns)
            return cls(
                columns.b, columns.directions, series=0 if columns.acq is None else columns.acq, **columns.others
            )

    @classmethod
    def from_shells(cls, shells: Sequence[ShellPlan]) -> "Protocol":
        columns = _planned(shells)
        return cls(columns.b, columns.directions, **columns.others)

    @classmethod
    def from_gradient_table(cls, gtab: Any, te_ms: ArrayLike | None = None) -> "Protocol":
        """Convert a dipy `GradientTable`, whose δ and Δ are in seconds. It holds no echo times: give them here."""
        timings = [None if t is None else to_milliseconds(t) for t in (gtab.small_delta, gtab.big_delta)]
        return cls(gtab.bvals, gtab.bvecs, timings[0], timings[1], te_ms)

    @classmethod
    def join(cls, parts: "list[Protocol]") -> "Protocol":
        """The parts one after another, each as a series of its own."""
        columns = {f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)}
        return cls(**columns | {"series": np.repeat(np.arange(len(parts)), [len(part) for part in parts])})

    def __len__(self) -> int:
        return len(self.bvals)

    def __repr__(self) -> str:
        return f"Protocol({len(self)} volumes: {listing(self.shells)})"

    def columns(self) -> ProtocolColumns:
        others = {name: getattr(self, name) for name in (*SETTINGS, "averages")}
        return ProtocolColumns(self.stated_bvals, self.bvecs, others)

    def select(self, volumes: np.ndarray) -> "Protocol":
        """They have been checked already. Fitters call this often."""
        chosen = object.__new__(Protocol)
        columns = {f.name: getattr(self, f.name)[volumes] for f in fields(self)}
        chosen._set(columns | {"series": _numbered(columns["series"])})
        return chosen

    def rotated(self, rotation: np.ndarray) -> "Protocol":
        return replace(self, bvecs=self.bvecs @ rotation.T)

    def with_b0s_as_shells(
        self, pulses: bool = False, echo_times: bool = False, directions: bool = False
    ) -> "Protocol":
        """Every b-value as stated makes a shell, 0 too. Only the timings and directions asked for are kept."""
        has_pulses = pulses & (self.stated_bvals > 0)
        return replace(
            self,
            bvals=self.stated_bvals.clip(min=1e-6),
            bvecs=self.bvecs * directions,
            small_delta_ms=np.where(has_pulses, self.small_delta_ms, np.nan),
            big_delta_ms=np.where(has_pulses, self.big_delta_ms, np.nan),
            te_ms=np.where(echo_times, self.te_ms, np.nan),
            cycles=np.where(has_pulses, self.cycles, np.nan),
            rise_ms=np.where(has_pulses, self.rise_ms, np.nan),
        )

    @property
    def oscillates(self) -> bool:
        return bool((self.cycles[~self.is_b0] > 0).any())

    @property
    def supports_axis(self) -> bool:
        return any(shell.distinct_directions >= DIRECTIONS_FOR_AN_AXIS for shell in self.shells)

    @property
    def b(self) -> np.ndarray:
        """b in ms/µm², the unit of the signal equations. A weighted volume that stands in for a b0 keeps its own."""
        return np.where(self.stated_bvals > B0_THRESHOLD, self.stated_bvals, self.bvals) / 1000

    @property
    def timings(self) -> np.ndarray:
        """δ, Δ and TE: (3, volumes)."""
        return np.stack([self.small_delta_ms, self.big_delta_ms, self.te_ms])

    @property
    def settings(self) -> np.ndarray:
        """The timings, and then the cycles, the rise time and TR: (6, volumes)."""
        return np.stack([getattr(self, name) for name in SETTINGS])

    @property
    def digest(self) -> str:
        """Equal for protocols that agree, volume by volume, to five decimals. Few models use TR: it is left out."""
        rows = np.nan_to_num(np.vstack([self.stated_bvals, self.bvecs.T, self.timings, self.series]))
        if (shapes := np.nan_to_num([self.cycles, self.rise_ms])).any():
            rows = np.vstack([rows, shapes])
        return sha256((rows.round(5) + 0.0).astype("<f8").tobytes()).hexdigest()

    @property
    def series_count(self) -> int:
        return int(self.series.max()) + 1

    @property
    def is_b0(self) -> np.ndarray:
        return self.bvals == 0

    @property
    def has_timings(self) -> bool:
        return bool(np.isfinite((self.small_delta_ms + self.big_delta_ms)[~self.is_b0]).all())

    @cached_property
    def shells(self) -> tuple[Shell, ...]:
        """Ordered by TE, Δ, δ, the other settings and b, whatever the order of the volumes."""
        timings = np.nan_to_num(np.roll(self.settings, 3, axis=0))
        order = np.lexsort((self.bvals, *timings))
        b, jitter, settings = self.bvals.tolist(), b_jitter(self.bvals).tolist(), timings.T.tolist()
        members: list[list[int]] = []
        for volume in order[~self.is_b0[order]].tolist():
            first = members[-1][0] if members else volume
            if members and b[volume] - b[first] <= jitter[first] and settings[volume] == settings[first]:
                members[-1].append(volume)
            else:
                members.append([volume])
        return tuple(self._shell(np.sort(volumes)) for volumes in members)

    def _shell(self, volumes: np.ndarray) -> Shell:
        settings = {name: float(getattr(self, name)[volumes[0]]) for name in (*SETTINGS, "averages")}
        return Shell(float(self.bvals[volumes].mean()), volumes=volumes, directions=self.bvecs[volumes], **settings)

    @property
    def is_derived_trace(self) -> np.ndarray:
        """Volumes without a direction in a shell that has directions: the scanner computed them from the others."""
        derived = np.zeros(len(self), dtype=bool)
        for shell in self.shells:
            derived[shell.volumes] = shell.directions.any() & ~shell.directions.any(axis=1)
        return derived


def protocol_columns(source: str | PathLike[str]) -> ProtocolColumns:
    """The rows of a file, or of the preset of that name."""
    path = Path(source)
    if str(source) in PRESETS and not path.is_file():
        return _planned(PRESETS[str(source)])
    if not path.exists() and not path.is_symlink():
        raise InputError(f"{path}: there is no such file or preset. The presets are {', '.join(PRESETS)}.")
    return read_columns(path)


def _planned(shells: Sequence[ShellPlan]) -> ProtocolColumns:
    table = shell_rows(shells)
    return ProtocolColumns(table[:, 0], table[:, 1:4], dict(zip(SETTINGS, table[:, 4:].T, strict=True)))


def _has_own_b0s(columns: ProtocolColumns) -> bool:
    echo_times = np.nan_to_num(columns.others["te_ms"])
    return bool(np.isin(echo_times, echo_times[columns.b <= B0_THRESHOLD]).all())


def _as_volumes(shells: ProtocolColumns) -> ProtocolColumns:
    timings = np.nan_to_num(
        np.stack([shells.others[name] for name in SETTINGS if name in shells.others], axis=1)
    ).tolist()
    rows, b, directions, seen = [], [], [], []
    for row in np.flatnonzero(~(shells.b <= B0_THRESHOLD)):
        series = timings[row], None if shells.acq is None else shells.acq[row]
        b0s = 0 if series in seen else 1
        seen.append(series)
        rows += [row] * (b0s + 3)
        b += [0.0] * b0s + [shells.b[row]] * 3
        directions += [[0, 0, 0]] * b0s + np.eye(3).tolist()
    others = {name: column[rows] for name, column in shells.others.items()}
    return ProtocolColumns(np.array(b), np.array(directions), others, None if shells.acq is None else shells.acq[rows])


def _numbered(labels: np.ndarray) -> np.ndarray:
    """From 0, in the order in which they first appear."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.array([numbers[label] for label in labels.tolist()])


def _stands_in_for_b0(b: np.ndarray, columns: dict[str, np.ndarray]) -> np.ndarray:
    """The lowest shell of each echo time that has no b0, if it is nearly one. It gets the pulses of the next shell."""
    stands_in, echo_times = np.zeros(len(b), bool), np.nan_to_num(columns["te_ms"]).round(1)
    for volume in np.flatnonzero((b > B0_THRESHOLD) & (b < LOWEST_SHELL)):
        echo = (columns["series"] == columns["series"][volume]) & (echo_times == echo_times[volume])
        lowest = echo & (b <= b[volume] + b_jitter(b[volume]))
        if b[echo].min() == b[volume] and b[lowest].mean() < LOWEST_SHELL and (echo & ~lowest).any():
            stands_in |= lowest
            for pulse in (columns[name] for name in (*TIMINGS[:2], "cycles", "rise_ms")):
                pulse[lowest & np.isnan(pulse)] = pulse[echo & ~lowest][0]
    return stands_in
