"""Differences between groups and between visits, from one value for each scan and region."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from verdictmri.io.results import Result
from verdictmri.stats.adjustment import adjusted_effect
from verdictmri.stats.differences import compare, paired_change
from verdictmri.stats.roc import roc
from verdictmri.text import natural_order

Row = dict[str, Any]
_MOST_NAMED_VISITS = 6  # more labels than this are dates, or differ between participants


@dataclass(frozen=True)
class Participants:
    """What participants.tsv says of each, by their labels."""

    groups: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # each group is the control of those after it
    covariates: dict[str, dict[str, float | str]] = field(default_factory=dict)

    def pairs(self, present: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Each two of these groups, the control last."""
        return ((a, b) for b, a in combinations([name for name in self.order if name in present], 2))


def by_group(of_scans: Mapping[Result, float], participants: Participants) -> dict[str, dict[str, float]]:
    """Each participant's mean over their scans, by group and label."""
    scans = defaultdict(list)
    for result, value in of_scans.items():
        scans[result.scan["sub"]].append(value)
    groups = {
        name: {label: float(np.mean(own)) for label, own in scans.items() if participants.groups.get(label) == name}
        for name in participants.order
    }
    return {name: people for name, people in groups.items() if people}


def between_groups(groups: dict[str, dict[str, float]], participants: Participants) -> Iterator[tuple[str, Row]]:
    """Rows, each after the name of its table."""
    for a, b in participants.pairs(groups):
        first, second = (np.array(list(groups[name].values())) for name in (a, b))
        names = {"group_a": a, "group_b": b, "n_a": len(first), "n_b": len(second)}
        yield "comparisons", {"level": "participant"} | names | compare(first, second)
        yield "roc", names | roc(first, second)
        if covariates := list(participants.covariates.values()):
            people = {
                label: v for label, v in (groups[a] | groups[b]).items() if all(label in own for own in covariates)
            }
            is_a = np.array([label in groups[a] for label in people], bool)
            row: Row = names | {"n_a": int(is_a.sum()), "n_b": int((~is_a).sum())}
            row["covariates"] = ", ".join(participants.covariates)
            if is_a.any() and not is_a.all():
                columns = [np.array([own[label] for label in people]) for own in covariates]
                yield "adjusted", row | adjusted_effect(np.array(list(people.values())), is_a, columns)


def between_visits(of_scans: Mapping[Result, float], participants: Participants) -> Iterator[Row]:
    """Each later session against the first, for everyone and for each group."""
    visits: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result, value in of_scans.items():
        if "ses" in result.scan:
            visits[result.scan["sub"]][result.scan["ses"]].append(value)
    labels = {session for own in visits.values() for session in own}
    pairs: dict[tuple[str, str], dict[str, tuple[float, float]]] = defaultdict(dict)
    for participant, own in visits.items():
        first, *others = sorted(own, key=_visit_order)
        for number, later in enumerate(others, start=2):
            names = (later, first) if len(labels) <= _MOST_NAMED_VISITS else (f"visit {number}", "visit 1")
            pairs[names][participant] = float(np.mean(own[later])), float(np.mean(own[first]))
    for (later, first), found in pairs.items():
        for group in (None, *participants.order):
            values = [pair for label, pair in found.items() if group in (None, participants.groups.get(label))]
            if values:
                row = {"group": group, "session_a": later, "session_b": first, "n": len(values)}
                yield row | paired_change(*np.array(values).T)


def _visit_order(label: str) -> tuple[bool, str]:
    """In natural order, except that `pre` comes before `post`."""
    return not re.match("(?i)pre|base|before|screen|bl$", label), natural_order(label.lower())
