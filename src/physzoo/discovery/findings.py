"""What a finished search says about its answer: alternatives, the Pareto front and a verdict."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from physzoo.discovery.candidates import EVERY, Candidate, with_numbers
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.discovery.plausibility import are_one
from physzoo.discovery.refine import model_of
from physzoo.discovery.screen import Screen
from physzoo.discovery.search import WIDE, Search
from physzoo.dynamics.stepper import Stepper
from physzoo.estimation.whitening import Breakdown
from physzoo.numerics.matrices import array
from physzoo.sparse.terms import Term

DIGITS = 4  # significant ones, in the text of an equation
SAME_FIT = 6.0  # a rise in deviance that the data do not rule out: 95% with two degrees of freedom
IN_THE_RUNNING = 8.0  # of score behind the best
SURE = 0.9  # a term with a lower inclusion is called uncertain
PATCHWORK = 3  # kinds of shape in one equation
# An answer is in doubt if a term of at most this prior cost could be this share of a derivative.
COMMON, ROOM = 4.5, 0.2
HORIZON = 2.0  # radians of typical motion in each free run that scores the equations
# Shares of the motion that free runs miss.
EXACT, UNEXPLAINED = 1e-4, 0.25


def findings(search: Search, still: list[str]) -> dict[str, Any]:
    """JSON values. `terms` has one entry for each constant of the best candidate, in order."""
    likelihood, best, candidate = search.likelihood, search.best, search.best.candidate
    form, names = likelihood.form, likelihood.form.system.names
    alternatives = _distinct(search)
    weights = np.exp((alternatives[0][0] - np.array([score for score, _ in alternatives])) / 2)
    weights /= weights.sum()
    lookalikes, hidden = _lookalikes(search, best)

    terms: list[dict[str, Any]] = []
    for place, (term, text) in enumerate(zip(candidate.terms, candidate.texts())):
        values = np.array([_value(fit.candidate, term) for _, fit in alternatives])
        present = weights[~np.isnan(values)]
        scatter = (
            present @ (values[~np.isnan(values)] - candidate.values[place]) ** 2 / present.sum()
        )
        entry = {
            "equation": form.label(term.channel),
            "term": text,
            "inclusion": min(present.sum(), 1),
        }
        terms.append(entry | {"scatter": scatter, "lookalikes": lookalikes.get(term, [])})
    for shape in candidate.shapes:
        user = terms[[term.shape for term in candidate.terms].index(shape)]
        terms += [user | {"inner": True, "scatter": 0.0, "lookalikes": []} for _ in shape.inner]

    close = [
        (weight, fit)
        for weight, (score, fit) in zip(weights, alternatives)
        if score < alternatives[0][0] + IN_THE_RUNNING
        and fit.deviance < best.deviance + SAME_FIT * search.redundancy
        and not fit.candidate.key >= candidate.key
    ][:3]
    _, missed = free_runs(likelihood, candidate, best.path, search.phase)
    noise = np.sqrt((best.noise.level * likelihood.track.variance).mean(0))
    notes = [f"{name} never changed, so its terms cannot be found." for name in still]
    idle = [
        i for i in form.channels if names[i] not in still and best.path[:, i].std() < 0.5 * noise[i]
    ]
    notes += [f"{names[i]} did not move beyond its noise." for i in idle]
    unexplained = [names[i] for i in form.channels if missed[i] > UNEXPLAINED and i not in idle]
    if unexplained or all(i in idle or names[i] in still for i in form.channels):
        verdict = "unexplained"
        notes += [
            f"Short free runs miss {missed[names.index(n)]:.0%} of the motion of {n}."
            for n in unexplained
        ]
    elif best.noise.process.any() and missed.max() > EXACT:
        verdict = "approximate"
    elif close or hidden or any(term["lookalikes"] or term["inclusion"] < SURE for term in terms):
        verdict = "ambiguous"
        notes += [f"The data leave room for more terms: {', '.join(hidden)}."] * bool(hidden)
    else:
        verdict = "found"
    kinds = Counter(
        channel
        for channel, _ in {(t.channel, t.shape.kind) for t in candidate.terms if t.shape.kind}
    )
    if verdict != "found" and max(kinds.values(), default=0) >= PATCHWORK:
        verdict = "unexplained"
        notes.append("Only a patchwork of unrelated terms fits. The true one may need adding.")
    return {
        "verdict": verdict,
        "notes": notes,
        "terms": terms,
        "rivals": [
            {"probability": w, "equations": _shown(search, fit.candidate)} for w, fit in close
        ],
        "front": _pareto_front(search, best),
        "noise": {n: level for n, level, count in zip(names, noise, likelihood.counts) if count},
        "missed": float(missed.max()),
        "probability": float(weights[0]),
    }


def free_runs(
    likelihood: Likelihood, candidate: Candidate, path: np.ndarray, phase: float
) -> tuple[float, np.ndarray]:
    """Errors of short runs from points on `path`: against the measurements, over their spread; and
    for each channel against the path, over how far that moved."""
    track, model = likelihood.track, model_of(likelihood.form, candidate, candidate.constants)
    model.facts.update(integrator=track.integrator, step=likelihood.step)
    length = int(np.clip(HORIZON / max(phase, 1e-9), 3, min(40, max(len(track.dt) // 4, 3))))
    firsts = np.arange(0, len(track.dt), max(length // 2, len(track.dt) // 100))[:, None]
    steps = np.minimum(firsts + np.arange(length), len(track.dt) - 1)
    rows, start = track.left[steps] + 1, path[track.left[firsts]]
    goes_on = (rows == rows[:, :1] + np.arange(length))[..., None]
    given = start[:, 0], track.u[steps], track.dt[steps] * goes_on[..., 0]
    x = array(Stepper(model).rollout(*map(model.tensor, given)))
    spread, seen = path.std(0) + likelihood.rate * likelihood.step, likelihood.seen[rows]
    gaps = np.fmin(np.abs(x - path[rows]), 3 * spread)
    errors = np.fmin(np.abs(x - track.measured[rows]), 3 * spread) * seen
    totals = np.sum(
        goes_on * np.array([errors**2, seen, gaps**2, (path[rows] - start) ** 2]), (1, 2)
    )
    error = math.sqrt(np.sum(totals[0] / spread**2) / totals[1].sum())
    return error, np.sqrt(totals[2] / (totals[3] + (1e-6 * spread) ** 2))


def _pareto_front(search: Search, best: Fit) -> list[dict[str, Any]]:
    """The best answer, what is left as its weakest terms go one by one, and larger ones."""
    likelihood, fits, kept = search.likelihood, [best], {term.key for term in search.kept}
    by_size = {
        fit.candidate.size: fit for fit in sorted(search.fits.values(), key=lambda f: -f.deviance)
    }
    most = 2 if len(search.channels) > WIDE else math.inf
    loose = replace(best, noise=likelihood.loose_noise())
    try:
        while (candidate := fits[-1].candidate).key - kept and len(fits) <= most:
            variances = np.diag(likelihood.covariance(fits[-1]))[: len(candidate.terms)]
            strengths = np.where(
                [t.key in kept for t in candidate.terms], np.inf, candidate.values**2 / variances
            )
            smaller = candidate.only(np.delete(np.arange(len(strengths)), strengths.argmin()))
            fits.append(likelihood.fit(smaller, loose, -math.inf))
    except Breakdown:
        pass
    fits += [fit for size, fit in by_size.items() if 0 < abs(size - best.candidate.size) <= 3]
    points = [
        {
            "size": fit.candidate.size,
            "error": free_runs(likelihood, fit.candidate, best.path, search.phase)[0],
            "chosen": fit is best,
            "equations": _shown(search, fit.candidate),
        }
        for fit in fits
    ]
    front: list[dict[str, Any]] = []
    for point in sorted(points, key=lambda point: (point["size"], point["error"])):
        if point["chosen"] or not front or point["error"] < front[-1]["error"]:
            front.append(point)
    return front


def _lookalikes(search: Search, best: Fit) -> tuple[dict[Term, list[str]], list[str]]:
    """Terms that could replace each present one, and common ones that could hide beside them."""
    result, hidden, label = {}, [], search.likelihood.form.label
    for channel in search.channels:
        screen = Screen(search.likelihood, best, channel, search.kept, search.phase, sharpen=1)
        library = search.offer(channel, len(search.channels) <= WIDE)
        for term, others in screen.lookalikes(library, SAME_FIT * search.redundancy).items():
            limit = term.cost + term.shape.cost + 0.75 * IN_THE_RUNNING
            usual = [t for t in others if t.cost + t.shape.cost <= limit]
            result[term] = [
                t.text(())
                + f" in {label(t.channel)}" * (channel == EVERY and t.channel != term.channel)
                for t in usual[:3]
            ]
        common = [term for term in search.offer(channel, False) if term.cost <= COMMON]
        room = screen.room(common, search.redundancy) if screen.own.terms else {}
        hidden += [f"{t.base} in {label(t.channel)}" for t in room if room[t] > ROOM][:3]
    return result, hidden


def _distinct(search: Search) -> list[tuple[float, Fit]]:
    """The likely fits, without other spellings of one, such as 1 - K/(K + x) for x/(K + x)."""
    form, track, ranked = search.likelihood.form, search.likelihood.track, search.ranked()
    kept = ranked[:1]
    for score, fit in ranked[1:]:
        if score < ranked[0][0] + 2 * IN_THE_RUNNING and not (
            fit.candidate.shapes and are_one(form, track, kept[0][1], fit)
        ):
            kept.append((score, fit))
    return kept


def _value(candidate: Candidate, term: Term) -> float:
    return next((value for own, value in zip(*candidate) if own.key == term.key), math.nan)


def _shown(search: Search, candidate: Candidate) -> dict[str, str]:
    shown = search.likelihood.form.shown(candidate)
    return {side: with_numbers(text, candidate.constants, DIGITS) for side, text in shown.items()}
