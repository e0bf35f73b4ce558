"""Partial differential equations on a line or a plane, by sparse regression in weak form."""

import math
from typing import Any

import numpy as np

from physzoo.data.trajectories import Run, Trajectories
from physzoo.discovery.candidates import Candidate, Explicit, with_numbers
from physzoo.discovery.field_model import grid_of
from physzoo.discovery.field_rows import FieldRows, pointwise
from physzoo.discovery.findings import IN_THE_RUNNING, SAME_FIT, SURE, UNEXPLAINED
from physzoo.discovery.result import DIGITS, Discovery
from physzoo.discovery.term_constraints import TermConstraints
from physzoo.errors import PhyszooError
from physzoo.estimation.whitening import regress
from physzoo.models.table import build
from physzoo.sparse.library import (
    derivative_names,
    grid_equation_terms,
)
from physzoo.sparse.subsets import Subsets
from physzoo.sparse.terms import Term
from physzoo.system.channels import Angle, Velocity
from physzoo.system.system import System

MOST_CHANNELS, FEWEST_SITES, MOST_VALUES = 4, 16, 200_000
MOST_DEAD = 0.2  # of the points, which are filled from their neighbours
MOST_EVIDENCE = 200  # independent rows; errors of discretisation repeat from row to row
RESOLUTION = 0.005  # of a derivative: a smaller term cannot be told from those errors
APPROXIMATE = 0.03  # of a derivative, left over beyond the noise
BLOCKS, T95 = 12, 2.2  # of rows, each left out in turn; Student's factor for that many


def discover_field(
    data: Trajectories, wanted: dict[str, Any], most: int, tolerance: float, seed: int
) -> Discovery:
    """`wanted` holds the keyword arguments of `TermConstraints`."""
    system, runs = data.system, _runs(data)
    weak, flat = FieldRows(system, runs), pointwise(system)
    channels = [i for i in range(system.size) if i not in system.pairs(Velocity)[0]]
    constraints = TermConstraints(flat, channels, **wanted)
    constraints.check_room(most)
    offered = grid_equation_terms(system)
    libraries = {
        channel: [term for term in constraints.kept if term.channel == channel]
        + constraints.applied(channel, [Term(channel, *item) for item in offered.items()])
        for channel in channels
    }
    texts = [term.base for library in libraries.values() for term in library]
    texts = list(dict.fromkeys(["0", *constraints.known.values(), *texts]))
    # The same again with as much noise again shows what the noise does to rows and constants.
    random = np.random.default_rng(seed)
    noisier = [r._replace(x=r.x + weak.noise * random.standard_normal(r.x.shape)) for r in runs]
    rates, columns = map(np.stack, zip(weak.rows(runs, texts), weak.rows(noisier, texts)))
    equations = []
    for channel, library in libraries.items():
        target = (
            rates[..., channel] - columns[..., texts.index(constraints.known.get(channel, "0"))]
        )
        design = columns[..., [texts.index(term.base) for term in library]]
        kept, size = len(constraints.keep[channel]), np.linalg.norm(rates[0, :, channel]) + 1e-300
        equations.append(_Equation(library, design, target, size, kept, most, tolerance))

    form = Explicit(flat, constraints.known)

    def written(subsets: list[frozenset[int]]) -> tuple[dict[str, str], np.ndarray]:
        terms = [each.library[i] for each, s in zip(equations, subsets) for i in sorted(s)]
        values = np.concatenate([each.constants(s) for each, s in zip(equations, subsets)])
        sides = form.derivatives(Candidate(tuple(terms), values))
        return {name: sides[name] for name in system.names}, values

    def shown(subsets: list[frozenset[int]]) -> dict[str, str]:
        sides, values = written(subsets)
        return {f"{name}'": with_numbers(text, values, DIGITS) for name, text in sides.items()}

    best = [each.best for each in equations]
    sides, constants = written(best)
    held, notes = _ends(system, runs, weak.noise)
    labelled = {f"{name}'": text for name, text in sides.items()}
    options = {"derivatives": sides, "shown": labelled, "constants": constants, "held": held}
    model = build("discovered-field", system, **options)
    model.adapt(Trajectories.from_runs(system, runs))
    alternatives = [
        {"probability": each.weights[other], "equations": shown([*best[:i], other, *best[i + 1 :]])}
        for i, each in enumerate(equations)
        for other in each.alternatives()
    ]
    steps = [[each.within(size) for each in equations] for size in range(most + 1)]
    front = {
        sum(map(len, subsets)): {
            "size": sum(map(len, subsets)),
            "error": max(each.error(subset) for each, subset in zip(equations, subsets)),
            "chosen": subsets is best,
            "equations": shown(subsets),
        }
        for subsets in [*steps, best]
    }
    terms = [entry for each in equations for entry in each.terms(form)]
    missed = max(each.excess() for each in equations)
    verdict = "ambiguous" if alternatives or any(t["inclusion"] < SURE for t in terms) else "found"
    if missed > max(APPROXIMATE, tolerance):
        verdict = "approximate"
    moved = (
        np.mean([run.x.std(0).reshape(-1, system.size).mean(0) for run in runs], 0)
        > 1.2 * weak.noise
    )
    notes += [f"{n} did not move beyond its noise." for n, m in zip(system.names, moved) if not m]
    if (
        missed > UNEXPLAINED
        or not moved.any()
        or all(each.error(each.best) > 0.8 for each in equations)
    ):
        verdict = "unexplained"
    model.facts["findings"] = {
        "verdict": verdict,
        "notes": notes,
        "terms": terms,
        "rivals": alternatives,
        "front": [front[size] for size in sorted(front)],
        "noise": dict(zip(system.names, weak.noise.tolist())),
        "missed": missed,
    }
    assert isinstance(model, Discovery)
    return model.eval()


