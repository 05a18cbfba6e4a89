"""Comparing networks and classical fitters on simulations of one protocol."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from verdictmri.acquisition.protocol import Protocol
from verdictmri.atomic import SCRATCH, staging, swap_in, write_bytes
from verdictmri.devices import choose_device
from verdictmri.errors import InputError
from verdictmri.fitting.options import FitOptions
from verdictmri.io.derivatives import NETWORKS
from verdictmri.models.choice import describe_model
from verdictmri.models.requirements import require_support
from verdictmri.models.signal_model import SignalModel
from verdictmri.networks.plans import network_settings
from verdictmri.networks.recipe import Recipe
from verdictmri.networks.training import Progress
from verdictmri.report.benchmark import benchmark_page
from verdictmri.stats.comparison import Comparison
from verdictmri.table_writing import tsv_bytes
from verdictmri.text import json_bytes, read_json
from verdictmri.workflows.benchmark.contest import Contest

PAGE, SETTINGS = "benchmark.html", "benchmark.json"
_MAX_TEST_VALUES = 50_000_000  # voxels × volumes


@dataclass(frozen=True)
class Benchmark:
    recipes: list[Recipe]
    fitters: list[str]
    paper_data: bool = False
    snr: float = 40.0
    test_voxels: int = 10_000


def run_benchmark(
    out: Path, model: SignalModel, protocol: Protocol, source: str, settings: Benchmark, device: str, overwrite: bool
) -> Comparison:
    """Write the tables and the page. `source` names the protocol. What was trained before is not trained again."""
    first = settings.recipes[0]
    if any(recipe.learns_from_scans for recipe in settings.recipes):
        raise InputError("That network learns from a scan. Use --experiment consistency or repeatability.")
    FitOptions("dl").require_fit(model)
    require_support(protocol, model)
    if not settings.snr >= 1 or settings.test_voxels * len(protocol) > _MAX_TEST_VALUES:
        raise InputError(f"Give an SNR from 1, and at most {_MAX_TEST_VALUES // len(protocol):,} test voxels.")
    record = asdict(settings) | {"Networks": {recipe.network: network_settings(recipe) for recipe in settings.recipes}}
    record |= {"Model": describe_model(model), "Shells": list(map(str, protocol.shells)), "Protocol": protocol.digest}
    same = (out / SETTINGS).exists() and read_json(out / SETTINGS) == record
    if not (same or overwrite) and any([*out.glob("*.tsv"), *out.glob(PAGE)]):
        raise InputError(f"{out}: holds other results. Give --overwrite to replace them, or another folder.")

    where = choose_device(device)
    with staging(out / SCRATCH, "benchmark") as scratch:
        contest = Contest(model, protocol, settings.paper_data, settings.snr, settings.test_voxels, first.seed, where)
        (out / "curves").mkdir(exist_ok=True)
        entries = []
        for recipe in settings.recipes:
            label = re.sub(r"[^\w.]+", "-", recipe.network)
            entry, weights = contest.network(recipe, Progress(out / SCRATCH, out / f"curves/{label}.tsv", keep=True))
            entries.append(entry)
            if weights:
                write_bytes(out / NETWORKS / weights.file_name, weights.content, out / SCRATCH)
        entries += map(contest.classical, settings.fitters)
        ranges = contest.paper.ranges if contest.paper else {}
        comparison = Comparison(model, contest.truth, settings.snr, entries, ranges, first.seed)
        files = {f"{name}.tsv": tsv_bytes(rows) for name, rows in comparison.tables.items() if rows}
        files = {SETTINGS: json_bytes(record), **files, PAGE: benchmark_page(comparison, source, first.in_words)}
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        swap_in(scratch, [out / name for name in files], out)
    return comparison
