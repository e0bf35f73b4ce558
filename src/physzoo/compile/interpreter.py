"""The machine code that runs every program.

LLVM compiles it for the processor at hand, in a few hundredths of a second, so a new model costs no
compilation and no C compiler is needed. It has one accumulator, which stays in the processor's
vector registers. An instruction is five integers, `op, first, a, b, to`:

    if first: accumulator = registers[first]
    accumulator = op(accumulator, a, b)
    if to: registers[to] = accumulator
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from types import SimpleNamespace
from typing import Any

from llvmlite import binding, ir

from physzoo.compile.graph import Op
from physzoo.compile.lanes import DOUBLE, Lanes

BLOCK = 32  # columns of a matrix that are multiplied at a time
INDEX, WORD = ir.IntType(64), ir.IntType(32)
CACHE_LINE = 8  # doubles; `registers` has so many to spare
ARRAYS = ("numbers", "weights", "registers", "start", "sequence", "out")
SIZES = ("lines", "batch", "steps", "carried", "given", "outputs")


class Extra(IntEnum):
    """Instructions that are not operations of a graph."""

    COPY = 32
    STORE = 33  # as output a
    SCALE = 34  # accumulator * numbers[a]
    ADD_SCALED = 35  # accumulator + numbers[a] * registers[b]


@cache
def interpreter(width: int) -> Callable[..., None]:
    """For `width` samples at a time. It takes code and `ARRAYS`, all contiguous, and `SIZES`."""
    arguments: list[Any] = [ctypes.py_object] * (1 + len(ARRAYS)) + [ctypes.c_int64] * len(SIZES)
    return machine_code(str(_Writer(width).module), *arguments)


def machine_code(assembly: str, *arguments: Any, level: int = 2) -> Callable[..., None]:
    """Compile LLVM's `assembly` for this processor, optimised to `level`. Return its `run`."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # the processor's name then implies them
        features = ""
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, level, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(assembly), machine)
    engine.finalize_object()
    run: Any = ctypes.CFUNCTYPE(None, *arguments)(engine.get_function_address("run"))
    run.engine = engine  # which owns the code
    return run


