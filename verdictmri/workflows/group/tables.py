"""The tables of a study. A scan is represented in each region by one value: its median, mean or region fit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from verdictmri.io.results import Result
from verdictmri.stats.comparison import Rows
from verdictmri.stats.differences import compare, holm, outlying
from verdictmri.stats.repeatability import agreement, compare_repeatability, repeatability
from verdictmri.workflows.group.cohort import Pool, Regions
from verdictmri.workflows.group.contrasts import Participants, between_groups, between_visits, by_group
from verdictmri.workflows.group.region_fits import Fits

_NOT_SCALARS = ("axis", "theta", "phi", "predicted")  # angles wrap, so their means and ranks mean nothing
_VIOLIN_POINTS = 300
# For each measure of quality, the direction in which it is worse, and the least gap that matters.
_QUALITY = {
    "b0_snr": (-1, 5),
    "median_chi2": (1, 0.5),
    "not_fitted": (1, 0.02),
    "unexplained": (1, 0.05),
    "shift_mm": (1, 2),
}


class GroupTables:
    def __init__(
        self,
        pools: list[Pool],
        regions: Regions,
        participants: Participants,
        fits: Mapping[Result, Fits],
        statistic: str,
    ) -> None:
        self._participants, self._fits, self._statistic = participants, fits, statistic
        self.tables: dict[str, Rows] = defaultdict(list)
        # For pictures, by pool, region and parameter: each group's participants and some voxels; and the pairs.
        self.spreads: dict[tuple[Pool, str], dict[str, Any]] = defaultdict(dict)
        self.repeats: dict[tuple[Pool, str, str], dict[str, np.ndarray]] = defaultdict(dict)
        of_scans: dict[tuple[str, str, str], dict[Pool, dict[Result, float]]] = defaultdict(dict)
        for pool in pools:
            # A parameter at a time, so that only its voxels are in memory.
            for param in dict.fromkeys(p for result in pool.results for p in result.maps if p not in _NOT_SCALARS):
                for roi, found in self._describe(pool, param, regions).items():
                    of_scans[roi, pool.key["model"], param][pool] = found
            self.tables["quality"] += _quality(pool)
        for (roi, model, param), by_pool in of_scans.items():
            self._repeatability(roi, param, by_pool)
            self._between_fitters({"roi": roi, "model": model, "param": param}, by_pool)
        for name in ("comparisons", "roc", "adjusted", "changes", "repeatability", "repeatability_tests", "agreement"):
            for row in self.tables[name]:
                own = [pool for pool in pools if _is_about(row, pool)]
                row |= _determined([result for pool in own for result in pool.results], row["param"])
        self.tables["comparisons"].sort(key=lambda row: row["level"])
        _adjust(self.tables["comparisons"], "level", "model", "desc", "variant")
        _adjust(self.tables["adjusted"], "model", "desc", "variant")
        _adjust(self.tables["changes"], "model", "desc", "variant")
        _adjust(self.tables["repeatability_tests"], "model")

    def _describe(self, pool: Pool, param: str, regions: Regions) -> dict[str, dict[Result, float]]:
        """Add the parameter's statistics and comparisons. For one of tissue, return the scans' values by region."""
        of_scans: dict[str, dict[Result, float]] = defaultdict(dict)
        voxels: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for result in (result for result in pool.results if param in result.maps):
            for roi, values in regions.values(result, param).items():
                row = _identity(result) | {"roi": roi} | pool.key | {"param": param} | _summary(values)
                fit = self._fits.get(result, {}).get(roi, {}).get(param, [np.nan] * 3)
                row |= dict(zip(("fit", "fit_low", "fit_high"), fit, strict=True))
                self.tables["roi_stats"].append(row | _determined([result], param))
                if np.isfinite(row[self._statistic]) and result.describes_tissue(param):
                    of_scans[roi][result] = float(row[self._statistic])
                    if group := self._participants.groups.get(result.scan["sub"]):
                        voxels[roi][group].append(values)
        for roi, found in of_scans.items():
            self._compare(
                pool, roi, param, found, {name: np.concatenate(own) for name, own in voxels.pop(roi, {}).items()}
            )
        return of_scans

    def _compare(
        self, pool: Pool, roi: str, param: str, of_scans: dict[Result, float], voxels: dict[str, np.ndarray]
    ) -> None:
        key, people = {"roi": roi, **pool.key, "param": param}, by_group(of_scans, self._participants)
        for table, row in between_groups(people, self._participants):
            self.tables[table].append(key | row)
        self.tables["changes"] += [key | row for row in between_visits(of_scans, self._participants)]
        for a, b in self._participants.pairs(voxels):
            row = key | {"level": "voxel", "group_a": a, "group_b": b, "n_a": len(voxels[a]), "n_b": len(voxels[b])}
            self.tables["comparisons"].append(row | compare(voxels[a], voxels[b]))
        random = np.random.default_rng(0)
        for name, own in people.items():
            some = random.choice(voxels[name], min(len(voxels[name]), _VIOLIN_POINTS), replace=False)
            self.spreads[pool, roi].setdefault(param, {})[name] = np.array(list(own.values())), some

    def _repeatability(self, roi: str, param: str, by_pool: dict[Pool, dict[Result, float]]) -> None:
        for entity, across in {"run": "runs", "ses": "sessions"}.items():
            pairs = {pool: found for pool, of_scans in by_pool.items() if (found := _pairs(of_scans, entity))}
            for pool, found in pairs.items():
                self.repeats[pool, roi, across][param] = values = np.array(list(found.values()))
                row = {"roi": roi, **pool.key, "param": param, "across": across, "n": len(values)}
                self.tables["repeatability"].append(row | repeatability(*values.T))
            for names, a, b in _shared(pairs):
                row = {"roi": roi, "model": next(iter(pairs)).key["model"], "param": param, "across": across} | names
                self.tables["repeatability_tests"].append(row | compare_repeatability(a, b))

    def _between_fitters(self, key: dict[str, str], by_pool: dict[Pool, dict[Result, float]]) -> None:
        by_scan = {pool: {result.name: value for result, value in own.items()} for pool, own in by_pool.items()}
        self.tables["agreement"] += [key | names | agreement(a, b) for names, a, b in _shared(by_scan)]


def _shared(by_pool: dict[Pool, dict[str, Any]]) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
    """For each two pools, their names and their values for the keys that both have."""
    for a, b in combinations(by_pool, 2):
        if both := [key for key in by_pool[a] if key in by_pool[b]]:
            names = {
                f"{key}_{side}": pool.key[key] for side, pool in (("a", a), ("b", b)) for key in ("desc", "variant")
            }
            first, second = (np.array([by_pool[pool][key] for key in both]) for pool in (a, b))
            yield names | {"n": len(both)}, first, second


def _pairs(of_scans: dict[Result, float], entity: str) -> dict[str, list[float]]:
    """By participant, the first two scans that differ in this entity. For runs, they must be of one session."""
    repeats: dict[tuple[str, str | None], dict[str | None, float]] = defaultdict(dict)
    for result, value in of_scans.items():
        repeats[result.scan["sub"], result.scan.get("ses") if entity == "run" else None].setdefault(
            result.scan.get(entity), value
        )
    return {label: list(own.values())[:2] for (label, _), own in reversed(repeats.items()) if len(own) > 1}


def _is_about(row: dict[str, Any], pool: Pool) -> bool:
    sides = [(row.get(f"desc{side}"), row.get(f"variant{side}")) for side in ("", "_a", "_b")]
    return row["model"] == pool.key["model"] and (pool.key["desc"], pool.variant) in sides


def _determined(results: list[Result], param: str) -> dict[str, str | None]:
    """No if any scan left the parameter open. Earlier releases did not judge it."""
    results = [result for result in results if param in result.maps]
    if not all(result.is_determined(param) for result in results):
        return {"determined": "no"}
    return {"determined": "yes" if all("NotDetermined" in result.sidecar for result in results) else None}


def _identity(result: Result) -> dict[str, Any]:
    session = f"ses-{result.scan['ses']}" if "ses" in result.scan else None
    return {"participant_id": f"sub-{result.scan['sub']}", "session_id": session, "scan": result.name}


def _summary(values: np.ndarray) -> dict[str, Any]:
    count, values = len(values), values.astype(float) if len(values) else np.array([np.nan])
    q25, median, q75 = np.percentile(values, [25, 50, 75])
    sd = values.std(ddof=1) if count > 1 else np.nan
    return {"n": count, "mean": values.mean(), "sd": sd, "median": median, "q25": q25, "q75": q75}


def _quality(pool: Pool) -> Rows:
    rows = []
    for result in pool.results:
        facts = defaultdict(lambda: np.nan, {key: value for key, value in result.sidecar.items() if value is not None})
        snrs = [shell["B0SNR"] for shell in result.sidecar.get("Shells", []) if shell["B0SNR"]]
        measures = [min(snrs, default=np.nan), facts["MedianChi2"], facts["VoxelsNotFitted"] / facts["VoxelsInMask"]]
        measures += [facts["VoxelsUnexplained"] / facts["VoxelsInMask"], facts["LargestShiftMm"]]
        rows.append(
            _identity(result)
            | pool.key
            | {"voxels": facts["VoxelsInMask"]}
            | dict(zip(_QUALITY, measures, strict=True))
            | {"quality": result.sidecar.get("Quality", {}).get("Verdict")}
        )
    flags = {
        name: outlying(sign * np.array([row[name] for row in rows]), gap) for name, (sign, gap) in _QUALITY.items()
    }
    return [
        row | {"outlier": ", ".join(name for name in flags if flags[name][n]) or None} for n, row in enumerate(rows)
    ]


def _adjust(rows: Rows, *family: str) -> None:
    """Holm's correction, among the rows that agree in these columns."""
    families = defaultdict(list)
    for row in rows:
        families[tuple(row[name] for name in family)].append(row)
    for members in families.values():
        for row, adjusted in zip(members, holm(np.array([row["p"] for row in members])), strict=True):
            row["p_holm"] = adjusted
