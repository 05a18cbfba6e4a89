"""The signal equations written out a second time, plainly and in numpy, to test the package against.

A protocol is a table here: a row per volume of b, gx, gy, gz, δ, Δ and TE.
"""

import numpy as np
from scipy.optimize import brentq, nnls
from scipy.special import erf, i0e, i1e, spherical_jn

from verdictmri import Protocol

ROOTS = np.array([brentq(lambda x: spherical_jn(1, x, True), m * np.pi - 1.5, m * np.pi) for m in range(1, 41)])


def table_of(protocol):
    return np.column_stack([protocol.stated_bvals, protocol.bvecs, *protocol.timings])


def protocol_of(table):
    more = dict(zip(("cycles", "rise_ms", "tr_ms"), table[:, 7:].T, strict=False))
    return Protocol(table[:, 0], table[:, 1:4], *table[:, 4:7].T, **more)


PROSTATE, BRAIN, NECK = (table_of(Protocol.read(name)) for name in ("prostate20", "brain153", "neck12"))


def sphere(b, small, big, radius, diffusivity):
    alpha = ROOTS / np.asarray(radius)[..., None]
    k = alpha**2 * np.asarray(diffusivity)[..., None]
    bracket = 2 * k * small - 2 + 2 * np.exp(-k * small) + 2 * np.exp(-k * big)
    bracket -= np.exp(-k * (big - small)) + np.exp(-k * (big + small))
    total = (bracket / (k**2 * alpha**2 * (ROOTS**2 - 2))).sum(-1)
    return np.exp(-2 * b / (small**2 * (big - small / 3)) * total)


def astrosticks(b, diffusivity):
    return np.sqrt(np.pi) * erf(np.sqrt(b * diffusivity)) / (2 * np.sqrt(b * diffusivity))


def attenuation(table, tissue):
    """S/S0, (..., volumes): IVIM if the tissue has `fp`, the brain model if it has an axis, else the prostate's."""
    if "fp" in tissue:
        fp, dt, dp = (np.asarray(tissue[name])[..., None] for name in ("fp", "dt", "dp"))
        return fp * np.exp(-table[:, 0] / 1000 * dp) + (1 - fp) * np.exp(-table[:, 0] / 1000 * dt)
    cells = {
        (b, small, big): sphere(b / 1000, small, big, tissue["radius"], tissue.get("dic", 2.0))
        for b, small, big in np.unique(table[table[:, 0] > 0][:, [0, 4, 5]], axis=0)
    }
    signals = np.ones((*tissue["fic"].shape, len(table)))
    for volume, (b, *direction, small, big, _) in enumerate(table):
        if b == 0:
            continue
        outer, vascular = tissue.get("dee", 2.0), 8.0
        if "axis" in tissue:
            outer, vascular = tissue["dtra"] + (tissue["dpar"] - tissue["dtra"]) * (tissue["axis"] @ direction) ** 2, 40
        signals[..., volume] = (
            tissue["fic"] * cells[b, small, big]
            + tissue["fee"] * np.exp(-b / 1000 * outer)
            + tissue["fvasc"] * astrosticks(b / 1000, vascular)
            + tissue.get("ffw", 0) * np.exp(-b / 1000 * 3)
        )
    return signals


RADII = np.linspace(0.01, 15.1, 17)


def ridge(atoms, signal):
    count = atoms.shape[1]
    return nnls(np.vstack([atoms, np.sqrt(0.001) * np.eye(count)]), np.r_[signal, np.zeros(count)])[0]


def amico_weights(table, tissue_of_atoms, signals):
    """The published problem, voxel by voxel."""
    atoms = attenuation(table, tissue_of_atoms).T
    b0s = np.stack([signals[:, (table[:, 0] == 0) & (table[:, 6] == te)].mean(1) for te in table[:, 6]], axis=1)
    lengths = np.linalg.norm(atoms, axis=0)
    return np.array([ridge(atoms / lengths, y) for y in signals / b0s]) / lengths


def random_tissue(shape, with_axis=False, seed=0):
    """Every compartment is present, so that every parameter shows in the signal."""
    random = np.random.default_rng(seed)
    fic, fvasc = random.uniform(0.15, 0.6, shape), random.uniform(0.03, 0.15, shape)
    tissue = {"fic": fic, "fvasc": fvasc, "fee": 1 - fic - fvasc, "radius": random.uniform(4, 12, shape)}
    if with_axis:
        axis = random.normal(size=(*shape, 3))
        tissue |= {"dic": random.uniform(1, 2.5, shape), "dpar": random.uniform(1.5, 2.5, shape)}
        tissue |= {"dtra": random.uniform(0.3, 0.8, shape), "axis": axis / np.linalg.norm(axis, axis=-1, keepdims=True)}
    return tissue


def tissue_for(model, shape, seed=0):
    """A protocol that suits the signal model, and random tissue."""
    random = np.random.default_rng(seed + 1)
    if model == "ivim":
        ranges = {"fp": (0.08, 0.3), "dt": (0.7, 2), "dp": (15, 80)}
        return NECK, {name: random.uniform(*bounds, shape) for name, bounds in ranges.items()}
    tissue = random_tissue(shape, "brain" in model, seed)
    if model.endswith("dee"):
        tissue["dee"] = random.uniform(1.2, 2.6, shape)
    if model.endswith("fw"):
        tissue["ffw"] = tissue["fee"] * random.uniform(0, 0.4, shape)
        tissue["fee"] = tissue["fee"] - tissue["ffw"]
    return BRAIN if "brain" in model else PROSTATE, tissue


