"""Follows a torch function as it runs, and records the scalar behind every element.

Each tensor that depends on an input has a shadow: an integer tensor of node numbers, laid over a
storage of the same length. Views and in-place operations therefore need no rules of their own.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from physzoo.compile import scalar_ops
from physzoo.compile.graph import ONE, ZERO, Op, ScalarGraph, Untraceable, ValueRead

# Operations that only move elements, with the places of the arguments that hold them. They run
# on the shadows as they are; what they pad with is 0, the node of the constant zero.
_MOVES = {
    **dict.fromkeys(("clone", "cat", "stack", "repeat", "flip", "roll", "tril", "triu"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "diag_embed", "_unsafe_view"), (0,)),
    **dict.fromkeys(("select_backward", "slice_backward"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter"), (0, 1)),
    "index_copy": (0, 3),
}
# A fixed matrix is multiplied as a whole if it has so many rows and columns, or so many entries.
DENSE_SIDE, DENSE_SIZE = 24, 2048
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "_linalg_check_errors"} | {
    f"new_{fill}" for fill in ("zeros", "ones", "full", "empty")
}
# These hand a tensor's values to Python, most of them with no operation that a tracer could see.
SCALAR_READS = {"item", "is_nonzero", "__bool__", "__float__", "__int__", "__index__"}
ARRAY_READS = {"numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "apply_"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def trace(
    graph: ScalarGraph,
    function: Callable[[], Tensor],
    variables: Sequence[Tensor],
    known: Sequence[tuple[Tensor, list[int]]] = (),
) -> tuple[list[list[int]], list[int]]:
    """The input nodes of each of `variables`, and the nodes of what `function` returns.

    `known` tensors stand for nodes that the graph has. Every other tensor becomes a constant.
    """
    tracer, inputs = _Tracer(graph), [graph.inputs(variable.numel()) for variable in variables]
    for variable, nodes in (*zip(variables, inputs), *known):
        tracer.assign(variable, np.array(nodes, dtype=np.int64), fresh=False)
    with torch.no_grad(), tracer, _Reads(tracer):
        result = function()
    return inputs, tracer.nodes(result).ravel().tolist()


class _Reads(TorchFunctionMode):
    """Ends a trace when a variable leaves torch, since it would come back as a constant."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(op, "__name__", "")
        if name in SCALAR_READS and self.tracer.is_traced(args[0]):
            raise ValueRead("it branches on a value, or reads it as a Python number")
        is_listed = name in _CONSTRUCTORS and self.tracer.holds_traced(
            [arg for arg in args if isinstance(arg, list | tuple)]
        )
        if is_listed or (name in ARRAY_READS and self.tracer.is_traced(args[0])):
            raise ValueRead("it takes values out of torch, as to NumPy or a list")
        return op(*args, **kwargs or {})


