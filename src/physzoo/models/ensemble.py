"""`Ensemble`: several models as one. Where they disagree, the data have not decided.

Each step is the members' mean step, unless `draw` has pinned a sample to one member. Compiled, all
members run in one kernel; in torch, like members run as one vectorised call. They are fitted on
several cores. A mean of steps keeps no member's guarantee; a pinned sample keeps its member's.
Chua et al., "Deep Reinforcement Learning in a Handful of Trials" (2018).
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics.process import Process
from physzoo.dynamics.state import State, per_sample
from physzoo.dynamics.threads import is_small
from physzoo.errors import PhyszooError
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics, InertiaSource, Learner
from physzoo.models.stacking import advance_each
from physzoo.models.table import build
from physzoo.parallel import side_by_side
from physzoo.runtime import seeded
from physzoo.system.channels import Momentum, Velocity
from physzoo.system.system import System

MAX_MEMBERS = 100
PIECE = 50  # steps that the bootstrap keeps together


class Ensemble(Dynamics):
    """Members may be of different families. `hidden` holds their weights, then their own.

    A hidden state belongs with the x that its member predicted. So if any member has one, `hidden`
    ends with each member's offset from x, and a free run is the mean of the members' free runs.

    With `bootstrap`, each is fitted to its own resample of the data, which sets apart members whose
    fit does not depend on a seed.
    """

    family = "ensemble"

    def __init__(self, models: Sequence[Dynamics], *, bootstrap: bool = False) -> None:
        is_list = isinstance(models, list | tuple) and 1 <= len(models) <= MAX_MEMBERS
        if not is_list or not all(isinstance(model, Dynamics) for model in models):
            raise PhyszooError(f"Ensemble takes a list of 1 to {MAX_MEMBERS} models.")
        first = models[0].scales.center
        for model in models:
            if model.system != models[0].system:
                raise PhyszooError("The members of an ensemble must be models of one system.")
            if (model.scales.center.dtype, model.scales.center.device) != (
                first.dtype,
                first.device,
            ):
                raise PhyszooError("The members differ in precision or device; use model.to(...).")
        Process.__init__(self, models[0].system, bootstrap=bootstrap)
        self.scales = copy.deepcopy(models[0].scales)
        # A model that is listed twice would be fitted twice and saved once.
        self.members: Any = nn.ModuleList(
            copy.deepcopy(model) if model in models[:i] else model for i, model in enumerate(models)
        )
        self._gather()

    @classmethod
    def of(
        cls, name: str, system: System, members: int = 5, *, seed: int = 0, **options: Any
    ) -> "Ensemble":
        """Unfitted members of one family, each from its own random weights."""
        with seeded(seed):
            return cls(
                [build(name, system, **options) for _ in range(min(members, MAX_MEMBERS + 1))]
            )

    @torch.no_grad()
    def parts_replaced(self) -> None:
        rest, count = self.scales.center.expand(1, *self.system.sites, -1), len(self.members)
        self.sizes = [count, *(member.initial(rest).hidden.shape[1] for member in self.members)]
        self.has_hidden = any(self.sizes[1:])
        self.sizes.append(count * rest.numel() * self.has_hidden)

    def initial(self, x: Tensor) -> State:
        return self.joined([member.initial(x) for member in self.members])

    @property
    def parts_apart(self) -> Sequence[Dynamics]:
        """Members that bring their own noise models."""
        is_own = all(m.facts.get("estimation", {}).get("fitted") for m in self.members)
        return self.members if is_own else ()

    def joined(self, states: Sequence[State]) -> State:
        x = states[0].x
        return self._joined(x.new_full((len(x), len(states)), 1 / len(states)), states)

    def observe(self, state: State, x: Tensor) -> State:
        weights, states = self._split(state)
        if not self.has_hidden:
            return State(self.members[0].observe(states[0], x).x, weights)
        return self._joined(weights, [m.observe(own, x) for m, own in zip(self.members, states)])

    def with_held_inputs(self, state: State, u: Tensor) -> State:
        weights, states = self._split(state)
        pairs = zip(self.members, states)
        return (
            self._joined(weights, [m.with_held_inputs(s, u) for m, s in pairs])
            if self.lag
            else state
        )

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        weights, states = self._split(state)
        # A trace has one sample, and must not depend on which member that sample has drawn.
        if len(weights) > 1 and not self.has_hidden and ((weights > 0).sum(1) == 1).all():
            x = state.x
            for member, own, chosen in zip(self.members, states, (weights > 0).T):
                if len(rows := chosen.nonzero()[:, 0]):
                    part = State(own.x[rows], own.hidden[rows])
                    x = x.index_copy(0, rows, member.advance(part, u[rows], dt[rows], generator).x)
            return State(x, weights)
        return self._joined(weights, advance_each(self.members, states, u, dt, generator))

    def pruned(self, chosen: Callable[[list[Dynamics]], Sequence[int]]) -> Dynamics:
        kept = Ensemble([self.members[place] for place in chosen(list(self.members))])
        kept.facts.update(self.facts)
        return kept.eval()

    def draw(self, state: State, generator: torch.Generator | None = None) -> State:
        """Pin each sample to a random member, for all the steps that follow."""
        count, hidden = len(self.members), state.hidden
        chosen = torch.randint(count, (len(hidden),), generator=generator, device=hidden.device)
        weights = nn.functional.one_hot(chosen, count).to(hidden)
        return State(state.x, torch.cat([weights, hidden[:, count:]], 1))

    def disagreement(self, state: State, u: Tensor, dt: float | Tensor) -> Tensor:
        """How far the members' next states lie from their mean, in spreads, (batch,)."""
        states = self._split(state)[1]
        ends = torch.stack([m.step(own, u, dt).x for m, own in zip(self.members, states)])
        offsets = self.geometry.difference(ends[0].expand_as(ends), ends) / self.scales.spread
        deviations = (offsets - offsets.mean(0)).transpose(0, 1).flatten(1)
        return torch.linalg.vector_norm(deviations, dim=1) / deviations.shape[1] ** 0.5

    def features(self, state: State) -> Tensor:
        """They never tell which member a sample has drawn."""
        pairs = list(zip(self.members, self._split(state)[1]))
        return torch.cat([m.features(s) for m, s in pairs[: None if self.has_hidden else 1]], 1)

    def inertia(self, x: Tensor) -> Tensor | None:
        """The mean over the members that know theirs, or else over all that have one."""
        members = [m for m in self.members if m.inertia_source != "motion"] or self.members
        masses = [mass for member in members if (mass := member.inertia(x)) is not None]
        if not masses:
            return None
        # Each has a factor of its own.
        speeds = self.scales.rate[self.system.pairs(Velocity, Momentum)[0]].square() + 1e-30
        sizes = [(mass.diagonal(dim1=1, dim2=2) @ speeds)[:, None, None] for mass in masses]
        return torch.stack([mass * sizes[0] / size for mass, size in zip(masses, sizes)]).mean(0)

    @property
    def inertia_source(self) -> InertiaSource:
        is_known = any(member.inertia_source != "motion" for member in self.members)
        return "given" if is_known else "motion"

    @property
    def memory(self) -> int:
        return max(member.memory for member in self.members)

    @property
    def cost(self) -> float:
        return sum(member.cost for member in self.members)

    @property
    def lag(self) -> int:
        return max(member.lag for member in self.members)

    @property
    def has_stops(self) -> bool:
        return all(member.has_stops for member in self.members)

    @property
    def is_smooth(self) -> bool:
        return self.members[0].is_smooth

    @property
    def has_impacts(self) -> bool:
        return self.members[0].has_impacts

    def ignore(self, names: Sequence[str]) -> None:
        for member in self.members:
            member.ignore(names)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {
            f"{name} {index}": term / len(self.members)
            for index, member in enumerate(self.members)
            for name, term in member.loss(batch).items()
        }

    def learner(self) -> Learner:
        return self._learn

    def config(self) -> dict[str, Any]:
        return super().config() | {"members": [member.config() for member in self.members]}

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        learn = fitting.learn
        assert learn is not None

        def fitted(index: int) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
            member, seed = self.members[index], fitting.seed * MAX_MEMBERS + index
            own = _resampled(data, seed) if self.options["bootstrap"] else data
            with seeded(seed):
                learn(member, own, replace(fitting, seed=seed, progress=False))
            weights = {name: value.numpy(force=True) for name, value in member.state_dict().items()}
            return weights, facts_within(member)

        # A large field keeps all the cores busy by itself, and a GPU cannot be forked.
        may_fork = self.scales.center.is_cpu and fitting.devices == 1
        may_fork &= self.system.domain is None or is_small(self)
        count = len(self.members)
        results = side_by_side(fitted, count, fitting.cores if may_fork else 1)
        with closing(results), fitting.bar(count) as bar:
            for (weights, facts), member in zip(results, self.members):
                member.load_state_dict({name: torch.tensor(v) for name, v in weights.items()})
                restore_facts(member, facts)
                bar.update()
        self._gather()

    def _gather(self) -> None:
        """Take scales from the first member, and steps that suit all of them."""
        self.scales.load_state_dict(self.members[0].scales.state_dict())
        self.parts_replaced()  # a delay line is as long as the data's step makes it

        def found(name: str) -> list[Any]:
            return [member.facts[name] for member in self.members if name in member.facts]

        if len(found("step")) < len(self.members):
            return
        self.facts.update(step=min(found("step")), longest_step=min(found("longest_step")))
        self.facts |= {"from_rest": True} if any(found("from_rest")) else {}
        if ranges := found("step_range"):
            self.facts["step_range"] = [max(r[0] for r in ranges), min(r[1] for r in ranges)]
            self.facts["longest_step"] = min(
                m.facts["longest_step"] for m in self.members if "step_range" in m.facts
            )
        if len(found("lead")) == len(self.members):
            self.facts["lead"] = found("lead")[0]
        if self.parts_apart:
            first = found("estimation")[0]
            self.facts["estimation"] = first | {"drift": first["drift"][: self.system.size]}
        if errors := found("error"):
            self.facts["error"] = np.mean(errors, 0).tolist()

    def _split(self, state: State) -> tuple[Tensor, list[State]]:
        weights, *parts, offsets = state.hidden.split(self.sizes, 1)
        if not self.has_hidden:
            return weights, [State(state.x, part) for part in parts]
        moves = self.scales.spread * offsets.unflatten(1, (len(parts), *state.x.shape[1:]))
        return weights, [State(state.x + move, own) for move, own in zip(moves.unbind(1), parts)]

    def _joined(self, weights: Tensor, states: Iterable[State]) -> State:
        """The weighted mean. A member of no weight has no effect, even if it has diverged."""
        xs, hiddens = zip(*states)
        kept = weights.clamp(min=0)
        shares = [per_sample(share, xs[0]) for share in (kept / kept.sum(1, keepdim=True)).T]
        base = xs[0]
        for share, x in zip(shares[1:], xs[1:]):
            base = torch.where(share > 0, x, base)
        change = -sum(
            share * self.geometry.difference(base, torch.where(share > 0, x, base))
            for share, x in zip(shares, xs)
        )
        mean = self.geometry.normalised(base + change)
        offsets = [
            (torch.where(share > 0, x - mean, 0) / self.scales.spread).flatten(1)
            for share, x in zip(shares, xs if self.has_hidden else ())
        ]
        return State(mean, torch.cat([weights, *hiddens, *offsets], 1))


def facts_within(model: Dynamics) -> list[dict[str, Any]]:
    """Return the facts of a model and of each inside it, to hand to another process."""
    return [dict(part.facts) for part in model.modules() if isinstance(part, Dynamics)]


def restore_facts(model: Dynamics, facts: list[dict[str, Any]]) -> None:
    parts = [part for part in model.modules() if isinstance(part, Dynamics)]
    for part, found in reversed(list(zip(parts, facts))):
        part.facts.clear()  # in place: a wrapper shares them with its model
        part.facts.update(found)
        part.parts_replaced()


def _resampled(data: Trajectories, seed: int) -> Trajectories:
    pieces = [run.rows(a, a + PIECE + 1) for run in data for a in range(0, len(run.t) - 1, PIECE)]
    chosen = np.random.default_rng(seed).integers(len(pieces), size=len(pieces))
    return Trajectories.from_runs(data.system, [pieces[index] for index in chosen])
