"""Whether the series share one gain, as a model that reads T2 or T1 from their brightness needs.

A gain shows in two ways. Whatever the tissue, its mean b0 is a sum of decays with TE and recoveries with TR, and a
gain takes a series off every such curve. And it scales the series' noise along with its signal.
"""

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.errors import InputError
from verdictmri.models.rice import lift_of_magnitude
from verdictmri.preprocess.signals import Signals

_T2_MS, _T1_MS = np.geomspace(15, 5000, 30), np.geomspace(100, 5000, 12)
_OFF_CURVE = 0.02  # of the b0; drift and motion between series do less
_NOISE_GAP = 0.12  # estimates of one noise level differ by less
_MOST_VOXELS = 20_000


def require_one_gain(signals: Signals, rows: np.ndarray, model_name: str) -> None:
    """`rows` are the voxels to be fitted."""
    protocol, noise = signals.protocol, signals.noise
    b0s = np.flatnonzero(protocol.stated_bvals == 0)
    series = protocol.series[b0s]
    rows = rows[:: len(rows) // _MOST_VOXELS + 1]
    values = signals.table.rows(rows)[:, b0s].astype(float)
    whole = np.isfinite(values).all(axis=1)
    if len(np.unique(series)) < 2 or not whole.any():
        return
    floor = np.outer(noise.gain_of(rows[whole]), noise.rician_floor[b0s])
    power = values[whole] ** 2 - floor**2 * lift_of_magnitude(values[whole] ** 2, floor**2)
    means, b0_protocol = np.sqrt(power.clip(min=1e-30)).mean(axis=0), protocol.select(b0s)
    allowed = _OFF_CURVE + 3 * (noise.scatter[b0s] / means).max() / np.sqrt(whole.sum())

    def refuse(odd: int, sign: str) -> None:
        volume = b0s[series == odd][0]
        raise InputError(
            f"{signals.names[volume]}: {sign}, so its series seems to have another gain than the others. {model_name} "
            "reads T2 from their brightness, and needs one. Scan with a fixed receiver gain and scaling, undo any "
            "rescaling, or choose a signal model that divides each series by its b0."
        )

    # The floor is the same however many magnitudes were averaged.
    levels = noise.highest[b0s]
    gains = levels / np.median(levels) if levels.all() else np.ones(len(b0s))
    is_uneven = np.abs(np.log(gains)).max() > _NOISE_GAP + 1 / np.sqrt(whole.sum())
    if is_uneven and _distance_from_curves(means / gains, b0_protocol) < allowed + _NOISE_GAP / 4:
        odd = np.abs(np.log(gains)).argmax()
        refuse(series[odd], f"its noise is {gains[odd]:.2f} times that of the others, and its signal is in step")
    if (distance := _distance_from_curves(means, b0_protocol)) > allowed:
        rests = {one: np.flatnonzero(series != one) for one in np.unique(series)}
        odd = min(rests, key=lambda one: _distance_from_curves(means[rests[one]], b0_protocol.select(rests[one])))
        refuse(odd, f"the b0s miss every possible decay with TE by {distance:.0%}, most of all through this one")


def _distance_from_curves(means: np.ndarray, b0s: Protocol) -> float:
    """The largest relative error of the nearest sum of decays and recoveries."""
    from scipy.optimize import nnls

    decays = np.exp(-np.nan_to_num(b0s.te_ms - b0s.te_ms.min())[:, None] / _T2_MS)
    recoveries = 1 - np.exp(-np.nan_to_num(b0s.tr_ms, nan=np.inf)[:, None] / _T1_MS)
    curves = (decays[:, :, None] * recoveries[:, None]).reshape(len(means), -1) * (means.max() / means[:, None])
    return float(np.abs(curves @ nnls(curves, np.ones(len(means)), maxiter=10_000)[0] - 1).max())