class _Tracer(TorchDispatchMode):
    def __init__(self, graph: ScalarGraph) -> None:
        super().__init__()
        self.graph, self.room = graph, graph.room
        self.elementwise = scalar_ops.elementwise(graph)
        # The storage is kept beside its shadow so that its address is never reused.
        self.shadows: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes over a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Untraceable("it draws random numbers")
        traced = self.holds_traced((*args, *kwargs.values()))
        if not traced or op.is_view or name in _SHAPE_ONLY or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        in_place = name.endswith("_")
        nodes = self.rule(op, name.removesuffix("_"), args, kwargs)
        if nodes is None:
            with self:
                result = op.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise Untraceable(f"it uses {op}")
            return result
        result = op(*args, **kwargs)
        self.assign(result[0] if isinstance(result, tuple) else result, nodes, fresh=not in_place)
        return result

    def is_traced(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        while torch._C._functorch.is_functorch_wrapped_tensor(value):  # as in `torch.func.grad`
            value = torch._C._functorch.get_unwrapped(value)
        return value.untyped_storage().data_ptr() in self.shadows

    def holds_traced(self, values: Sequence[Any]) -> bool:
        return any(
            self.holds_traced(value) if isinstance(value, list | tuple) else self.is_traced(value)
            for value in values
        )

    def nodes(self, value: Any) -> np.ndarray:
        if self.is_traced(value):
            shadow = self.shadows[value.untyped_storage().data_ptr()][1]
            return shadow.as_strided(value.shape, value.stride(), value.storage_offset()).numpy()
        value = value.detach().cpu() if isinstance(value, Tensor) else np.array(value)
        if math.prod(value.shape) > self.graph.limit:
            raise Untraceable("it holds too many numbers")
        numbers = [self.graph.constant(number) for number in value.flatten().tolist()]
        return np.array(numbers, dtype=np.int64).reshape(value.shape)

    def assign(self, tensor: Tensor, nodes: np.ndarray, fresh: bool) -> None:
        if not tensor.numel():
            return
        if tensor.is_complex():
            raise Untraceable("it uses complex numbers")
        if not self.is_traced(tensor):
            storage = tensor.untyped_storage()
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            covered = fresh or whole.numel() == tensor.numel()
            shadow = np.zeros(len(whole), dtype=np.int64) if covered else self.nodes(whole)
            self.shadows[storage.data_ptr()] = storage, torch.from_numpy(shadow)
        self.nodes(tensor)[...] = nodes.reshape(tensor.shape)

    def rule(self, op: Any, name: str, args: Any, kwargs: Any) -> np.ndarray | None:
        """The nodes of an operation's result, or None if it has no rule."""
        g = self.graph
        if "out" in kwargs or kwargs.get("rounding_mode"):
            return None
        if name in self.elementwise:
            return self.each(self.elementwise[name], *args, **kwargs)
        if name in _MOVES:
            return self.move(op, _MOVES[name], args, kwargs)
        if name in scalar_ops.REDUCTIONS:
            return self.reduction(name, self.nodes(args[0]), *args[1:2])
        match name, args:
            case ("copy" | "fill", (target, source, *_)):
                return np.broadcast_to(self.nodes(source), target.shape).copy()
            case ("zero", (target,)):
                return np.full(target.shape, ZERO)
            case ("_to_copy", (source,)):
                dtype = kwargs.get("dtype") or source.dtype
                if dtype == torch.bool:
                    return self.each(lambda a: g.select(a, ONE, ZERO), source)
                exact = dtype.is_floating_point or not source.is_floating_point()
                return self.nodes(source) if exact else None
            case ("cumsum", (source, axis)):
                add = lambda line: list(accumulate(line.tolist(), g.add))  # noqa: E731
                return np.apply_along_axis(add, axis, self.nodes(source))
            case ("linalg_vector_norm", (source,) | (source, 2, *_)):
                squares = self.reduction("sum", self.each(g.mul, source, source), *args[2:3])
                return np.vectorize(partial(g.apply, Op.SQRT), otypes=[np.int64])(squares)
            case ("linalg_cross", (a, b)) if kwargs.get("dim", -1) == -1:
                turns = (a, -1), (b, 1), (a, 1), (b, -1)
                parts = (np.roll(self.nodes(x), shift, -1) for x, shift in turns)
                return self.each(lambda p, q, r, s: g.sub(g.mul(p, q), g.mul(r, s)), *parts)
            case ("mm" | "bmm", (a, b)) if self.is_dense(b):
                return self.product(a, b)
            case ("addmm" | "baddbmm", (start, a, b)) if not kwargs and self.is_dense(b):
                return self.each(g.add, self.product(a, b), start)
            case ("mm" | "bmm", (a, b)):
                return self.matrices(scalar_ops.matmul, a, b)
            case ("mv" | "dot", (a, b)):
                return self.matrices(scalar_ops.matmul, torch.atleast_2d(a), b[:, None])
            case ("addmm" | "baddbmm", (start, a, b)) if not kwargs:
                return self.matrices(scalar_ops.matmul, a, b, torch.atleast_2d(start))
            case ("linalg_cholesky_ex", (a,)) if not kwargs.get("upper"):
                return self.matrices(scalar_ops.cholesky, a)
            case ("cholesky_solve", (right, lower)):
                return self.matrices(scalar_ops.cholesky_solve, right, lower)
            case ("linalg_solve_triangular", (a, right)) if kwargs.keys() == {"upper"}:
                return self.matrices(partial(scalar_ops.solve_triangular, **kwargs), a, right)
            case ("_linalg_solve_ex", (a, right)) if kwargs.get("left", True):
                vectors = right.ndim == 1 or right.shape == a.shape[:-1]
                return self.matrices(scalar_ops.solve, a, right[..., None] if vectors else right)
        return None

    def each(self, function: Callable[..., int], *args: Any, **kwargs: Any) -> np.ndarray:
        def lookup(value: Any) -> np.ndarray:
            is_ready = value is None or isinstance(value, np.ndarray)
            return np.asarray(value) if is_ready else self.nodes(value)

        function = partial(function, **{k: int(self.nodes(v)) for k, v in kwargs.items()})
        operands = np.broadcast_arrays(*map(lookup, args))
        results = map(function, *(operand.ravel().tolist() for operand in operands))
        return np.array(list(results), dtype=np.int64).reshape(operands[0].shape)

    def move(self, op: Any, places: tuple[int, ...], args: Any, kwargs: Any) -> np.ndarray:
        args = list(args)
        indices = [arg for place, arg in enumerate(args) if place not in places]
        if self.holds_traced(indices):
            raise Untraceable("it indexes by a computed value")
        for place in places:
            args[place] = tree_map(lambda x: torch.from_numpy(self.nodes(x)), args[place])
        return op(*args, **kwargs).numpy()

    def reduction(self, name: str, nodes: np.ndarray, axes: Any = None) -> np.ndarray:
        g, (operation, empty) = self.graph, scalar_ops.REDUCTIONS[name]
        nodes = np.atleast_1d(nodes)
        axes = range(nodes.ndim) if axes is None or axes == [] else np.atleast_1d(axes).tolist()
        moved = np.moveaxis(nodes, axes, range(len(axes)))
        count, rest = math.prod(moved.shape[: len(axes)]), math.prod(moved.shape[len(axes) :])
        start = () if empty is None else (g.constant(empty),)
        lines = moved.reshape(count, rest).T.tolist()
        totals = [reduce(self.elementwise[operation], line, *start) for line in lines]
        if name == "mean":
            totals = [g.div(total, g.constant(count)) for total in totals]
        return np.array(totals, dtype=np.int64)

    def is_dense(self, matrix: Tensor) -> bool:
        rows, columns = matrix.shape[-2:]
        is_large = min(rows, columns) >= DENSE_SIDE or rows * columns >= DENSE_SIZE
        if not (self.room and is_large) or self.is_traced(matrix):
            return False
        return 2 * int(matrix.count_nonzero()) > matrix.numel()

    def product(self, left: Tensor, right: Tensor) -> np.ndarray:
        if right.numel() > self.room:
            raise Untraceable("its matrices are too large")
        rows, matrices = self.nodes(left), right.numpy(force=True)
        entries = [
            self.graph.product(rows[index].tolist(), matrices[index[:-1]])
            for index in np.ndindex(rows.shape[:-1])
        ]
        return np.array(entries, dtype=np.int64).reshape(*rows.shape[:-1], -1)

    def matrices(self, function: Callable[..., np.ndarray], *tensors: Tensor) -> np.ndarray:
        """Apply a function of matrices over the leading axes."""
        arrays = [self.nodes(tensor) for tensor in tensors]
        leading = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
        arrays = [np.broadcast_to(array, leading + array.shape[-2:]) for array in arrays]
        return np.array(
            [function(self.graph, *(a[i] for a in arrays)) for i in np.ndindex(leading)]
        )
