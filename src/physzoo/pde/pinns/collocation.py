"""Fits one network to its rules, by Levenberg-Marquardt at points that follow the residual."""

import math

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from physzoo.numerics.least_squares import LevenbergMarquardt, SumOfSquares
from physzoo.numerics.matrices import gram
from physzoo.pde.pinns.network import JetNetwork, closure, jacobian
from physzoo.pde.pinns.rules import Rule

REDRAW_EVERY = 8  # iterations
POOL = 4  # candidates for each point
PATIENCE = 4  # redraws, over which the residual must fall


class Collocation:
    def __init__(self, network: JetNetwork, rules: list[Rule], guesses: Tensor) -> None:
        self.network, self.rules, self.guesses = network, rules, guesses
        self.alongs = closure(along for rule in rules for _, along in rule.jets)
        self.weights = torch.cat([network.weights, torch.zeros_like(guesses)])
        self.solver, self.iterations = LevenbergMarquardt(1e-2), 0
        self._place([rule.draw(rule.count) for rule in rules])

    @property
    def constants(self) -> Tensor:
        return self._constants(self.weights[len(self.network.weights) :])

    def run(
        self, tolerance: float, iterations: int, bar: tqdm | None = None
    ) -> tuple[float, float]:
        """The root mean square residual of the physics, on fresh points, and of the data."""
        history, best = [], (math.inf, self.weights, (math.inf, math.inf))
        for _ in range(math.ceil(iterations / REDRAW_EVERY)):
            problem = SumOfSquares(self._residuals, self._jacobian)
            point = problem.at(self.weights)
            for _ in range(REDRAW_EVERY):
                point, _ = self.solver.step(problem, point)
            self.weights, self.iterations = point.weights, self.iterations + REDRAW_EVERY
            sizes = self._redraw()
            total = math.hypot(*(size * rule.weight for size, rule in zip(sizes, self.rules)))
            counted = [pair for pair in zip(sizes, self.rules) if not pair[1].is_prior]
            errors = [
                math.hypot(*(size for size, rule in counted if rule.is_measured == m))
                for m in (False, True)
            ]
            if bar is not None:
                bar.set_postfix_str(f"residual {errors[0]:.1e}", refresh=False)
                bar.update(REDRAW_EVERY)
            if total < 1.001 * best[0]:
                best = total, self.weights, (errors[0], errors[1])
            history.append(errors)
            recent, earlier = history[-PATIENCE:], history[:-PATIENCE] or [[math.inf] * 2]
            now, before = np.min(recent, 0), np.min(earlier, 0)
            is_settled = errors[1] < tolerance or errors[1] > 0.98 * before[1]  # on the noise
            if (errors[0] < tolerance and is_settled) or (now >= [0.85, 0.98] * before).all():
                break
        self.weights = best[1]
        self.network.weights = self.weights[: len(self.network.weights)]
        return best[2]

    def residuals(self, constants: Tensor | None = None) -> list[Tensor]:
        """Return each rule's at its points, in its unit, and under any `constants` given."""
        return self._each(self.weights, constants)[0]

    def curvature(self) -> Tensor:
        """Return that of the squared residual by the constants, with the network free to follow."""
        own, by_constant = self._jacobian(self.weights).split(
            [len(self.network.weights), len(self.guesses)], 1
        )
        normal = gram(own)
        normal.diagonal().add_(1e-10 * normal.diagonal().mean())
        return gram(by_constant - own @ torch.linalg.solve(normal, own.T @ by_constant))

    def _redraw(self) -> list[float]:
        """Keep more points where the residual is large. Returns each rule's on even points."""
        pools = []
        for rule in self.rules:
            if rule.is_measured or rule.count == 1:
                pools.append(rule.points)
            else:
                pools.append(torch.cat([rule.draw(POOL * rule.count), rule.points]))
        self._place(pools)
        sizes, chosen = [], []
        for rule, values in zip(self.rules, self._each(self.weights)[0]):
            values = values.abs().nan_to_num(1e3, 1e3)
            sizes.append(float(values[: POOL * rule.count].square().mean().sqrt()))
            if len(values) > rule.count:
                odds = values / (values.mean() + 1e-300) + 0.5
                rule.points = rule.points[torch.multinomial(odds, rule.count)]
            chosen.append(rule.points)
        self._place(chosen)
        return sizes

    def _place(self, points: list[Tensor]) -> None:
        for rule, own in zip(self.rules, points):
            rule.points = own
        self.inputs = self.network.inputs(torch.cat(points), self.alongs)

    def _constants(self, offsets: Tensor) -> Tensor:
        return self.guesses + torch.where(self.guesses != 0, self.guesses.abs(), 1) * offsets.sinh()

    def _each(
        self, weights: Tensor, given: Tensor | None = None
    ) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]], Tensor]:
        """Each rule's residuals in its unit; the layers; each point's offsets of the constants."""
        own, offsets = weights.split([len(self.network.weights), len(self.guesses)])
        fields, layers = self.network.forward(own, self.inputs, self.alongs)
        offsets = offsets.repeat(fields.shape[1], 1).requires_grad_(torch.is_grad_enabled())
        counts, values = [len(rule.points) for rule in self.rules], []
        each = self._constants(offsets) if given is None else given.expand_as(offsets)
        parts = zip(self.rules, fields.split(counts, 1), each.split(counts))
        for rule, part, constants in parts:
            jets = {jet: part[self.alongs.index(jet[1]), :, jet[0]] for jet in rule.jets}
            values.append(rule.residual(rule.points, jets, constants) / rule.unit)
        return values, layers, offsets

    def _joined(self, values: list[Tensor]) -> Tensor:
        gains = (rule.weight / len(rule.points) ** 0.5 for rule in self.rules)
        return torch.cat([gain * part for gain, part in zip(gains, values)]).nan_to_num(1, 1, -1)

    def _residuals(self, weights: Tensor) -> Tensor:
        return self._joined(self._each(weights)[0])

    def _jacobian(self, weights: Tensor) -> Tensor:
        """No point affects another, so one backward pass gives every row of the Jacobian."""
        with torch.enable_grad():
            parts, layers, offsets = self._each(weights)
            values, sources = self._joined(parts), [*(total for _, total in layers), offsets]
            gradients = torch.autograd.grad(values.sum(), sources, materialize_grads=True)
        gradients = tuple(gradient.nan_to_num(0, 0, 0) for gradient in gradients)
        return torch.cat([*jacobian(layers, gradients), gradients[-1]], 1)
