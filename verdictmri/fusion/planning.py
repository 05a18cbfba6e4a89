"""From recorded steps to loops, and to where each number lies meanwhile.

A row holds one number for each of WIDTH voxels. A loop takes rows through all its steps before it moves on, and stores
only what later loops need. The plan holds no weights or directions, so all scans of a protocol share its code.
"""

from collections import defaultdict
from typing import NamedTuple, TypeGuard

import numpy as np

from verdictmri.fusion.operations import REDUCTIONS
from verdictmri.fusion.recording import Operand, Recording, Step

WIDTH = 16
_BLOCK, _DOUBLE_BLOCK = 6, 2  # the most results of a matrix product whose sums stay in a processor's registers
_ALONE = ("input", "output", "product")  # each is a loop of its own


class Rows(NamedTuple):
    """In the workspace, in bytes: evenly spaced, or else listed in a table."""

    start: int
    stride: int
    is_double: bool
    table: int | None = None


class Constants(NamedTuple):
    table: int


class Earlier(NamedTuple):
    """The result of a line of the same loop."""

    line: int


class Line(NamedTuple):
    operation: str
    operands: tuple[Rows | Constants | Earlier | float | None, ...]
    keywords: tuple[str, ...]
    is_double: bool
    stored: Rows | None


class Loop(NamedTuple):
    rounds: int
    lines: list[Line]


