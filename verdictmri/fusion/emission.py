"""A plan's loops as an LLVM function: `run(voxels, arrays, tables, workspace)`.

`arrays` has three integers for each input and output: its address, and its strides in bytes from number to number
and from voxel to voxel. There must be at least WIDTH voxels. The last WIDTH are done together, so some are done twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from verdictmri.fusion.operations import COMPARISONS, ELEMENTWISE, REDUCTIONS
from verdictmri.fusion.planning import WIDTH, Constants, Earlier, Line, Loop, Rows, block_size
from verdictmri.fusion.vectors import Vector, align_stack, spread, transposed

_INTEGER, _ADDRESS = ir.IntType(64), ir.PointerType()
_AHEAD = 4 * WIDTH  # voxels, which are fetched from memory before they are needed


def emit(loops: list[Loop]) -> str:
    module = ir.Module()
    code = _Function(module, "run", _INTEGER, _ADDRESS, _ADDRESS, _ADDRESS)
    builder, (voxels, arrays, tables, workspace) = code.builder, code.arguments
    with code.blocks(voxels, WIDTH) as first:
        for number, loop in enumerate(loops):
            # One function for each loop, since LLVM takes far longer over one large function.
            part = _LoopFunction(module, f"loop{number}", loop)
            builder.call(part.function, [first, arrays, tables, workspace])
    builder.ret_void()
    return str(module)


def _number(is_double: bool) -> Any:
    return ir.DoubleType() if is_double else ir.FloatType()


def _row(is_double: bool) -> Any:
    return ir.VectorType(_number(is_double), WIDTH)


class _Function:
    def __init__(self, module: Any, name: str, *kinds: Any) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), name)
        self.function.attributes.add("noinline")
        align_stack(self.function)
        self.builder, self.arguments = ir.IRBuilder(self.function.append_basic_block()), self.function.args
        for argument in (argument for argument in self.arguments if argument.type == _ADDRESS):
            argument.add_attribute("noalias")

    def at(self, address: Any, offset: Any, kind: Any = ir.IntType(8)) -> Any:  # noqa: B008
        return self.builder.gep(address, [_INTEGER(offset) if isinstance(offset, int) else offset], source_etype=kind)

    def item(self, address: Any, index: Any, kind: Any = _INTEGER) -> Any:
        return self.builder.load(self.at(address, index, kind), typ=kind)

    def prefetch(self, address: Any) -> None:
        """Ask for memory that will be read soon. Any address is harmless."""
        kind = ir.FunctionType(ir.VoidType(), [_ADDRESS, *[ir.IntType(32)] * 3])
        function = self.function.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.builder.call(function, [address, *map(ir.IntType(32), (0, 2, 1))])

    def variable(self, value: Any) -> Any:
        with self.builder.goto_entry_block():
            place = self.builder.alloca(value.type)
        self.builder.store(value, place)
        return place

    @contextmanager
    def repeating(self, count: Any) -> Iterator[Any]:
        """A loop, at least once round, that yields its index."""
        builder, counter = self.builder, self.variable(_INTEGER(0))
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        yield (index := builder.load(counter))
        builder.store(following := builder.add(index, _INTEGER(1)), counter)
        builder.cbranch(builder.icmp_signed("<", following, count), body, after)
        builder.position_at_end(after)

    @contextmanager
    def blocks(self, count: Any, size: int) -> Iterator[Any]:
        """A loop that yields the start of each block. The last one ends at `count`, and so may overlap another."""
        builder = self.builder
        with self.repeating(builder.udiv(builder.add(count, _INTEGER(size - 1)), _INTEGER(size))) as block:
            first, last = builder.mul(block, _INTEGER(size)), builder.sub(count, _INTEGER(size))
            yield builder.select(builder.icmp_signed("<", first, last), first, last)


class _LoopFunction(_Function):
    def __init__(self, module: Any, name: str, loop: Loop) -> None:
        super().__init__(module, name, _INTEGER, _ADDRESS, _ADDRESS, _ADDRESS)
        self._first_voxel, self._arrays, self._tables, self._workspace = self.arguments
        line: Any = loop.lines[0]
        if line.operation == "product":
            tables = [self._table(operand.table) for operand in line.operands]
            for size, own in ((block_size(line.is_double), tables[:2]), (1, tables[2:])):
                self.builder.call(_product(module, size, line.is_double), [*own, self._workspace])
        elif line.operation == "input":
            target = self.at(self._workspace, line.stored.start)
            arguments = [*self._array(int(line.operands[0])), _INTEGER(loop.rounds), target]
            self.builder.call(_reader(module, line.is_double), arguments)
        elif line.operation == "output":
            start, stride, _ = self._array(int(line.operands[1]))
            with self.repeating(_INTEGER(loop.rounds)) as index:
                row = self._operand(line.operands[0], line, index, [])
                self.builder.store(row.value, self.at(start, self.builder.mul(index, stride)), align=4)
        else:
            self._arithmetic(loop)
        self.builder.ret_void()

    def _array(self, number: int) -> tuple[Any, Any, Any]:
        """The address of the first voxel's first number, and the two strides."""
        stride, voxel_stride = (self.item(self._arrays, 3 * number + n) for n in (1, 2))
        start = self.item(self._arrays, 3 * number, _ADDRESS)
        return self.at(start, self.builder.mul(self._first_voxel, voxel_stride)), stride, voxel_stride

    def _table(self, number: int) -> Any:
        return self.item(self._tables, number, _ADDRESS)

    def _address(self, rows: Any, index: Any) -> Any:
        if rows.table is not None:
            return self.at(self._workspace, self.item(self._table(rows.table), index))
        return self.at(self.at(self._workspace, rows.start), self.builder.mul(index, _INTEGER(rows.stride)))

    def _operand(self, operand: Any, line: Line, index: Any, earlier: list[Vector]) -> Any:
        """In the line's own precision."""
        builder, number = self.builder, _number(line.is_double)
        match operand:
            case None:
                return None
            case Earlier(place):
                value = earlier[place].value
            case Rows():
                value = builder.load(self._address(operand, index), typ=_row(operand.is_double), align=32)
            case Constants(table):
                value = spread(builder, self.item(self._table(table), index, number), WIDTH)
            case _:
                value = spread(builder, number(operand), WIDTH)
        if value.type != _row(line.is_double):
            value = (builder.fpext if line.is_double else builder.fptrunc)(value, _row(line.is_double))
        return Vector(builder, value)

    def _arithmetic(self, loop: Loop) -> None:
        builder, results, totals = self.builder, list[Vector](), {}
        for place, line in enumerate(loop.lines):
            if line.operation in REDUCTIONS:
                totals[place] = self.variable(self._operand(REDUCTIONS[line.operation][1], line, None, []).value)
        with self.repeating(_INTEGER(loop.rounds)) as index:
            for place, line in enumerate(loop.lines):
                operands = [self._operand(operand, line, index, results) for operand in line.operands]
                if place in totals:
                    join = ELEMENTWISE[REDUCTIONS[line.operation][0]]
                    result = join(Vector(builder, builder.load(totals[place])), operands[0])
                    builder.store(result.value, totals[place])
                elif line.operation in COMPARISONS:
                    result = operands[0].choose(COMPARISONS[line.operation], operands[1])
                else:
                    count = len(operands) - len(line.keywords)
                    named = dict(zip(line.keywords, operands[count:], strict=True))
                    result = ELEMENTWISE[line.operation](*operands[:count], **named)
                if line.stored and place not in totals:
                    builder.store(result.value, self._address(line.stored, index), align=32)
                results.append(result)
        for place, total in totals.items():
            builder.store(builder.load(total), self._address(loop.lines[place].stored, _INTEGER(0)), align=32)


