"""A model's residuals and their derivatives as machine code, written from its equation."""

from collections.abc import Mapping

import numpy as np
from llvmlite.binding import get_host_cpu_features

from verdictmri.fitting.compiled.store import compile_source
from verdictmri.fitting.compiled.tracing import ONE, Level, Listing, Traced
from verdictmri.fitting.least_squares.coordinates import Coordinates
from verdictmri.fitting.least_squares.problem import Measurements
from verdictmri.fitting.least_squares.solver import LINEARISE, Constants
from verdictmri.models.equation import Equation
from verdictmri.models.exchange import exchange_time
from verdictmri.models.interpolation import Series
from verdictmri.models.noise import expected_magnitude
from verdictmri.models.parameters import Value
from verdictmri.models.shapes.base import Weighting
from verdictmri.models.signal_model import Compartment, SignalModel

_TABLE_ERROR = 2e-6
_SUMS_AT_A_TIME = 24 if get_host_cpu_features().get("avx512f") else 6  # as many as stay in the processor's registers
# `solver.LINEARISE` says what the arguments are.
_HEAD = """from verdictmri.fitting.compiled.lanes import chebyshev, exp, log, maximum, minimum, spread, sqrt


def linearise(point, data, products, slopes, constants):
    numbers, columns, tables, terms, shell_ends = constants
"""


class Linearisation(Equation):
    """`function` is the code, and `constants` is what it needs of this protocol and of the model's numbers."""

    def __init__(self, model: SignalModel, measurements: Measurements, coordinates: Coordinates) -> None:
        self.model, self._protocol, self._shell_ends = model, measurements.protocol, measurements.shell_ends
        self._listing, self._columns, self._tables = Listing(), list[np.ndarray](), list[np.ndarray]()
        self._b = self._column(self._protocol.b)
        self.te_ms = self._column(np.nan_to_num(self._protocol.te_ms))
        if model.has_t1:
            self.tr_ms = self._column(self._protocol.tr_ms)
        if model.exchange:
            self.exchange_time = self._column(exchange_time(self._protocol))
        self._direction = [self._column(along, Level.VOLUME) for along in self._protocol.bvecs.T if model.has_axis]
        self.source = self._write(coordinates)
        self.function = compile_source(self.source, "linearise", LINEARISE)

        terms = np.array([table.shape[1] for table in self._tables], np.int64)
        tables = np.zeros((len(terms), len(self._protocol), terms.max(initial=0)), np.float32)
        for padded, table in zip(tables, self._tables, strict=True):
            padded[:, : table.shape[1]] = table
        numbers, columns = np.array(self._listing.numbers, np.float32), np.array(self._columns, np.float32)
        self.constants = Constants(numbers, columns, tables, terms, self._shell_ends)

    def _level_of(self, per_row: np.ndarray) -> Level:
        """b-values may be jittered within a shell."""
        is_steady = all((own == own[0]).all() for own in np.split(per_row, self._shell_ends[:-1]))
        return Level.SHELL if is_steady else Level.VOLUME

    def _column(self, per_row: np.ndarray, level: Level | None = None) -> Traced:
        self._columns.append(per_row)
        read = f"spread(columns[{len(self._columns) - 1}, row])"
        return Traced(self._listing, self._listing.write(read, level=level or self._level_of(per_row)))

    def weighting(self, compartment: Compartment, values: Mapping[str, Value]) -> Weighting:
        def tabulated(variable: Traced) -> Traced:
            series = Series.of(self.model, compartment, self._protocol, _TABLE_ERROR)
            assert series
            if series.is_constant:
                return self._column(np.exp(series.coefficients[:, 0]))
            self._tables.append(series.coefficients)
            number, position, write = len(self._tables) - 1, series.position(variable), self._listing.write
            call = f"chebyshev(tables[{number}, row, : terms[{number}]], {{}})"
            both = write(call, position.value, level=self._level_of(series.coefficients))
            return position.chained(write("{}[0]", both), write("{}[1]", both)).exp()

        if not compartment.shape.is_oriented:
            return Weighting(self._b, None, tabulated)
        (x, y, z), (along_x, along_y, along_z) = values["axis"], self._direction
        return Weighting(self._b, x * along_x + y * along_y + z * along_z, tabulated)

    def _write(self, coordinates: Coordinates) -> str:
        listing, unknowns = self._listing, range(len(coordinates))
        values = coordinates.values([Traced(listing, listing.write(f"point[{n}]"), {n: ONE}) for n in unknowns])
        signal = self.total(values) * values["s0"] if self.model.fits_s0 else self.total(values)

        # The noise is differentiated by the signal alone, and then joined to all the signal's slopes at once.
        measured, floor, weight = (
            Traced(listing, listing.write(f"data[3 * row + {n}]", level=Level.VOLUME)) for n in range(3)
        )
        residual = (expected_magnitude(Traced(listing, signal.value, {0: ONE}), floor) - measured) * weight
        residual = signal.chained(residual.value, residual.slopes[0])

        size, scalars = len(unknowns) + 1, self.model.free
        lines = list(listing.lines[Level.POINT])
        for number, name in enumerate(scalars):
            lines += _stores(values[name], size, f"{size * number}")
        place = f"{size} * (row + {len(scalars)})"
        for_volume = [*listing.lines[Level.VOLUME], *_stores(residual, size, place), "row += 1"]
        for_shell = [*listing.lines[Level.SHELL], "while row < end:", *_indented(for_volume)]
        lines += ["row = 0", "for end in shell_ends:", *_indented(for_shell), *_sums_of_products(size, place)]
        return _HEAD + "\n".join(_indented(lines)) + "\n"


def _stores(traced: Traced, size: int, place: str) -> list[str]:
    """Lines that store its slope by each unknown, and then its value."""
    terms = [traced.slopes.get(unknown) for unknown in range(size - 1)] + [traced.value]
    names = ["spread(0)" if term is None else "spread(1)" if term is ONE else term.name for term in terms]
    return [f"slopes[{place} + {number}] = {name}" for number, name in enumerate(names)]


def _sums_of_products(size: int, place: str) -> list[str]:
    """Lines that form [J r]ᵀ[J r] from what was stored for each row."""
    pairs, lines = [(i, j) for i in range(size) for j in range(i + 1)], []
    for start in range(0, len(pairs), _SUMS_AT_A_TIME):
        some = pairs[start : start + _SUMS_AT_A_TIME]
        reads = [f"entry{n} = slopes[{place} + {n}]" for n in range(some[-1][0] + 1)]
        lines.append(" = ".join(f"sum{i}_{j}" for i, j in some) + " = spread(0)")
        lines += [
            "for row in range(shell_ends[-1]):",
            *_indented(reads + [f"sum{i}_{j} += entry{i} * entry{j}" for i, j in some]),
        ]
        lines += [f"products[{size * i + j}] = sum{i}_{j}" for i, j in some]
    return lines


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
