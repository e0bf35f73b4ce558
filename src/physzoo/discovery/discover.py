"""`discover`: from runs to short equations."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.discovery.candidates import EVERY, Candidate, Explicit, Map
from physzoo.discovery.findings import findings
from physzoo.discovery.library import Library
from physzoo.discovery.likelihood import Fit, Likelihood
from physzoo.discovery.outputs import with_outputs
from physzoo.discovery.readings import Reading, readings
from physzoo.discovery.refine import finished
from physzoo.discovery.result import VERDICTS, Discovery
from physzoo.discovery.search import WIDE, Search
from physzoo.discovery.term_constraints import TermConstraints, Terms
from physzoo.discovery.track import Track, as_map, frequency, prepared
from physzoo.errors import PhyszooError, unknown
from physzoo.estimation.prediction import ranges
from physzoo.estimation.whitening import Breakdown
from physzoo.fitting.diagnostics import Note, check_data, cleaned, warned
from physzoo.fitting.validation import UNEXPLAINED, validate
from physzoo.models.delayed import Delayed
from physzoo.models.flow import is_staggered
from physzoo.runtime import one_thread, ordinary_tensors
from physzoo.system.channels import Velocity

FORMS = ("auto", "explicit", "lagrangian")
MOST_CHANNELS, FEWEST_ROWS = 40, 20
CLEARLY = 10.0  # of score, by which another reading of the rows must win
HOPELESS = 0.5  # of the motion, which short free runs miss
SEARCH_VALUES, FINAL_VALUES = 2400, 30_000  # rows times channels


def discover(
    data: Trajectories,
    *,
    known: Any = None,
    add: Terms = None,
    keep: Terms = None,
    forbid: Terms = None,
    outputs: Mapping[str, Any] | None = None,
    discrete: bool | None = None,
    form: str = "auto",
    max_terms: int = 8,
    tolerance: float | None = None,
    seed: int = 0,
) -> Discovery:
    """Short equations for `data`, as a model that also says how sure they are.

    `known` maps channels to parts of their derivatives that hold as written. Terms in `add` join
    the library, those in `keep` are always in, and those in `forbid` never; each is a list for
    every equation, or a dict of lists by channel. A function's name forbids every use of it.
    `form` is "explicit", "lagrangian", or "auto" for the one that explains the data better.
    `tolerance` is the share of a derivative that no term is brought in to explain: 1e-6, or 0.005
    for a video. `outputs` gives sensors' equations. With `discrete`,
    the equations give each channel's next value.
    """
    if tolerance is None:
        tolerance = data.distortion if isinstance(data, Trajectories) else 0.0
    wanted = {"known": known, "add": add, "keep": keep, "forbid": forbid}
    limits = {"form": form, "max_terms": max_terms, "tolerance": tolerance, "seed": seed}
    again: Any = partial(discover, discrete=discrete, **wanted, **limits)  # type: ignore[arg-type]
    if isinstance(data, Trajectories) and (data.system.derived or outputs):
        return cast(Discovery, with_outputs(again, data, outputs, max_terms))
    check(data, max_terms, tolerance)
    if form not in FORMS:
        raise unknown("form", form, FORMS)
    if any(data.system.delays):
        return cast(Discovery, Delayed.around(again(data.acting()), data))
    data, notes = cleaned(data)
    data = data.away_from_limits()
    notes += [note for note in check_data(data) if note.kind != "unexcited"]
    if data.system.domain is not None:
        from physzoo.discovery.fields import discover_field

        if form == "lagrangian":
            raise PhyszooError("A Lagrangian is for jointed mechanisms, not for fields.")
        if discrete:
            raise PhyszooError("A field's equations are differential ones. Leave out discrete.")
        with quietly():
            found_field = discover_field(data, wanted, max_terms, tolerance, seed)
            return validated(found_field, data, notes, tolerance)

    with quietly():
        is_given = bool(known or keep or form == "lagrangian")
        attempts = [
            _Attempt(reading, wanted, form, max_terms, tolerance, seed)
            for reading in readings(data, False if discrete is None and is_given else discrete)
        ]
        best = reduce(lambda a, b: b if b.search.beats(a.search, CLEARLY) else a, attempts)
        return best.reading.wrapped(validated(best.finished(), best.reading.data, notes, tolerance))


class _Attempt:
    """A search under one reading of the rows."""

    def __init__(
        self,
        reading: Reading,
        wanted: dict[str, Any],
        form: str,
        most: int,
        tolerance: float,
        seed: int,
    ) -> None:
        self.reading, self.tolerance, self.seed = reading, tolerance, seed
        data, system, kind = reading.runs, reading.data.system, Map if reading.is_map else Explicit
        self.constraints = TermConstraints(system, kind(system, {}).channels, **wanted)
        self.form, self.rate = kind(system, self.constraints.known), frequency(data)
        self.method = (
            "euler" if reading.is_map else "semi-implicit" if is_staggered(data) else "rk4"
        )

        def first() -> tuple[Search, Library]:
            likelihood = self._measure(SEARCH_VALUES, self.method)
            phase, own = self.rate * likelihood.step, "explicit" if reading.is_map else form
            return searched(likelihood, self.constraints, phase, most, own)

        self.search, self.library = first()
        if self.method == "rk4" and _is_euler(self.search, self._measure(SEARCH_VALUES, "euler")):
            self.method = "euler"
            self.search, self.library = first()

    def finished(self) -> Discovery:
        search, still, method = self.search, self.library.still, self.method
        deepen(search)
        found, wider = findings(search, still), self._measure(FINAL_VALUES, method)
        if len(wider.track.dt) > len(search.likelihood.track.dt):
            search, found = _confirmed(search, found, wider, still)
        simulated, data = None, self.reading.data
        found["notes"] += self.reading.notes
        if method == "euler":
            found["notes"] += ["The rows are Euler steps of these equations."] * (
                not self.reading.is_map
            )
        elif found["verdict"] != "unexplained" and search.best.noise.process.any():
            rows = FINAL_VALUES // data.system.size
            simulated = prepared(data, self.rate, rows, method == "rk4", most_parts=1)
        return finished(search, found, data, simulated, self.rate)

    def _measure(self, values: int, method: str) -> Likelihood:
        data = self.reading.runs
        most, blur = max(values // data.system.size, 600), 1.0 if values == SEARCH_VALUES else 1e-4
        rows = prepared(data, self.rate, most, method == "rk4", blur)
        track = Track.of(rows, method)
        track = as_map(track, data.system) if self.reading.is_map else track
        return Likelihood(self.form, track, self.tolerance, self.seed)


def searched(
    likelihood: Likelihood, constraints: TermConstraints, phase: float, most: int, form: str
) -> tuple[Search, Library]:
    """The search of the standard library, in the form that did better."""
    kept = constraints.kept
    constraints.check_room(most)
    try:
        start = likelihood.start(Candidate(tuple(kept), np.zeros(len(kept))))
    except Breakdown:
        raise PhyszooError(
            "The equations cannot be evaluated along these runs. Check that each known and kept "
            "term is finite there, and that no value is extreme."
        ) from None
    library = Library(
        constraints.system, start.path[likelihood.track.left], likelihood.track.u, constraints
    )
    names = constraints.system.names
    moving = [i for i in likelihood.form.channels if names[i] not in library.still]
    explicit = Search(likelihood, library.terms, kept, [start], phase, most)
    mechanical = (
        None if form == "explicit" else _mechanical(likelihood, library, start, phase, most, form)
    )
    if mechanical is not None and form == "lagrangian":
        return mechanical, library
    if len(moving) > WIDE:
        explicit.sweep(moving)
    else:
        explicit.run(moving, grown=False)
    is_better = mechanical is not None and mechanical.beats(explicit)
    return mechanical if mechanical and is_better else explicit, library


def deepen(search: Search) -> None:
    """Go on with the grown library. A Lagrangian's has nothing more."""
    if len(search.channels) > WIDE:
        search.doubt()
        return
    if EVERY not in search.channels:
        search.run(search.channels, grown=True)
    if search.doubt():
        search.run(search.channels, grown=EVERY not in search.channels)


