"""A batched torch function and its derivatives, compiled where that is possible.

On small tensors torch spends its time between operations, not in them. `compiled` traces a
function once and runs it as a scalar program. What cannot be traced (a branch on a value, a huge
network, another device) runs in torch behind the same methods.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.compile.functions import UserFunction, called
from physzoo.compile.graph import ONE, ScalarGraph, Untraceable
from physzoo.compile.tracing import trace
from physzoo.runtime import ordinary_tensors

if TYPE_CHECKING:
    from physzoo.compile.machine import Program

# Past these sizes, torch is the faster way.
MAX_OPERATIONS = 40_000  # scalar ones; the product with a large, fixed matrix counts by its columns
MAX_WEIGHTS = 1_500_000  # in such matrices


class Eager:
    """`function` maps (batch, n) to (batch, m), each sample apart from the others.

    `tuned` is the module whose trainable parameters `jacobian` differentiates by, if any. `reason`
    is why it could not be compiled, if that was tried.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        tuned: nn.Module | None,
        reason: Untraceable | None = None,
    ) -> None:
        self.function, self.tuned = function, tuned
        self.reason = reason and reason.with_traceback(None)
        self.parameters = [] if tuned is None else trainable(tuned)

    def __call__(self, inputs: Tensor) -> Tensor:
        """The function's value, differentiable with respect to `inputs`."""
        return self.function(inputs)

    def then(self, last: Callable[[Tensor, Tensor], Tensor], more: Tensor) -> "Eager":
        """Return `last` of this function's value and of further inputs, such as `more` (1, k)."""
        count = more.shape[1]
        return Eager(
            lambda inputs: last(self.function(inputs[:, :-count]), inputs[:, -count:]), self.tuned
        )

    def pull(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The gradient by `inputs` of the outputs' sum under `weights` (batch, m)."""
        with ordinary_tensors(), torch.enable_grad():
            inputs = inputs.detach().clone().requires_grad_()
            return torch.autograd.grad(self.function(inputs), inputs, weights)[0]

    @torch.no_grad()
    def scan(self, start: Tensor, sequence: Tensor) -> Tensor:
        """Feed each output back as the first inputs, with the rest from `sequence`.

        `start` is (batch, m) and `sequence` (batch, T, n - m). Returns (batch, T, m).
        """
        outputs = [start]
        for given in sequence.unbind(1):
            outputs.append(self.function(torch.cat([outputs[-1], given], -1)))
        return torch.stack(outputs, 1)[:, 1:]

    def jacobian(self, inputs: Tensor, leading: int) -> Tensor:
        """(batch, m, leading + P): by the first `leading` inputs, then by the tuned parameters."""
        holder = _Holder(self.function, self.tuned)
        named = {name: p.detach() for name, p in holder.named_parameters() if p.requires_grad}

        def single(first: Tensor, parameters: dict[str, Tensor], rest: Tensor) -> Tensor:
            return torch.func.functional_call(holder, parameters, torch.cat([first, rest])[None])[0]

        slopes = torch.func.vmap(torch.func.jacrev(single, (0, 1)), (0, None, 0))
        with torch.no_grad():
            by_input, by_parameter = slopes(inputs[:, :leading], named, inputs[:, leading:])
        parts = [part.reshape(*by_input.shape[:2], -1) for part in by_parameter.values()]
        return torch.cat([by_input, *parts], -1)


class Kernel(Eager):
    """The traced function. It is a snapshot: only the tuned parameters are read again.

    It is traced anew when a `UserFunction` in it has changed.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        example: Tensor,
        tuned: nn.Module | None = None,
        limit: int = MAX_OPERATIONS,
    ) -> None:
        super().__init__(function, tuned)
        if example.device.type != "cpu":
            raise Untraceable("it is not on the CPU")
        self.limit = limit
        with ordinary_tensors():
            self._example = example[:1].detach().clone()
        self._trace()

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(inputs, self)
        self._refresh()
        return self._once(self._value, inputs)

    def then(self, last: Callable[[Tensor, Tensor], Tensor], more: Tensor) -> Eager:
        whole = super().then(last, more)
        try:
            return _Continued(whole, self, last, more)
        except Untraceable as reason:
            return Eager(whole.function, self.tuned, reason)

    def pull(self, inputs: Tensor, weights: Tensor) -> Tensor:
        self._refresh()
        return self._once(self._pullback, torch.cat([inputs, weights], 1))

    def scan(self, start: Tensor, sequence: Tensor) -> Tensor:
        self._refresh()
        result = self._value(start.detach().numpy(), sequence.detach().numpy(), self._shared())
        return torch.from_numpy(result).to(start.dtype)

    def jacobian(self, inputs: Tensor, leading: int) -> Tensor:
        self._refresh()
        by = self.inputs[:leading] + self.shared
        if leading not in self._jacobians:
            rows = [self.graph.gradient([output], [ONE], by) for output in self.outputs]
            self._jacobians[leading] = self._program([node for row in rows for node in row])
        return self._once(self._jacobians[leading], inputs).unflatten(1, (len(self.outputs), -1))

    def _trace(self) -> None:
        with ordinary_tensors(), called() as functions:
            graph = self._traced(functions)
        self.shared = [node for group in self._weights for node in group]
        self.graph, self.work = graph, graph.work
        # Derivatives are a bounded multiple of what was traced.
        graph.limit, graph.room = 1000 * self.limit, 2 * MAX_WEIGHTS
        self._versions: dict[UserFunction, int] = {each: each.version() for each in functions}
        self._jacobians: dict[int, Program] = {}
        for name in ("_value", "_pullback"):
            vars(self).pop(name, None)

    def _traced(self, functions: set[UserFunction]) -> ScalarGraph:
        """Set the nodes of the inputs, the tuned parameters and the outputs."""
        graph, sample = ScalarGraph(self.limit, MAX_WEIGHTS), self._example.clone()
        nodes, self.outputs = trace(
            graph, lambda: self.function(sample), [sample, *self.parameters]
        )
        self.inputs, self._weights = nodes[0], nodes[1:]
        return graph

    def _refresh(self) -> None:
        if any(function.version() != version for function, version in self._versions.items()):
            self._trace()

    def _once(self, program: "Program", inputs: Tensor) -> Tensor:
        values = inputs.numpy(force=True)
        result = program(np.empty((len(values), 0)), values[:, None], self._shared())[:, 0]
        return torch.from_numpy(result.astype(values.dtype, copy=False))

    @cached_property
    def _pullback(self) -> "Program":
        weights = self.graph.inputs(len(self.outputs))
        return self._program(self.graph.gradient(self.outputs, weights, self.inputs), weights)

    @cached_property
    def _value(self) -> "Program":
        return self._program(self.outputs)

    def _program(self, outputs: list[int], more_inputs: Sequence[int] = ()) -> "Program":
        from physzoo.compile.machine import Program

        return Program(self.graph, [*self.inputs, *more_inputs], self.shared, outputs)

    def _shared(self) -> np.ndarray:
        values = [parameter.numpy(force=True).ravel() for parameter in self.parameters]
        return np.concatenate(values, dtype=float) if values else np.empty(0)


class _Continued(Kernel):
    """Only `last` is traced, onto a copy of the graph of `first`."""

    def __init__(
        self, whole: Eager, first: Kernel, last: Callable[[Tensor, Tensor], Tensor], more: Tensor
    ) -> None:
        self.first, self.last = first, last
        super().__init__(whole.function, more, whole.tuned, first.limit)

    def _traced(self, functions: set[UserFunction]) -> ScalarGraph:
        first, more = self.first, self._example.clone()
        value = first(first._example).detach().clone()
        functions.update(first._versions)
        graph = first.graph.continued(self.limit, MAX_WEIGHTS)
        known = [(value, first.outputs), *zip(self.parameters, first._weights)]
        [nodes], self.outputs = trace(graph, lambda: self.last(value, more), [more], known)
        self.inputs, self._weights = first.inputs + nodes, first._weights
        return graph


def compiled(
    function: Callable[[Tensor], Tensor],
    example: Tensor,
    tuned: nn.Module | None = None,
    limit: int = MAX_OPERATIONS,
) -> Eager:
    """`function` as a `Kernel` if it can be one. `example` (1, n) is a valid input."""
    try:
        return Kernel(function, example, tuned, limit)
    except Untraceable as reason:
        return Eager(function, tuned, reason)


def differenced(
    function: Callable[[Tensor], Tensor], name: str, example: Tensor, tuned: nn.Module | None
) -> Callable[[Tensor], Tensor]:
    """`function` as a `UserFunction`, which also differentiates by the tuned parameters."""
    holder = _Holder(function, tuned)
    shapes = {key: p.shape for key, p in holder.named_parameters() if p.requires_grad}

    def weights() -> Tensor:
        present = dict(holder.named_parameters())
        return torch.cat([example.new_zeros(0), *(present[key].flatten() for key in shapes)])

    def under(inputs: Tensor, weights: Tensor) -> Tensor:
        parts = weights.split([shape.numel() for shape in shapes.values()] or 1)
        values = {key: part.view(shape) for (key, shape), part in zip(shapes.items(), parts)}
        return torch.func.functional_call(holder, values, inputs)

    wrapped = UserFunction(under, name, [example, weights()], shared=True)
    return lambda inputs: wrapped(inputs, weights())


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, kernel: Kernel) -> Tensor:
        context.kernel = kernel
        context.save_for_backward(inputs)
        return kernel(inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.kernel.pull(*context.saved_tensors, weights), None


class _Holder(nn.Module):
    """Lets `functional_call` swap a module's parameters under a function that closes over it."""

    def __init__(self, function: Callable[[Tensor], Tensor], tuned: nn.Module | None) -> None:
        super().__init__()
        self.function, self.tuned = function, tuned

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)
