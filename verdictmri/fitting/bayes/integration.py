"""The compiled integral of a posterior over a grid that adapts to each voxel, for 16 voxels at a time.

In the form of separable.py, the grid's axes are c, t₁ and t₂, as positions from 0 to 1. Each pass places its nodes
where the last found probability. The grid is summed by the midpoint rule, and m is integrated at each node.

For the prostate, A is the cells' signal, B that of the space between them, and V that of the vessels. Then t₁ is the
radius, t₂ is d_ee, m is f_ic + f_ee, and c is f_ee / m. Signals are S/S0 over their noise SD, so a cost is a χ².
For IVIM, m is S0, c is the perfusion fraction, and a cost is a sum of squares. Every number stands for 16 voxels.
"""

from typing import Any

import numpy as np
from numba import types

from verdictmri.fitting.compiled.lanes import (
    WIDTH,
    bits,
    chebyshev,
    exp,
    helper,
    inverse_sqrt,
    load_block,
    log,
    maximum,
    minimum,
    rows_of,
    spread,
    sqrt,
)

# What is kept for each node of an axis: its cell's lower edge, its value, its probability, that times the mean of m
# and of m² (along c alone), and the logarithm of its prior probability.
EDGE, VALUE, MASS, SCALE, SCALE_SQUARED, _LOG_PRIOR = range(6)
FIELDS = 6
SPARE = 10  # sets of rows for intermediate results: four along c, and six for the planes

_BLUR = 0.4  # a cell also draws nodes by this much of the highest root at or beside it
_EVEN_SHARE = 0.14  # of the nodes, which is spread over the whole range
_DEPTH = 8.0  # m is integrated as far as its likelihood stays above e⁻⁸ of the highest
# Gauss–Legendre's points and weights for m: for the last pass, and for those that only place the next one's nodes.
_FINE, _COARSE = (np.array(np.polynomial.legendre.leggauss(count), np.float32) for count in (10, 5))

_ARRAY = {dimensions: types.Array(types.float32, dimensions, "C") for dimensions in range(1, 6)}
INTEGRATE = types.void(
    _ARRAY[2], types.int64[:, ::1], _ARRAY[3], _ARRAY[2], _ARRAY[1], *[_ARRAY[3]] * 2, _ARRAY[2], _ARRAY[5]
)


def integrate(
    data: np.ndarray,
    passes: np.ndarray,
    series: np.ndarray,
    priors: np.ndarray,
    scale: np.ndarray,
    atoms: np.ndarray,
    spare: np.ndarray,
    loaded: np.ndarray,
    grids: np.ndarray,
) -> None:
    """Fill `grids`, (blocks of voxels, axes, FIELDS, nodes + 1, WIDTH), with the last pass.

    data: (2 × shells + 1, voxels): each shell's weighted signal less V, its weight, and the cost that no fit removes.
    passes: the number of nodes, (passes, axes).
    series: Chebyshev's, (axes, shells + 1, terms): of each shell's signal less V, and last of the value.
    priors: for each axis, the factors of ln v, ln(1 − v) and (ln v)² in the log density by position.
    scale: the bounds of m; and N, if instead m is S0 and the noise is unknown, or else 0.
    The other arrays are room to work in.
    """
    shells = len(data) // 2
    for block in range(len(grids)):
        load_block(data, block * WIDTH, loaded, 0, 1)
        grid = grids[block]
        for number in range(len(passes)):
            for axis in range(3):
                count = passes[number, axis]
                _place_nodes(grid[axis], passes[number - 1, axis] if number else 0, count, spare)
                _evaluate(grid[axis], count, series[axis, shells], priors[axis])
            for atom, axis in enumerate(range(1, 3)):  # A along t₁, and B along t₂
                count = passes[number, axis]
                _weighted_signals(grid[axis], count, series[axis, :shells], rows_of(loaded), rows_of(atoms[atom]))
            quadrature = _FINE if number == len(passes) - 1 else _COARSE
            _sum_over_grid(grid, passes[number], shells, scale, quadrature, rows_of(loaded), atoms, spare)


