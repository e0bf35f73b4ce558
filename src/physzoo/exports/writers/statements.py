"""A routine as a list of statements, with its layers found again.

Tracing writes a layer out as one multiply-add for each weight. Gathering them back into a matrix
makes the code several times smaller, and lets the stages of an integrator share one table.
"""

from typing import NamedTuple

from physzoo.compile.graph import ZERO, Op
from physzoo.compile.routine import Routine

FEWEST_TERMS, FEWEST_WEIGHTS = 4, 24  # of a layer that is worth a loop


class Operation(NamedTuple):
    node: int
    op: Op
    operands: tuple[int, ...]


class Layer(NamedTuple):
    """nodes[j] = starts[j] + the sum of weights[j][i] * operands[i]"""

    nodes: list[int]
    starts: list[int]
    weights: tuple[tuple[float, ...], ...]
    operands: tuple[int, ...]


def statements(routine: Routine) -> list[Operation | Layer]:
    """All that the outputs need but the inputs and the constants, in an order fit to run."""
    nodes, constants = routine.graph.nodes, routine.graph.constants
    uses = routine.graph.needed([node for output in routine.outputs.values() for node in output])
    needed = sorted(node for node in uses if nodes[node][0] not in (Op.CONSTANT, Op.INPUT))

    def term(node: int) -> tuple[float, int, int] | None:
        """weight, operand and rest, if the node is weight * operand + rest."""
        if nodes[node][0] not in (Op.FMA, Op.MUL):
            return None
        a, b, rest = (*nodes[node][1:], ZERO)[:3]
        a, b = (b, a) if b in constants else (a, b)
        return (constants[a], b, rest) if a in constants else None

    # Sums of the same operands, each with its links, its weights and what it starts from.
    sums: dict[tuple[int, ...], list[tuple[list[int], tuple[float, ...], int]]] = {}
    linked: set[int] = set()
    for last in reversed(needed):
        links, terms, node = [], [], last
        while last not in linked and (node == last or uses[node] == 1) and (found := term(node)):
            links.append(node)
            terms.append(found)
            node = found[2]
        linked.update(links)
        if len(terms) >= FEWEST_TERMS:
            weights, operands, _ = zip(*reversed(terms))
            sums.setdefault(operands, []).insert(0, (links, weights, node))

    ordered: dict[int, Operation | Layer | None] = {
        node: Operation(node, Op(nodes[node][0]), nodes[node][1:]) for node in needed
    }
    for operands, rows in sums.items():
        # The layer stands where its first sum did, so each start must be known by then.
        first = rows[0][0][0]
        rows = [row for row in rows if row[2] < first or row[2] in constants]
        if len(rows) > 1 and len(rows) * len(operands) >= FEWEST_WEIGHTS:
            chains, table, starts = zip(*rows)
            ordered |= {link: None for chain in chains for link in chain}
            ordered[first] = Layer([chain[0] for chain in chains], list(starts), table, operands)
    return [statement for statement in ordered.values() if statement is not None]
