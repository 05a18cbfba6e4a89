"""From a study's maps to its tables and page."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from verdictmri.atomic import SCRATCH, staging, swap_in
from verdictmri.errors import InputError, listing
from verdictmri.io.bids.participants import group_key, read_covariate, read_groups
from verdictmri.io.results import Result, find_results
from verdictmri.report.group import group_page
from verdictmri.runtime import log
from verdictmri.table_reading import column_name
from verdictmri.table_writing import tsv_bytes
from verdictmri.text import json_bytes, natural_order, read_json
from verdictmri.workflows.freshness import current_results
from verdictmri.workflows.group.cautions import cautions
from verdictmri.workflows.group.cohort import Pool, Regions, differences, sort_into_pools
from verdictmri.workflows.group.contrasts import Participants
from verdictmri.workflows.group.region_fits import region_fits
from verdictmri.workflows.group.tables import GroupTables

FOLDER, PAGE, SETTINGS = "group", "group.html", "group.json"
_TABLES = (
    "roi_stats",
    "comparisons",
    "roc",
    "adjusted",
    "changes",
    "repeatability",
    "repeatability_tests",
    "agreement",
    "quality",
)


@dataclass(frozen=True)
class Analysis:
    participants: tuple[str, ...] = ()
    sessions: tuple[str, ...] = ()
    rois: Path | None = None
    by: str | None = None
    control: str | None = None
    statistic: str = "median"
    covariates: tuple[str, ...] = ()


def analyse_group(bids: Path, out: Path, analysis: Analysis, overwrite: bool) -> Path:
    """Write the tables, and return the page. The same analysis is brought up to date; another is not replaced."""
    folder, rois = out / FOLDER, analysis.rois and analysis.rois.resolve()
    record = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(analysis).items()}
    record["rois"] = rois and rois.name
    usual = {"statistic": Analysis.statistic, "covariates": []}  # of an analysis that does not state them
    if not overwrite and (folder / SETTINGS).exists() and usual | read_json(folder / SETTINGS) != record:
        raise InputError(f"{folder}: holds an analysis with other options. Give --overwrite, or rename that folder.")
    results, notices = current_results(bids, find_results(out, analysis.participants, analysis.sessions))
    participants, pools = _participants(bids, analysis, results, notices), sort_into_pools(results)
    for pool in (pool for pool in pools if pool.variant > 1):
        first = next(other for other in pools if other.key == pool.key | {"variant": 1})
        notices.append(
            f"{listing(result.name for result in pool.results)} ({pool.key['model']}, {pool.name}) is not pooled with "
            f"variant 1, from which it differs in: {listing(differences(first.results[0], pool.results[0]))}."
        )
    regions = Regions(rois, results)
    fits, unfitted = region_fits(bids, regions.places) if rois or analysis.statistic == "fit" else ({}, [])
    if analysis.statistic == "fit" and (lacking := [r.title for r in results if regions.places[r] and r not in fits]):
        raise InputError(f"--statistic fit needs the images of {listing(lacking)}.", *unfitted[:3])
    notices += unfitted[:5]
    found = GroupTables(pools, regions, participants, fits, analysis.statistic)
    if empty := dict.fromkeys(f"{row['roi']} of {row['scan']}" for row in found.tables["roi_stats"] if not row["n"]):
        notices.append(f"No fitted voxel lies in {listing(empty)}.")
    warnings = cautions(found.tables, participants)
    for notice in notices + warnings:
        log.info("Notice: %s", notice)
    files = {f"{name}.tsv": tsv_bytes(rows) for name, rows in found.tables.items() if rows}
    files |= {
        SETTINGS: json_bytes(record),
        PAGE: _page(
            found,
            pools,
            participants,
            out,
            by=analysis.by,
            statistic=analysis.statistic,
            notices=notices,
            cautions=warnings,
        ),
    }
    with staging(out / SCRATCH, FOLDER) as scratch:
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        swap_in(scratch, [folder / name for name in (SETTINGS, *(f"{table}.tsv" for table in _TABLES), PAGE)], out)
    return folder / PAGE


def _participants(bids: Path, analysis: Analysis, results: list[Result], notices: list[str]) -> Participants:
    if analysis.covariates and (not analysis.by or column_name(analysis.by) in map(column_name, analysis.covariates)):
        raise InputError("--covariate adjusts the comparisons of --by. Give that too, with another column.")
    table, labels = bids / "participants.tsv", list(dict.fromkeys(result.scan["sub"] for result in results))
    groups = read_groups(table, analysis.by, labels) if analysis.by else {}
    if groups and (left_out := [f"sub-{label}" for label in labels if label not in groups]):
        notices.append(f"Left out of the comparisons, having no {analysis.by}: {listing(left_out, 50)}.")
    covariates = {name: read_covariate(table, name, list(groups)) for name in analysis.covariates}
    for name, own in covariates.items():
        categories = sorted({value for value in own.values() if isinstance(value, str)})
        notices.append(
            f"The covariate {name} " + (f"has the categories {listing(categories)}." if categories else "is a number.")
        )
        if left_out := [f"sub-{label}" for label in groups if label not in own]:
            notices.append(f"Left out of the adjusted effects, having no {name}: {listing(left_out, 50)}.")
    return Participants(groups, _control_first(set(groups.values()), analysis.control), covariates)


def _page(found: GroupTables, pools: list[Pool], participants: Participants, out: Path, **facts: Any) -> bytes:
    results = [result for pool in pools for result in pool.results]  # in the order of the table of quality
    scans = [
        row
        | {"group": participants.groups.get(result.scan["sub"])}
        | {"link": result.report_name if (out / result.report_name).exists() else None}
        for row, result in zip(found.tables["quality"], results, strict=True)
    ]
    quantities = {(result.model, label): result.quantity(label) for result in results for label in result.maps}
    spreads = {
        (roi, *pool.key.values()): (f"{roi}: {pool.key['model']} by {pool.name}", own)
        for (pool, roi), own in found.spreads.items()
    }
    repeats = {
        f"{roi}: {p.key['model']} by {p.name}, across {kind}": own for (p, roi, kind), own in found.repeats.items()
    }
    return group_page(found.tables, scans, quantities, spreads, repeats, has_variety=len(pools) > 1, **facts)


def _control_first(groups: set[str], control: str | None) -> list[str]:
    """Otherwise in natural order, so that a lower grade is the control of a higher one."""
    wanted = group_key(control or "")
    if control and wanted not in map(group_key, groups):
        raise InputError(
            f"There is no group '{control}' to be the control. Those of --by are: {listing(sorted(groups)) or 'none'}."
        )
    return sorted(groups, key=lambda group: (group_key(group) != wanted, natural_order(group_key(group))))
