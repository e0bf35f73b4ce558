"""The loop: collect, refit the model, reward and termination, then train the policy."""

import time
import warnings
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from physzoo.control.safety import SafetyFilter
from physzoo.envs.observations import Reader
from physzoo.envs.plant import Plant
from physzoo.errors import FitWarning
from physzoo.io import storage
from physzoo.models.interface import Dynamics
from physzoo.perception.camera import Camera
from physzoo.rl.agent import Agent, restore_agent, under
from physzoo.rl.diagnosis import POOR_MODEL, scores, verdict
from physzoo.rl.episodes import (
    Controller,
    Episode,
    NoisyPolicy,
    RandomPolicy,
    SafeExploration,
    evaluate,
    run_episodes,
    truncation,
)
from physzoo.rl.experience import Experience
from physzoo.rl.handover import hand_over, has_outgrown
from physzoo.rl.knowledge import Knowledge, Prior
from physzoo.rl.off_policy import OffPolicyLearner
from physzoo.rl.revision import with_invariants, with_route
from physzoo.rl.rounds import (
    Learner,
    fit_heads,
    learner_for,
    refine_trajectories,
    starts_in,
    train_policy,
    trust_in,
)
from physzoo.rl.run_folder import RunFolder
from physzoo.rl.settings import NARROW, WIDE, Settings
from physzoo.rl.structure import find_stops
from physzoo.rl.symmetry import refuse_false_symmetries
from physzoo.rl.validation import PolicyValidation, mean_reward
from physzoo.rl.vision import Vision
from physzoo.runtime import seeded

HOLD = 3  # decisions for which a random action lasts, on average
RANDOM_DECISIONS, RANDOM_EPISODES = 40, 8  # the longest random episode; the most that are played
ROUGH_DECISIONS = 125  # the longest episode with impacts, where a fall can last for good
FIRST_DECISIONS = 32  # taken unguarded, when safety is asked for
BOLDER = 2.5  # times the noise, with impacts: gentler actions teach the model too little
LOADS = 0.5  # of an input's reach; with more, little is left to act with on one side
PRACTICES, FEWEST_PRACTISED = 125, 100  # the most in a run, between rounds; steps in one
SETTLED = 0.6  # the share of a run after which the model's family and the features stay as they are
CHOICES = ("gradient", "width", "invariant", "route", "base")  # that an agent may make itself
LAST_ROUND, OFFLINE_ROUND = 1.5, 4  # times the usual number of updates