class _Writer:
    """Builds the interpreter in `module`. Register 0 is its scratch space."""

    def __init__(self, width: int) -> None:
        self.width, self.module = width, ir.Module()
        kinds = [INDEX] * (1 + len(ARRAYS) + len(SIZES))
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), kinds), "run")
        self.builder = build = ir.IRBuilder(function.append_basic_block())
        self.arg = arg = SimpleNamespace(**dict(zip(("code", *ARRAYS, *SIZES), function.args)))
        arg.code = self.data(arg.code, WORD)
        for name in ARRAYS:
            alignment = 8 * CACHE_LINE if name == "registers" else 1
            setattr(arg, name, self.data(getattr(arg, name), DOUBLE, alignment))
        with self.loop(arg.batch, width) as samples:
            self.sample = samples.index
            self.live = self.least(build.sub(arg.batch, self.sample), INDEX(width))
            with self.loop(arg.steps) as steps, self.loop(arg.lines, total=width) as lines:
                self.step = steps.index
                lines.total = self.instruction(lines.index, lines.total)
        build.ret_void()

    def data(self, array: ir.Value, kind: ir.Type, alignment: int = 1) -> ir.Value:
        """NumPy's `PyArray_DATA`. Asking for it from Python takes longer than a short program."""
        build = self.builder
        field = build.inttoptr(build.add(array, INDEX(object.__basicsize__)), INDEX.as_pointer())
        address = build.and_(build.add(build.load(field), INDEX(alignment - 1)), INDEX(-alignment))
        return build.inttoptr(address, kind.as_pointer())

    def instruction(self, line: ir.Value, accumulator: Lanes) -> Lanes:
        build = self.builder
        words = self.at(self.arg.code, (line, 5))
        op, first, a, b, to = (build.zext(build.load(self.at(words, i)), INDEX) for i in range(5))
        ways = [(accumulator, build.block)]
        with build.if_then(build.icmp_unsigned("!=", first, INDEX(0))):
            ways.append((self.load(self.register(first)), build.block))
        accumulator, ways = self.joined(ways), []
        invalid, done = build.append_basic_block(), build.append_basic_block()
        switch = build.switch(op, invalid)
        for code, operation in self.operations(accumulator, a, b).items():
            case = build.append_basic_block()
            switch.add_case(INDEX(int(code)), case)
            build.position_at_end(case)
            ways.append((operation(), build.block))
            build.branch(done)
        build.position_at_end(invalid)
        build.unreachable()
        build.position_at_end(done)
        result = self.joined(ways)
        with build.if_then(build.icmp_unsigned("!=", to, INDEX(0))):
            self.store(result, self.register(to))
        return result

    def operations(self, x: Lanes, a: ir.Value, b: ir.Value) -> dict[int, Callable[[], Lanes]]:
        def read(index: ir.Value) -> Lanes:
            return self.load(self.register(index))

        def number() -> Lanes:
            return self.spread(self.at(self.arg.numbers, a), self.width)

        return {
            Op.CONSTANT: number,
            Op.INPUT: lambda: self.input(a),
            Op.ADD: lambda: x + read(a),
            Op.SUB: lambda: x - read(a),
            Op.MUL: lambda: x * read(a),
            Op.DIV: lambda: x / read(a),
            Op.FMA: lambda: read(a).fma(read(b), x),
            Op.SELECT: lambda: x.choose("==", 0, read(b), read(a)),
            Op.LESS: lambda: x.choose("<", read(a), 1, 0),
            Op.EQUAL: lambda: x.choose("==", read(a), 1, 0),
            Op.SQRT: lambda: x.call("sqrt"),
            Op.FLOOR: lambda: x.call("floor"),
            Op.SIN: lambda: x.sine(0),
            Op.COS: lambda: x.sine(0.5),
            Op.TANH: x.tanh,
            Op.EXP: lambda: self.library("exp", x),
            Op.LOG: lambda: self.library("log", x),
            Op.ATAN2: lambda: self.library("atan2", x, a),
            Op.POW: lambda: self.library("pow", x, a),
            Op.PRODUCT: lambda: self.product(a),
            Extra.COPY: lambda: x,
            Extra.STORE: lambda: self.output(x, a),
            Extra.SCALE: lambda: x * number(),
            Extra.ADD_SCALED: lambda: number().fma(read(b), x),
        }

    def input(self, place: ir.Value) -> Lanes:
        """From `start`, from the outputs of the step before, or from `sequence`."""
        build, arg, step = self.builder, self.arg, self.step
        sources = [
            self.at(arg.start, place),
            self.at(arg.out, (build.sub(step, INDEX(1)), arg.outputs), place),
            self.at(arg.sequence, (step, arg.given), build.sub(place, arg.carried)),
        ]
        strides = [arg.carried, build.mul(arg.steps, arg.outputs), build.mul(arg.steps, arg.given)]
        is_first = build.icmp_unsigned("==", step, INDEX(0))
        is_carried = build.icmp_unsigned("<", place, arg.carried)
        source, stride = (
            build.select(is_carried, build.select(is_first, start, before), given)
            for start, before, given in (sources, strides)
        )
        with self.loop(self.live) as lane:
            value = build.load(self.at(source, (build.add(self.sample, lane.index), stride)))
            build.store(value, self.register(0, lane.index))
        return self.load(self.register(0))

    def output(self, x: Lanes, place: ir.Value) -> Lanes:
        build, arg = self.builder, self.arg
        stride = build.mul(arg.steps, arg.outputs)
        target = self.at(arg.out, (self.sample, stride), (self.step, arg.outputs), place)
        self.store(x, self.register(0))
        with self.loop(self.live) as lane:
            value = build.load(self.register(0, lane.index))
            build.store(value, self.at(target, (lane.index, stride)))
        return x

    def library(self, name: str, x: Lanes, *others: ir.Value) -> Lanes:
        """A function of the C library, on `x` and the registers `others`, one lane at a time."""
        build = self.builder
        signature = ir.FunctionType(DOUBLE, [DOUBLE] * (1 + len(others)))
        function = ir.Function(self.module, signature, name)
        self.store(x, self.register(0))
        with self.loop(self.live) as lane:
            places = [self.register(index, lane.index) for index in (0, *others)]
            build.store(build.call(function, [*map(build.load, places)]), places[0])
        return self.load(self.register(0))

    def product(self, offset: ir.Value) -> Lanes:
        """Registers 1 to n times a matrix, into the registers after them.

        At `offset`, `weights` holds n, the number of blocks of columns, and each block by rows.
        """
        build, header = self.builder, self.at(self.arg.weights, offset)
        rows, blocks = (build.fptoui(build.load(self.at(header, i)), INDEX) for i in range(2))
        with self.loop(blocks) as block, self.loop(self.live) as lane:
            weights = self.at(header, BLOCK, (build.mul(block.index, rows), BLOCK))
            factors = self.register(1, lane.index)
            with self.loop(rows, total=BLOCK) as row:
                factor = self.spread(self.at(factors, (row.index, self.width)), BLOCK)
                line = self.load(self.at(weights, (row.index, BLOCK)), BLOCK)
                row.total = factor.fma(line, row.total)
            target = self.at(factors, (rows, self.width), (block.index, BLOCK * self.width))
            for column in range(BLOCK):
                value = build.extract_element(row.total.vector, WORD(column))
                build.store(value, self.at(target, column * self.width))
        return self.load(self.register(0))

    @contextmanager
    def loop(self, count: ir.Value, step: int = 1, total: int = 0) -> Iterator[SimpleNamespace]:
        """Over an `index` below `count`, which is not zero; with a running `total` so wide."""
        build = self.builder
        before, body = build.block, build.append_basic_block()
        build.branch(body)
        build.position_at_end(body)
        index = build.phi(INDEX)
        running = build.phi(ir.VectorType(DOUBLE, total)) if total else None
        state = SimpleNamespace(index=index, total=Lanes(build, running))
        yield state
        following = build.add(index, INDEX(step))
        for phi, value in ((index, following), (running, state.total.vector)):
            if phi is not None:
                phi.add_incoming(phi.type(None), before)
                phi.add_incoming(value, build.block)
        after = build.append_basic_block()
        build.cbranch(build.icmp_unsigned("<", following, count), body, after)
        build.position_at_end(after)

    def joined(self, ways: list[tuple[Lanes, ir.Block]]) -> Lanes:
        phi = self.builder.phi(ways[0][0].vector.type)
        for value, block in ways:
            phi.add_incoming(value.vector, block)
        return Lanes(self.builder, phi)

    def at(self, address: ir.Value, *offsets: Any) -> ir.Value:
        """A pair among the `offsets` stands for its product."""
        for offset in offsets:
            factors = offset if isinstance(offset, tuple) else (offset, 1)
            values = (INDEX(f) if isinstance(f, int) else f for f in factors)
            address = self.builder.gep(address, [self.builder.mul(*values)])
        return address

    def register(self, index: ir.Value | int, lane: ir.Value | int = 0) -> ir.Value:
        return self.at(self.arg.registers, (index, self.width), lane)

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_unsigned("<", a, b), a, b)

    def load(self, address: ir.Value, width: int = 0) -> Lanes:
        kind = ir.VectorType(DOUBLE, width or self.width).as_pointer()
        return Lanes(self.builder, self.builder.load(self.builder.bitcast(address, kind), align=8))

    def store(self, x: Lanes, address: ir.Value) -> None:
        target = self.builder.bitcast(address, x.vector.type.as_pointer())
        self.builder.store(x.vector, target, align=8)

    def spread(self, address: ir.Value, width: int) -> Lanes:
        """One number in every lane."""
        build, blank = self.builder, ir.VectorType(DOUBLE, width)(ir.Undefined)
        one = build.insert_element(blank, build.load(address), WORD(0))
        return Lanes(build, build.shuffle_vector(one, blank, ir.VectorType(WORD, width)(None)))
