"""The floor, the scatter of each shell, and how both vary over the image, from patches.

The floor is read where no signal is left. The darkest patches of the highest shell are such a place only if something
shows it, since in a clean scan they may be dim tissue.
"""

from typing import NamedTuple

import numpy as np

from verdictmri.models.rice import MEAN_OF_NOISE, variance_share
from verdictmri.preprocess.noise.floor_by_variance import Scatter
from verdictmri.preprocess.noise.patches import SIDE, Patches
from verdictmri.preprocess.noise.scatter import least_weighted
from verdictmri.preprocess.noise.smooth_field import SmoothField

_ROUNDS = 6
_FEWEST_DARK = 6
_EMPTYING_B = 1800  # s/mm²: free water keeps under 1% of its signal
_SAME_LEVEL = 1.22  # a floor within this factor of the scatter is that of one excitation
_MOST_AVERAGING = 12  # floor over scatter; beyond it, dim tissue in a very clean scan is the likelier cause
_PLAINLY_AVERAGED, _MUCH_AVERAGED = 1.6, 3.5  # floor over scatter
_SOME_EVIDENCE, _PRECISE_EVIDENCE = 5.0, 30.0  # in log-likelihood; the second gives the floor to about 3%
_SHELLS_FOR_VARIANCE = 3  # the brighter ones show whether signal leaks into the scatter
_MIXED = 0.15  # the SD of the signal within a patch, over its level
_UNEVEN = 1.2  # between the 5th and the 95th percentile of the gain in tissue


class Survey(NamedTuple):
    """Levels are for each group of the patches, where the gain is 1."""

    scatter: np.ndarray
    floor: np.ndarray | None  # None for plain Rician noise
    gain: np.ndarray | None  # on the grid, with a median of 1 in tissue; None if the noise is even
    is_floor_known: bool = True  # seen in the images or stated, rather than assumed
    is_floor_in_doubt: bool = False  # the noise seems averaged, but does not show by how much


def survey(patches: Patches, shape: tuple[int, ...], stated_ratio: np.ndarray | None, is_certain: bool) -> Survey:
    """`stated_ratio` is each group's floor over its scatter by its number of averages, which may be only a hint."""
    fit, ones = _Fit(patches), np.ones(len(patches.groups))
    is_in_doubt = False
    if is_certain:
        fit.run(stated_ratio)
    elif patches.has_negatives and _is_real_valued(patches, fit.top):
        fit.run(0 * ones)
    else:
        fit.run(None)
        if not fit.has_air():
            darkest, fit = fit, _Fit(patches)
            fit.run(ones)
            if darkest.is_empty_tissue(fit.misfit):
                fit = darkest
            # Complex averaging leaves no floor above the scatter, which shows in values below that floor.
            elif stated_ratio is not None and darkest.floor[fit.top] > 0.85 * (stated_ratio * fit.scatter)[fit.top]:
                fit.run(stated_ratio)
            elif stated_ratio is None:
                fit, is_in_doubt = _floor_by_variance(patches, fit)

    gain = None
    low, middle, high = np.quantile(fit.gain[patches.is_tissue], [0.05, 0.5, 0.95])
    if high > _UNEVEN * low:
        gain = (np.exp(fit.field.on_grid(shape) / 2).clip(fit.gain.min(), fit.gain.max()) / middle).astype(np.float32)
    else:
        middle = 1.0
        fit.run(fit.ratio, is_even=True)
    scatter, floor = fit.scatter * middle, fit.floor * middle
    if patches.is_denoised and floor.any():
        # What is left within a shell understates the noise in its mean, which is at most that of one excitation.
        return Survey(np.maximum(floor, scatter), None, gain)
    if floor.any() and not fit.differs_from_plain():
        return Survey(scatter, None, gain, fit.ratio is not ones, is_in_doubt)
    return Survey(np.minimum(scatter, floor) if floor.any() else scatter, floor, gain)


def _floor_by_variance(patches: Patches, plain: "_Fit") -> tuple["_Fit", bool]:
    """The fit with such a floor if it is the likeliest, else the plain one; and whether the images leave that open."""
    if plain.is_shell.sum() < _SHELLS_FOR_VARIANCE:
        return plain, False
    fit = _Fit(patches, has_dark=False)
    fit.gain, fit.scatter = plain.gain, plain.scatter
    fit.run(None)
    shells, low, high = fit.shells(), plain.scatter[fit.is_shell], fit.floor[fit.is_shell]
    over_plain, over_leak = (cost - shells.with_floor(high) for cost in (shells.with_floor(low), shells.with_leak(low)))
    ratio = fit.floor[fit.top] / fit.scatter[fit.top]
    if ratio > _PLAINLY_AVERAGED and over_plain > _PRECISE_EVIDENCE and over_leak > 0:
        return fit, False
    return plain, bool(ratio > _MUCH_AVERAGED and over_plain > _SOME_EVIDENCE and over_leak > -_SOME_EVIDENCE)