class Trainer:
    """Each episode and round has a seed of its own, so a resumed run equals an unbroken one."""

    agent: Agent
    learner: Learner
    validation: PolicyValidation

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
        self.vision = None
        if plant is not None and plant.spaces.pictures:
            self.vision = Vision(plant, prior.agent.camera if prior.agent else None)
        self.knowledge = Knowledge(plant, settings, prior, self.episodes, self.vision, device)
        self._practised, self._practice_seconds = 0, 0.0  # up to which step; since the last round
        if folder is not None and (folder.path / storage.WEIGHTS).exists():
            self._resume(folder)
        if self.vision:
            self.episodes[:] = map(self.vision.read, self.episodes)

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
        for note in self.agent.notes:
            warnings.warn(note, FitWarning, stacklevel=3)
        return self.agent

    def _collect(self) -> None:
        """Whole episodes, until there is enough that is new to learn from."""
        assert self.plant is not None
        budget = self.settings.steps
        longest = self.settings.episode_steps or max(200, budget // 5)
        least = max(200, budget // 25, min(self._longest, budget // 8))
        enough = self.learned_steps + min(least, budget // 2 or 1)
        has_target = self._camera and self._camera.settled  # of which an episode shows only one
        is_brief = self.history and (self.agent.model.has_impacts or has_target)
        if is_brief and not self.settings.episode_steps:
            longest = min(longest, ROUGH_DECISIONS * max(self.knowledge.repeat(), 2))
        if not self.history and self.prior.agent is None:
            # Long random episodes drift far from where a policy will be.
            longest = min(longest, RANDOM_DECISIONS * self.knowledge.repeat())
            enough = min(max(enough, budget // 10), RANDOM_EPISODES * longest)
        while self.steps < budget and (self.steps < enough or budget - self.steps < budget // 20):
            self._practise()
            seed = self._seed(0, len(self.episodes))
            limit = min(longest, -((self.steps - budget) // (self.plant.copies or 1)))
            if self.settings.safety and not self.history:  # short at first, to guard it soon
                limit = min(limit, max(self.steps, FIRST_DECISIONS * self.knowledge.repeat()))
            with seeded(seed):
                explorer = self._explorer(self.plant, seed)
                cut = [truncation(self.episodes, self.agent)] if self.learned_steps else []
                played = run_episodes(self.plant, explorer, seed, limit, *cut)
            for episode in played:
                if self.folder is not None:
                    self.folder.add_episode(len(self.episodes), episode)
                self.episodes.append(self.vision.read(episode) if self.vision else episode)

    def _practise(self) -> None:
        """A critic that leans on real transitions is corrected only by them, so it takes in new
        episodes without waiting for the round's end. It goes through them in order, also on
        resuming."""
        if not (self.history and isinstance(self.learner, OffPolicyLearner)):
            return
        budget, steps = self.settings.steps, self.learned_steps
        if trust_in(self.agent).is_exact or self.settings.updates is not None:
            return
        for count in range(len(self.episodes) - len(self._latest), len(self.episodes)):
            steps += len(self.episodes[count].rewards)
            before = max(self._practised, self.learned_steps)
            if steps - before >= max(budget / PRACTICES, FEWEST_PRACTISED):
                started = time.process_time()
                with seeded(self._seed(2, count)):
                    experience = self.knowledge.experience(
                        self.agent.reader, self.agent.dt, count + 1
                    )
                    shares, starts = (
                        (before / budget, steps / budget),
                        starts_in(self.agent, experience),
                    )
                    train_policy(self.agent, self.learner, experience, starts, shares)
                self._practised = steps
                self._practice_seconds += time.process_time() - started

    def _explorer(self, plant: Plant, seed: int) -> Controller:
        random = np.random.default_rng(seed)
        if (agent := self.agent if self.history else self.prior.agent) is not None:
            noise = self.settings.noise_at(self.learned_steps / self.settings.steps)
            return NoisyPolicy(agent, noise * (BOLDER if agent.model.has_impacts else 1), random)
        if not self.settings.safety:
            return RandomPolicy(plant.bounds, HOLD * self.knowledge.repeat(), random)
        guard = None
        if self.episodes or self.prior.logs is not None:
            model, reader, dt = self.knowledge.first_model(seed)
            guard = SafetyFilter(model, dt * self.knowledge.repeat()), reader
        return SafeExploration(
            RandomPolicy(plant.bounds, HOLD, random), self.knowledge.repeat(), guard
        )

    def _learn(self) -> None:
        started, seed = (
            time.process_time() - self._practice_seconds,
            self._seed(1, len(self.history)),
        )
        budget, bar = self.settings.steps, self.bar
        progress, before = self.steps / budget if budget else 1.0, bar.n
        practised, self._practice_seconds = max(self._practised, self.learned_steps), 0.0
        effort = OFFLINE_ROUND if not self.steps else LAST_ROUND if progress >= 1 else 1
        has_doubled, row = len(self.history).bit_count() <= 1, {}
        with seeded(seed):
            is_early = progress < SETTLED and self.prior.agent is None
            is_new = not self.history
            if self.vision and (not self._camera or (is_early and has_doubled)):
                is_new = self._look_again(self.vision, seed)
            elif is_new:
                self._begin(seed)
            experience = self.knowledge.experience(self.agent.reader, self.agent.dt)
            if (self.settings.mirror or self.settings.invariant) and (has_doubled or progress >= 1):
                refuse_false_symmetries(self.agent.actor_critic, experience)
            if not is_new:
                row = scores(self.agent, experience, len(self.episodes) - len(self._latest))
                self.validation.note(
                    self.agent.actor_critic, mean_reward(self._latest, self._longest)
                )
                self._revise(experience, seed, is_early, has_doubled)
            starts = fit_heads(self.agent, experience, progress)
            self.agent.imagination()
            train_policy(
                self.agent,
                self.learner,
                experience,
                starts,
                (practised / (budget or 1), progress),
                effort,
                lambda done: bar.update(before + done * (min(progress, 1) - before) - bar.n),
            )
            refine_trajectories(self.agent, starts, seed)
            if progress >= 1 and not self.agent.settings.route:
                trial = (
                    self.agent.dream(),
                    starts.firsts,
                    self._longest // self.agent.action_repeat + 1,
                )
                row["kept_earlier_policy"] = int(
                    self.validation.settle(self.agent.actor_critic, *trial)
                )
            self._record(row, time.process_time() - started)

    @property
    def _camera(self) -> Camera | None:
        return self.vision.camera if self.vision else None

    @property
    def _latest(self) -> list[Episode]:
        """The episodes that have not been learned."""
        return self.episodes[int(self.history[-1]["episodes"]) if self.history else 0 :]

    @property
    def _longest(self) -> int:
        return max((len(episode.rewards) for episode in self.episodes), default=0)

    def _revise(self, experience: Experience, seed: int, is_early: bool, has_doubled: bool) -> None:
        """Refit the model. Early in a run, what the user left open may be chosen anew."""
        old, data, given, settings = self.agent, experience.data, self.settings, self.agent.settings
        if (
            is_early
            and has_doubled
            and given.is_plain
            and given.invariant is None
            and not settings.route
        ):
            settings = with_invariants(old, experience)
        if is_early and given.is_plain and given.route is None:
            settings = with_route(old, settings, experience)
        is_last = self.steps >= given.steps
        model = self.knowledge.choice(settings).refitted(
            old.model, data, self.knowledge.fitting(seed), is_early and has_doubled, is_last
        )
        scales, settings = (
            old.encoder.scales.of(data),
            replace(settings, gradient=self._gradient(model)),
        )
        if (
            model is not old.model
            or settings != old.settings
            or (is_early and has_outgrown(old, scales))
        ):
            self._install(model, old.reader, settings)
            self.agent.encoder.scales.load_state_dict(scales.state_dict())
            hand_over(old, self.agent, experience)

    def _look_again(self, vision: Vision, seed: int) -> bool:
        """Refit the camera. Return whether it reads other joints now, so that all begins anew."""
        if is_new := not vision.refit(self.episodes):
            self._begin(seed)
        self.agent.camera = vision.camera
        if self.agent.model.facts.get("errors_ahead", [1])[-1] > POOR_MODEL:
            self._seek_stops(seed)
        return is_new

    def _seek_stops(self, seed: int) -> None:
        """A picture declares no limits, and a smooth model would pass through them."""
        old, fitting = self.agent, self.knowledge.fitting(seed)
        choice = self.knowledge.choice(old.settings)
        reader = find_stops(
            old.reader,
            [episode.observations for episode in self.episodes],
            lambda other: choice.smooth_error(
                self.knowledge.experience(other, old.dt).data, fitting
            ),
        )
        if reader is not old.reader:
            experience = self.knowledge.experience(reader, old.dt)
            self._install(choice.first(experience.data, fitting), reader, old.settings)
            hand_over(old, self.agent, experience)

    def _begin(self, seed: int) -> None:
        model, reader, dt = self.knowledge.first_model(seed)
        settings = replace(self.settings, dt=dt, action_repeat=self.knowledge.repeat(dt))
        settings = replace(settings, invariant=settings.invariant or [], route=settings.route or 0)
        if settings.loads is None:
            is_cancelled = settings.phyfilter and not settings.mpc and self.prior.agent is None
            settings = replace(settings, loads=LOADS * is_cancelled)
        self._install(model, reader, settings)
        if self.prior.agent is not None:
            self.agent.actor_critic.load_state_dict(self.prior.agent.actor_critic.state_dict())
            self.validation.start_from(self.agent.actor_critic)

    def _install(self, model: Dynamics, reader: Reader, settings: Settings) -> None:
        width = self.settings.width or (NARROW if model.is_smooth else WIDE)
        name, spaces = (self.plant.name, self.plant.spaces) if self.plant else (None, None)
        settings = replace(settings, width=width, gradient=self._gradient(model))
        self.agent = Agent(model, reader, settings, name, spaces, self._camera)
        self.agent.history = self.history
        self.agent.chosen = [n for n in CHOICES if getattr(self.settings, n) in (None, "auto")]
        self.learner, self.validation = (
            learner_for(self.agent),
            PolicyValidation(self.agent.actor_critic),
        )

    def _gradient(self, model: Dynamics) -> str:
        """An episode's end is a cliff, which a gradient shows as badly as an impact."""
        given = self.settings
        if given.gradient != "auto":
            return given.gradient
        has_cliffs = given.is_plain and given.updates is None and not given.plan
        has_cliffs &= any(episode.terminated for episode in self.episodes)
        return "critic" if has_cliffs or not model.is_smooth else "model"

    def _record(self, found: dict[str, float], seconds: float) -> None:
        agent, settings = self.agent, self.settings
        row: dict[str, float] = {"steps": self.steps, "episodes": len(self.episodes)}
        if new := self._latest:
            row["mean_reward"] = float(np.concatenate([episode.rewards for episode in new]).mean())
            row["best_reward"] = float(agent.actor_critic.reward_model.span[2])
        row |= found | {"learning_seconds": round(seconds, 2), "time": round(time.time(), 1)}
        self.history.append(row)
        count = min(settings.eval_episodes, 1 if self.steps < settings.steps else np.inf)
        if count and self.plant is not None:
            new = evaluate(self.plant, agent, int(count))
            row["return"] = float(np.mean([episode.rewards.sum() for episode in new]))
            self.bar.set_postfix_str(f"{self.steps} steps, return {row['return']:.1f}")
        else:
            new = self.episodes[-len(self.episodes) // 4 :]
        random = self.episodes[: int(self.history[0]["episodes"])]
        began_at_random = self.prior.agent is None and random and (count or self.history[1:])
        is_judged = began_at_random and self.steps >= settings.steps and settings.reward is None
        agent.notes = verdict(agent, random, new, self.episodes) if is_judged else []
        agent.notes += agent.camera.notes if agent.camera else []
        if self.folder is not None:
            tensors = agent.tensors() | self.learner.state_dict(prefix="agent/training/")
            tensors |= self.validation.state_dict(prefix="agent/validation/")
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
        if self.vision:
            self.vision.camera = self.agent.camera
        self.learner, self.validation = (
            learner_for(self.agent),
            PolicyValidation(self.agent.actor_critic),
        )
        for part, prefix in (
            (self.learner, "agent/training/"),
            (self.validation, "agent/validation/"),
        ):
            if saved := under(prefix, tensors):
                part.load_state_dict(saved)
        folder.write_metrics(self.history)

    def _seed(self, kind: int, index: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, kind, index]).generate_state(1)[0])
