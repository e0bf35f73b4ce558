"""One round of learning from experience, once the model is fitted."""

from collections.abc import Callable

import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.numerics.matrices import array
from physzoo.rl.agent import Agent
from physzoo.rl.experience import Experience
from physzoo.rl.imagination import enough_parts
from physzoo.rl.learner import ActorCriticLearner
from physzoo.rl.planning import locate_goal, remembered
from physzoo.rl.starts import Starts

SPARSE = 20  # reward is sparse until this many steps have earned half the most
SCOUTING = 0.25  # the share of a run in which routes, which never stray, try out unseen rests
UPDATES, SLOW_UPDATES = 100, 40  # in a round; the second for a model that runs in torch


def fit_heads(agent: Agent, experience: Experience, progress: float) -> Starts:
    """Learn all that the policy needs beside the model: rewards, the goal and the substeps."""
    actor_critic, world = agent.actor_critic, agent.encoder.world
    x, rewards = experience.teach(actor_critic)
    if not rewards.isfinite().all():
        raise PhyszooError("The given reward is not finite at some of the states that were seen.")
    actor_critic.reward_model.hope.fill_(0.3 + 4 * max(0.0, 1 - progress))
    actor_critic.exploration.weight.fill_(
        _exploration(agent, rewards, progress) if experience.episodes else 0
    )

    runs = [states[states.isfinite().all(1)] for states in experience.states(world)]
    visited, firsts = torch.cat([run[:-1] for run in runs]), torch.cat([run[:1] for run in runs])
    actor_critic.parts.fill_(
        enough_parts(agent.encoder, agent.dt, agent.action_repeat, visited[len(visited) // 2 :])
    )
    has_curriculum = agent.settings.curriculum and not world.memory and world.system.domain is None
    goals = x[:0]
    if has_curriculum or agent.encoder.needs_goal:
        goals = locate_goal(actor_critic, agent.dt * agent.action_repeat, x, rewards)
    return Starts(world, visited, firsts, goals if has_curriculum else x[:0])


def train_policy(
    agent: Agent,
    learner: ActorCriticLearner,
    starts: Starts,
    progress: float,
    effort: float,
    tick: Callable[[float], object],
) -> None:
    """Rates and noise fall with `progress`, and nearly to nothing in the last round."""
    settings, dream = agent.settings, agent.imagination()
    usual = UPDATES if dream.is_compiled else SLOW_UPDATES
    updates = int(effort * (usual if settings.updates is None else settings.updates))
    z, alive = starts.firsts[:1], starts.firsts.new_zeros(settings.batch)
    for index in range(updates):
        ending = index / updates if progress >= 1 else 0.0
        rate = settings.rate * (1 - 0.5 * progress) * (1 - 0.95 * ending)
        noise = settings.noise_at(progress) * (1 - 0.7 * ending)
        z, alive = learner.update(dream, starts(z, alive), rate, noise)
        tick((index + 1) / updates)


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


def _exploration(agent: Agent, rewards: Tensor, progress: float) -> float:
    """The weight of the bonus. Where episodes can end, the unknown mostly leads to that end."""
    actor_critic, given = agent.actor_critic, agent.settings.explore
    is_sparse = (rewards > (rewards.min() + rewards.max()) / 2).sum() < SPARSE
    is_scouting = agent.settings.route and progress < SCOUTING
    usual = float((is_sparse or is_scouting) and not actor_critic.reward_model.ends)
    return (usual if given is None else given) * max(0.0, 1 - progress / 0.9)
