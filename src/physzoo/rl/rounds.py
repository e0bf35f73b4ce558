"""One round of learning from experience, once the model is fitted."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.numerics.matrices import array
from physzoo.rl.agent import Agent
from physzoo.rl.diagnosis import AHEAD
from physzoo.rl.experience import Experience
from physzoo.rl.imagination import enough_parts
from physzoo.rl.learner import ActorCriticLearner
from physzoo.rl.off_policy import OffPolicyLearner
from physzoo.rl.planning import locate_goal, remembered
from physzoo.rl.starts import Starts

TRUSTED, EXACT_AHEAD = 0.4, 0.05  # relative errors at the end of an imagined run: usable; exact
SHORTEST = 3  # decisions of an imagined run, however poor the model
CRITIC_UPDATES, UPDATES_A_STEP = 24_000, 2.5  # the most: in a run; for each step
LONG_RUN = 8000  # steps, beyond which a round has more updates
RECORD = 0.1  # units of reward by which one must beat the best before it
SEARCHING = 0.75  # the share of a run in which a mere cost of acting is not yet taken for the task
SPARSE = 20  # reward is sparse until this many steps have earned half the most
SCOUTING = 0.25  # the share of a run in which routes, which never stray, try out unseen rests
UPDATES, SLOW_UPDATES = 100, 40  # in a round; the second for a model that runs in torch

Learner = ActorCriticLearner | OffPolicyLearner


def learner_for(agent: Agent) -> Learner:
    is_off_policy = agent.settings.gradient == "critic"
    return (OffPolicyLearner if is_off_policy else ActorCriticLearner)(agent.actor_critic)


def fit_heads(agent: Agent, experience: Experience, progress: float) -> Starts:
    """Learn all that the policy needs beside the model: rewards, the goal and the substeps."""
    actor_critic, world = agent.actor_critic, agent.encoder.world
    x, rewards = experience.teach(actor_critic, progress < SEARCHING)
    if not rewards.isfinite().all():
        raise PhyszooError("The given reward is not finite at some of the states that were seen.")
    actor_critic.reward_model.hope.fill_(
        0.3 + 4 * max(0.0, 1 - progress) * _promise(agent, rewards)
    )
    actor_critic.exploration.weight.fill_(
        _exploration(agent, rewards, progress) if experience.episodes else 0
    )

    runs = [states[states.isfinite().all(1)] for states in experience.states(world)]
    visited, firsts = torch.cat([run[:-1] for run in runs]), torch.cat([run[:1] for run in runs])
    actor_critic.parts.fill_(
        enough_parts(agent.encoder, agent.dt, agent.action_repeat, visited[len(visited) // 2 :])
    )
    has_curriculum = (
        agent.settings.curriculum
        and not world.has_impacts
        and not world.memory
        and world.system.domain is None
    )
    goals = x[:0]
    if has_curriculum or agent.encoder.needs_goal:
        goals = locate_goal(actor_critic, agent.dt * agent.action_repeat, x, rewards)
    return Starts(world, visited, firsts, goals if has_curriculum else x[:0])


def train_policy(
    agent: Agent,
    learner: Learner,
    experience: Experience,
    starts: Starts,
    progress: tuple[float, float],
    effort: float,
    tick: Callable[[float], object],
) -> None:
    """Rates and noise fall with the `progress` before and after this round's episodes, and nearly
    to nothing in the last round."""
    settings, dream, (before, now) = agent.settings, agent.imagination(), progress
    if isinstance(learner, OffPolicyLearner):
        dream.sample()
        states = experience.states(dream.world)
        real = experience.decisions(agent.encoder, states, agent.action_repeat)
        update = learner.round(dream, starts, real, *_trust(agent))
        total = min(CRITIC_UPDATES, UPDATES_A_STEP * settings.steps)
        usual = total * (now - before) if settings.steps else CRITIC_UPDATES / 25
    else:
        update = learner.round(dream, starts)
        usual = (
            UPDATES * np.clip(settings.steps / LONG_RUN, 1, 4)
            if dream.is_compiled
            else SLOW_UPDATES
        )
    updates = int(effort * (usual if settings.updates is None else settings.updates))
    for index in range(updates):
        ending = index / updates if now >= 1 else 0.0
        rate = settings.rate * (1 - 0.5 * now) * (1 - 0.95 * ending)
        update(rate, settings.noise_at(now) * (1 - 0.7 * ending))
        tick((index + 1) / updates)
    if settings.plan and isinstance(learner, OffPolicyLearner):
        learner.teach_values(dream.sense(starts.visited))


def _trust(agent: Agent) -> tuple[int, bool]:
    """The decisions for which the model predicted the last episodes well, before it had learned
    them; and whether it did so for all that were tried."""
    errors = agent.model.facts.get(
        "errors_ahead", [0.0 if agent.model.is_physical else 1.0] * AHEAD
    )
    horizon = int(np.clip((np.array(errors) < TRUSTED).cumprod().sum(), SHORTEST, AHEAD))
    return (AHEAD, True) if errors[-1] < EXACT_AHEAD else (horizon, False)


def refine_trajectories(agent: Agent, starts: Starts, seed: int) -> None:
    """Improve the trajectories that the agent remembers, if it follows any."""
    actor_critic = agent.actor_critic
    if agent.settings.route and agent.encoder.goal.found:
        firsts = State.from_flat(starts.firsts, agent.model.system).x / agent.model.scales.spread
        agent.tracker.refine(array(firsts), len(actor_critic.routes), seed)
        actor_critic.route_lengths.zero_()
        for index, points in enumerate(agent.tracker.known):
            actor_critic.routes[index, : len(points)] = torch.from_numpy(points)
            actor_critic.route_lengths[index] = len(points)
        agent.tracker.known = remembered(actor_critic)  # rounded as they are saved


def _promise(agent: Agent, rewards: Tensor) -> float:
    """How far to believe a reward beyond all that was seen: less for each round with no record."""
    records = [row["best_reward"] for row in agent.history if "best_reward" in row]
    near = float(rewards.max()) - RECORD * agent.actor_critic.reward_model.unit
    return agent.actor_critic.reward_model.has_shape * 0.5 ** sum(
        record >= near for record in records
    )


def _exploration(agent: Agent, rewards: Tensor, progress: float) -> float:
    """The weight of the bonus. Where episodes can end, the unknown mostly leads to that end."""
    actor_critic, given = agent.actor_critic, agent.settings.explore
    is_sparse = (rewards > (rewards.min() + rewards.max()) / 2).sum() < SPARSE
    is_scouting = agent.settings.route and progress < SCOUTING
    usual = float(bool(is_sparse or is_scouting))
    usual *= not actor_critic.reward_model.ends
    return (usual if given is None else given) * max(0.0, 1 - progress / 0.9)
