"""The loop: collect, refit the model, reward and termination, then train the policy."""

import copy
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from physzoo.constraints.projected import Projected
from physzoo.control.barriers import limits_of
from physzoo.control.safety import SafetyFilter
from physzoo.data.trajectories import Trajectories
from physzoo.envs.observations import Reader, bounded
from physzoo.envs.plant import Plant
from physzoo.errors import PhyszooError
from physzoo.fitting.learning import learn
from physzoo.io import storage
from physzoo.models.contenders import agent_contenders
from physzoo.models.ensemble import Ensemble
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Dynamics
from physzoo.models.table import build
from physzoo.rl.agent import Agent, restore_agent, under
from physzoo.rl.episodes import (
    Controller,
    Episode,
    NoisyPolicy,
    RandomPolicy,
    SafeExploration,
    evaluate,
    has_run_away,
    run_episode,
    straying,
)
from physzoo.rl.experience import Experience
from physzoo.rl.learner import ActorCriticLearner
from physzoo.rl.rounds import fit_heads, refine_trajectories, train_policy
from physzoo.rl.run_folder import RunFolder
from physzoo.rl.settings import Settings
from physzoo.rl.symmetry import refuse_false_symmetries
from physzoo.runtime import seeded
from physzoo.system.system import System

DECISION_SECONDS = 0.04
HOLD = 3  # decisions for which a random action lasts, on average
RANDOM_DECISIONS, RANDOM_EPISODES = 40, 8  # the longest random episode; the most that are played
FIRST_DECISIONS = 32  # taken unguarded, when safety is asked for
# A quick fit can stop in a poor minimum, which refits never leave. So the first is repeated from
# new weights until its error, in spreads, is small, or two fits agree on it.
STARTS, ACCURATE, AGREEMENT = 4, 2e-4, 0.15
RESTARTS = 0.4  # the share of a run in which an agent that runs away is begun afresh
LAST_ROUND, OFFLINE_ROUND = 1.5, 4  # times the usual number of updates


class Prior(NamedTuple):
    """What there is before the first episode."""

    logs: Trajectories | None
    agent: Agent | None


