"""Timings from JSON sidecars."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from verdictmri.acquisition.protocol import SETTINGS, Protocol
from verdictmri.acquisition.units import to_milliseconds
from verdictmri.acquisition.waveforms import cycles_of
from verdictmri.errors import InputError, Problems, blaming, listing
from verdictmri.text import read_json

# For each of a protocol's settings: the standard key first. QSIRecon writes LargeDelta. BIDS has none for waveforms.
SETTING_KEYS = (
    ("SmallDelta",),
    ("BigDelta", "LargeDelta"),
    ("EchoTime",),
    ("Cycles",),
    ("RiseTime",),
    ("RepetitionTime",),
)
CYCLES = SETTING_KEYS.index(("Cycles",))
_LONGEST_TR, _LONGEST_RISE = 100, 0.02  # s; a larger number is in ms


@dataclass(frozen=True)
class Timings:
    ms: np.ndarray  # as `Protocol.settings`: (6, volumes), NaN where unknown
    sources: tuple[str, ...]  # where each came from; empty if from nowhere

    @property
    def columns(self) -> dict[str, Any]:
        """As arguments of `Protocol`."""
        return dict(zip(SETTINGS, self.ms, strict=True))


def setting_fields(series: Protocol) -> dict[str, Any]:
    """Its settings as a sidecar gives them: one number, or one for each volume."""
    fields: dict[str, Any] = {}
    for (key, *_), timing in zip(SETTING_KEYS, series.settings, strict=True):
        known = np.unique(timing[np.isfinite(timing)])
        seconds = np.round(
            (known if len(known) == 1 else np.nan_to_num(timing)) / (1 if key == "Cycles" else 1000), 6
        ).tolist()
        if known.any():
            fields[key] = seconds[0] if len(known) == 1 else seconds
    return fields


class Sidecar:
    """The metadata of a series, merged from the top of the dataset down to the file beside it."""

    def __init__(self, paths: list[Path]) -> None:
        self._fields: dict[str, tuple[Any, Path]] = {}
        for path in paths:
            self._fields |= {key: (value, path) for key, value in read_json(path).items() if value is not None}

    @property
    def multipart_id(self) -> str | None:
        return str(self._fields["MultipartID"][0]) if "MultipartID" in self._fields else None

    @property
    def averages(self) -> float:
        """A hint only, since it does not say whether magnitudes or complex values were averaged."""
        stated = self._fields.get("NumberOfAverages", [1])[0]
        return float(stated) if isinstance(stated, int | float) and 1 <= stated < 1000 else 1.0

    @property
    def image_type(self) -> set[str]:
        """DICOM's words for how the image came about."""
        words = [self._fields[key][0] for key in ("ImageType", "ImageTypeText") if key in self._fields]
        return set(re.findall(r"\w+", str(words).upper()))

    def phase_encoding(self, affine: np.ndarray) -> np.ndarray | None:
        """Its direction, as a unit vector in RAS+."""
        text = str(self._fields.get("PhaseEncodingDirection", [""])[0])
        if not re.fullmatch("[ijk]-?", text):
            return None
        along = affine[:3, "ijk".index(text[0])]
        return along / np.linalg.norm(along) * (-1 if text.endswith("-") else 1)

    @property
    def has_pulse_timings(self) -> bool:
        return any(key in self._fields for keys in SETTING_KEYS[:2] for key in keys)

    def timings(self, volumes: int, notices: list[str]) -> Timings:
        ms, sources, problems = np.full((len(SETTING_KEYS), volumes), np.nan), [""] * len(SETTING_KEYS), Problems()
        for index, keys in enumerate(SETTING_KEYS):
            with problems.gathering():
                given = {key: self._milliseconds(key, volumes, notices) for key in keys if key in self._fields}
                for key, values in given.items():
                    if sources[index] and not np.allclose(values, ms[index], atol=1e-3, equal_nan=True):
                        found = " and ".join(f"{k} is {self._shown(k)} in {self._fields[k][1]}" for k in given)
                        raise InputError(f"{found}. Both name Δ: keep only the right one.")
                    ms[index], sources[index] = values, f"{key} in {self._fields[key][1].name}"
        if "Waveform" in self._fields:
            waveform, path = self._fields["Waveform"]
            with problems.gathering(), blaming(path):
                names = np.array(waveform if isinstance(waveform, list) else [waveform] * volumes, object)
                if names.shape != (volumes,):
                    raise InputError(f"Waveform has {names.size} values for {volumes} volumes. Give one, or one each.")
                ms[CYCLES], sources[CYCLES] = cycles_of(names, ms[CYCLES]), f"Waveform in {path.name}"
        problems.refuse_if_any()
        return Timings(ms, tuple(sources))

    def _shown(self, key: str) -> str:
        value = self._fields[key][0]
        return f"[{listing(value, 4)}]" if isinstance(value, list) else repr(value)[:40]

    def _milliseconds(self, key: str, volumes: int, notices: list[str]) -> np.ndarray:
        value, path = self._fields[key]
        items = value if isinstance(value, list) else [value]
        try:
            if any(isinstance(item, bool) for item in items):
                raise TypeError
            numbers = np.array([np.nan if item in (None, "n/a") else float(item) for item in items])
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{path}: {key} is {self._shown(key)}. Give a number in seconds, or a list.") from None
        if isinstance(value, list) and len(value) != volumes:
            raise InputError(
                f"{path}: {key} has {len(value)} values, but the image has {volumes} volumes. "
                "Give one number, or one per volume."
            )
        if key == "Cycles":
            return np.broadcast_to(numbers, volumes)
        if key == "RepetitionTime":
            return np.broadcast_to(
                np.where(numbers > 0, numbers * np.where(numbers < _LONGEST_TR, 1000, 1), np.nan), volumes
            )
        if key == "RiseTime":
            return np.broadcast_to(numbers * np.where(numbers < _LONGEST_RISE, 1000, 1), volumes)
        if (numbers >= 1).any():
            notices.append(f"{path.name}: {key} is {self._shown(key)}, read as milliseconds; BIDS asks for seconds.")
        return np.broadcast_to(to_milliseconds(numbers), volumes)
