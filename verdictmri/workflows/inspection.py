"""Describing a dataset's scans, and every problem that a fit would meet."""

from collections.abc import Callable
from dataclasses import replace

from verdictmri.acquisition.protocol import SETTING_SYMBOLS
from verdictmri.errors import InputError, Problems, listing
from verdictmri.io.bids.scans import Scan
from verdictmri.models import builtin
from verdictmri.models.choice import ModelChoice
from verdictmri.models.requirements import require_support
from verdictmri.preprocess.suitability import require_suitable_signals
from verdictmri.workflows.preparation import Inputs, check_scan, prepare_scan, scan_notices
from verdictmri.workflows.quality import shell_rows, shell_table, undetermined_parameters


def inspect_dataset(inputs: Inputs, physics: ModelChoice, threads: int, show: Callable[[str], None]) -> list[str]:
    """Show each scan, and return the names of those that a fit would refuse."""
    refused = []

    def section(name: str, lines: list[str], problems: Problems) -> None:
        lines = lines + [f"Problem: {problem}" for problem in problems]
        show("\n  ".join([name, *lines]) + "\n")
        refused.extend([name] * bool(problems))

    for session in inputs.sessions():
        left_out = [f"Left out: {name}: {why}" for name, why in session.left_out.items()]
        if not session.scans:
            found = [f"Series: {name}" for name in session.found if name not in session.left_out]
            section(session.name, found + left_out or ["No diffusion series"], session.problems)
        for scan in session.scans:
            lines, problems = _describe(scan, inputs, physics, threads)
            section(scan.name, left_out + lines, problems)
    return refused


def _describe(scan: Scan, inputs: Inputs, physics: ModelChoice, threads: int) -> tuple[list[str], Problems]:
    protocol, problems, notices = scan.protocol, Problems(), []
    checked, undetermined = None, {}
    with problems.gathering():
        notices += scan_notices(scan, checked := check_scan(scan, inputs, physics))
    shells = [shell.describe() for shell in protocol.shells]
    if protocol.shells:
        with problems.gathering():
            prepared = prepare_scan(
                scan, inputs, threads, may_be_all_noise=bool(physics.model and physics.model.is_log_linear)
            )
            shells = shell_table(prepared.assembled.signals, prepared.tissue)
            notices += prepared.notices
            if checked:
                signals = prepared.assembled.signals
                require_suitable_signals(signals, signals.fittable(prepared.mask), checked)
                undetermined = undetermined_parameters(checked, signals, prepared.tissue)

    lines = []
    for series in scan.series:
        shape = "×".join(map(str, (*series.image.grid.shape, len(series.protocol))))
        sources = zip(SETTING_SYMBOLS, series.timing_sources, strict=True)
        lines += [
            f"Series: {series.name}, {shape}",
            *(
                f"  {name}: {source or 'not given'}"
                for name, source in sources
                if source or name in SETTING_SYMBOLS[:3]
            ),
        ]
    headings, rows = shell_rows(shells)
    table = [headings, *(["n/a" if cell is None else f"{cell:g}" for cell in row] for row in rows)]
    lines += ["".join(cell.rjust(11) for cell in row) for row in table]
    supported, chosen = [], replace(physics, fix={}, bounds={}).model_for(protocol)
    for name, model in ({name: builtin.load(name) for name in builtin.NAMES} | {chosen.name: chosen}).items():
        try:
            require_support(protocol, model)
        except InputError:
            continue
        supported.append(f"{name} (chosen)" if model is chosen else name)
    lines.append(f"Signal models supported: {listing(supported, 20) or 'none'}")
    lines += [f"Not determined: {name}: {reason}." for name, reason in undetermined.items()]
    return lines + [f"Notice: {notice}" for notice in notices], problems
