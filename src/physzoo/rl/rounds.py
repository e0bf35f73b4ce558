"""One round of learning from experience, once the model is fitted."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from physzoo.dynamics.state import State
from physzoo.errors import PhyszooError
from physzoo.numerics.matrices import array
from physzoo.rl.agent import Agent
from physzoo.rl.experience import Experience
from physzoo.rl.imagination import Imagination, enough_parts
from physzoo.rl.learner import ActorCriticLearner
from physzoo.rl.planning import locate_goal, remembered
from physzoo.rl.starts import Starts

SPARSE = 20  # reward is sparse until this many steps have earned half the most
SCOUTING = 0.25  # the share of a run in which routes, which never stray, try out unseen rests
UPDATES, SLOW_UPDATES = 100, 40  # in a round; the second for a model that runs in torch
TRIALS, TRIAL_DECISIONS = 8, 150  # of the last round's actors


def fit_heads(agent: Agent, experience: Experience, progress: float) -> Starts:
    """Learn all that practice needs beside the model: rewards, the goal and the substeps."""
    brain, world = agent.brain, agent.senses.world
    x, rewards = experience.teach(brain)
    if not rewards.isfinite().all():
        raise PhyszooError("The given reward is not finite at some of the states that were seen.")
    brain.outcomes.hope.fill_(0.3 + 4 * max(0.0, 1 - progress))
    brain.curiosity.weight.fill_(_curiosity(agent, rewards, progress) if experience.episodes else 0)

    runs = [states[states.isfinite().all(1)] for states in experience.states(world)]
    visited, firsts = torch.cat([run[:-1] for run in runs]), torch.cat([run[:1] for run in runs])
    brain.parts.fill_(
        enough_parts(agent.senses, agent.dt, agent.action_repeat, _better(agent, visited))
    )
    has_curriculum = agent.settings.curriculum and not world.memory and world.system.domain is None
    goals = x[:0]
    if has_curriculum or agent.senses.needs_goal:
        goals = locate_goal(brain, agent.dt * agent.action_repeat, x, rewards)
    return Starts(world, visited, firsts, goals if has_curriculum else x[:0])


def train_policy(
    agent: Agent,
    behaviour: ActorCriticLearner,
    starts: Starts,
    progress: float,
    effort: float,
    tick: Callable[[float], object],
) -> None:
    """Rates and noise fall with `progress`, and nearly to nothing in the last round.

    That round ends with the one of its actors that does best in imagination.
    """
    settings, dream, actor = agent.settings, agent.imagination(), agent.brain.actor
    usual = UPDATES if dream.is_compiled else SLOW_UPDATES
    updates = int(effort * (usual if settings.updates is None else settings.updates))
    z, alive = starts.firsts[:1], starts.firsts.new_zeros(settings.batch)
    trials = []
    firsts = starts.beginnings(settings.batch)
    for index in range(updates):
        ending = index / updates if progress >= 1 else 0.0
        rate = settings.rate * (1 - 0.5 * progress) * (1 - 0.95 * ending)
        noise = settings.noise_at(progress) * (1 - 0.7 * ending)
        z, alive = behaviour.update(dream, starts(z, alive), rate, noise)
        tick((index + 1) / updates)
        is_due = (updates - 1 - index) % max(updates // TRIALS, 10) == 0
        if progress >= 1 and is_due and dream.is_compiled:
            trials.append((_trial(agent, dream, firsts), copy.deepcopy(actor.state_dict())))
    if trials:
        actor.load_state_dict(max(reversed(trials), key=lambda trial: trial[0])[1])


def refine_trajectories(agent: Agent, starts: Starts, seed: int) -> None:
    """Improve the trajectories that the agent remembers, if it follows any."""
    brain = agent.brain
    if agent.settings.route and agent.senses.goal.found:
        firsts = State.from_flat(starts.firsts, agent.model.system).x / agent.model.scales.spread
        agent.tracker.refine(array(firsts), len(brain.routes), seed)
        brain.route_lengths.zero_()
        for index, points in enumerate(agent.tracker.known):
            brain.routes[index, : len(points)] = torch.from_numpy(points)
            brain.route_lengths[index] = len(points)
        agent.tracker.known = remembered(brain)  # rounded as they are saved


def _curiosity(agent: Agent, rewards: Tensor, progress: float) -> float:
    """The weight of the bonus. Where episodes can end, the unknown mostly leads to that end."""
    brain, given = agent.brain, agent.settings.explore
    is_sparse = (rewards > (rewards.min() + rewards.max()) / 2).sum() < SPARSE
    is_scouting = agent.settings.route and progress < SCOUTING
    usual = float((is_sparse or is_scouting) and not brain.outcomes.ends)
    return (usual if given is None else given) * max(0.0, 1 - progress / 0.9)


@torch.no_grad()
def _better(agent: Agent, visited: Tensor) -> Tensor:
    """The better half of the later states: accuracy matters there, not in the wildest motion."""
    later = visited[len(visited) // 2 :]
    x = State.from_flat(later, agent.model.system).x
    idle = torch.zeros(len(x), agent.brain.actions, device=x.device)
    earned = agent.brain.reward(x, agent.senses.of_x(x).float(), idle).nan_to_num()
    return later[earned >= earned.median()]


@torch.no_grad()
def _trial(agent: Agent, dream: Imagination, starts: Tensor) -> float:
    """The mean reward of long runs without noise, which end with the critic's value."""
    brain = agent.brain
    rollout = dream.rollout(
        starts, lambda _, f: brain.action(f, brain.residual(f)), TRIAL_DECISIONS
    )
    returns = brain.returns(rollout, 1.0, 1 - 1 / TRIAL_DECISIONS)[0]
    return float(returns[0].mean().nan_to_num(-torch.inf))