@helper
def _place_nodes(axis: np.ndarray, before: int, count: int, spare: np.ndarray) -> None:
    """Cells as dense as the cube root of the density, which gives the midpoint rule its least error.

    The roots are blurred, so that a peak between the old nodes is not lost.
    """
    edges, mass = rows_of(axis[EDGE]), rows_of(axis[MASS])
    if not before or count == 1:
        for cell in range(count + 1):
            edges[cell] = spread(cell / count)
        return
    widths, roots, wanted, total = rows_of(spare[0]), rows_of(spare[1]), rows_of(spare[2]), spread(0)
    for cell in range(before):
        widths[cell] = maximum(edges[cell + 1] - edges[cell], 1e-7)
        roots[cell] = exp(log(maximum(mass[cell], 1e-20) / widths[cell]) / 3)
    for cell in range(before):
        beside = maximum(maximum(roots[max(cell - 1, 0)], roots[cell]), roots[min(cell + 1, before - 1)])
        wanted[cell] = (roots[cell] + _BLUR * beside) * widths[cell]
        total += wanted[cell]
    for edge in range(count + 1):
        edges[edge] = spread(0)
    reached = spread(0)
    for cell in range(before):
        share = (1 - _EVEN_SHARE) * wanted[cell] / total + _EVEN_SHARE * widths[cell]
        slope = widths[cell] / share
        # The inverse of the cumulative share is a sum of ramps, which needs no search.
        for edge in range(1, count + 1):
            edges[edge] = edges[edge] + minimum(maximum((edge / count - reached) * slope, 0), widths[cell])
        reached += share


@helper
def _evaluate(axis: np.ndarray, count: int, series: np.ndarray, prior: np.ndarray) -> None:
    """At each cell's middle: the value and its prior. Sums start again from 0."""
    edges = rows_of(axis[EDGE])
    for node in range(count):
        rows_of(axis[VALUE])[node] = value = chebyshev(series, _middle(edges, node))[0]
        of_value, of_rest = log(maximum(value, 1e-9)), log(maximum(1 - value, 1e-9))
        density = of_value * (prior[0] + prior[2] * of_value) + prior[1] * of_rest
        rows_of(axis[_LOG_PRIOR])[node] = density + log(maximum(edges[node + 1] - edges[node], 1e-9))
        for field in range(MASS, SCALE_SQUARED + 1):
            rows_of(axis[field])[node] = spread(0)


@helper
def _weighted_signals(axis: np.ndarray, count: int, series: np.ndarray, data: Any, atoms: Any) -> None:
    """Fill `atoms`, (nodes × shells), with a compartment's signal less V at each node, times the shell's weight."""
    shells = len(series)
    for node in range(count):
        x = _middle(rows_of(axis[EDGE]), node)
        for shell in range(shells):
            atoms[node * shells + shell] = data[shells + shell] * chebyshev(series[shell], x)[0]


@helper
def _middle(edges: Any, node: int) -> Any:
    """A cell's middle, from −1 to 1 as Chebyshev's series take it."""
    return minimum(edges[node] + edges[node + 1] - 1, 1)


