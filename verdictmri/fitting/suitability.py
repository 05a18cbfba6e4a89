"""Which models the fitters with a grid can take. Each answer is a reason why not, or None."""

from verdictmri.models.signal_model import Compartment, SignalModel

_TOO_MANY = "it is for models without an axis, which have few enough unknowns for a grid. Use dl or nlls"


def amico_refusal(model: SignalModel) -> str | None:
    if reason := _grid_refusal(model):
        return reason
    if model.fits_s0:
        return "its dictionary is for signals that are divided by their b0, but this model fits S0. Use nlls or dl"
    if model.is_powder_average:
        return "its penalty decides between compartments whose mean signals are so alike. Use dl or nlls"
    if (bounded := model.bounded_fraction) and bounded.high > 0:
        return f"it solves for the fractions without bounds, so {bounded.name} can only be fixed at 0"
    return None


def bayes_refusal(model: SignalModel) -> str | None:
    if reason := _grid_refusal(model):
        return reason
    if model.fits_s0 and not model.slow_and_fast:
        return "of the models that fit S0, it takes only two balls whose ranges do not overlap. Use nlls or dl"
    varying = [one for one in model.compartments if one is not steady_compartment(model)]
    is_bounded = not model.fits_s0 and model.bounded_fraction in [model[one.fraction] for one in varying]
    if len(varying) != 2 or any(len(model.free_in(one)) > 1 for one in varying) or is_bounded:
        return (
            "its grid has room for two compartments with one free parameter each, and a third with none, whose "
            "fraction alone may be bounded. Use nlls or dl"
        )
    return None


def steady_compartment(model: SignalModel) -> Compartment | None:
    """Of three compartments, one without free parameters: that whose fraction is bounded, or else the last."""
    steady = [one for one in model.compartments if not model.free_in(one)] if len(model.compartments) == 3 else []
    steady.sort(key=lambda one: model[one.fraction] is model.bounded_fraction)
    return steady[-1] if steady else None


def _grid_refusal(model: SignalModel) -> str | None:
    if model.has_axis:
        return _TOO_MANY
    if model.has_relaxation or model.exchange:
        return "it needs a plain sum of the compartments, without T2, T1 or exchange. Use nlls or dl"
    free = [parameter for compartment in model.compartments for parameter in model.free_in(compartment)]
    if len(free) > len(set(free)) or any(parameter.share_of for parameter in free):
        return "it needs compartments that do not share or bound one another's parameters. Use nlls or dl"
    return None