def measure(table, tissue, snr=np.inf, seed=0):
    """Raw magnitudes, with a b0 of 1000 at the shortest echo time and a T2 of 100 ms."""
    return noisy(attenuation(table, tissue) * np.exp(-(table[:, 6] - table[:, 6].min()) / 100), snr, seed)


def noisy(signal, snr, seed=0):
    noise = np.random.default_rng(seed).normal(0, 1000 / snr, (2, *signal.shape))
    return np.hypot(1000 * signal + noise[0], noise[1])


def degrees_between(first, second):
    return np.degrees(np.arccos(np.abs((first * second).sum(-1)).clip(max=1)))


def rmse(estimate, truth):
    return np.sqrt(np.mean(np.square(estimate - truth)))


def of_any_model(table, compartments, tissue, divided=True):
    """The signal of a model file's compartments, (voxels, volumes). `tissue` has a value for every name."""
    b, total, b0 = table[:, 0] / 1000, 0, 0
    cosine = tissue["axis"] @ table[:, 1:4].T if "axis" in tissue else None
    for compartment in compartments:
        own = {key: np.reshape(tissue[name], (-1, 1)) for key, name in compartment.items() if key != "shape"}
        match compartment["shape"]:
            case "sphere":
                pulses, which = np.unique(table[:, 4:6], axis=0, return_inverse=True)
                at_b1 = np.hstack([sphere(1.0, *pair, own["radius"], own["diffusivity"]) for pair in pulses])
                signal = at_b1[:, which] ** b
            case "ball":
                signal = np.exp(-b * own["diffusivity"])
            case "stick":
                signal = np.exp(-b * own["diffusivity"] * cosine**2)
            case "zeppelin":
                signal = np.exp(-b * (own["parallel"] * cosine**2 + own["transverse"] * (1 - cosine**2)))
            case "astrosticks":
                signal = astrosticks(b.clip(min=1e-12), own["diffusivity"])
            case "dot":
                signal = np.ones(len(b))
        share = own["fraction"] * np.exp(-table[:, 6] / own.get("t2", np.inf))
        total, b0 = total + share * signal, b0 + share
    return total / b0 if divided else total


def rician_mean(signal, sigma):
    """σ√(π/2) L½(−S²/2σ²), by Bessel functions."""
    quarter = np.square(signal / sigma) / 4
    return sigma * np.sqrt(np.pi / 2) * ((1 + 2 * quarter) * i0e(quarter) + 2 * quarter * i1e(quarter))


def prostate_misfit(signals, maps, sigma):
    """Each voxel's χ², with the noise of the b0 that its three directions share."""
    signals = signals.reshape(-1, 20)
    tissue = {name: maps[name].astype(float).ravel() for name in ("fic", "fee", "fvasc", "radius")}
    b0, weighted = np.repeat(signals[:, ::4], 4, axis=1), PROSTATE[:, 0] > 0
    clean = (b0 * attenuation(PROSTATE, tissue))[:, weighted]
    expected, shares_a_b0, found = rician_mean(clean, sigma), np.kron(np.eye(5), np.ones((3, 3))), []
    for voxel, measured in enumerate(signals[:, weighted]):
        from_b0 = sigma * measured / b0[voxel, weighted]
        variances = clean[voxel] ** 2 + 2 * sigma**2 - expected[voxel] ** 2
        covariance = np.diag(variances) + shares_a_b0 * np.outer(from_b0, from_b0)
        found.append((gap := expected[voxel] - measured) @ np.linalg.solve(covariance, gap))
    return np.array(found)


def gradient(times, small, big, cycles, rise):
    """The effective gradient over its peak, built from its ramps: the second lobe is reversed."""

    def lobe(t):
        inside = (t >= 0) & (t <= small)
        if not rise:
            return inside * np.cos(2 * np.pi * cycles * t / small)
        edges = np.minimum(t, small - t).clip(0, rise) / rise
        if not cycles:
            return edges
        # A triangle wave of the ramps' slope, cut off at ±1. Its first zero follows a ramp, a plateau and a ramp.
        plateau = (small - (6 * cycles + 1) * rise) / (4 * cycles)
        half_period = 2 * plateau + 3 * rise
        phase = (t - plateau - 2 * rise + half_period / 2) % (2 * half_period)
        return np.where(edges < 1, edges, ((np.abs(phase - half_period) - half_period / 2) / rise).clip(-1, 1))

    return lobe(times) - lobe(times - big)


def apparent_diffusivity(small, big, cycles, rise, radius, diffusivity, step=0.01):
    """Of spheres, by brute force: the double integral over time, as a sum over the gradient's lags."""
    g = gradient(np.arange(step / 2, small + big, step), small, big, cycles, rise)
    by_lag = np.correlate(g, g, "full")[len(g) - 1 :] * step**2
    alpha = ROOTS / np.asarray(radius, float)[..., None]
    z = alpha**2 * np.asarray(diffusivity)[..., None] * step
    # The gradient is held over each step, and the exponential is integrated over it.
    within, between = 2 * (z + np.expm1(-z)) / z**2, 2 * (np.expm1(-z) / z) ** 2
    integral = by_lag[0] * within + between * np.polynomial.polynomial.polyval(np.exp(-z), by_lag[1:])
    b = np.square(np.cumsum(g) * step - g * step / 2).sum() * step
    return (integral / (alpha**2 * (ROOTS**2 - 2))).sum(-1) / b
