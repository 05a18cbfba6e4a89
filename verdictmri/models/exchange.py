"""Water that passes between two compartments, in the two-pool model of Kärger (1985).

As in Jiang et al. (2022), the cells' restricted diffusion enters as their apparent diffusivity, and exchange counts
only under pulsed gradients: a cycle of an oscillating one is too short for it.
"""

import numpy as np

from verdictmri.acquisition.protocol import Protocol
from verdictmri.models.parameters import Value


def exchange_time(protocol: Protocol) -> np.ndarray:
    """t = Δ − δ/3 for each volume, in ms; 0 where the gradients oscillate."""
    return np.nan_to_num(protocol.big_delta_ms - protocol.small_delta_ms / 3) * ~(protocol.cycles > 0)


def two_pools(inner: Value, outer: Value, inner_signal: Value, outer_signal: Value, leaving: Value) -> Value:
    """(1, 1) · expm(M) · (inner, outer)ᵀ, with M = [[−kt − x₁, k′t], [kt, −k′t − x₂]].

    `inner` and `outer` are the fractions, and their signals are exp(−x) without exchange. `leaving` is kt, the time
    over the lifetime in the inner pool. As much water enters that pool as leaves it, which gives k′.
    """
    x1, x2 = -(inner_signal + 1e-30).log(), -(outer_signal + 1e-30).log()
    entering = leaving * (inner / (outer + 1e-6))
    # The signal is a sum of two exponentials, whose rates are the eigenvalues of −M.
    half_gap = ((x1 + leaving - x2 - entering) ** 2 * 0.25 + leaving * entering + 1e-10).sqrt()
    fast = (x1 + leaving + x2 + entering) * 0.5 + half_gap
    slow = (x1 * x2 + x1 * entering + x2 * leaving) / fast  # by the determinant, since a difference would cancel
    fast_amount = (inner * (x1 - slow) + outer * (x2 - slow)) / (2 * half_gap)
    return (inner + outer - fast_amount) * (-slow).exp() + fast_amount * (-fast).exp()
