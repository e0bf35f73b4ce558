"""An iterative algorithm as routines that sweep over the rows of one array of memory.

It is written once, in torch. Here it runs as machine code, and an export writes the same routines
and loops in C.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.routine import Routine, traced


@dataclass(frozen=True)
class Slot:
    """Rows of `size` numbers in memory. With a `stride` of 0, every row is the same."""

    start: int
    size: int
    stride: int = 0

    def __getitem__(self, row: int) -> "Slot":
        return Slot(self.start + row * self.stride, self.size)

    @property
    def next(self) -> "Slot":
        return replace(self, start=self.start + self.stride)

    def part(self, first: int, size: int) -> "Slot":
        return Slot(self.start + first, size, self.stride)

    def addresses(self, rows: int) -> np.ndarray:
        return self.start + self.stride * np.arange(rows)[:, None] + np.arange(self.size)

    def of(self, memory: np.ndarray, rows: int = 1) -> np.ndarray:
        """Return a view of its first rows, (rows, size)."""
        stride = max(self.stride, self.size)
        return memory[self.start :][: rows * stride].reshape(rows, stride)[:, : self.size]


@dataclass(frozen=True)
class Sweep:
    """A routine on each of `rows` rows in turn. `slots` has one for each of its vectors."""

    name: str
    routine: Routine
    slots: Mapping[str, Slot]
    rows: int
    backward: bool


@dataclass(frozen=True)
class Loop:
    """The `body`, `most` times or until it has left a number other than zero in `done`."""

    most: int
    done: Slot
    body: list["Sweep | Loop"] = field(default_factory=list)


class Schedule:
    """Memory has `size` numbers, which are all zero at first."""

    def __init__(self) -> None:
        self.size, self.steps = 0, list[Sweep | Loop]()
        self.routines: dict[str, Routine] = {}
        self._traced: dict[object, Routine] = {}

    def slot(self, size: int, rows: int = 1) -> Slot:
        self.size += size * rows
        return Slot(self.size - size * rows, size, size * (rows > 1))

    def sweep(
        self,
        function: Callable[..., dict[str, Tensor]],
        rows: int = 1,
        backward: bool = False,
        /,
        **slots: Slot,
    ) -> None:
        """Add a function of vectors (size,). Its arguments and its results name their `slots`."""
        code = function.__code__
        names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]

        def batched(**rows: Tensor) -> dict[str, Tensor]:
            results = function(**{name: row[0] for name, row in rows.items()})
            return {name: result.double().reshape(1, -1) for name, result in results.items()}

        if function not in self._traced:
            ones = {name: torch.ones(1, slots[name].size, dtype=torch.float64) for name in names}
            self._traced[function] = traced(batched, **ones)
        self.add(function.__name__.strip("_"), self._traced[function], rows, backward, **slots)

    def add(
        self, name: str, routine: Routine, rows: int = 1, backward: bool = False, /, **slots: Slot
    ) -> None:
        vectors = routine.inputs | routine.outputs
        assert {key: len(nodes) for key, nodes in vectors.items()} == {
            key: slot.size for key, slot in slots.items()
        }, name
        while self.routines.setdefault(name, routine) is not routine:
            name += "_too"
        self.steps.append(Sweep(name, routine, slots, rows, backward))

    @contextmanager
    def loop(self, most: int, done: Slot) -> Iterator[None]:
        """What is added inside the block is the body."""
        outer, loop = self.steps, Loop(most, done)
        outer.append(loop)
        self.steps = loop.body
        yield
        self.steps = outer

    def bound(self, memory: np.ndarray) -> Callable[[], None]:
        """Return a call that runs all of it on `memory`."""
        return _block(self.steps, memory)


def _block(steps: list[Sweep | Loop], memory: np.ndarray) -> Callable[[], None]:
    calls = [_loop(s, memory) if isinstance(s, Loop) else _sweep(s, memory) for s in steps]

    def run() -> None:
        for call in calls:
            call()

    return run


def _loop(loop: Loop, memory: np.ndarray) -> Callable[[], None]:
    body, done = _block(loop.body, memory), loop.done.start

    def run() -> None:
        for _ in range(loop.most):
            body()
            if memory[done]:
                break

    return run


def _sweep(sweep: Sweep, memory: np.ndarray) -> Callable[[], None]:
    """Rows run side by side, unless one reads what the row before it has written."""
    from physzoo.compile import recursion
    from physzoo.compile.machine import Program

    routine, order = sweep.routine, -1 if sweep.backward else 1

    def laid_out(vectors: dict[str, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Their nodes, and the address of each in each row."""
        places = [Slot(0, 0), *(sweep.slots[name] for name in vectors)]
        addresses = np.hstack([slot.addresses(sweep.rows)[::order] for slot in places])
        return np.array([node for nodes in vectors.values() for node in nodes], int), addresses

    (inputs, reads), (outputs, writes) = laid_out(routine.inputs), laid_out(routine.outputs)
    is_carried = np.zeros(len(inputs), bool)
    if sweep.rows > 1:
        is_carried = np.isin(reads[1], writes[0])
        fed = [writes[0].tolist().index(address) for address in reads[1, is_carried]]
        ranked = [*fed, *sorted(set(range(len(outputs))) - set(fed))]
        outputs, writes = outputs[ranked], writes[:, ranked]
    needed = routine.graph.needed(outputs.tolist())
    if is_carried.any() and recursion.can_compile(routine.graph, needed):
        return recursion.bound(routine.graph, needed, inputs, reads, outputs, writes, memory)
    is_given = ~is_carried & np.array([node in needed for node in inputs.tolist()], bool)
    shape = (1, sweep.rows) if is_carried.any() else (sweep.rows, 1)
    first, given = (
        reads[:1, is_carried].repeat(shape[0], 0),
        reads[:, is_given].reshape(*shape, is_given.sum()),
    )
    sources, targets = np.r_[first.ravel(), given.ravel()], writes.ravel()
    taken = np.zeros(len(sources))
    read = [*inputs[is_carried].tolist(), *inputs[is_given].tolist()]
    call, out = Program(routine.graph, read, (), outputs.tolist()).bound(
        taken[: first.size].reshape(first.shape),
        taken[first.size :].reshape(given.shape),
        taken[:0],
    )
    results = out.ravel()

    def run() -> None:
        memory.take(sources, None, taken, "clip")
        call()
        memory[targets] = results

    return run
