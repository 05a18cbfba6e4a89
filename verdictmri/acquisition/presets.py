"""Named protocols."""

from collections.abc import Sequence

import numpy as np

# b (s/mm²), δ, Δ, TE (ms), number of directions, number of b0s; and perhaps cycles, rise time and TR (ms)
ShellPlan = tuple[float, ...]

PRESETS: dict[str, list[ShellPlan]] = {
    # Table 2 of "VERDICT-AMICO: Ultrafast fitting algorithm for non-invasive prostate microstructure characterization"
    "prostate20": [
        (90, 3.9, 23.8, 50, 3, 1),
        (500, 11.4, 31.3, 65, 3, 1),
        (1500, 23.9, 43.8, 90, 3, 1),
        (2000, 14.4, 34.3, 71, 3, 1),
        (3000, 18.9, 38.8, 80, 3, 1),
    ],
    # From "Repeatability of IVIM biomarkers from diffusion-weighted MRI in head and neck: Bayesian probability versus
    # neural network", with each of the three directions as a volume.
    "neck12": [(b, 18, 28, 57, 3, int(b == 2)) for b in (2, 5, 25, 50, 75, 100, 150, 300, 500, 700, 1000)],
    # Representative of brain VERDICT; not a published protocol.
    "brain153": [
        (50, 5, 22, 45, 3, 1),
        (70, 5, 30, 53, 3, 1),
        (90, 5, 20, 43, 3, 1),
        (110, 5, 20, 43, 3, 1),
        (350, 10, 26, 54, 3, 1),
        (1000, 10, 50, 78, 3, 1),
        (1500, 10, 90, 118, 3, 1),
        (2500, 20, 50, 88, 3, 1),
        (3000, 15, 70, 103, 3, 1),
        (3500, 15, 90, 123, 3, 1),
        (711, 20, 42, 78, 38, 6),
        (3000, 20, 42, 78, 63, 6),
    ],
    # A clinical protocol for IMPULSED and JOINT, in steps of our choosing: pulses, and cosines of one and two cycles.
    "oscillating57": [
        *((b, 12, 74, 110, 3, int(b == 200), 0, 0.9) for b in range(200, 1801, 200)),
        *((b, 40, 45, 110, 3, int(b == 200), 1, 0.9) for b in range(200, 1001, 200)),
        *((b, 40, 45, 110, 3, int(b == 100), 2, 0.9) for b in range(100, 401, 100)),
    ],
}
# The same shells with the repetition times of Palombo et al. (2023).
PRESETS["relaxation20"] = [
    (*shell, 0, 0, tr) for shell, tr in zip(PRESETS["prostate20"], (2482, 2482, 2482, 3945, 3349), strict=True)
]


def spread_directions(count: int) -> np.ndarray:
    """The coordinate axes for three directions, else a golden-angle spiral over the half sphere."""
    if count == 3:
        return np.eye(3)
    height = (np.arange(count) + 0.5) / count
    azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5))
    ring = np.sqrt(1 - height**2)
    return np.stack([ring * np.cos(azimuth), ring * np.sin(azimuth), height], axis=1)


def shell_rows(shells: Sequence[ShellPlan]) -> np.ndarray:
    """b, gx, gy, gz, δ, Δ, TE, cycles, rise time and TR of each volume: (volumes, 10)."""
    rows: list[tuple[float, ...]] = []
    for b, small_delta, big_delta, te, directions, b0s, *more in shells:
        settings = (small_delta, big_delta, te, *more, np.nan, np.nan, np.nan)[:6]
        rows += [(0, 0, 0, 0, *settings)] * int(b0s)
        rows += [(b, *direction, *settings) for direction in spread_directions(int(directions))]
    return np.array(rows)