@helper
def _sum_over_grid(
    grid: np.ndarray,
    counts: Any,
    shells: int,
    scale: np.ndarray,
    quadrature: Any,
    data: Any,
    atoms: np.ndarray,
    spare: np.ndarray,
) -> None:
    """The marginal posteriors of c, t₁ and t₂ into `grid`, (axes, FIELDS, nodes + 1, WIDTH), by a running log-sum-exp.

    `level` is the log probability of one pair of t₁ and t₂. All sums are in units of the highest level yet, `top`.
    """
    shares, share_priors, top = rows_of(grid[0, VALUE]), rows_of(grid[0, _LOG_PRIOR]), spread(-1e30)
    by_share, by_first, by_second = rows_of(grid[0, MASS]), rows_of(grid[1, MASS]), rows_of(grid[2, MASS])
    volumes, total = int(scale[2]), spread(0)
    power = max(volumes // 2 - 1, 1)
    if volumes:
        _to_roots(share_priors, counts[0], power)
    for first in range(counts[1]):
        _in_their_planes(rows_of(atoms[0, first * shells :]), rows_of(atoms[1]), data, shells, counts[2], spare[4:])
        for second in range(counts[2]):
            plane = _plane(spare[4:], second)
            if volumes:
                level = _with_unknown_noise(plane, shares, share_priors, counts[0], power, volumes % 2, spare)
            else:
                level = _with_known_noise(plane, shares, share_priors, counts[0], scale, quadrature, spare)
            level += rows_of(grid[1, _LOG_PRIOR])[first] + rows_of(grid[2, _LOG_PRIOR])[second]
            if bits(level > top):
                fade, top = exp(minimum(top - level, 0)), maximum(level, top)
                total *= fade
                _rescale(grid, counts, fade)
            height, of_pair = exp(level - top), spread(0)
            for node in range(counts[0]):
                mass = rows_of(spare[0])[node]
                by_share[node], of_pair = by_share[node] + height * mass, of_pair + mass
            for moment in range(1, 1 if volumes else 3):
                sums, own = rows_of(grid[0, MASS + moment]), rows_of(spare[moment])
                for node in range(counts[0]):
                    sums[node] = sums[node] + height * own[node]
            of_pair *= height
            by_first[first], by_second[second] = by_first[first] + of_pair, by_second[second] + of_pair
            total += of_pair
    _rescale(grid, counts, 1 / total)


@helper
def _rescale(grid: np.ndarray, counts: Any, factor: Any) -> None:
    """All sums. The lower limit keeps clear of slow, subnormal numbers."""
    for axis in range(3):
        for field in range(MASS, (MASS if axis else SCALE_SQUARED) + 1):
            sums = rows_of(grid[axis, field])
            for node in range(counts[axis]):
                sums[node] = maximum(sums[node] * factor, 1e-24)


@helper
def _with_known_noise(
    plane: Any, shares: Any, log_priors: Any, count: int, bounds: np.ndarray, quadrature: Any, spare: np.ndarray
) -> Any:
    """Put each c's probability, and that times m and m², into `spare`. Return the logarithm of their unit.

    `bounds` starts with those of m. `quadrature` is Gauss–Legendre's points and weights, (2, points).
    """
    logs, level = rows_of(spare[3]), spread(-1e30)
    for node in range(count):
        norm, along, across = _at_share(plane, shares[node])
        sd = inverse_sqrt(norm)
        beyond, rows_of(spare[0])[node], rows_of(spare[1])[node], rows_of(spare[2])[node] = _over_m(
            along * sd * sd, sd, bounds[0], bounds[1], quadrature
        )
        logs[node] = log_priors[node] - 0.5 * (across * sd * across * sd + beyond)
        level = maximum(logs[node], level)
    for node in range(count):
        height = exp(logs[node] - level)
        for moment in range(3):
            rows_of(spare[moment])[node] = rows_of(spare[moment])[node] * height
    return level - 0.5 * plane[5]


@helper
def _with_unknown_noise(
    plane: Any, shares: Any, prior_roots: Any, count: int, power: int, is_odd: int, spare: np.ndarray
) -> Any:
    """The same without m's moments. Over S0 and σ, the likelihood integrates to (M·M)^((N−2)/2) Q^(−(N−1)/2).

    Q is (y·y)(M·M) − (y·M)². All but a square root of that is a whole power, which is quicker than logarithms.
    """
    masses, bases, highest = rows_of(spare[0]), rows_of(spare[1]), spread(1e-30)
    for node in range(count):
        norm, _, across = _at_share(plane, shares[node])
        over_root_q = inverse_sqrt(plane[5] * norm + across * across)
        over_q = over_root_q * over_root_q
        masses[node] = sqrt(norm) * over_q if is_odd else over_root_q
        bases[node] = norm * over_q * prior_roots[node]
        highest = maximum(bases[node], highest)
    unit, least = 1 / highest, exp(spread(-30) / power)
    for node in range(count):
        base, mass, rest = maximum(bases[node] * unit, least), masses[node], power
        while rest > 1:
            if rest & 1:
                mass *= base
            base, rest = base * base, rest >> 1
        masses[node] = mass * base
    return power * log(highest)


@helper
def _to_roots(logs: Any, count: int, power: int) -> None:
    """In place, from logarithms to that root of their values over the highest."""
    highest = logs[0]
    for node in range(count):
        highest = maximum(logs[node], highest)
    for node in range(count):
        logs[node] = exp((logs[node] - highest) / power)


@helper
def _at_share(plane: Any, share: Any) -> Any:
    """For M = A + cD: M·M, y·M, and the cross product of y and M in their plane."""
    a1, d1, d2, y1, y2, _ = plane
    u, v = a1 + share * d1, share * d2
    return maximum(u * u + v * v, 1e-6), y1 * u + y2 * v, y1 * v - y2 * u


@helper
def _in_their_planes(a: Any, every_b: Any, data: Any, shells: int, count: int, planes: np.ndarray) -> None:
    """For each B: coordinates of A, of D = B − A and of the data y, along A and across it; and y's cost outside.

    Plain sums of products would cancel in single precision where the noise is low.
    """
    aa, ay = spread(1e-20), spread(0)
    for shell in range(shells):
        aa, ay = aa + a[shell] * a[shell], ay + a[shell] * data[shell]
    a1, y_along, inverse = sqrt(aa), ay / aa, 1 / aa
    a1s, d1s, d2s = rows_of(planes[0]), rows_of(planes[1]), rows_of(planes[2])
    y1s, y2s, outside = rows_of(planes[3]), rows_of(planes[4]), rows_of(planes[5])
    # Each sum runs over all B at once, so that no step waits for the one before.
    for node in range(count):
        d1s[node], d2s[node], y2s[node], outside[node] = spread(0), spread(1e-20), spread(0), data[2 * shells]
    for shell in range(shells):
        unit = a[shell] * inverse
        for node in range(count):
            d1s[node] = d1s[node] + unit * every_b[node * shells + shell]
    for shell in range(shells):
        own, y = a[shell], data[shell] - y_along * a[shell]
        for node in range(count):
            d = every_b[node * shells + shell] - d1s[node] * own
            d2s[node], y2s[node] = d2s[node] + d * d, y2s[node] + d * y
    for node in range(count):
        y2s[node] = y2s[node] / d2s[node]
    for shell in range(shells):
        own, y = a[shell], data[shell] - y_along * a[shell]
        for node in range(count):
            rest = y - y2s[node] * (every_b[node * shells + shell] - d1s[node] * own)
            outside[node] = outside[node] + rest * rest
    for node in range(count):
        d2 = sqrt(d2s[node])
        a1s[node], d1s[node], d2s[node] = a1, (d1s[node] - 1) * a1, d2
        y1s[node], y2s[node] = y_along * a1, y2s[node] * d2


@helper
def _plane(planes: np.ndarray, node: int) -> Any:
    a1, d1, d2 = rows_of(planes[0])[node], rows_of(planes[1])[node], rows_of(planes[2])[node]
    return a1, d1, d2, rows_of(planes[3])[node], rows_of(planes[4])[node], rows_of(planes[5])[node]


@helper
def _over_m(centre: Any, sd: Any, low: float, high: float, quadrature: Any) -> Any:
    """For a Gaussian likelihood of m within its bounds: the least cost there, and the integrals of m, m² and m³.

    Fractions that are uniform over the simplex have a density proportional to m. The sums are Gauss–Legendre's.
    """
    best, precision = minimum(maximum(centre, low), high), 1 / sd
    z = (best - centre) * precision
    reach = 2 * _DEPTH * sd / (sqrt(z * z + 2 * _DEPTH) + abs(z))
    below, above = maximum(low - best, -reach), minimum(high - best, reach)
    middle, half = 0.5 * (above + below), 0.5 * (above - below)
    area, mean, square = spread(0), spread(0), spread(0)
    for point in range(quadrature.shape[1]):
        step = middle + quadrature[0, point] * half
        m, t = best + step, step * precision
        weight = quadrature[1, point] * m * exp(t * (-0.5 * t - z))
        area, mean, square = area + weight, mean + weight * m, square + weight * m * m
    return z * z, half * area, half * mean, half * square