def _is_euler(search: Search, euler: Likelihood) -> bool:
    """Whether the rows are a simulator's Euler steps. Taken as a smooth flow, those call for many
    small terms, or leave an error."""
    best, rows = search.best, search.likelihood.counts.sum()
    if len(search.channels) > WIDE:
        return False
    if best.shares.max() < 0.01 or not (best.noise.process.any() or (best.sizes < 0.01).any()):
        return False
    other = search.moved(euler, 1)
    if other is None:
        return False
    other.look_again()
    closer = other.best.deviance / euler.counts.sum() < best.deviance / rows - 1
    return bool(closer and not other.best.noise.process.any())


def _confirmed(
    search: Search, found: dict[str, Any], wider: Likelihood, still: list[str]
) -> tuple[Search, dict[str, Any]]:
    """More rows may show a weak term, settle between alternatives, or refute the answer."""
    if found["verdict"] == "unexplained" or not search.channels:
        return search, found
    is_open = found["verdict"] == "ambiguous"
    other = search.moved(wider, 6 if is_open else 1)
    if other is None:
        found["notes"].append("The equations break down on rows that the search did not use.")
        return search, found | {"verdict": "approximate"}
    before, is_exact = search.best, not other.best.noise.process.any()
    was_exact = found["verdict"] != "approximate"
    if is_exact or was_exact:
        other.look_again()
        after = other.best
        is_same = after.candidate.key == before.candidate.key and not after.noise.process.any()
        if is_open or not (is_same and was_exact):
            found = findings(other, still)
    return other, found


