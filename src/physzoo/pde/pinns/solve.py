"""`solve_pinn`: from the text of an equation to a network that satisfies it.

An initial-value problem is solved in slabs of time, each with a small network that starts where the
last one ended; a slab that will not converge is halved. Any other problem takes one network.
Raissi et al., "Physics-informed neural networks" (2019).
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import tqdm

from physzoo.data.arrays import labelled
from physzoo.errors import DivergenceError, PhyszooError
from physzoo.errors import unknown as unknown_name
from physzoo.fitting.diagnostics import Note, warned
from physzoo.models.layers import whole_number
from physzoo.pde.pinns.checks import checked, without_leaps
from physzoo.pde.pinns.collocation import Collocation
from physzoo.pde.pinns.guesses import refuse_homogeneous, sketched
from physzoo.pde.pinns.network import JetNetwork
from physzoo.pde.pinns.problem import TIME, Jet, Problem, Texts
from physzoo.pde.pinns.rules import (
    Jets,
    Rule,
    face,
    find_units,
    measured,
    on_side,
    refuse_open_sides,
    stated,
)
from physzoo.pde.pinns.solution import Solution, checked_points
from physzoo.runtime import one_thread, seeded

# By the number of axes: (width, depth, points) of a slab's network, and of one that is alone.
SLAB = {1: (10, 2, 150), 2: (10, 3, 700), 3: (14, 3, 1500)}
WHOLE = {1: (20, 2, 400), 2: (14, 3, 1200), 3: (16, 3, 2000)}
WHOLE_ITERATIONS, MAX_WEIGHTS, MAX_MEASUREMENTS = 400, 5000, 5000
# The weight of the physics, and the share of the iterations.
STAGES = ((0.1, 0.08), (1, 1), (4, 0.12), (16, 0.12))
SHORTEST = 2e-5  # slab, as a share of the range of time
NEARLY = 4  # times the tolerance: a slab that stalls below this is kept


class Pace(NamedTuple):
    first: float  # slab, as a share of the range of time
    kink: float  # a slab this short that still stalls holds a jump or a corner, and is kept
    care: float  # times the tolerance; an ODE's errors grow along the run
    iterations: int
    attempts: int


ODE, PDE = Pace(1 / 8, 3e-4, 0.3, 40, 2000), Pace(1 / 4, 1 / 30, 0.85, 128, 60)


def solve_pinn(
    equations: Texts,
    over: Mapping[str, Sequence[float]],
    conditions: Mapping[str, Texts] | None = None,
    *,
    region: Mapping[str, str] | None = None,
    periodic: Texts = (),
    constants: Mapping[str, float] | None = None,
    unknown: Mapping[str, float] | None = None,
    measurements: Mapping[str, ArrayLike] | None = None,
    tolerance: float = 5e-4,
    width: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Solution:
    """Solve `equations` on the box `over`, under `conditions` such as {"t=0": "u = sin(pi*x)"}.

    `region` narrows the box to where each of its texts is positive, and names those edges.
    `unknown` holds first guesses at constants, or at fields such as "k(x, y)", to find from
    `measurements`, which has an array for each axis and each measured field. `tolerance` bounds the
    residual, as a share of its terms.
    """
    problem = Problem(equations, over, conditions, periodic, constants, unknown, region)
    if not isinstance(tolerance, Real) or not 1e-10 <= tolerance < 1:
        raise PhyszooError(f"tolerance must be from 1e-10 to below 1, not {tolerance!r}.")
    if measurements is None:
        problem.check_determined()
    bar = tqdm(desc="solving", disable=not progress, leave=False)
    with bar, seeded(seed), torch.no_grad(), one_thread() if len(over) == 1 else nullcontext():
        if measurements is None:
            refuse_open_sides(problem, torch.tensor(problem.box))
        if measurements is None and problem.is_initial_value():
            solution, notes = _march(problem, tolerance, width, bar), []
        else:
            solution, notes = _remedied(
                problem, _measured(problem, measurements), tolerance, width, bar
            )
    if solution.residual > max(10 * tolerance, 0.1 * solution.misfit):
        message = (
            f"The residual stalled at {solution.residual:.1e}, above the tolerance of "
            f"{tolerance:g}. Check that the conditions agree with each other, or raise width."
        )
        notes.append(Note("stalled", message))
    warned(notes)
    return replace(solution, region=dict(region or {}), given=dict(problem.constants))


def _remedied(
    problem: Problem, data: list[Rule], tolerance: float, width: int | None, bar: tqdm
) -> tuple[Solution, list[Note]]:
    """A guess that is far off spoils the equations' units, and the measurements are then missed.

    Such a fit is done again from better guesses.
    """
    guesses, box, sizes = _guesses(problem), torch.tensor(problem.box), WHOLE[len(problem.axes)]
    first = _whole(problem, data, guesses, tolerance, width, bar)
    if not len(guesses):
        return first
    physics = stated(problem, box, sizes[2] // 4)
    refuse_homogeneous(physics, list(problem.guesses), guesses)
    changes = box.new_tensor(list(first[0].constants.values())) / guesses
    if first[1] or not (changes.abs().log10().abs() < 1).all():
        network = _network(problem, physics + data, box, sizes, width, guesses)
        if (better := sketched(network, physics, data, guesses)) is not None:
            return _whole(problem, data, better, tolerance, width, bar)
    return first


def _network(
    problem: Problem,
    rules: list[Rule],
    box: Tensor,
    sizes: tuple[int, ...],
    width: int | None,
    guesses: Tensor,
) -> JetNetwork:
    center, spread = find_units(rules, box, len(problem.fields), guesses)
    usual = round(sizes[0] * len(problem.fields) ** 0.25)
    width = usual if width is None else whole_number(width, "width", 2, 64)
    network = JetNetwork(box, problem.periodic, center, spread, width, sizes[1], box[:0])
    network.draw()
    if len(network.weights) > MAX_WEIGHTS:
        raise PhyszooError(f"A width of {width} makes over {MAX_WEIGHTS} weights. Lower it.")
    return network


def _whole(
    problem: Problem,
    data: list[Rule],
    guesses: Tensor,
    tolerance: float,
    width: int | None,
    bar: tqdm,
) -> tuple[Solution, list[Note]]:
    """Measurements lead at first. Then the equations gain weight, so that noise is not fitted."""
    box, sizes = torch.tensor(problem.box), WHOLE[len(problem.axes)]
    physics = stated(problem, box, sizes[2])
    network = _network(problem, physics + data, box, sizes, width, guesses)
    fit = Collocation(network, physics + data, guesses)
    kept, weights = None, [rule.weight for rule in physics]
    for gain, share in STAGES if data else [(1, 1)]:
        for rule, weight in zip(physics, weights):
            rule.weight = weight if rule.is_prior else gain * weight
        residual, misfit = fit.run(tolerance, int(share * WHOLE_ITERATIONS), bar)
        if kept is not None and (gain * residual > 0.5 * misfit or misfit > 1.5 * kept.misfit):
            break  # the network now bends the constants to suit itself
        found = dict(zip(problem.guesses, fit.constants.tolist()))
        solution = Solution(
            problem.axes, problem.fields, [replace(network)], found, residual, misfit
        )
        kept = solution if gain >= 1 else None
        notes = checked(fit, list(found), misfit, tolerance) if kept and data else []
        if kept is not None and residual < tolerance:
            break
    return solution, notes


def _march(problem: Problem, tolerance: float, width: int | None, bar: tqdm) -> Solution:
    time, is_ode = problem.axis(TIME), len(problem.axes) == 1
    sizes, pace = SLAB[len(problem.axes)], ODE if is_ode else PDE
    start, end = problem.box[:, time].tolist()
    span, share, residuals = end - start, pace.first, []
    networks: list[JetNetwork] = []
    for _ in range(pace.attempts):
        box = torch.tensor(problem.box)
        stop = end if start + 1.3 * share * span > end else start + share * span
        box[0, time], box[1, time], share = start, stop, (stop - start) / span
        rules = stated(problem, box, sizes[2])
        if networks:
            rules += _continued(problem, networks[-1], box, sizes[2])
        network = _network(problem, rules, box, sizes, width, box[0, :0])
        if networks and not is_ode:
            network = replace(network, weights=networks[-1].weights)
        fit, wanted = Collocation(network, rules, box[0, :0]), pace.care * tolerance * share**0.5
        residual, _ = fit.run(wanted, pace.iterations, bar)
        if residual < NEARLY * wanted or (share <= pace.kink and residual < 0.2):
            networks.append(network)
            residuals.append(residual * (share if share <= ODE.kink else 1))
            if stop == end:
                return Solution(problem.axes, problem.fields, networks, {}, max(residuals), 0.0)
            is_easy = residual < wanted and fit.iterations <= pace.iterations / 2
            start, share = stop, share * (1.7 if is_easy or share <= pace.kink else 1)
        else:
            share /= 2
        if share < SHORTEST:
            break
    raise DivergenceError(
        f"No solution was found past {TIME} = {start:g}: it blows up there, or the problem is too "
        "stiff or too long. Shorten the range, or raise tolerance."
    )


def _continued(problem: Problem, before: JetNetwork, box: Tensor, count: int) -> list[Rule]:
    """Each field, and each derivative in time below its equation's, goes on from `before`."""
    time = problem.axis(TIME)
    start = face(problem, box, time, float(box[0, time]))

    def rule(jet: Jet) -> Rule:
        cached: list[Tensor] = [box, box]

        def residual(points: Tensor, jets: Jets, _: Tensor) -> Tensor:
            if points is not cached[0]:
                cached[:] = points, before(points, jet[1])[:, jet[0]]
            return jets[jet] - cached[1]

        assert start is not None
        return on_side("the start of a slab", [jet], residual, start, box, 2 * count)

    fields = range(len(problem.fields))
    return [rule((f, (time,) * n)) for f in fields for n in range(problem.order(f, time))]


