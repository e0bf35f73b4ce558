"""Fits the three parts of a `FieldStep` in turn."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.models.fields.graph_space import GraphSpace
from physzoo.models.fields.imputation import has_dead_sites, imputed
from physzoo.models.fields.regression import Steps
from physzoo.models.fields.step import FieldStep
from physzoo.models.fields.term_fit import TermFit
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss
from physzoo.numerics.adam import Plan, descend

NEGLIGIBLE = 15  # times the error that counts as exact; no correction is tried below it
JUDGED_HORIZON = 16  # steps
NOISE_GROWTH = 1.25  # of the squared error from one step to many; noise alone does not grow
MAX_PATTERNS = 128
WORTH_KEEPING = 0.8  # of the held-out squared error


def fit_field(
    models: Sequence[FieldStep], data: Sequence[Trajectories], fitting: FitOptions
) -> None:
    """The models share their weights; each lies on the domain of its data."""
    first, network = models[0], models[0].network
    has_patterns = len(first.responses) > 0
    if not (fitting.final and network is not None):
        for model, runs in zip(models, data):
            model.weights, model.network = first.weights, None
            model.probes = model.responses = model.probes[:0]
            model.free = (~model.space.held(_still(model, runs))).to(model.free)
            model.lay_out()
    if network is None and first.has_terms and any(map(has_dead_sites, data)):
        data, fitting = imputed(models, data, fitting)
    problem = WindowLoss(models, data, fitting)
    if fitting.final and network is not None:  # it has learned what these very terms leave
        return _train(problem, models, fitting, is_brief=False)
    with torch.no_grad():
        terms = TermFit(models, problem, fitting)
        if not (fitting.final and has_patterns):
            terms.run()
        is_negligible = terms.shortfall() < NEGLIGIBLE * terms.exact
        if not is_negligible and len(models) == 1 and first.has_terms:
            _fit_patterns(first, problem, terms.windows)
            if not fitting.final and first.weights[~terms.steps[0].is_linear()].any():
                _try_linear(first, problem, terms)
            is_negligible = terms.shortfall() < NEGLIGIBLE * terms.exact
        if not is_negligible and all(part.is_noise() for part in terms.steps):
            growth = _judged(problem, terms.windows) / problem.held_out(1, terms.windows // 2)
            is_negligible = bool(growth < NOISE_GROWTH)
    first.facts["complete"] = is_negligible  # nothing is left that a network could learn
    if first.wanted is True or (first.wanted and not is_negligible and not fitting.final):
        _fit_network(models, problem, fitting, network, terms)
    first.facts["one_step_error"] = terms.shortfall()


def _still(model: FieldStep, data: Trajectories) -> Tensor:
    """Where nothing but noise moves the field, (*sites, channels)."""
    runs = [model.scaled(model.tensor(x)) for x in data.filled().x]
    wander = torch.stack([z.var(0) for z in runs]).mean(0)
    jitter = torch.stack([z.diff(dim=0).square().mean(0) for z in runs]).mean(0)
    is_noise = (wander < 0.65 * jitter) & (wander < 0.1 * wander.flatten(0, -2).mean(0))
    is_measured = torch.from_numpy(np.any([(~np.isnan(x)).any(0) for x in data.x], 0))
    return ((wander < 1e-20) | (is_noise & (data.rows > 20 * len(data)))) & is_measured.to(is_noise)


def _fit_patterns(model: FieldStep, problem: WindowLoss, windows: int) -> None:
    """Ridge regression of what the terms miss on the field's principal patterns and the inputs.

    It must predict runs that it was not fitted to: one run alone is fitted to any accuracy.
    """
    part = Steps(model, problem.seen[0], share=3)
    states, residuals = part.before.flatten(1), part.unexplained().flatten(1)
    _, values, patterns = torch.linalg.svd(states, full_matrices=False)
    count = min(MAX_PATTERNS, len(states) // 3, int((values > 1e-6 * values[0]).sum()))
    probes = patterns[:count] * states.shape[1] ** 0.5
    amounts = torch.cat([states @ probes.T / states.shape[1], part.drive], 1)

    def solve(rows: Tensor, ridge: float) -> Tensor:
        gram = amounts[rows].T @ amounts[rows]
        gram.diagonal().add_(ridge * len(amounts))
        return torch.linalg.solve(gram, amounts[rows].T @ residuals[rows])

    order = torch.arange(len(states), device=states.device)
    folds = part.run % 4 if part.run.any() else 4 * order // len(order)
    errors = {
        ridge: sum(
            float(
                (amounts[folds == k] @ solve(folds != k, ridge) - residuals[folds == k])
                .square()
                .sum()
            )
            for k in range(4)
        )
        for ridge in (1e-2, 1e-3, 1e-4, 1e-6, 1e-9)
    }
    ridge, shape = min(errors, key=errors.__getitem__), model.free.shape
    if errors[ridge] < WORTH_KEEPING * residuals.square().sum():
        without = _judged(problem, windows)
        model.probes, model.responses = (
            probes.view(count, *shape),
            solve(order, ridge).view(-1, *shape),
        )
        if not _judged(problem, windows) < WORTH_KEEPING * without:
            model.probes = model.responses = model.probes[:0]


def _try_linear(model: FieldStep, problem: WindowLoss, terms: TermFit) -> None:
    """The patterns can make a linear system exact, unless there are stray nonlinear terms."""
    before, facts = _judged(problem, terms.windows), dict(model.facts)
    kept = {name: value.clone() for name, value in model.state_dict().items()}
    model.probes = model.responses = model.probes[:0]
    terms.keep_linear()
    _fit_patterns(model, problem, terms.windows)
    if not _judged(problem, terms.windows) < 0.3 * before:
        model.facts.update(facts)
        model.load_state_dict(kept)


def _judged(problem: WindowLoss, windows: int) -> float:
    return float(problem.held_out(JUDGED_HORIZON, windows // 2).nan_to_num(math.inf, math.inf))


def _fit_network(
    models: Sequence[FieldStep],
    problem: WindowLoss,
    fitting: FitOptions,
    network: torch.nn.Module | None,
    terms: TermFit,
) -> None:
    first = models[0]
    with torch.no_grad():
        without = _judged(problem, terms.windows)
        if network is None:
            residuals = torch.cat([part.unexplained().flatten(0, -2) for part in terms.steps])
            first.gain.copy_(residuals.square().mean(0).sqrt())
    if network is None:
        first.add_network()
    for model in models:
        model.network, model.gain = network or first.network, first.gain
    _train(problem, models, fitting, fitting.quick or first.facts["complete"])
    with torch.no_grad():
        left = _judged(problem, terms.windows) / max(without, 1e-300)
    if left < WORTH_KEEPING:
        return
    if first.wanted is True and first.has_terms and network is None and not fitting.quick:
        # It has mostly learned its own sites, and would mislead on others: it is shrunk to the
        # share of the held-out error that it removes.
        first.gain.mul_(max(0.01, 1 - left))
    elif first.wanted == "auto":
        for model in models:
            model.network = None


def _train(
    problem: WindowLoss, models: Sequence[FieldStep], fitting: FitOptions, is_brief: bool
) -> None:
    """Train the network alone, on batches of about equal cost."""
    first, space = models[0], models[0].space
    if isinstance(space, GraphSpace):
        size = int(np.clip(2048 // max(space.layout.count, 1), 2, 128))
    else:
        size = int(np.clip(4096 // math.prod(first.system.sites), 4, 32))
    few = max(2, size // 2)
    stages = ((1, 1.0, size),) if is_brief else ((1, 0.85, size), (4, 0.12, few), (12, 0.03, few))
    plan = Plan(stages, updates=150 if is_brief else 1500, rate=8e-3)
    fixed = [first.weights, *(model.loads for model in models)]
    for parameter in fixed:
        parameter.requires_grad_(False)
    try:
        descend(problem, fitting.applied_to(plan))
    finally:
        for parameter in fixed:
            parameter.requires_grad_(True)
