"""The methods paragraph of a scan's page: what was done to this scan, ready to paste into a paper."""

from collections.abc import Iterator, Sequence
from typing import Any

from verdictmri.acquisition.protocol import Protocol
from verdictmri.fitting.options import FitOptions
from verdictmri.models import builtin
from verdictmri.models.signal_model import SignalModel
from verdictmri.version import __version__

_SPHERE = "Murday and Cotts (1968), Self-diffusion coefficient of liquid lithium, doi:10.1063/1.1668160"
_MP_PCA = (
    "Veraart et al. (2016), Denoising of diffusion MRI using random matrix theory, doi:10.1016/j.neuroimage.2016.08.016"
)
_UNRINGING = (
    "Kellner et al. (2016), Gibbs-ringing artifact removal based on local subvoxel-shifts, doi:10.1002/mrm.26054"
)
_SIMPLE_ITK = "Lowekamp et al. (2013), The design of SimpleITK, doi:10.3389/fninf.2013.00045"
_ALLOWED_FOR = "The fit allowed for the noise floor, and weighted each volume by its noise."


class Methods:
    def __init__(
        self,
        model: SignalModel,
        options: FitOptions,
        protocol: Protocol,
        sidecar: dict[str, Any],
        motion: Sequence[str],
        has_regions: bool,
    ) -> None:
        """`motion` has the status of each series' alignment."""
        self._model, self._options, self._sidecar = model, options, sidecar
        self.references: list[str] = []
        parts = [self._acquisition(protocol), self._preparation(motion), self._tissue_model(), self._fitter()]
        sentences = [sentence for part in parts for sentence in part]
        if has_regions:
            sentences.append(
                "Each region's mean magnitudes were also fitted by least squares, with 95% intervals from the noise, "
                "the error of its floor and any remaining misfit."
            )
        self.text = " ".join(sentences)

    def _cite(self, reference: str) -> str:
        if reference and reference not in self.references:
            self.references.append(reference)
        return f" [{self.references.index(reference) + 1}]" if reference else ""

    def _acquisition(self, protocol: Protocol) -> Iterator[str]:
        b = [shell.b for shell in protocol.shells]
        shells = f"{len(b)} shells from b = {min(b):.0f} to {max(b):.0f}" if len(b) > 1 else f"b = {b[0]:.0f}"
        gradients = ", with oscillating gradients" if protocol.oscillates else ""
        scan = f"{len(protocol)} volumes, {shells} s/mm²{gradients}"
        yield f"Diffusion images ({scan}) were processed with verdictmri {__version__}."

    def _preparation(self, motion: Sequence[str]) -> Iterator[str]:
        sidecar, chosen = self._sidecar, self._sidecar["Model"]["Options"]
        low, high = sidecar["NoiseGainRange"]
        yield f"The noise level was {'given' if sidecar['NoiseGiven'] else 'estimated from the images'}."
        if high > low:
            yield f"It varies over the tissue from {low} to {high} times its median."
        if (floor := max(shell["FloorOverScatter"] or 0 for shell in sidecar["Shells"])) > 1:
            yield f"Its floor was up to {floor} times its scatter."
        if count := len(sidecar["Dropouts"]):
            yield f"Slices whose signal had dropped out were left out of {count} of the volumes."
        if "Denoised" in chosen:
            yield f"The images were denoised by MP-PCA{self._cite(_MP_PCA)}."
        if "Unringed" in chosen:
            yield f"Gibbs ringing was removed{self._cite(_UNRINGING)}."
        if checked := [status for status in motion if status not in ("reference", "unchecked")]:
            moved = checked.count("corrected")
            outcome = f"{moved} had moved and were resampled" if moved else "none had moved"
            source = self._cite(_SIMPLE_ITK)
            yield f"The b0 images of {len(checked)} series were registered rigidly to the first's{source}; {outcome}."
        else:
            yield "Motion was not corrected."
        if self._options.spatial:
            yield "Each voxel was pooled with its neighbours of like signal."

    def _tissue_model(self) -> Iterator[str]:
        model, described = self._model, self._sidecar["Model"]
        if not model.is_log_linear:
            if not model.fits_s0:
                yield "Each echo time was divided by its own b0 images."
            shapes = ", ".join(compartment.shape_name for compartment in model.compartments)
            yield f"The tissue was described by the {model.name} model ({shapes}){self._cite(model.source)}."
        if model.cells:
            yield f"Spheres followed the Gaussian phase approximation{self._cite(_SPHERE)}."
        if constants := [f"{name} = {value:g}{self._unit(name)}" for name, value in described["Constants"].items()]:
            yield f"Fixed were {', '.join(constants)}."
        bounds = {name: pair for name, pair in described["Bounds"].items() if pair != [0, 1]}
        if ranges := [self._range(name, *pair) for name, pair in bounds.items()]:
            yield f"Bounds were {', '.join(ranges)}."
        if model.b_range:
            yield f"Only b from {model.b_range[0]:g} to {model.b_range[1]:g} s/mm² was fitted."

    def _unit(self, name: str) -> str:
        return "" if (unit := self._model[name].kind.unit) == "1" else f" {unit}"

    def _range(self, name: str, low: float, high: float | str) -> str:
        return f"{name} {low:g} to " + (high if isinstance(high, str) else f"{high:g}{self._unit(name)}")

    def _fitter(self) -> Iterator[str]:
        options, sidecar = self._options, self._sidecar
        if self._model.is_log_linear:
            yield "The apparent diffusion coefficient was fitted as a line through the logarithm of the signal."
        elif options.method == "dl":
            recipe = options.recipe
            data = "simulations of this protocol" + (
                ", and further on the study's own voxels" if recipe.self_supervised else ""
            )
            data = "the study's own voxels" if recipe.learns_from_scans else data
            source = builtin.load(builtin.TWO_EXPONENTIALS if recipe.learns_from_scans else builtin.WITH_AXIS).source
            network = f"{self._cite(source)} ({recipe.network}, SHA-256 {sidecar['NetworkSHA256'][:16]})"
            yield f"Parameters were estimated by a neural network{network} that was trained on {data}."
        elif options.method == "amico":
            source = self._cite(builtin.load(builtin.WITHOUT_AXIS).source)
            yield f"Parameters were estimated by regularised non-negative least squares over a dictionary{source}."
        elif options.method == "bayes" and self._model.fits_s0:
            source = self._cite(builtin.load(builtin.TWO_EXPONENTIALS).source)
            yield f"Estimates are the marginal posteriors' modes, under priors learned from a study's voxels{source}."
        elif options.method == "bayes":
            yield "Estimates are posterior means under uniform priors."
        else:
            yield f"Parameters were estimated by bounded non-linear least squares ({options.solver} solver)."
            yield (
                _ALLOWED_FOR
                if options.noise_model == "rician"
                else "The fit was unweighted, and ignored the noise floor."
            )
        if sidecar["Levelled"]:
            yield "The prior's pull on each region's level was removed with the pooled signal of like neighbours."
        if names := list(sidecar["NotDetermined"]):
            yield f"The scan does not determine {', '.join(names)}."
