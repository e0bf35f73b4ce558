"""The loop: collect, refit the model, reward and termination, then practise in imagination."""

import copy
import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from physzoo.constraints.projected import Projected
from physzoo.constraints.safety import SafetyFilter
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics import storage
from physzoo.dynamics.effort import Effort
from physzoo.dynamics.interface import Dynamics
from physzoo.dynamics.prediction import follow, stepper_for
from physzoo.envs.observations import Reader
from physzoo.envs.plant import Plant
from physzoo.errors import PhyszooError
from physzoo.fitting.fit import learn
from physzoo.models.table import build
from physzoo.rl.agent import Agent, restore_agent, under
from physzoo.rl.behaviour import Behaviour
from physzoo.rl.episodes import (
    Cautious,
    Controller,
    Episode,
    Shaken,
    Wander,
    as_trajectories,
    evaluate,
    run_episode,
)
from physzoo.rl.imagination import Imagination
from physzoo.rl.run_folder import RunFolder
from physzoo.rl.settings import Settings
from physzoo.runtime import seeded
from physzoo.system.system import System

DECISION_SECONDS = 0.04
HOLD = 3  # decisions for which a random action lasts, on average
FIRST_DECISIONS = 32  # taken unguarded, when safety is asked for
DEFAULT_FAMILIES = ("lnn", "node", "fno", "gnn")  # "auto" takes the first that serves the system
CARRIED_OVER = 0.75  # the share of imagined states that the next rollout goes on from