class _Equation:
    """`design` (2, rows, terms) and `target` (2, rows) come from the data, then from a noisier
    copy. `size` is the length of the derivative, and the first `kept` terms always stay."""

    def __init__(
        self,
        library: list[Term],
        design: np.ndarray,
        target: np.ndarray,
        size: float,
        kept: int,
        most: int,
        tolerance: float,
    ) -> None:
        self.library, self.design, self.target, self.size = library, design, target, size
        evidence = min(target.shape[1] / 2, MOST_EVIDENCE)
        costs = np.array([term.cost for term in library]) + math.log(max(evidence, 50))
        rest = (max(tolerance, RESOLUTION) * size) ** 2 * evidence / 12
        self.problem = Subsets(design[0], target[0], costs, evidence, rest)
        self.problem.search([range(kept)], most - kept, 100)
        self.ranked, scores = self.problem.ranked(), self.problem.scores
        self.best = self.ranked[0]
        odds = {subset: math.exp((scores[self.best] - scores[subset]) / 2) for subset in scores}
        total = sum(odds.values())
        self.weights = {subset: value / total for subset, value in odds.items()}

    def constants(self, subset: frozenset[int], copy: int = 0, rows: Any = slice(None)) -> Any:
        return regress(self.design[copy][rows][:, sorted(subset)], self.target[copy][rows])

    def residuals(self, subset: frozenset[int]) -> np.ndarray:
        return (self.target - self.design[..., sorted(subset)] @ self.constants(subset)) / self.size

    def error(self, subset: frozenset[int]) -> float:
        return float(np.linalg.norm(self.residuals(subset)[0]))

    def excess(self) -> float:
        """The share of the derivative that neither the equation nor the noise accounts for."""
        first, second = self.residuals(self.best)
        return math.sqrt(max(first @ first - 1.7 * np.sum((second - first) ** 2), 0))

    def within(self, size: int) -> frozenset[int]:
        size = min(max(size, min(map(len, self.ranked))), max(map(len, self.ranked)))
        return next(subset for subset in self.ranked if len(subset) == size)

    def alternatives(self) -> list[frozenset[int]]:
        scores, costs = self.problem.scores, self.problem.costs
        misfits = {s: scores[s] - costs[list(s)].sum() for s in self.ranked[:20]}
        return [
            subset
            for subset, misfit in misfits.items()
            if scores[subset] < scores[self.best] + IN_THE_RUNNING
            and misfit < misfits[self.best] + SAME_FIT
            and not subset >= self.best
        ][:3]

    def terms(self, form: Explicit) -> list[dict[str, Any]]:
        values, rows = self.constants(self.best), np.arange(self.target.shape[1])
        others = [np.delete(rows, block) for block in np.array_split(rows, BLOCKS)]
        spread = np.var([self.constants(self.best, 0, part) for part in others], 0) * (BLOCKS - 1)
        widths = T95 * np.sqrt(spread + (self.constants(self.best, 1) - values) ** 2)
        return [
            {
                "equation": form.label(self.library[place].channel),
                "term": self.library[place].base,
                "value": value,
                "interval": [value - width, value + width],
                "inclusion": min(sum(w for s, w in self.weights.items() if place in s), 1),
                "lookalikes": [
                    self.library[min(other - self.best)].base
                    for other in self.alternatives()
                    if self.best - other == {place} and len(other) == len(self.best)
                ],
                "inner": False,
            }
            for place, value, width in zip(sorted(self.best), values.tolist(), widths.tolist())
        ]


