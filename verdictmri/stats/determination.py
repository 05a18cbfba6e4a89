"""Which of a model's parameters a scan does not determine, and why. A fitter still gives them a plausible value."""

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.scaling import fitted_volumes
from verdictmri.models.signal_model import SignalModel
from verdictmri.simulation.phantom import typical_tissues
from verdictmri.stats.precision import Sensitivity, information_of

_REGION_VOXELS = 100
_MODEL_ERROR = 0.005  # of S0, in each shell's mean: no tissue is exactly the model, and this does not average out
_NO_BETTER_THAN_BOUNDS = 0.25  # the SD, over its range, that the data alone would give one with a uniform prior
_B_FOR_BLOOD = 300.0  # s/mm²
_SAME_TIME = 0.1  # diffusion times within this share of one another count as one


def not_determined(
    model: SignalModel, protocol: Protocol, b0: np.ndarray, scatter: np.ndarray, floor: np.ndarray
) -> dict[str, str]:
    """The reason by each such parameter's name. The arrays give each volume's typical b0 and its noise."""
    found = _by_noise(model, protocol, b0, scatter, floor) | _by_protocol(model, fitted_volumes(model, protocol)[1])
    found = {name: found[name] for name in model.free if name in found}
    if model.cells and (causes := found.keys() & {model.cells.fraction, model.cells.arguments["radius"]}):
        found["cellularity"] = f"it follows from {' and '.join(sorted(causes))}"
    return found


def _by_protocol(model: SignalModel, fitted: Protocol) -> dict[str, str]:
    """What no SNR could make up for."""
    found, shells = dict[str, str](), [shell for shell in fitted.shells if shell.b >= 1]
    lowest = min(shell.b for shell in shells)
    times = [
        s.small_delta_ms / (4 * s.cycles) if s.cycles > 0 else s.big_delta_ms - s.small_delta_ms / 3 for s in shells
    ]
    for compartment in model.compartments:
        arguments = list(compartment.arguments.values())
        are_all_free = all(model[name].is_free for name in arguments)
        if model.is_blood(compartment) and lowest > _B_FOR_BLOOD:
            reason = f"the lowest b is {lowest:.0f} s/mm², where the signal of blood has all but gone"
            found |= dict.fromkeys([compartment.fraction, *arguments], reason)
        if compartment.shape.is_restricted and are_all_free and max(times) < (1 + _SAME_TIME) * min(times):
            found |= dict.fromkeys(
                arguments, f"with one diffusion time, {' and '.join(arguments)} change the signal alike"
            )
    return found


def _by_noise(
    model: SignalModel, protocol: Protocol, b0: np.ndarray, scatter: np.ndarray, floor: np.ndarray
) -> dict[str, str]:
    """What even a region of typical tumour would leave as open as its bounds do."""
    sensitivity = Sensitivity(model, protocol, typical_tissues(model)["malignant"])
    counts = np.ones(len(protocol))
    for shell in protocol.shells:
        counts[shell.volumes] = len(shell.volumes)
    uncertainty = np.hypot(scatter / np.sqrt(_REGION_VOXELS), _MODEL_ERROR * b0 * np.sqrt(counts))
    scores = sensitivity.scores(b0 / sensitivity.unweighted, uncertainty, floor)
    spreads = sensitivity.deviations(information_of(scores)) / sensitivity.ranges
    reason = f"with these shells and this noise, even {_REGION_VOXELS} voxels of tumour would leave it open"
    return {name: reason for name, spread in zip(model.free, spreads, strict=True) if spread > _NO_BETTER_THAN_BOUNDS}
