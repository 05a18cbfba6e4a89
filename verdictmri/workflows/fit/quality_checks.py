"""A scan's quality as good, check or poor, from some measures against stated limits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from verdictmri.models.signal_model import SignalModel

VERDICTS = ("good", "check", "poor")


class Check(NamedTuple):
    title: str
    value: float
    limits: tuple[float, float]  # past these it is to be checked, and poor

    @property
    def _sign(self) -> int:
        return 1 if self.limits[1] > self.limits[0] else -1

    @property
    def verdict(self) -> str:
        return VERDICTS[sum(self._sign * self.value > self._sign * limit for limit in self.limits)]

    def limit_text(self, which: int) -> str:
        return f"{'above' if self._sign > 0 else 'below'} {self.limits[which]:g}"


def quality_checks(
    model: SignalModel,
    maps: Mapping[str, np.ndarray],
    tissue: np.ndarray,
    b0_snr: float | None,
    sidecar: dict[str, Any],
) -> list[Check]:
    """`tissue` marks the voxels of interest. A measure that is unknown is left out."""
    chi2 = maps["chi2"][tissue]
    fitted = np.isfinite(chi2)
    measures = [
        ("SNR of the best b0", b0_snr, (15, 8)),
        ("Voxels not fitted, %", 100 * np.mean(~fitted), (2, 10)),
        ("Largest shift between series, mm", sidecar["LargestShiftMm"], (2, 6)),
        ("Volumes with a dropout, %", 100 * len(sidecar["Dropouts"]) / _volumes(sidecar), (0, 15)),
    ]
    # One exponential is a summary, not a model of the tissue, so its misfit says nothing against the scan.
    if not model.is_log_linear and fitted.any():
        measures += [
            ("Median misfit, where noise alone gives 1", np.median(chi2[fitted]), (2, 4)),
            ("Voxels that the model does not explain, %", 100 * maps["unexplained"][tissue][fitted].mean(), (5, 20)),
        ]
    return [Check(title, float(f"{value:.3g}"), limits) for title, value, limits in measures if value is not None]


def quality_verdict(model: SignalModel, checks: list[Check], not_determined: Mapping[str, str]) -> dict[str, Any]:
    """For the sidecar: the worst verdict, and the reasons for any that is not good, the worst first."""
    found = [
        (check.verdict, f"{check.title}: {check.value:g}, which is {check.limit_text(check.verdict == 'poor')}.")
        for check in checks
        if check.verdict != "good"
    ]
    for name, reason in not_determined.items():
        found.append(("poor" if name == model.main_map else "check", f"{name} is not determined: {reason}."))
    found.sort(key=lambda pair: pair[0] != "poor")
    return {"Verdict": found[0][0] if found else "good", "Reasons": [reason for _, reason in found]}


def _volumes(sidecar: dict[str, Any]) -> int:
    return sum(shell["Volumes"] for shell in sidecar["Shells"] + sidecar["LowShells"])