class Trainer:
    """Each episode and each round has a seed of its own, so a resumed run equals an unbroken one."""

    agent: Agent
    behaviour: Behaviour

    def __init__(
        self, plant: Plant, settings: Settings, folder: RunFolder | None, device: str, bar: tqdm
    ) -> None:
        self.plant, self.settings, self.folder = plant, settings, folder
        self.device, self.bar = device, bar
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
        self.bar.update(self.learned_steps)
        while self.learned_steps < self.settings.steps:
            self._collect()
            with seeded(self._seed(1, len(self.history))):
                self._learn()
        self.agent.reset()
        return self.agent

    def _collect(self) -> None:
        """Whole episodes, until there is enough that is new to learn from."""
        budget = self.settings.steps
        longest = self.settings.episode_steps or max(200, budget // 5)
        enough = self.learned_steps + min(max(200, budget // 50), longest, budget // 2 or 1)
        while self.steps < min(enough, budget):
            seed = self._seed(0, len(self.episodes))
            limit = min(longest, budget - self.steps)
            if self.settings.safety and not self.history:  # short at first, to guard it soon
                limit = min(limit, max(self.steps, FIRST_DECISIONS * self._repeat()))
            with seeded(seed):
                episode = run_episode(self.plant, self._explorer(seed), seed, limit)
            if self.folder is not None:
                self.folder.add_episode(len(self.episodes), episode)
            self.episodes.append(episode)

    def _explorer(self, seed: int) -> Controller:
        random = np.random.default_rng(seed)
        if self.history:
            return Shaken(self.agent, self.settings.x.get("en", self.settings.noise), random)
        if not self.settings.safety:
            return Wander(
                self.plant.bounds, self.settings.x.get("hold", HOLD) * self._repeat(), random
            )
        guard = None
        if self.episodes:
            model, reader, dt = self._first_model(seed)
            guard = SafetyFilter(model, dt * self._repeat()), reader
        return Cautious(Wander(self.plant.bounds, HOLD, random), self._repeat(), guard)

    def _learn(self) -> None:
        started, seed = time.process_time(), self._seed(1, len(self.history))
        if not self.history:
            self._begin(seed)
        agent = self.agent
        data = as_trajectories(self.episodes, agent.reader, agent.dt)
        if self.history:
            learn(agent.model, data, Effort(seed, warm=True, quick=True))
        states = self._fit_outcomes(data)
        self._practise(Imagination(agent.senses, agent.dt, agent.action_repeat, states), states)
        self._record(time.process_time() - started)

    def _begin(self, seed: int) -> None:
        model, reader, dt = self._first_model(seed)
        settings = replace(self.settings, dt=dt, action_repeat=self._repeat(dt))
        self.agent = Agent(model, reader, settings, self.plant.name)
        self.agent.history = self.history
        self.behaviour = Behaviour(self.agent.brain, settings)

    def _first_model(self, seed: int) -> tuple[Dynamics, Reader, float]:
        """The first episodes show what the system is, and how large its quantities are."""
        self.plant.reset(seed)
        reader, dt = self.plant.describe([episode.observations for episode in self.episodes])
        dt = self.settings.dt or dt
        model = self._new_model(reader.system).to(self.device)
        effort = Effort(seed, warm="step" in model.facts, quick=True)
        learn(model, as_trajectories(self.episodes, reader, dt), effort)
        return model, reader, dt

    def _new_model(self, system: System) -> Dynamics:
        choice, refusals = self.settings.model, []
        if isinstance(choice, Dynamics):
            return _limited(copy.deepcopy(choice))
        for name in DEFAULT_FAMILIES if choice == "auto" else [choice]:
            try:
                return _limited(build(name, system, **self.settings.options))
            except PhyszooError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _fit_outcomes(self, data: Trajectories) -> Tensor:
        """Fit reward and termination. Returns the flat states that imagination may start from."""
        agent, model = self.agent, self.agent.model
        after = model.tensor(np.concatenate([x[1:] for x in data.x]))
        actions = model.tensor(np.concatenate([episode.actions for episode in self.episodes]))
        rewards = model.tensor(np.concatenate([episode.rewards for episode in self.episodes]))
        terminal = torch.zeros_like(rewards, dtype=torch.bool)
        ends = np.cumsum([len(episode.rewards) for episode in self.episodes]) - 1
        terminal[ends[[episode.terminated for episode in self.episodes]]] = True
        features, actions = agent.senses.of_x(after).float(), agent.senses.action(actions).float()
        agent.brain.outcomes.fit(
            features, actions, rewards.float(), terminal, self.settings.x.get("ru", 300)
        )

        with torch.no_grad():
            if not agent.senses.rest.hidden.shape[1]:
                return model.initial(model.tensor(np.concatenate([x[:-1] for x in data.x]))).flat()
            stepper = stepper_for(model, data.rows)
            states = torch.cat([follow(stepper, run)[:-1] for run in data])
        return states[states.isfinite().all(1)]

    def _practise(self, dream: Imagination, states: Tensor) -> None:
        settings, pool, X = self.settings, states.float(), self.settings.x
        progress, is_last = self.steps / settings.steps, self.steps >= settings.steps
        updates = int(settings.updates * (X.get("last", 1.5) if is_last else 1))
        z, alive = pool[:1], pool.new_zeros(settings.batch)
        shown = np.linspace(self.learned_steps, self.steps, updates + 1).astype(int)
        for index in range(updates):
            kept = torch.rand(settings.batch).to(alive) < X.get("keep", CARRIED_OVER) * alive
            z = torch.where(kept[:, None], z, pool[torch.randint(len(pool), (settings.batch,))])
            ending = index / updates if is_last else 0.0
            rate = settings.rate * (1 - X.get("dec", 0.5) * progress) * (1 - 0.95 * ending)
            noise = settings.noise * (1 - 0.5 * progress) * (1 - 0.7 * ending)
            z, alive = self.behaviour.update(dream, z, rate, noise)
            self.bar.update(shown[index + 1] - shown[index])

    def _record(self, seconds: float) -> None:
        agent, settings = self.agent, self.settings
        new = self.episodes[int(self.history[-1]["episodes"]) if self.history else 0 :]
        row = {
            "steps": self.steps,
            "episodes": len(self.episodes),
            "mean_reward": float(np.concatenate([episode.rewards for episode in new]).mean()),
            "learning_seconds": round(seconds, 2),
            "time": round(time.time(), 1),
        }
        count = min(settings.eval_episodes, 1 if self.steps < settings.steps else np.inf)
        if count:
            scores = [episode.rewards.sum() for episode in evaluate(self.plant, agent, int(count))]
            row["return"] = float(np.mean(scores))
            self.bar.set_postfix_str(f"return {row['return']:.1f}")
        self.history.append(row)
        if self.folder is not None:
            tensors = agent.tensors() | self.behaviour.state_dict(prefix="agent/training/")
            storage.save(self.folder.path, agent.config(), tensors, overwrite=True)
            self.folder.write_metrics(self.history)

    def _resume(self, folder: RunFolder) -> None:
        config, tensors = storage.read(folder.path)
        functions = self.settings.options | vars(self.settings)
        functions = {name: value for name, value in functions.items() if callable(value)}
        self.agent = restore_agent(config, tensors, str(folder.path), self.device, functions)
        budget = {"steps": self.settings.steps, "eval_episodes": self.settings.eval_episodes}
        self.agent.settings = replace(self.agent.settings, **budget)
        self.history = self.agent.history
        self.behaviour = Behaviour(self.agent.brain, self.agent.settings)
        self.behaviour.load_state_dict(under("agent/training/", tensors))
        folder.write_metrics(self.history)

    def _repeat(self, dt: float | None = None) -> int:
        dt = dt or self.settings.dt or self.plant.dt
        usual = int(np.clip(round(DECISION_SECONDS / dt), 1, 20)) if dt else 1
        return self.settings.action_repeat or usual

    def _seed(self, kind: int, index: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, kind, index]).generate_state(1)[0])


def _limited(model: Dynamics) -> Dynamics:
    has_limits = np.isfinite(model.system.bounds).any()
    return Projected(model) if has_limits and not isinstance(model, Projected) else model
