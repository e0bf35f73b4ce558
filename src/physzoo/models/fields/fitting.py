"""Fits the three parts of a `FieldStep` in turn."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from physzoo.data.trajectories import Trajectories
from physzoo.models.fields.imputation import has_dead_sites, imputed
from physzoo.models.fields.network import FieldNetwork
from physzoo.models.fields.network_fit import WHITE, NetworkFit, wander_and_jitter
from physzoo.models.fields.regression import Steps
from physzoo.models.fields.step import FieldStep
from physzoo.models.fields.term_fit import TermFit
from physzoo.models.fit_options import FitOptions
from physzoo.models.windows_loss import WindowLoss

NEGLIGIBLE = 15  # times the error that counts as exact; no correction is tried below it
JUDGED_HORIZON = 16  # steps
NOISE_GROWTH = 1.25  # of the squared error from one step to many; noise alone does not grow
MAX_PATTERNS = 128
WORTH_KEEPING = 0.8  # of the held-out squared error


def fit_field(
    models: Sequence[FieldStep], data: Sequence[Trajectories], fitting: FitOptions
) -> None:
    """The models share their weights; each lies on the domain of its data."""
    problem = _fit_parts(models, data, fitting)
    if not (fitting.quick or fitting.final):
        with torch.no_grad():
            models[0].facts["rollout_error"] = (
                min(_judged(problem.eval(), 8 * len(models)), 1e6) ** 0.5
            )


def _fit_parts(
    models: Sequence[FieldStep], data: Sequence[Trajectories], fitting: FitOptions
) -> WindowLoss:
    first, network = models[0], models[0].network
    has_patterns = len(first.responses) > 0
    if not (fitting.final and network is not None):
        for model, runs in zip(models, data):
            model.weights, model.network = first.weights, None
            model.probes = model.responses = model.probes[:0]
            model.free = (~model.space.held(_still(model, runs))).to(model.free)
            model.lay_out()
    is_alone = first.wanted and not first.has_terms and (network is None or first.is_alone)
    if any(map(has_dead_sites, data)) and (is_alone or (network is None and first.has_terms)):
        data, fitting = imputed(models, data, fitting)
    problem = WindowLoss(models, data, fitting)
    if is_alone or (fitting.final and network is not None):  # there are no new terms to fit
        fit = NetworkFit(problem, fitting)
        for model in models:
            model.network = network
        if network is None:
            fit.start(first.usual_change / first.scales.spread)
        fit.run(network is None and not fitting.quick, fitting.quick)
        return problem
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
        _fit_network(problem, fitting, network, terms)
    first.facts["one_step_error"] = terms.shortfall()
    return problem


def _still(model: FieldStep, data: Trajectories) -> Tensor:
    """Where nothing but noise moves the field, (*sites, channels)."""
    runs = [model.scaled(model.tensor(x)) for x in data.filled().x]
    wander, jitter = wander_and_jitter(runs)
    is_noise = (wander < WHITE * jitter) & (wander < 0.1 * wander.flatten(0, -2).mean(0))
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
    problem: WindowLoss, fitting: FitOptions, network: FieldNetwork | None, terms: TermFit
) -> None:
    """Train a network on what the terms leave."""
    fit = NetworkFit(problem, fitting)
    first = fit.first
    with torch.no_grad():
        without = _judged(problem, terms.windows)
        if network is None:
            residuals = torch.cat([part.unexplained().flatten(0, -2) for part in terms.steps])
            fit.start(residuals.square().mean(0).sqrt())
    for model in fit.models:
        model.network, model.gain = network or first.network, first.gain
    fit.run(network is None, fitting.quick or first.facts["complete"])
    with torch.no_grad():
        left = _judged(problem.eval(), terms.windows) / max(without, 1e-300)
    if left < WORTH_KEEPING:
        return
    if first.wanted is True and first.has_terms and network is None and not fitting.quick:
        # It has mostly learned its own sites, and would mislead on others: it is shrunk to the
        # share of the held-out error that it removes.
        first.gain.mul_(max(0.01, 1 - left))
    elif first.wanted == "auto":
        for model in fit.models:
            model.network = None
