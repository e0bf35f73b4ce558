"""What a network must satisfy, each as one residual at points of its own; and the units of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from physzoo.errors import PhyszooError
from physzoo.pde.pinns.problem import BOUNDARY, TIME, Jet, Problem, Relation
from physzoo.pde.pinns.region import Draw

Jets = Mapping[Jet, Tensor]
PROBES = 200
PRIOR = 1e-3  # the weight of an unknown field's first guess


@dataclass
class Rule:
    """`residual(points, jets, unknown constants)` should vanish at the points that `draw` gives."""

    name: str
    jets: list[Jet]
    residual: Callable[[Tensor, Jets, Tensor], Tensor]
    draw: Callable[[int], Tensor]
    count: int
    weight: float
    is_measured: bool = False
    unit: float = 1.0
    is_prior: bool = False  # it only settles what the others leave open
    points: Tensor = field(default_factory=lambda: torch.empty(0))


class Side(NamedTuple):
    """A part of the boundary, or a plane inside it. `normal` points outward at some points."""

    draw: Draw
    normal: Callable[[Tensor], Tensor]


def stated(problem: Problem, box: Tensor, count: int) -> list[Rule]:
    """The equations, the conditions whose place is in `box`, and the priors of unknown fields."""
    if (inside := problem.region.within(_uniform(box), box)) is None:
        raise PhyszooError("The region fills under a hundredth of the box. Check it, and over.")
    rules = []
    for relation in problem.equations + problem.conditions:

        def residual(
            points: Tensor,
            jets: Jets,
            found: Tensor,
            side: Any = None,
            relation: Relation = relation,
        ) -> Tensor:
            values = dict(zip(problem.axes, points.T)) | dict(zip(problem.guesses, found.T))
            values |= {name: points.new_tensor(v) for name, v in problem.constants.items()}
            values |= {name: jets[jet] for name, jet in problem.jets.items() if jet in jets}
            if relation.names & problem.normals.keys():
                normal = side.normal(points)
                values |= {name: normal[:, axis] for name, axis in problem.normals.items()}
            return relation(values)

        name, jets = f"{relation.left.text}={relation.right.text}", problem.jets_of(relation)
        if relation.axis is None and relation.edge is None:
            rules.append(Rule(name, jets, residual, inside, count, 1.0))
        for side in _sides(problem, relation, box):
            rules.append(on_side(name, jets, partial(residual, side=side), side, box, count))
    for name, guess in problem.unknown_fields.items():
        jet = problem.jets[name]
        prior = partial(lambda jet, guess, _, jets, found: jets[jet] - guess, jet, guess)
        rules.append(Rule(name, [jet], prior, inside, count // 10, PRIOR, is_prior=True))
    return rules


def on_side(
    name: str,
    jets: list[Jet],
    residual: Callable[[Tensor, Jets, Tensor], Tensor],
    side: Side,
    box: Tensor,
    count: int,
) -> Rule:
    return Rule(name, jets, residual, side.draw, count // 10 if box.shape[1] > 1 else 1, 2.0)


def face(problem: Problem, box: Tensor, axis: int, at: float) -> Side | None:
    """The part of the plane where `axis` is `at` that lies in the region, if any does."""
    plane, normal = box.clone(), torch.eye(box.shape[1]).to(box)[axis]
    plane[:, axis], sign = at, -1 if at == problem.box[0, axis] else 1
    draw = problem.region.within(_uniform(plane), box)
    return draw and Side(draw, lambda points: sign * normal.expand_as(points))


def refuse_open_sides(problem: Problem, box: Tensor) -> None:
    """An equation of second order in space needs a condition all round a region."""
    orders = (
        problem.order(field, a) for field in range(len(problem.fields)) for a in problem.space
    )
    placed = {each.edge or (each.axis, each.at) for each in problem.conditions}
    if problem.region.edges and BOUNDARY not in placed and max(orders, default=0) > 1:
        for place in _boundary(problem, box).keys() - placed:
            name = place if isinstance(place, str) else f"{problem.axes[place[0]]}={place[1]:g}"
            raise PhyszooError(
                f'The side "{name}" has no condition. Add one such as {{"{name}": '
                f'"{problem.fields[0]} = 0"}}, or give measurements.'
            )


def _sides(problem: Problem, relation: Relation, box: Tensor) -> list[Side]:
    """The whole boundary is what has no condition of its own on the same fields."""
    if relation.edge == BOUNDARY:

        def fields(each: Relation) -> set[int]:
            return {column for column, _ in problem.jets_of(each)}

        own = {c.edge or (c.axis, c.at) for c in problem.conditions if fields(c) & fields(relation)}
        return [side for place, side in _boundary(problem, box).items() if place not in own]
    if relation.edge is not None:
        side = _edge(problem, box, relation.edge)
    elif (
        relation.axis is not None and box[0, relation.axis] <= relation.at <= box[1, relation.axis]
    ):
        side = face(problem, box, relation.axis, relation.at)
    else:
        return []
    if side is None:
        raise PhyszooError(f"The place of {relation.left.text.strip()!r} misses the region.")
    return [side]


def _boundary(problem: Problem, box: Tensor) -> dict[Any, Side]:
    """Each side in space, by the name of its edge or by its axis and place."""
    ends = [(a, at) for a in problem.space if a not in problem.periodic for at in problem.box[:, a]]
    sides: dict[Any, Side | None] = {end: face(problem, box, *end) for end in ends}
    sides |= {name: _edge(problem, box, name) for name in problem.region.edges}
    return {place: side for place, side in sides.items() if side}


def _edge(problem: Problem, box: Tensor, name: str) -> Side | None:
    region, is_space = problem.region, box.new_tensor([a != TIME for a in problem.axes])
    draw = region.within(region.along(name, _uniform(box), box, is_space), box)
    return draw and Side(
        draw, lambda at: -normalize(region.level(name, at)[1] * is_space, eps=1e-300)
    )


def measured(name: str, column: int, points: Tensor, values: Tensor) -> Rule:
    def residual(_: Tensor, jets: Jets, found: Tensor) -> Tensor:
        return jets[column, ()] - values

    return Rule(name, [(column, ())], residual, lambda _: points, len(points), 1.0, True)


def find_units(
    rules: list[Rule], box: Tensor, fields: int, guesses: Tensor
) -> tuple[Tensor, Tensor]:
    """Set each rule's unit, and return each field's centre and spread, from the rules alone."""
    half = (box[1] - box[0]) / 2
    center, spread = box.new_zeros(2, fields)

    def reach(jet: Jet) -> float:
        return float(half[list(jet[1])].prod())

    def probe(rule: Rule, shake: float) -> tuple[Tensor, dict[Jet, Tensor]]:
        """The residual and its gradients, for a field that is near its centre."""
        points = rule.draw(PROBES)
        jets = {
            jet: center[jet[0]] * (not jet[1])
            + shake * spread[jet[0]] / reach(jet) * torch.randn_like(points[:, 0])
            for jet in rule.jets
        }
        with torch.enable_grad():
            leaves = [value.requires_grad_() for value in jets.values()]
            values = rule.residual(points, jets, guesses.expand(len(points), -1))
            gradients = torch.autograd.grad(values.sum(), leaves)
        return values.detach(), dict(zip(jets, gradients))

    for column in range(fields):
        probes = [probe(rule, 0) for rule in rules if rule.jets == [(column, ())]]
        if probes:
            values = torch.cat([-value / gradients[column, ()] for value, gradients in probes])
            center[column] = _finite(values).mean().nan_to_num(0)
    sought = {rule.jets[0][0] for rule in rules if rule.is_prior}
    for _ in range(2):  # a field at rest may be moved by another
        sizes = torch.zeros_like(spread)
        for rule in rules:
            values, gradients = probe(rule, 1)
            for column in {
                jet[0] for jet in rule.jets if jet[1] or len(rule.jets) == 1 or jet[0] in sought
            }:
                gain = sum(
                    _size(s) / reach(jet) for jet, s in gradients.items() if jet[0] == column
                )
                if gain:  # measurements come last, and have the last word
                    size = _size(values) / gain
                    sizes[column] = size if rule.is_measured else max(float(sizes[column]), size)
        spread = torch.where(spread > 1e-9 * center.abs(), spread, sizes)
    spread = torch.where(spread > 1e-9 * center.abs(), spread, center.abs() + (center == 0))
    for column in (column for column in sought if center[column]):
        spread[column] = center[column].abs() / 2  # a coefficient seldom changes its sign
    for rule in rules:
        values, gradients = probe(rule, 0.3)
        rule.unit = sum(
            _size(s) * float(spread[jet[0]]) / reach(jet) for jet, s in gradients.items()
        )
        if not rule.unit > 0 or not values.isfinite().any():
            raise PhyszooError(
                f"{rule.name!r} is not finite, or does not depend on its fields, near the values "
                "that the conditions give."
            )
    return center, spread


def _finite(values: Tensor) -> Tensor:
    return values[values.isfinite()]


def _size(values: Tensor) -> float:
    return float(_finite(values).square().mean().sqrt().nan_to_num(0))


def _uniform(box: Tensor) -> Callable[[int], Tensor]:
    """Latin hypercube points, a few of which are pushed onto the walls."""

    def draw(count: int) -> Tensor:
        cells = torch.rand(count, box.shape[1]).argsort(0) + torch.rand(count, box.shape[1]).to(box)
        return torch.lerp(box[0], box[1], (1.02 * cells / count - 0.01).clamp(0, 1))

    return draw
