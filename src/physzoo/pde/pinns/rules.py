"""What a network must satisfy, each as one residual at points of its own; and the units of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.pde.pinns.problem import Jet, Problem

Jets = Mapping[Jet, Tensor]
PROBES = 200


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
    points: Tensor = field(default_factory=lambda: torch.empty(0))


def stated(problem: Problem, box: Tensor, count: int) -> list[Rule]:
    """The equations, and the conditions whose place is in `box`."""
    rules = []
    for relation in problem.equations + problem.conditions:

        def residual(points: Tensor, jets: Jets, found: Tensor, relation=relation) -> Tensor:  # type: ignore[no-untyped-def]
            values = dict(zip(problem.axes, points.T)) | dict(zip(problem.guesses, found.T))
            values |= {name: points.new_tensor(v) for name, v in problem.constants.items()}
            values |= {name: jets[jet] for name, jet in problem.jets.items() if jet in jets}
            return relation(values)

        name, jets = f"{relation.left.text}={relation.right.text}", problem.jets_of(relation)
        if relation.axis is None:
            rules.append(Rule(name, jets, residual, _uniform(box), count, 1.0))
        elif box[0, relation.axis] <= relation.at <= box[1, relation.axis]:
            rules.append(on_face(name, jets, residual, box, relation.axis, relation.at, count))
    return rules


def on_face(
    name: str,
    jets: list[Jet],
    residual: Callable[[Tensor, Jets, Tensor], Tensor],
    box: Tensor,
    axis: int,
    at: float,
    count: int,
) -> Rule:
    face = box.clone()
    face[:, axis] = at
    return Rule(name, jets, residual, _uniform(face), count // 10 if box.shape[1] > 1 else 1, 2.0)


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
    for _ in range(2):  # a field at rest may be moved by another
        sizes = torch.zeros_like(spread)
        for rule in rules:
            values, gradients = probe(rule, 1)
            for column in {jet[0] for jet in rule.jets if jet[1] or len(rule.jets) == 1}:
                gain = sum(
                    _size(s) / reach(jet) for jet, s in gradients.items() if jet[0] == column
                )
                if gain:  # measurements come last, and have the last word
                    size = _size(values) / gain
                    sizes[column] = size if rule.is_measured else max(float(sizes[column]), size)
        spread = torch.where(spread > 1e-9 * center.abs(), spread, sizes)
    spread = torch.where(spread > 1e-9 * center.abs(), spread, center.abs() + (center == 0))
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
