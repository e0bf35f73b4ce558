"""A user's Python function, made safe to batch, differentiate and compile.

Such a function may look values up in NumPy, branch on them, or read a variable that changes later.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from physzoo.compile.graph import ScalarGraph, Untraceable
from physzoo.compile.tracing import SCALAR_READS, trace
from physzoo.errors import FitWarning
from physzoo.runtime import ordinary_tensors

LARGEST = 400_000  # scalar operations, in a function that counts as traceable
NUDGE = 1e-4  # of a value's size; large enough for second differences and for single precision
PROBES = 12  # samples, of either sign and of many sizes

_called: ContextVar[set["UserFunction"] | None] = ContextVar("called", default=None)


@contextmanager
def called() -> Iterator[set["UserFunction"]]:
    """Collect the user's functions that are called inside the block."""
    token = _called.set(functions := set[UserFunction]())
    try:
        yield functions
    finally:
        _called.reset(token)


def refuse_tracing(reason: str) -> None:
    if torch._C._len_torch_dispatch_stack():
        raise Untraceable(reason)


class Differentiator(Protocol):
    batched: int  # how many of the first arguments have a batch axis

    def slopes(self, function: Callable[..., Tensor], place: int, *arguments: Tensor) -> Tensor:
        """Differentiate by each number of a sample in argument `place`, (batch, numbers, ...)."""


