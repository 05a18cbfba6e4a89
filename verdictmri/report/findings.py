"""A study's comparisons as sentences and rows, the strongest first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from verdictmri.models.parameters import Quantity
from verdictmri.stats.comparison import Rows
from verdictmri.stats.differences import ALPHA

_KEY = ("roi", "model", "desc", "variant", "param", "group_a", "group_b")


class Finding(NamedTuple):
    """One map in one region, between two groups. Each part is a row of that table."""

    quantity: Quantity
    comparison: dict[str, Any]
    roc: dict[str, Any]
    adjusted: dict[str, Any] | None

    @property
    def test(self) -> dict[str, Any]:
        """The one that decides."""
        return self.adjusted or self.comparison

    @property
    def strength(self) -> tuple[Any, ...]:
        """Lower is stronger. Small groups often tie in their rank test, and then the effect's size decides."""
        size = np.nan_to_num(abs(self.comparison["cohen_d"]))
        return self.comparison["determined"] == "no", np.nan_to_num(self.test["p"], nan=2), -size

    @property
    def is_clear(self) -> bool:
        """Before correction. Groups that do not overlap count too, since a rank test of a few cannot pass."""
        return bool(self.test["p"] < ALPHA or (not self.adjusted and abs(self.comparison["cliff_delta"]) == 1))

    @property
    def passes(self) -> bool:
        """After correction."""
        return bool(self.test["p_holm"] < ALPHA)

    @property
    def is_higher(self) -> bool:
        return bool(self.adjusted["effect"] > 0 if self.adjusted else self.comparison["cliff_delta"] > 0)


def findings(tables: Mapping[str, Rows], quantities: Mapping[tuple[str, str], Quantity]) -> list[Finding]:
    """`quantities` are by model and map."""
    rocs, adjusted = (
        {tuple(row[name] for name in _KEY): row for row in tables[table]} for table in ("roc", "adjusted")
    )
    found = []
    for row in (row for row in tables["comparisons"] if row["level"] == "participant"):
        key = tuple(row[name] for name in _KEY)
        found.append(Finding(quantities[row["model"], row["param"]], row, rocs[key], adjusted.get(key)))
    return sorted(found, key=lambda finding: finding.strength)