class Plan:
    """`loops` alone decide the code. It is run with the `tables` and a workspace of `size` bytes."""

    def __init__(self, recording: Recording) -> None:
        self.tables: list[np.ndarray] = []
        self.weights: list[np.ndarray] = []  # those of the tables that hold the products' weights and offsets
        self.size = _row_bytes(is_double=True)  # the first row takes results that are not wanted
        steps = recording.steps
        self._step_of = np.repeat(np.arange(len(steps)), [len(step.results) for step in steps])
        self._steps, self._addresses = steps, np.zeros(recording.count, np.int64)
        groups = self._grouped(self._needed())
        last_read: dict[int, int] = {}
        for place, group in enumerate(groups):
            for number in group:
                last_read |= {source: place for source in self._sources(steps[number]) if source not in group}

        # Room that is no longer needed is used again, so that the workspace stays in the cache.
        free: dict[int, list[int]] = defaultdict(list)
        freed_after: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.loops: list[Loop] = []
        for place, group in enumerate(groups):
            lines = []
            for number in group:
                step, stored = steps[number], None
                if number in last_read:
                    size = len(step.results) * _row_bytes(step.is_double)
                    start = free[size].pop() if free[size] else self._new_room(size)
                    freed_after[last_read[number]].append((size, start))
                    stored = Rows(start, _row_bytes(step.is_double), step.is_double)
                    self._addresses[step.results] = start + stored.stride * np.arange(len(step.results))
                lines.append(Line(step.operation, self._operands(step, group), step.keywords, step.is_double, stored))
            self.loops.append(Loop(_rounds(steps[group[0]]), lines))
            for size, start in freed_after[place]:
                free[size].append(start)

    def _new_room(self, size: int) -> int:
        self.size += size
        return self.size - size

    def _sources(self, step: Step) -> set[int]:
        return {number for one in step.operands if _is_serials(one) for number in self._step_of[one].tolist()}

    def _needed(self) -> list[int]:
        needed = {number for number, step in enumerate(self._steps) if step.operation == "output"}
        for number in reversed(range(len(self._steps))):
            if number in needed:
                needed |= self._sources(self._steps[number])
        return sorted(needed)

    def _grouped(self, numbers: list[int]) -> list[list[int]]:
        """Each step joins the first loop of its length in which all that it reads is ready."""
        groups: list[list[int]] = []
        group_of: dict[int, int] = {}
        lengths: list[int | None] = []
        for number in numbers:
            step, earliest = self._steps[number], 0
            for operand in filter(_is_serials, step.operands):
                in_step = self._whole_source(operand)
                for source in set(self._step_of[operand].tolist()):
                    earliest = max(earliest, group_of[source] + (source != in_step))
            length = None if step.operation in _ALONE else _rounds(step)
            if length is not None and length in lengths[earliest:]:
                group_of[number] = lengths.index(length, earliest)
            else:
                group_of[number] = len(groups)
                groups.append([])
                lengths.append(length)
            groups[group_of[number]].append(number)
        return groups

    def _whole_source(self, serials: np.ndarray) -> int | None:
        """The elementwise step whose results these are, all and in order."""
        number = int(self._step_of[serials[0]])
        step = self._steps[number]
        is_elementwise = step.operation not in _ALONE and step.operation not in REDUCTIONS
        return number if is_elementwise and np.array_equal(serials, step.results) else None

    def _operands(self, step: Step, group: list[int]) -> tuple[Rows | Constants | Earlier | float | None, ...]:
        dtype = np.float64 if step.is_double else np.float32
        if step.operation == "product":
            tables = self._blocks(step, dtype)
            self.weights += tables[1::2]
            return tuple(Constants(self._table(table)) for table in tables)
        found: list[Rows | Constants | Earlier | float | None] = []
        for operand in step.operands:
            if not isinstance(operand, np.ndarray):
                found.append(operand)
            elif operand.dtype.kind == "f":
                found.append(Constants(self._table(operand.astype(dtype))))
            elif (source := self._whole_source(operand)) in group:
                found.append(Earlier(group.index(source)))
            else:
                found.append(self._rows(operand))
        return tuple(found)

    def _rows(self, serials: np.ndarray) -> Rows:
        addresses, is_double = self._addresses[serials], self._steps[self._step_of[serials[0]]].is_double
        if len(strides := set(np.diff(addresses).tolist())) > 1:
            return Rows(0, 0, is_double, self._table(addresses))
        return Rows(int(addresses[0]), strides.pop() if strides else 0, is_double)

    def _table(self, values: np.ndarray) -> int:
        self.tables.append(values)
        return len(self.tables) - 1

    def _blocks(self, step: Step, dtype: type) -> list[np.ndarray]:
        """For blocks of results, and then for single ones: the addresses and the weights that `emission` steps through.

        Zero weights are left out, since a shell's mean needs only its own volumes.
        """
        serials, weights, offsets = (np.asarray(operand) for operand in step.operands)
        alike = defaultdict(list)
        for row, is_used in enumerate(weights != 0):
            alike[is_used.tobytes()].append(row)
        block = block_size(step.is_double)
        addresses: dict[int, list[np.ndarray]] = {block: [], 1: []}
        numbers: dict[int, list[np.ndarray]] = {block: [], 1: []}
        # A last block is filled up with a row of zeros, whose result goes to address 0.
        weights, offsets = np.vstack([weights, 0 * weights[0]]), np.append(offsets, 0)
        targets = np.append(self._addresses[step.results], 0)
        for rows in alike.values():
            used, size = np.flatnonzero(weights[rows[0]]), block if len(rows) > 1 else 1
            used = used if len(used) else np.zeros(1, int)
            for some in np.reshape(rows + [-1] * (-len(rows) % size), (-1, size)):
                addresses[size].append(np.concatenate([[len(used)], targets[some], self._addresses[serials[used]]]))
                numbers[size].append(np.concatenate([offsets[some], weights[some][:, used].T.ravel()]))
        return [
            table
            for size in (block, 1)
            for table in (np.concatenate([*addresses[size], [0]]), np.concatenate([*numbers[size], [0]]).astype(dtype))
        ]


def block_size(is_double: bool) -> int:
    return _DOUBLE_BLOCK if is_double else _BLOCK


def _row_bytes(is_double: bool) -> int:
    return WIDTH * (8 if is_double else 4)


def _is_serials(operand: Operand) -> TypeGuard[np.ndarray]:
    return isinstance(operand, np.ndarray) and operand.dtype.kind == "i"


def _rounds(step: Step) -> int:
    return len(np.asarray(step.operands[0]) if step.operation in (*REDUCTIONS, "output") else step.results)
