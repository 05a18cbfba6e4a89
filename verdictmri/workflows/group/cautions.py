"""What a reader of a study's comparisons must know before trusting them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from verdictmri.stats.comparison import Rows
from verdictmri.stats.differences import ALPHA, compare, least_p
from verdictmri.workflows.group.contrasts import Participants

# The words for each measure of quality, and the least gap between two medians that matters: as a share, and as such.
_CONFOUNDERS = {"b0_snr": ("SNR", "", 0.15, 0.0), "shift_mm": ("motion", " mm", 0.0, 0.5)}


def cautions(tables: Mapping[str, Rows], participants: Participants) -> list[str]:
    found = [*_differences_in_quality(tables["quality"], participants), *_too_small(tables["comparisons"])]
    if any(np.isnan(row["effect"]) for row in tables["adjusted"]):
        found.append(
            "Some adjusted effects are missing: the covariates tell those groups apart by themselves, or there are too "
            "few participants for so many."
        )
    return list(dict.fromkeys(found))


def _differences_in_quality(rows: Rows, participants: Participants) -> Iterator[str]:
    for column, (what, unit, share, least) in _CONFOUNDERS.items():
        scans = defaultdict(list)
        for row in (row for row in rows if np.isfinite(row[column])):
            scans[row["participant_id"].removeprefix("sub-")].append(row[column])
        groups = defaultdict(list)
        for label in scans.keys() & participants.groups.keys():
            groups[participants.groups[label]].append(np.mean(scans[label]))
        for a, b in participants.pairs(groups):
            test, first, second = (
                compare(np.array(groups[a]), np.array(groups[b])),
                np.median(groups[a]),
                np.median(groups[b]),
            )
            is_clear = test["p"] < ALPHA or (abs(test["cliff_delta"]) == 1 and min(len(groups[a]), len(groups[b])) > 1)
            if is_clear and abs(first - second) > max(share * min(first, second), least):
                yield (
                    f"The groups differ in {what}: its median is {first:.3g}{unit} in {a}, and "
                    f"{second:.3g}{unit} in {b}. That alone can move the maps."
                )


def _too_small(rows: Rows) -> Iterator[str]:
    families = defaultdict(list)
    for row in (row for row in rows if row["level"] == "participant"):
        families[row["model"], row["desc"], row["variant"]].append((row["n_a"], row["n_b"]))
    for sizes in families.values():
        best = min(set(sizes), key=lambda pair: least_p(*pair))
        if (p := least_p(*best)) * len(sizes) >= ALPHA:
            yield (
                f"The study is too small for any Mann–Whitney test to pass correction. With {best[0]} against "
                f"{best[1]} participants, even groups that do not overlap give p = {p:.2g}, and Holm's correction "
                f"over {len(sizes)} tests makes that {min(1, p * len(sizes)):.2g}. Read the effects' sizes instead."
            )
