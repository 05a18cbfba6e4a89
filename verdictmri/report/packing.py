"""Volumes as compact text for the page of a scan. viewer/volumes.js unpacks them."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from verdictmri.runtime import chunks

_LEAST_STEPS = 300  # over a map's display range, which gives three digits
_MOST_CODE = 2**16 - 1
_MOST_DROPPED_BITS = 3
_VALUES_AT_A_TIME = 2**16


def packed(content: np.ndarray) -> str:
    """Noisy images have few repeats, so runs and a Huffman code do as well as a search for them, and faster."""
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return base64.b64encode(packer.compress(np.ascontiguousarray(content).data) + packer.flush()).decode()


def step_for(display: tuple[float, float]) -> float:
    """The power of ten that values are rounded to."""
    return 10.0 ** math.floor(math.log10((display[1] - display[0]) / _LEAST_STEPS))


def packed_values(values: np.ndarray, step: float) -> dict[str, Any]:
    """Each is (code + offset) × step, and code 0 is NaN. All low bytes come before all high ones, which pack well."""
    values = values.ravel()
    lowest = np.rint(np.fmin.reduce(values, initial=0) / np.float32(step))
    offset, planes = int(max(lowest, -_MOST_CODE // 4)) - 1, np.empty((2, len(values)), np.uint8)
    for part in chunks(len(values), _VALUES_AT_A_TIME):
        codes = np.fmax((np.rint(values[part] / np.float32(step)) - offset).clip(1, _MOST_CODE), 0)
        planes[:, part] = codes.astype("<u2").view(np.uint8).reshape(-1, 2).T
    return {"step": step, "offset": offset, "codes": packed(planes)}


def packed_picture(values: np.ndarray, top: float, most_bytes: float = np.inf) -> dict[str, Any]:
    """A volume from 0 to `top` in up to 256 greys, as differences along its rows. It gets fewer greys if it must."""
    greys: np.ndarray = np.empty(values.shape, np.uint8, order="F")
    for number in range(values.shape[2]):  # a slice fits in the processor's cache
        greys[..., number] = (np.nan_to_num(values[..., number], posinf=0) * np.float32(255 / top)).clip(0, 255)
    greys = greys.ravel("F")
    shares = np.bincount((greys[1::97] - greys[:-1:97]), minlength=1) / len(greys[1::97])
    bits = -(shares * np.log2(shares.clip(min=1e-12))).sum()
    dropped = int(np.clip(np.ceil(bits - 8 * most_bytes / greys.size), 0, _MOST_DROPPED_BITS))
    greys >>= dropped
    return {"shape": values.shape, "step": top / 255 * 2**dropped, "codes": packed(np.diff(greys, prepend=np.uint8(0)))}