class UserFunction:
    """Gives what `function` gives for each sample alone, with the true derivatives.

    Its arguments are shaped like `examples`: (batch, ...), except that with `shared` the last is a
    vector that all samples share. Where it cannot be traced, its derivatives come from central
    differences, whose steps follow the arguments' usual `sizes()`; given a `name`, it warns then.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        name: str | None,
        examples: Sequence[Tensor],
        *,
        shared: bool = False,
        sizes: Callable[[], Sequence[Tensor]] | None = None,
    ) -> None:
        self.function, self.sizes, self.batched = function, sizes, len(examples) - shared
        with ordinary_tensors(), torch.no_grad():
            self.examples = [
                (example[:1] if place < self.batched else example).detach().clone()
                for place, example in enumerate(examples)
            ]
            self.reason = self._why_untraceable()
            self.is_samplewise = self._keeps_samples_apart()
        if self.reason and name:
            how = "" if self.is_samplewise else " on each sample apart,"
            warnings.warn(
                f"{name} cannot be compiled: {self.reason}. It runs in torch,{how} with "
                "derivatives by differences. That is far slower, and cannot be exported. To have "
                "it compiled, write it in torch operations, with torch.where in place of if.",
                FitWarning,
                stacklevel=2,
            )

    def __call__(self, *arguments: Tensor) -> Tensor:
        if (functions := _called.get()) is not None:
            functions.add(self)
        if self.reason is None:
            return self._evaluate(*arguments)
        refuse_tracing(self.reason)
        return Differenced.apply(self._evaluate, self, *arguments)

    def version(self) -> int:
        """Return a number that changes with any value that a traceable function computes with."""
        with torch.no_grad(), _Recorder() as recorder:
            result = self.function(*(example.clone() for example in self.examples))
        return hash(tuple(map(_frozen, [*recorder.operands, result])))

    def slopes(self, function: Callable[..., Tensor], place: int, *arguments: Tensor) -> Tensor:
        values, parts = arguments[place], []
        usual = self.sizes()[place] if self.sizes else 1.0
        steps = NUDGE * torch.maximum(1e-3 * values.abs(), torch.as_tensor(usual).to(values))
        shape = values.shape[place < self.batched :]
        for direction in torch.eye(shape.numel()).to(values).view(-1, *shape):
            step = steps * direction
            high, low = (
                function(*arguments[:place], values + move, *arguments[place + 1 :])
                for move in (step, -step)
            )
            length = step.reshape(-1, shape.numel()).sum(1)
            parts.append((high - low) / (2 * length.view(-1, *[1] * (high.ndim - 1))))
        return torch.stack(parts, 1)

    def _evaluate(self, *arguments: Tensor) -> Tensor:
        if self.is_samplewise or len(arguments[0]) < 2:
            return self.function(*arguments)
        batched, shared = arguments[: self.batched], arguments[self.batched :]

        def alone(*sample: Tensor) -> Tensor:
            return self.function(*(part[None] for part in sample), *shared)[0]

        if self.reason:
            with suppress(RuntimeError):  # it does more with values than branch on them
                return _by_branches(alone, batched)
        return torch.stack([alone(*sample) for sample in zip(*batched)])

    def _why_untraceable(self) -> str | None:
        arguments = [example.clone() for example in self.examples]
        try:
            trace(ScalarGraph(LARGEST, 10 * LARGEST), lambda: self.function(*arguments), arguments)
        except Untraceable as reason:
            return str(reason)
        return None

    def _keeps_samples_apart(self) -> bool:
        """Whether a batch gives what its samples give alone. A branch takes one way for all."""
        random, shared = np.random.default_rng(0), self.examples[self.batched :]
        samples, alone = [], []
        with _Recorder() as recorder, warnings.catch_warnings(action="ignore"):
            for size in (0, *np.geomspace(1e-3, 1e3, PROBES)):
                sample = [
                    example + example.new_tensor(size * random.normal(size=example.shape))
                    for example in self.examples[: self.batched]
                ]
                with suppress(Exception):  # the function need not be defined there
                    alone.append(self.function(*(part.clone() for part in sample), *shared))
                    samples.append(sample)
            if self.reason and not SCALAR_READS.isdisjoint(recorder.names):
                return False
            with suppress(Exception):
                together = self.function(*map(torch.cat, zip(*samples)), *shared)
                return torch.allclose(
                    together.double(), torch.cat(alone).double(), 1e-3, 1e-6, True
                )
        return False


class Differenced(torch.autograd.Function):
    """`function` on plain tensors. Its derivative is another such function, to any order."""

    @staticmethod
    def forward(
        function: Callable[..., Tensor], owner: Differentiator, *arguments: Tensor
    ) -> Tensor:
        return function(*(argument.detach() for argument in arguments)).to(arguments[0], copy=True)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.function, context.owner = inputs[:2]
        context.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        arguments, owner = context.saved_tensors, context.owner

        def pulled(place: int) -> Tensor | None:
            if not (context.needs_input_grad[2 + place] and arguments[place].numel()):
                return None
            slopes = partial(owner.slopes, context.function, place)
            by = Differenced.apply(slopes, owner, *arguments)
            by, flat = by.reshape(*by.shape[:2], -1), weights.reshape(len(weights), -1)
            # Under vmap, only a plain product spares a copy of the slopes for each output.
            total = flat @ by[0].T if len(by) == 1 else (by @ flat[..., None])[..., 0]
            return (total if place < owner.batched else total.sum(0)).view_as(arguments[place])

        return None, None, *map(pulled, range(len(arguments)))

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, owner: Differentiator, *arguments: Tensor) -> Any:
        """Samples do not affect each other, so the mapped axis joins the batch."""
        if any(axis is not None for axis in axes[2 + owner.batched :]):
            raise ValueError("The samples of one call must share their constants.")
        count = info.batch_size
        joined = [
            (part.expand(count, *part.shape) if axis is None else part.movedim(axis, 0)).flatten(
                0, 1
            )
            for part, axis in zip(arguments[: owner.batched], axes[2:])
        ]
        result = Differenced.apply(function, owner, *joined, *arguments[owner.batched :])
        return result.unflatten(0, (count, -1)), 0


def _by_branches(function: Callable[..., Tensor], batched: Sequence[Tensor]) -> Tensor:
    """Evaluate a function of one sample, in one vectorised call for each way through its ifs."""
    waiting, rows, results = torch.arange(len(batched[0])), [], []
    while len(waiting):
        with _FirstWay(len(waiting)) as way:
            result = torch.vmap(function)(*(part[waiting] for part in batched))
        rows.append(waiting[way.agrees])
        results.append(result[way.agrees])
        waiting = waiting[~way.agrees]
    return torch.cat(results)[torch.cat(rows).argsort()]


class _FirstWay(TorchFunctionMode):
    """Under `vmap`, takes each branch as the first sample does, and notes which others agree."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.agrees = np.ones(count, bool)

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is Tensor.__bool__ and torch._C._functorch.is_batchedtensor(args[0]):
            choices = torch._C._functorch.get_unwrapped(args[0].reshape(())).numpy(force=True) != 0
            self.agrees &= choices == choices[0]
            return bool(choices[0])
        return op(*args, **kwargs or {})


class _Recorder(TorchFunctionMode):
    """Notes each torch call, and all that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.operands: list[Any] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(op, "__name__", ""))
        self.operands += [self.names[-1], *tree_leaves((args, kwargs))]
        return op(*args, **kwargs or {})


def _frozen(value: Any) -> bytes | str:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)