def _reader(module: Any, is_double: bool) -> Any:
    """Copies some numbers of WIDTH voxels into rows. A stride of 0 stands for a value that all voxels share."""
    if (name := f"read{is_double}") in module.globals:
        return module.globals[name]
    code = _Function(module, name, _ADDRESS, _INTEGER, _INTEGER, _INTEGER, _ADDRESS)
    builder, (start, stride, voxel_stride, count, target) = code.builder, code.arguments
    number, row, size = _number(is_double), _row(is_double), 8 if is_double else 4

    def equals(value: Any, known: int) -> Any:
        return builder.icmp_signed("==", value, _INTEGER(known))

    def store(index: Any, value: Any) -> None:
        builder.store(value, code.at(target, index, row), align=32)

    def of_voxel(address: Any, lane: int) -> Any:
        return code.at(address, builder.mul(_INTEGER(lane), voxel_stride))

    with builder.if_then(equals(voxel_stride, 0)):
        with code.repeating(count) as index:
            store(index, spread(builder, code.item(code.at(start, builder.mul(index, stride)), 0, number), WIDTH))
        builder.ret_void()
    with builder.if_then(equals(voxel_stride, size)):  # the voxels lie together, as in a row
        with code.repeating(count) as index:
            source = code.at(start, builder.mul(index, stride))
            store(index, builder.load(source, typ=row, align=4))
            code.prefetch(code.at(source, size * _AHEAD))
        builder.ret_void()
    # Where each voxel's numbers lie together instead, they are read four at a time.
    with builder.if_then(builder.and_(equals(stride, size), builder.icmp_signed(">=", count, _INTEGER(4)))):
        with code.blocks(count, 4) as first:
            source, four = code.at(start, first, number), ir.VectorType(number, 4)
            fours = [builder.load(of_voxel(source, lane), typ=four, align=4) for lane in range(WIDTH)]
            for place, value in enumerate(transposed(builder, fours)):
                store(index := builder.add(first, _INTEGER(place)), value)
                code.prefetch(code.at(of_voxel(start, WIDTH), index, row))
        builder.ret_void()
    with code.repeating(count) as index:
        source, value = code.at(start, builder.mul(index, stride)), row(ir.Undefined)
        for lane in range(WIDTH):
            value = builder.insert_element(value, code.item(of_voxel(source, lane), 0, number), _INTEGER(lane))
        store(index, value)
    builder.ret_void()
    return code.function


