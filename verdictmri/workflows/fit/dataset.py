"""Fitting a dataset, here or on a cluster. What needs torch is imported late, while the first scan is read."""

from pathlib import Path

from verdictmri.fitting.options import FitOptions
from verdictmri.io.derivatives import require_usable_output
from verdictmri.workflows.fit.job import Job, Summary
from verdictmri.workflows.preparation import Inputs


def fit_dataset(
    inputs: Inputs,
    out: Path,
    options: FitOptions,
    overwrite: bool = False,
    report: bool = True,
    scheduler: str | None = None,
) -> Summary:
    require_usable_output(out, inputs.selection.root)
    if options.device != "auto" and not scheduler:
        from verdictmri.devices import choose_device

        choose_device(options.device)
    if options.weights:
        from verdictmri.fitting.choice import with_network_of_weights

        options = with_network_of_weights(options)
    job, summary = Job(inputs, out, options, overwrite, report), Summary()
    if scheduler:
        from verdictmri.workflows.fit.cluster import on_cluster

        parts = on_cluster(scheduler, job.absolute(), inputs.sessions())
    else:
        parts = map(job, inputs.sessions())
    for part in parts:
        summary.add(part)
    if overwrite and summary.fitted:
        from verdictmri.workflows.fit.study import retire_outdated

        retire_outdated(out, inputs.selection.root)
    return summary
