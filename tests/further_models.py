"""The oracle of the models with relaxation, waveforms or exchange, and protocols that suit them.

Their tables have three more columns: cycles, rise time and TR.
"""

import numpy as np
from oracle import apparent_diffusivity, astrosticks, measure, noisy, random_tissue, sphere, tissue_for
from scipy.interpolate import CubicSpline
from scipy.linalg import expm

from verdictmri import Protocol

HEADER = "b gx gy gz small_delta_ms big_delta_ms te_ms cycles rise_ms tr_ms"
_THREE_DIRECTIONS = [(100, 4, 10, 25), (400, 4, 20, 30), (900, 4, 30, 40), (1500, 4, 40, 50), (2200, 10, 30, 45)]
PROTOCOLS = {
    "verdict-relaxation": Protocol.read("relaxation20"),
    "verdict-colorectal": Protocol.from_shells(
        [(*shell, 3, 1) for shell in [*_THREE_DIRECTIONS, (3000, 10, 40, 55)]] + [(1000, 4.5, 20, 32, 20, 2)]
    ),
    "impulsed": Protocol.read("oscillating57"),
    "joint": Protocol.read("oscillating57"),
    "sandi": Protocol.from_shells([(b, 8, 25, 60, 12, 1) for b in (500, 1000, 2000, 3000, 4500, 6000, 8000, 10000)]),
}


def table_for(model):
    protocol = PROTOCOLS[model]
    table = np.column_stack([protocol.stated_bvals, protocol.bvecs, *protocol.settings])
    return np.nan_to_num(table, nan=0) + np.eye(10)[9] * 3000 * np.isnan(protocol.tr_ms[:, None])


def further_tissue(model, shape):
    tissue, random = random_tissue(shape, model == "verdict-colorectal"), np.random.default_rng(1)
    ranges = {
        "verdict-relaxation": {"dee": (1.2, 2.6), "t2ic": (50, 90), "t2ve": (200, 400), "t1": (1200, 2400)},
        "verdict-colorectal": {"dvasc": (4, 9), "radius": (4, 9)},
        "impulsed": {"dee": (1.2, 2.6)},
        "joint": {"dee": (1.2, 2.6), "tau": (80, 400)},
        "sandi": {"radius": (4, 10), "din": (1.5, 2.5), "dee": (0.8, 1.6)},
    }[model]
    tissue = {name: value for name, value in tissue.items() if name not in ("dic", "dpar", "dtra")}
    tissue |= {name: random.uniform(*bounds, shape) for name, bounds in ranges.items()}
    if model in ("impulsed", "joint"):
        tissue["fee"] = tissue["fee"] + tissue.pop("fvasc")
    if model == "sandi":
        neurites, soma = 2 * tissue.pop("fvasc"), tissue.pop("fic")
        tissue = {"fsoma": soma} | tissue | {"fneurite": neurites, "fee": 1 - soma - neurites}
    return tissue


def further_signal(model, table, tissue):
    """Over the b0 at the shortest echo time: (..., volumes). Models without a T2 of their own have one of 100 ms."""
    b, (small, big, te, cycles, _, tr) = table[:, 0].clip(min=1e-9) / 1000, table[:, 4:].T
    own = {name: np.asarray(value)[..., None] for name, value in tissue.items()}
    dic = {"verdict-relaxation": 2, "verdict-colorectal": 0.9, "sandi": 3}.get(model, 1.56)
    waveforms, which = np.unique(table[:, [4, 5, 7, 8]], axis=0, return_inverse=True)
    apparent = np.stack([_apparent(one, tissue["radius"], dic) for one in waveforms], axis=-1)[..., which]
    cells, outside = np.exp(-b * apparent), np.exp(-b * own.get("dee", 0.9))
    match model:
        case "verdict-relaxation":
            inner, outer = (np.exp(-te / own[name]) * (1 - np.exp(-tr / own["t1"])) for name in ("t2ic", "t2ve"))
            signal = own["fic"] * inner * cells + outer * (own["fee"] * outside + own["fvasc"] * astrosticks(b, 8))
            return signal / signal[..., :1]
        case "verdict-colorectal":
            vessels = np.exp(-b * own["dvasc"] * (tissue["axis"] @ table[:, 1:4].T) ** 2)
            signal = own["fic"] * cells + own["fee"] * outside + own["fvasc"] * vessels
        case "sandi":
            signal = own["fsoma"] * cells + own["fee"] * outside + own["fneurite"] * astrosticks(b, own["din"])
        case "impulsed":
            signal = own["fic"] * cells + own["fee"] * outside
        case "joint":
            out = (big - small / 3) * (cycles == 0) / own["tau"]
            back = out * own["fic"] / own["fee"]
            matrix = np.moveaxis([[-out - b * apparent, back], [out, -back - b * own["dee"]]], (0, 1), (-2, -1))
            signal = (expm(matrix).sum(axis=-2) * np.stack([own["fic"], own["fee"]], axis=-1)).sum(axis=-1)
    return signal * np.exp(-(te - te.min()) / 100)


def _apparent(waveform, radius, diffusivity):
    if not waveform[2:].any():
        return -np.log(sphere(1.0, *waveform[:2], radius, diffusivity))
    radii = np.linspace(0.5, 15, 30)
    return CubicSpline(radii, apparent_diffusivity(*waveform, radii, diffusivity, step=0.05))(radius)


def scanned(model, shape):
    """A table, random tissue, its signals, and their SNR."""
    if model in PROTOCOLS:
        table, truth = table_for(model), further_tissue(model, shape)
        snr = 100 if model in ("impulsed", "joint") else 400  # the others determine as much only at a higher one
        return table, truth, noisy(further_signal(model, table, truth), snr), snr
    table, truth = tissue_for(model, shape)
    return table, truth, measure(table, truth, snr=100), 100