class Trainer:
    """Each episode and round has a seed of its own, so a resumed run equals an unbroken one."""

    agent: Agent
    learner: ActorCriticLearner

    def __init__(
        self,
        plant: Plant | None,
        settings: Settings,
        prior: Prior,
        folder: RunFolder | None,
        device: str,
        bar: tqdm,
    ) -> None:
        self.plant, self.settings, self.prior = plant, settings, prior
        self.folder, self.device, self.bar = folder, device, bar
        self.episodes: list[Episode] = [] if folder is None else folder.episodes()
        self.history: list[dict[str, float]] = []
        if folder is not None and (folder.path / storage.WEIGHTS).exists():
            self._resume(folder)

    @property
    def steps(self) -> int:
        return sum(len(episode.rewards) for episode in self.episodes)

    @property
    def learned_steps(self) -> int:
        return int(self.history[-1]["steps"]) if self.history else 0

    def run(self) -> Agent:
        self.bar.update(self.learned_steps / (self.settings.steps or 1))
        if not self.history and self.prior.logs is not None and self.settings.reward is not None:
            self._learn()
        while self.learned_steps < self.settings.steps:
            self._collect()
            self._learn()
        self.agent.reset()
        return self.agent

    def _collect(self) -> None:
        """Whole episodes, until there is enough that is new to learn from."""
        assert self.plant is not None
        budget = self.settings.steps
        longest = self.settings.episode_steps or max(200, budget // 5)
        enough = self.learned_steps + min(max(200, budget // 25), budget // 2 or 1)
        if not self.history and self.prior.agent is None:
            # Long random episodes drift far from where a policy will be.
            longest = min(longest, RANDOM_DECISIONS * self._repeat())
            enough = min(max(enough, budget // 10), RANDOM_EPISODES * longest)
        while self.steps < budget and (self.steps < enough or budget - self.steps < budget // 20):
            seed = self._seed(0, len(self.episodes))
            limit = min(longest, budget - self.steps)
            if self.settings.safety and not self.history:  # short at first, to guard it soon
                limit = min(limit, max(self.steps, FIRST_DECISIONS * self._repeat()))
            with seeded(seed):
                explorer = self._explorer(self.plant, seed)
                cut = [straying(self.episodes, self.agent)] if self.learned_steps else []
                episode = run_episode(self.plant, explorer, seed, limit, *cut)
            if self.folder is not None:
                self.folder.add_episode(len(self.episodes), episode)
            self.episodes.append(episode)

    def _explorer(self, plant: Plant, seed: int) -> Controller:
        random = np.random.default_rng(seed)
        if (agent := self.agent if self.history else self.prior.agent) is not None:
            return NoisyPolicy(
                agent, self.settings.noise_at(self.learned_steps / self.settings.steps), random
            )
        if not self.settings.safety:
            return RandomPolicy(plant.bounds, HOLD * self._repeat(), random)
        guard = None
        if self.episodes or self.prior.logs is not None:
            model, reader, dt = self._first_model(seed)
            guard = SafetyFilter(model, dt * self._repeat()), reader
        return SafeExploration(RandomPolicy(plant.bounds, HOLD, random), self._repeat(), guard)

    def _learn(self) -> None:
        started, seed = time.process_time(), self._seed(1, len(self.history))
        budget, bar = self.settings.steps, self.bar
        progress, before = self.steps / budget if budget else 1.0, bar.n
        effort = OFFLINE_ROUND if not self.steps else LAST_ROUND if progress >= 1 else 1
        with seeded(seed):
            if is_new := not self.history or self._is_lost(progress):
                self._begin(seed)
            experience = self._experience(self.agent.reader, self.agent.dt)
            if len(self.history).bit_count() <= 1 or progress >= 1:  # as the data double
                refuse_false_symmetries(self.agent.actor_critic, experience)
            if not is_new:
                learn(self.agent.model, experience.data, FitOptions(seed, warm=True, quick=True))
            starts = fit_heads(self.agent, experience, progress)
            train_policy(
                self.agent,
                self.learner,
                starts,
                progress,
                effort,
                lambda done: bar.update(before + done * (min(progress, 1) - before) - bar.n),
            )
            refine_trajectories(self.agent, starts, seed)
            self._record(time.process_time() - started)

    def _is_lost(self, progress: float) -> bool:
        """An agent runs away where the first episodes were too gentle to give the scales.

        Networks that see such large numbers saturate, and new ones learn sooner than they recover.
        """
        is_own = self.prior.agent is None
        return is_own and progress < RESTARTS and has_run_away(self.episodes, self.agent)

    def _experience(self, reader: Reader, dt: float) -> Experience:
        logs = self.prior.logs
        if logs is not None:
            logs = logs.led(self._given_facts().get("lead", 0)).split_at_gaps()
        return Experience(self.episodes, logs, reader, dt, self.settings)

    def _given_facts(self) -> dict[str, Any]:
        """Of the model to start from, if there is one."""
        model = self.settings.model if self.prior.agent is None else self.prior.agent.model
        return model.facts if isinstance(model, Dynamics) else {}

    def _begin(self, seed: int) -> None:
        model, reader, dt = self._first_model(seed)
        settings = replace(self.settings, dt=dt, action_repeat=self._repeat(dt))
        self.agent = Agent(model, reader, settings, self.plant.name if self.plant else None)
        self.agent.history = self.history
        if self.prior.agent is not None:
            self.agent.actor_critic.load_state_dict(self.prior.agent.actor_critic.state_dict())
        self.learner = ActorCriticLearner(self.agent.actor_critic)

    def _first_model(self, seed: int) -> tuple[Dynamics, Reader, float]:
        """The first data show what the system is, and how large its quantities are."""
        logs = self.prior.logs
        # An environment that has no clock is taken to run on that of the logs or of the model.
        dt = self._given_facts().get("step", 1.0) if logs is None else np.median(logs.intervals)
        if self.plant is None:
            assert logs is not None
            reader = Reader(_bounded_as_logged(logs, self.settings))
        else:
            runs = [episode.observations for episode in self.episodes]
            reader, dt = self.plant.describe(runs or [self.plant.reset(seed)[None]], dt)
        dt = self.settings.dt or float(dt)
        data = self._experience(reader, dt).data
        fits: list[tuple[float, Dynamics]] = []
        for _ in range(STARTS):
            model = self._new_model(reader.system).to(self.device)
            effort = FitOptions(seed, warm="step" in model.facts, quick=logs is None)
            learn(model, data, effort)
            error = float((model.tensor(model.facts.get("error", 0)) / model.scales.spread).max())
            is_confirmed = any(abs(error - other) < AGREEMENT * error for other, _ in fits)
            fits.append((error, model))
            if effort.warm or not effort.quick or error < ACCURATE or is_confirmed:
                break
        return min(fits, key=lambda fit: fit[0])[1], reader, dt

    def _new_model(self, system: System) -> Dynamics:
        settings, refusals = self.settings, []
        if self.prior.agent is not None:
            return copy.deepcopy(self.prior.agent.model)
        if isinstance(settings.model, Dynamics):
            return _limited(copy.deepcopy(settings.model))
        is_auto = settings.model == "auto"
        for name, usual in agent_contenders(system) if is_auto else [(settings.model, {})]:
            try:
                members = [
                    build(name, system, **usual | settings.options)
                    for _ in range(settings.ensemble)
                ]
            except PhyszooError as refusal:
                refusals.append(refusal)
            else:
                return _limited(Ensemble(members) if len(members) > 1 else members[0])
        raise refusals[0]

    def _record(self, seconds: float) -> None:
        agent, settings = self.agent, self.settings
        row: dict[str, float] = {"steps": self.steps, "episodes": len(self.episodes)}
        if new := self.episodes[int(self.history[-1]["episodes"]) if self.history else 0 :]:
            row["mean_reward"] = float(np.concatenate([episode.rewards for episode in new]).mean())
        row |= {"learning_seconds": round(seconds, 2), "time": round(time.time(), 1)}
        self.history.append(row)
        count = min(settings.eval_episodes, 1 if self.steps < settings.steps else np.inf)
        if count and self.plant is not None:
            scores = [episode.rewards.sum() for episode in evaluate(self.plant, agent, int(count))]
            row["return"] = float(np.mean(scores))
            self.bar.set_postfix_str(f"{self.steps} steps, return {row['return']:.1f}")
        if self.folder is not None:
            tensors = agent.tensors() | self.learner.state_dict(prefix="agent/training/")
            storage.save(self.folder.path, agent.config(), tensors, overwrite=True)
            self.folder.write_metrics(self.history)

    def _resume(self, folder: RunFolder) -> None:
        config, tensors = storage.read(folder.path)
        functions = self.settings.options | vars(self.settings)
        functions = {name: value for name, value in functions.items() if callable(value)}
        self.agent = restore_agent(config, tensors, str(folder.path), self.device, functions)
        steps, episodes = self.settings.steps, self.settings.eval_episodes
        self.agent.settings = replace(self.agent.settings, steps=steps, eval_episodes=episodes)
        self.history = self.agent.history
        self.learner = ActorCriticLearner(self.agent.actor_critic)
        if optimizers := under("agent/training/", tensors):
            self.learner.load_state_dict(optimizers)
        folder.write_metrics(self.history)

    def _repeat(self, dt: float | None = None) -> int:
        dt = dt or self.settings.dt or (self.plant.dt if self.plant else None)
        usual = int(np.clip(round(DECISION_SECONDS / dt), 1, 20)) if dt else 1
        return self.settings.action_repeat or usual

    def _seed(self, kind: int, index: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, kind, index]).generate_state(1)[0])


def _limited(model: Dynamics) -> Dynamics:
    """Projection goes outermost, and keeps whatever limits an inner one has set."""
    bounds, names = limits_of(model), model.system.names
    if isinstance(model, Projected) or model.has_stops or not np.isfinite(bounds).any():
        return model
    ends = bounds.T.tolist()
    changed = np.flatnonzero((bounds != model.system.bounds).any(0))
    return Projected(model, limits={names[i]: tuple(ends[i]) for i in changed})


def _bounded_as_logged(logs: Trajectories, settings: Settings) -> System:
    """An input keeps to the range of the logs under pessimism, and wherever it has no limit."""
    declared, u = logs.system.input_bounds, np.concatenate([u[:-1] for u in logs.u])
    flips = [
        settings.mirror == "all" or name in settings.mirror for name in logs.system.input_names
    ]
    u = np.concatenate([u, np.where(flips, -u, u)])
    logged = np.clip([u.min(0), u.max(0)], *declared)
    is_narrowed = bool(settings.pessimism) & (logged[0] < logged[1])
    bounds = np.where(np.isfinite(declared) & ~is_narrowed, declared, logged)
    if not (bounds.size and (bounds[0] < bounds[1]).all()):
        raise PhyszooError("To learn a controller, the logs need inputs, and each must vary.")
    return bounded(logs.system, bounds)
