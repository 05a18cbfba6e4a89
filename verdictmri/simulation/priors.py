"""Random tissue parameters."""

import torch

from verdictmri.physics.equation import Values
from verdictmri.physics.models import SignalModel


def sample_parameters(model: SignalModel, count: int, generator: torch.Generator) -> Values:
    """Fractions uniform over the simplex, other scalars uniform within their bounds, axes uniform over the sphere."""
    device = generator.device
    shares = torch.empty(len(model.fractions), count, device=device).exponential_(generator=generator)
    values = dict(zip(model.fractions, shares / shares.sum(0), strict=True))
    for p in model.parameters:
        value = torch.empty(count, device=device).uniform_(p.low, p.high, generator=generator)
        values[p.name] = value * values[p.share_of] if p.share_of else value
    if model.has_axis:
        values["axis"] = torch.nn.functional.normalize(torch.randn(count, 3, generator=generator, device=device))
    return values