def _product(module: Any, size: int, is_double: bool) -> Any:
    """Blocks of `size` results, until one has no terms. See `Plan._blocks`.

    A block's addresses are its number of terms, its targets and its terms' rows. Its numbers are the offsets, and
    then `size` weights for each term.
    """
    if (name := f"product{size}{is_double}") in module.globals:
        return module.globals[name]
    code = _Function(module, name, _ADDRESS, _ADDRESS, _ADDRESS)
    builder, workspace, number = code.builder, code.arguments[2], _number(is_double)
    next_addresses, next_numbers = (code.variable(argument) for argument in code.arguments[:2])
    builder.branch(again := builder.append_basic_block())
    builder.position_at_end(again)
    addresses, numbers = builder.load(next_addresses), builder.load(next_numbers)
    terms, rows = code.item(addresses, 0), code.at(addresses, 1 + size, _INTEGER)
    with builder.if_then(builder.icmp_signed("==", terms, _INTEGER(0))):
        builder.ret_void()
    sums = [code.variable(spread(builder, code.item(numbers, n, number), WIDTH)) for n in range(size)]
    weights, of_term = code.at(numbers, size, number), ir.ArrayType(number, size)
    with code.repeating(terms) as term:
        row = Vector(builder, builder.load(code.at(workspace, code.item(rows, term)), typ=_row(is_double), align=32))
        for n, total in enumerate(sums):
            weight = Vector(builder, spread(builder, code.item(code.at(weights, term, of_term), n, number), WIDTH))
            builder.store((Vector(builder, builder.load(total)) + weight * row).value, total)
    for n, total in enumerate(sums):
        builder.store(builder.load(total), code.at(workspace, code.item(addresses, 1 + n)), align=32)
    builder.store(code.at(rows, terms, _INTEGER), next_addresses)
    builder.store(code.at(weights, terms, of_term), next_numbers)
    builder.branch(again)
    return code.function