def check(data: Trajectories, max_terms: int, tolerance: float) -> None:
    if not isinstance(data, Trajectories):
        raise PhyszooError(f"discover needs Trajectories, not {type(data).__name__}.")
    if (
        max_terms not in range(1, 31)
        or not isinstance(tolerance, float | int)
        or not 1e-9 <= tolerance < 1
    ):
        raise PhyszooError("max_terms must be 1 to 30, and tolerance 1e-9 to 1.")
    system = data.system
    if system.size - len(system.bodies) + len(system.inputs) > MOST_CHANNELS:
        raise PhyszooError(f"discover takes at most {MOST_CHANNELS} channels, inputs included.")
    for name in system.names + system.input_names:
        if re.search(r"§c?\d", name):
            raise PhyszooError(f"Rename {name!r}: in equations, § and a number is a constant.")
    velocities = system.pairs(Velocity)[1]
    counts = sum((~np.isnan(x)).reshape(len(x), -1, system.size).any(1).sum(0) for x in data.x)
    for column, count in enumerate(np.atleast_1d(counts)):
        if count < FEWEST_ROWS and (count or column not in velocities):
            raise PhyszooError(
                f"{system.names[column]!r} is measured in {count} rows, and discover needs "
                f"{FEWEST_ROWS}. Only a declared velocity may go unmeasured."
            )


def validated(
    model: Discovery, data: Trajectories, notes: list[Note], tolerance: float
) -> Discovery:
    """The search judged its own regression. This judges the model by its free runs."""
    found, check = model.facts["findings"], validate(model, data.split_at_gaps())
    if found["verdict"] != "unexplained" and check.missed > max(UNEXPLAINED, 3 * tolerance):
        found["verdict"] = "approximate" if check.missed < HOPELESS else "unexplained"
    elif found["verdict"] == "found" and check.diverges:
        found["verdict"] = "approximate"
    elif found["verdict"] == "found" and any(note.kind == "feedback" for note in notes):
        found["verdict"] = "ambiguous"
    if found["verdict"] != "found":
        notes = notes + check.notes
        model.facts["range"] = ranges(model, data)
    found["notes"] += [note.message for note in warned(notes)]
    return announced(model)


def announced(model: Discovery) -> Discovery:
    if model.verdict == "unexplained":
        message = VERDICTS[model.verdict]
        warned([Note("unexplained", message[0].upper() + message[1:])])
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """Most candidates are wrong and some overflow; all are too small to gain from threads."""
    with np.errstate(all="ignore"), one_thread(), ordinary_tensors():
        yield


def _mechanical(
    likelihood: Likelihood, library: Library, start: Fit, phase: float, most: int, form: str
) -> Search | None:
    from physzoo.discovery import lagrangian

    system = library.system
    if not lagrangian.is_mechanism(system) or library.constraints.known or library.constraints.kept:
        if form == "auto":
            return None
        raise PhyszooError(
            "A Lagrangian needs 2 or 3 joints with velocities, an angle among them, and no other "
            "state. It takes neither known nor keep."
        )
    mechanism = lagrangian.SparseLagrangian(system)
    likelihood, terms = likelihood.of(mechanism), lagrangian.mechanical_terms(mechanism, library)
    most *= len(mechanism.q)
    fits = lagrangian.first_fits(likelihood, terms, start, phase, most)
    if not fits:
        if form == "auto":
            return None
        raise PhyszooError(
            'No Lagrangian with positive masses fits these runs. Try form="explicit".'
        )
    search = Search(likelihood, lambda *_: terms, mechanism.inertias, fits, phase, most)
    search.run([EVERY], grown=False)
    return search