def _guesses(problem: Problem) -> Tensor:
    return torch.tensor(list(problem.guesses.values()), dtype=torch.float64)


def _measured(problem: Problem, measurements: Mapping[str, ArrayLike] | None) -> list[Rule]:
    if measurements is None:
        return []
    if not (measurements := dict(labelled(measurements) or ())):
        raise PhyszooError('measurements maps names to arrays, as in {"t": t, "q": q}.')
    for name in measurements.keys() - {*problem.axes, *problem.fields}:
        raise unknown_name("name in measurements:", name, problem.axes + problem.fields)
    rules = []
    for column, name in enumerate(problem.fields):
        if name in measurements:
            table = checked_points(measurements, [*problem.axes, name], problem.box)
            rows = torch.from_numpy(table.reshape(-1, table.shape[-1]))
            rows = without_leaps(name, rows[rows[:, -1].isfinite()])
            rows = rows[torch.randperm(len(rows))[:MAX_MEASUREMENTS]]
            if not problem.region.holds(rows[:, :-1], torch.tensor(problem.box)).all():
                raise PhyszooError(f"Some measurements of {name} lie outside the region.")
            rules += [measured(name, column, rows[:, :-1], rows[:, -1])] if len(rows) else []
    if not rules:
        raise PhyszooError(f"measurements holds no value of {' or '.join(problem.fields)}.")
    return rules
