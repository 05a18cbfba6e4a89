"""A study's results, sorted into sets that may be pooled, and their values in each region."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from verdictmri.acquisition.protocol import SHELL_KEYS, same_shell
from verdictmri.errors import InputError
from verdictmri.io.regions import read_regions
from verdictmri.io.results import Result
from verdictmri.runtime import log

WHOLE_MASK = "all"


@dataclass(eq=False)
class Pool:
    """Results of one signal model and fitter that were made alike. Each other way is a variant of its own."""

    variant: int
    results: list[Result] = field(default_factory=list)

    @property
    def key(self) -> dict[str, Any]:
        return {"model": self.results[0].model, "desc": self.results[0].desc, "variant": self.variant}

    @property
    def name(self) -> str:
        return self.results[0].desc + f", variant {self.variant}" * (self.variant > 1)


def sort_into_pools(results: list[Result]) -> list[Pool]:
    pools: dict[tuple[str, str], list[Pool]] = defaultdict(list)
    for result in results:
        kin = pools[result.model, result.desc]
        if not (pool := next((pool for pool in kin if not differences(pool.results[0], result)), None)):
            kin.append(pool := Pool(len(kin) + 1))
        pool.results.append(result)
    return [pool for key in sorted(pools) for pool in pools[key]]


def differences(first: Result, second: Result) -> list[str]:
    """What would make their values differ, other than the tissue."""
    ours, theirs = (_making(result) for result in (first, second))
    found = [name for name in ours if ours[name] != theirs[name]]
    return found + ([] if _same_protocol(first.sidecar, second.sidecar) else ["protocol"])


def _making(result: Result) -> dict[str, Any]:
    model = dict(result.sidecar.get("Model", {}))
    # Given weights and a cached network are the same if their checksums are.
    options = {k: v for k, v in model.pop("Options", {}).items() if k != "Seed"}
    model.pop("Definition", None)  # its descriptions and display ranges make no difference
    return {
        "revision of the method": result.sidecar.get("Revision", 1),
        "network": result.sidecar.get("NetworkSHA256"),
        "priors": result.sidecar.get("PriorsSHA256"),
        "constants or bounds": model,
        "equation": result.signal_model.physics(),
        "options": options,
        "reconstruction": result.scan.get("rec"),
        "space": result.scan.get("space"),
    }


class _StoredShell(NamedTuple):
    b: float
    settings: tuple[float, ...]
    volumes: int


def _same_protocol(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Of two sidecars. A timing that only one of them knows counts as a difference."""

    def shells(sidecar: dict[str, Any]) -> list[_StoredShell]:
        rows = sidecar.get("Shells", []) + sidecar.get("LowShells", [])
        return [_StoredShell(row["B"], tuple(row.get(key) or 0 for key in SHELL_KEYS), row["Volumes"]) for row in rows]

    first, second = shells(ours), shells(theirs)
    return len(first) == len(second) and all(
        same_shell(a, b) and a.volumes == b.volumes for a, b in zip(first, second, strict=True)
    )


class Regions:
    """Each result's regions, cut to its mask: outside it a map holds zeros that are no measurement."""

    def __init__(self, root: Path | None, results: list[Result]) -> None:
        self.places: dict[Result, dict[str, np.ndarray]] = {}
        for result in results:
            mask = result.mask().ravel("F")
            own = read_regions(root, result.scan, result.grid) if root else {WHOLE_MASK: np.flatnonzero(mask)}
            self.places[result] = {name: places[mask[places]].astype(np.uint32) for name, places in own.items()}
        without = dict.fromkeys(result.name for result, own in self.places.items() if not own)
        if not any(self.places.values()):
            raise InputError(
                f"{root}: has no region for any scan. Give a folder with sub-*/**/*_label-NAME_mask.nii[.gz], or with "
                "*_dseg.nii[.gz] and dseg.tsv, in the scans' own space."
            )
        for name in without:
            log.info("Notice: %s has no region in %s, and is left out.", name, root)

    def values(self, result: Result, param: str) -> dict[str, np.ndarray]:
        """Of the voxels that were fitted."""
        image = result.read(param).ravel("F")
        return {name: (own := image[places])[np.isfinite(own)] for name, places in self.places[result].items()}
