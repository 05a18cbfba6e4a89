"""Whether a protocol holds enough to fit a signal model."""

import math

import numpy as np

from verdictmri.acquisition.echoes import TE_TOLERANCE_MS
from verdictmri.acquisition.protocol import B0_THRESHOLD, DIRECTIONS_FOR_AN_AXIS, Protocol, Shell
from verdictmri.errors import InputError, Problems, listing
from verdictmri.models import builtin
from verdictmri.models.scaling import Scaling, fitted_volumes, log_linear_groups
from verdictmri.models.signal_model import SignalModel

# Below this b-value, in s/mm², restricted and hindered water give nearly the same signal.
_B_FOR_RESTRICTION = 1000.0
_B_FOR_PERFUSION = 200.0  # above it, little signal of blood is left


def require_support(protocol: Protocol, model: SignalModel) -> None:
    """Raise an InputError that lists everything which the model needs and the protocol lacks."""
    if not protocol.shells:
        raise InputError("There is no diffusion-weighted volume: no b-value is above 10. b must be in s/mm².")
    if model.is_log_linear:
        log_linear_groups(model, protocol)
        return
    require_settings(protocol, model)
    if model.has_relaxation:
        _require_relaxation_times(model, protocol)
    fitted, problems = fitted_volumes(model, protocol)[1], Problems()
    for requirement in (_require_both_regimes, _require_shells, _require_directions):
        with problems.gathering():
            requirement(model, fitted)
    with problems.gathering():
        Scaling.of(model, protocol)
    problems.refuse_if_any()


def require_settings(protocol: Protocol, model: SignalModel) -> None:
    """What the equation needs of each volume."""
    if model.needs_timings and not protocol.has_timings:
        raise InputError(f"{model.name} needs δ and Δ for every shell: give small_delta_ms and big_delta_ms.")
    for names, times, what, keys in _relaxation(model, protocol):
        if names and np.isnan(times).any():
            raise InputError(f"{model.name} has {listing(names)}, so it needs the {what} of every volume ({keys}).")


def _relaxation(model: SignalModel, protocol: Protocol) -> list[tuple[list[str], np.ndarray, str, str]]:
    """For T2 and for T1: the parameters, the times that show them, and what those are called."""
    t2s = sorted({one.t2 for one in model.compartments if one.t2})
    t1s = sorted({one.t1 for one in model.compartments if one.t1})
    return [
        (t2s, protocol.te_ms, "echo time", "EchoTime, or te_ms"),
        (t1s, protocol.tr_ms, "repetition time", "RepetitionTime, or tr_ms"),
    ]


def _require_relaxation_times(model: SignalModel, protocol: Protocol) -> None:
    for names, times, what, _ in _relaxation(model, protocol):
        if (free := [name for name in names if model[name].is_free]) and np.ptp(times) < 0.05 * times.min():
            raise InputError(f"{model.name} needs several {what}s to fit {listing(free)}. Or fix it.")
    if model.fits_s0 and not any(one.t2 for one in model.compartments) and np.ptp(protocol.te_ms) > TE_TOLERANCE_MS:
        raise InputError(f"{model.name} fits S0 and T1, so with several echo times it needs a t2 too.")


def _require_shells(model: SignalModel, fitted: Protocol) -> None:
    def weighting(shell: Shell) -> tuple[float, ...]:
        pulses = (shell.small_delta_ms, shell.big_delta_ms, shell.cycles) if model.needs_timings else ()
        nominal_b = round(shell.b, -1) if shell.b > B0_THRESHOLD else shell.b
        settings = nominal_b, *pulses, shell.te_ms if model.has_relaxation else 0, shell.tr_ms
        return tuple(0 if math.isnan(setting) else setting for setting in settings)

    count = len(set(map(weighting, fitted.shells)))
    # The directions give the axis, and anisotropy tells of one more unknown. Every other one needs a shell.
    needed = model.unknowns - 3 if model.has_axis else model.unknowns
    lacks_high_b = model.needs_timings and fitted.bvals.max() < 0.95 * _B_FOR_RESTRICTION
    if count < needed or lacks_high_b:
        kind = f"b, δ or Δ, one of them at b = {_B_FOR_RESTRICTION:.0f} or more" if model.needs_timings else "b"
        raise InputError(
            f"{model.name} needs at least {needed} shells that differ in {kind}. The data have {count}: "
            f"{listing(fitted.shells)}. Add the missing shells, or choose a simpler signal model."
        )


def _require_directions(model: SignalModel, fitted: Protocol) -> None:
    shells = [shell for shell in fitted.shells if shell.b > B0_THRESHOLD]
    if model.has_axis and not (fitted.supports_axis and all(shell.directions.any() for shell in shells)):
        raise InputError(
            f"{model.name} needs a gradient direction for every volume, and a shell with {DIRECTIONS_FOR_AN_AXIS} "
            f"or more distinct ones. The shells have {listing((shell.distinct_directions for shell in shells), 40)}. "
            f"For trace-weighted or three-direction data, choose a signal model such as {builtin.WITHOUT_AXIS}."
        )


def _require_both_regimes(model: SignalModel, fitted: Protocol) -> None:
    """Blood that decays exponentially shows only at low b, and tissue alone only above."""
    if not (pools := model.slow_and_fast) or not model.is_blood(pools[1]):
        return
    b, rate = [shell.b for shell in fitted.shells], model[pools[1].arguments["diffusivity"]]
    low = sum(value <= _B_FOR_PERFUSION for value in b)
    if low < (2 if rate.is_free else 1) or low == len(b):
        raise InputError(
            f"{model.name} needs {model.unknowns} b-values: two up to {_B_FOR_PERFUSION:.0f} (one if {rate.name} is "
            f"fixed), and one above. The data have b = {listing((f'{value:.0f}' for value in b), 20)}. Choose the "
            f"signal model {builtin.ONE_EXPONENTIAL}."
        )
