"""Fitting one participant's session. A scan that fails does not stop the others."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from verdictmri.errors import InputError
from verdictmri.fitting.options import FitOptions
from verdictmri.io.bids.scans import Session
from verdictmri.runtime import is_out_of_memory, log
from verdictmri.workflows.fit.scan import fit_scan
from verdictmri.workflows.preparation import Inputs


@dataclass
class Summary:
    fitted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # name: why

    def fail(self, name: str, why: object) -> None:
        log.info("%s: failed; the reason follows at the end", name)
        self.failed[name] = str(why)

    def add(self, other: "Summary") -> None:
        self.fitted += other.fitted
        self.skipped += other.skipped
        self.failed |= other.failed


@dataclass(frozen=True)
class Job:
    """Called with a participant's session, here or on a worker."""

    inputs: Inputs
    out: Path
    options: FitOptions
    overwrite: bool
    report: bool

    def absolute(self) -> "Job":
        """For a process in another working directory."""
        mask, rois, weights, priors = (
            p and p.absolute() for p in (self.inputs.mask, self.inputs.rois, self.options.weights, self.options.priors)
        )
        options = replace(self.options, weights=weights, priors=priors)
        return replace(
            self, inputs=replace(self.inputs, mask=mask, rois=rois), out=self.out.absolute(), options=options
        )

    def __call__(self, session: Session) -> Summary:
        summary = Summary()
        for name, why in session.left_out.items():
            log.info("Left out %s: %s.", name, why)
        if session.problems:
            summary.fail(session.name, InputError(*session.problems))
        elif not session.scans:
            log.info("%s: no diffusion series to fit", session.name)
        for scan in session.scans:
            try:
                written = fit_scan(scan, self.inputs, self.out, self.options, self.overwrite, self.report)
                (summary.fitted if written else summary.skipped).append(scan.name)
            except InputError as error:
                summary.fail(scan.name, error)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error).partition("\n")[0]
                summary.fail(scan.name, f"Out of memory ({cause}). Crop the images, or use a machine with more.")
        return summary