def _is_real_valued(patches: Patches, top: int) -> bool:
    """The mean of magnitudes is at least 1.9 times their SD."""
    return bool(np.quantile(patches.level[:, top] / np.sqrt(patches.power[:, top]), 0.05) < 1)


class _Fit:
    """Each patch's power is scatter² × gain² × the share of the variance that a magnitude of its level keeps."""

    def __init__(self, patches: Patches, has_dark: bool = True) -> None:
        """Without `has_dark`, the darkest patches only bound the floor, and the variances give it."""
        self._patches, self.field, self._has_dark = patches, SmoothField(patches.places), has_dark
        self._b = np.array([group.b for group in patches.groups])
        self._series = np.array([group.series for group in patches.groups])
        self.is_shell = self._b > 0
        self._by_b = np.argsort(-self._b, kind="stable")
        self.top = self._by_b[0]
        # Signal leaks least into differences within a voxel, and else into the dimmest shells.
        trusted = patches.cancels_signal & (self._b > 0)
        self._is_trusted = trusted if trusted.sum() > 1 else self._b >= self._b[self._by_b[:3]].min()
        self.gain, self.scatter = np.ones(len(patches.level)), np.sqrt(np.quantile(patches.power, 0.6, axis=0))
        self.misfit = np.inf
        self.ratio: np.ndarray | None = None
        self.floor, self._dark = self.scatter, np.zeros(len(self.gain), bool)

    def run(self, ratio: np.ndarray | None, is_even: bool = False) -> None:
        """With the floor at the darkest patches' level, or else at `ratio` times the scatter."""
        self.ratio = ratio
        if is_even:
            self.gain = np.ones_like(self.gain)
        for turn in range(_ROUNDS // 2 if is_even else _ROUNDS):
            level = self._patches.level / self.gain[:, None]
            self.floor = self._darkest_floor(level) if ratio is None else self._stated_floor(ratio)
            if not self._has_dark:
                self.floor = self.floor * self.shells().likeliest_floor(self.floor[self.is_shell])
            # Until the gain is roughly known, a high power is not yet a sign of leaking signal.
            excess, precision = self._update_scatter(level, leeway=1 if is_even else max(1, 3 - turn))
            if not is_even:
                self._update_gain(level, excess, precision, from_dark=self._has_dark and ratio is None and turn > 0)

    def shells(self) -> Scatter:
        """A patch that holds an edge, or tissues of several levels, has no weight."""
        patches, gain = self._patches, self.gain[:, None]
        power, spread = patches.power / gain**2, np.sqrt(2 / patches.freedom.clip(min=0.5))
        freedom = patches.freedom * (power < (1 + 5 * spread) * self.scatter**2)
        freedom = freedom * (patches.contrast[:, self._by_b[:3]].mean(axis=1, keepdims=True) < _MIXED**2)
        return Scatter(*(part[:, self.is_shell] for part in (patches.level / gain, power, freedom)))

    def _update_scatter(self, level: np.ndarray, leeway: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each power's relative excess over its expectation, and the precision of that: (patches, groups)."""
        freedom = self._patches.freedom
        spread = np.sqrt(2 / freedom.clip(min=0.5) + 0.01)
        power = self._patches.power / variance_share(level, self.floor) / self.gain[:, None] ** 2
        for _ in range(2):
            # Signal that leaks in only raises a power, so the highest are left out.
            precision = (freedom > 0) * (power < leeway * (1 + 4.5 * spread) * self.scatter**2) / spread**2
            self.scatter = np.sqrt((power * precision).sum(axis=0) / (precision.sum(axis=0) + 1e-30)) + 1e-15
        excess = power / self.scatter**2 - 1
        standard_scores = np.log1p(excess.clip(min=-0.99)) / spread + spread / 2
        self.misfit = float(np.log1p(standard_scores**2 / 4)[(freedom > 0) & (self._b > 0)].mean())
        return excess, precision

    def _update_gain(self, level: np.ndarray, excess: np.ndarray, precision: np.ndarray, from_dark: bool) -> None:
        """One Gauss–Newton step in ln gain²."""
        # More gain also brings a level nearer to the floor, where it varies less. So the power may say little.
        change = variance_share(level, 1.05 * self.floor) / variance_share(level, self.floor)
        slope = (1 + np.log(change) / np.log(1.05**2)).clip(min=0)
        precision = precision * self._is_trusted * (not self._patches.is_denoised)
        pull, precision = (excess * slope * precision).sum(axis=1), (slope**2 * precision).sum(axis=1) + 1e-9
        if from_dark and self.floor[self.top] > _SAME_LEVEL * self.scatter[self.top]:
            # Where no signal is left, the level gives the gain far more precisely than the scatter does.
            own = (self._dark & self._has_stopped_falling()) / (2 * np.hypot(self._level_noise(), 0.025)) ** 2
            pull += own * 2 * np.log(level[:, self.top].clip(min=1e-30) / (MEAN_OF_NOISE * self.floor[self.top]))
            precision += own
        self.gain = np.exp(self.field.fit(2 * np.log(self.gain) + pull / precision, precision) / 2)

    def _stated_floor(self, ratio: np.ndarray) -> np.ndarray:
        """The shells' own; a b0, whose scatter is less certain, takes the lowest of its series."""
        floor = ratio * self.scatter
        for number in np.flatnonzero((self._b == 0) & (ratio > 1)):
            if (shells := (self._series == self._series[number]) & (self._b > 0)).any():
                floor[number] = floor[shells].min()
        return floor

    def _has_stopped_falling(self) -> np.ndarray:
        """Patches whose level falls least from about half the highest b to the highest. This needs no gain."""
        level, lower = self._patches.level.clip(min=1e-30), np.argmax(self._b * (self._b <= 0.6 * self._b[self.top]))
        fall = np.log(level[:, lower] / level[:, self.top])
        return fall < np.quantile(fall[self._dark], 0.25) + 3 * self._level_noise() if self._dark.any() else self._dark

    def _level_noise(self) -> float:
        """How far noise moves a dark patch's level, as a share of it."""
        count = len(self._patches.groups[self.top].volumes) * SIDE**2 / self._patches.oversampling.prod()
        ratio = min(1, self.scatter[self.top] / max(self.floor[self.top], 1e-30))
        return float(0.52 * ratio / np.sqrt(count))

    def _darkest_floor(self, level: np.ndarray) -> np.ndarray:
        """The floor if the lowest cluster of the highest shell's levels holds no signal."""
        own, width = level[:, self.top], 2.5 * np.hypot(self._level_noise(), 0.025)
        centre = np.quantile(own, 0.03, method="lower")
        for _ in range(8):
            self._dark = np.abs(own - centre) <= width * abs(centre)
            centre = own[self._dark].mean() if self._dark.any() else centre
        if not self._dark.any():
            return self.scatter
        has_air = (air := self._air()).sum() >= _FEWEST_DARK
        dark = level[air if has_air else self._dark].mean(axis=0)
        # Lower shells may keep some signal even there. Their floor is the same, unless their series has another gain.
        gains = (dark if has_air else self.scatter)[[self._b0_of(number) for number in range(len(self._b))]]
        gains = gains.clip(min=1e-30) / max(gains[self.top], 1e-30)
        gains[np.abs(np.log(gains)) < np.log(1.4)] = 1
        is_empty = has_air & ((self._b >= 1000) | (dark > 1.5 * dark[self.top] * gains))
        return np.where(is_empty, dark, np.minimum(dark, dark[self.top] * gains)).clip(min=0) / MEAN_OF_NOISE

    def _b0_of(self, number: int) -> int:
        """The least weighted group of the same series."""
        return least_weighted(self._b, self._series, self._series[number])

    def _air(self) -> np.ndarray:
        """Dark patches that are as dark without diffusion weighting, as air and bone are."""
        level, b0 = self._patches.level, self._b0_of(self.top)
        if self._b[self.top] - self._b[b0] < 400:
            return np.zeros(len(level), bool)
        is_dim = level[:, b0] < 0.5 * np.median(level[self._patches.is_tissue, b0])
        return self._dark & is_dim & (level[:, b0] < (1.15 + 4 * self._level_noise()) * level[:, self.top])

    def has_air(self) -> bool:
        return bool(self._air().sum() >= _FEWEST_DARK)

    def is_empty_tissue(self, plain_misfit: float) -> bool:
        """Whether the darkest patches hold no signal in the highest shell, though they do in the b0.

        Signal would differ between tissues of different brightness, and between two b-values. And a magnitude varies
        less at the floor, so the powers must fit better than with plain noise.
        """
        if self._b[self.top] < _EMPTYING_B or self._dark.sum() < _FEWEST_DARK:
            return False
        if self.floor[self.top] > _MOST_AVERAGING * self.scatter[self.top]:
            return False
        level = (self._patches.level / self.gain[:, None])[self._dark].clip(min=1e-30)
        dim, bright = np.quantile(level[:, self._b0_of(self.top)], [0.1, 0.9])
        lower = self._by_b[np.argmax(self._b[self._by_b] < 0.8 * self._b[self.top])]
        signs = bright > 1.8 * dim, abs(np.log(level[:, lower].mean() / level[:, self.top].mean())) < 0.04
        return any(signs) and self.misfit < plain_misfit

    def differs_from_plain(self) -> bool:
        """Whether a shell's floor is above its scatter, or the shells of a series differ in their floor."""
        is_averaged = np.median((self.floor / self.scatter)[self._by_b[:3]]) > _SAME_LEVEL
        if is_averaged or not self.has_air():
            return bool(is_averaged)
        shells = [
            self.floor[(self._series == series) & (self._b > 0)] for series in np.unique(self._series[self._b > 0])
        ]
        return any(own.max() > 1.35 * own.min() for own in shells)