def _runs(data: Trajectories) -> list[Run]:
    """Runs without gaps, and no more of them than the search needs."""
    system = data.system
    sites, names = math.prod(grid_of(system).shape), system.names + system.input_names
    if system.size > MOST_CHANNELS or min(system.sites) < FEWEST_SITES or system.indices(Angle):
        raise PhyszooError(
            f"On a grid, discover needs {FEWEST_SITES} or more points an axis and at most "
            f"{MOST_CHANNELS} channels, none of them an angle."
        )
    for name in set(names) & set(derivative_names(system)):
        raise PhyszooError(f"{name!r} names a derivative along the grid. Rename that channel.")
    if any(np.isnan(x[..., data.measured]).all(0).mean() > MOST_DEAD for x in data.x):
        raise PhyszooError(
            f"discover needs {1 - MOST_DEAD:.0%} of the grid's points to be measured in every run."
        )
    length = max(MOST_VALUES // sites // 8, 20)
    filled = data.split_at_gaps().filled()
    runs = [run.rows(i, i + length) for run in filled for i in range(0, len(run.t) - 3, length)]
    if not runs:
        raise PhyszooError("On a grid, discover needs runs of at least 4 rows.")
    count = max(math.ceil(len(runs) * min(MOST_VALUES / sites / data.rows, 1)), min(len(runs), 3))
    return [runs[i] for i in np.linspace(0, len(runs) - 1, count).astype(int)]


def _ends(system: System, runs: list[Run], noise: np.ndarray) -> tuple[list[Any], list[str]]:
    """Which ends stayed where they were, (channels, axes, 2), and what predictions then assume."""
    moved, wraps = np.mean([run.x.std(0) for run in runs], 0), grid_of(system).wraps
    held = np.zeros((system.size, len(wraps), 2), bool)
    still = 1.5 * noise + 0.01 * moved.reshape(-1, system.size).mean(0)
    ends = [(axis, side) for axis in range(len(wraps)) for side in (0, 1) if not wraps[axis]]
    for axis, side in ends:
        held[:, axis, side] = moved.take(-side, axis).reshape(-1, system.size).mean(0) <= still
    notes = []
    for name, own in zip(system.names, held) if ends else ():
        kept = [
            f"{('lower', 'upper')[side]} {'xy'[axis]}" for axis, side in ends if own[axis, side]
        ]
        kind = (
            f"keep their values at {' and '.join(kept)}, and else " * bool(kept) + "are insulated"
        )
        kind = "keep their values" if len(kept) == len(ends) else kind
        notes.append(f"Predictions assume that the ends of {name} {kind}.")
    return held.tolist(), notes
