"""A traced function of named vectors: what an export writes, and what a schedule runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from physzoo.compile.graph import ONE, ScalarGraph
from physzoo.compile.tracing import trace

MAX_OPERATIONS = 400_000  # in one routine, before derivatives


@dataclass(frozen=True)
class Routine:
    """`inputs` and `outputs` give the nodes of each vector, by its name."""

    graph: ScalarGraph
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]

    def jacobian(self, of: list[int], by: str) -> list[list[int]]:
        """Return the nodes of the derivative of each of the nodes `of`, by an input vector."""
        return [self.graph.gradient([node], [ONE], self.inputs[by]) for node in of]


def traced(function: Callable[..., dict[str, Tensor]], **examples: Tensor) -> Routine:
    """Follow `function` on the `examples`. They and its results are shaped (1, n)."""
    graph, sizes = ScalarGraph(MAX_OPERATIONS), {}
    arguments = {name: example.detach().clone() for name, example in examples.items()}

    def joined() -> Tensor:
        results = function(**arguments)
        sizes.update({name: result.shape[1] for name, result in results.items()})
        return torch.cat(list(results.values()), 1)

    inputs, nodes = trace(graph, joined, list(arguments.values()))
    graph.limit *= 3
    rest = iter(nodes)
    outputs = {name: [next(rest) for _ in range(size)] for name, size in sizes.items()}
    return Routine(graph, dict(zip(arguments, inputs)), outputs)
