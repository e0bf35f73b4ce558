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
from physzoo.rl.off_policy import OffPolicyLearner, Trust
from physzoo.rl.planning import locate_goal, remembered
from physzoo.rl.starts import Starts

TRUSTED, EXACT_AHEAD = 0.4, 0.05  # relative errors at the end of an imagined run: usable; exact
USELESS, REAL = 0.3, (0.1, 0.9)  # an error in one decision; the real share of a batch, by that
SHORTEST = 3  # decisions of an imagined run, however poor the model
CRITIC_UPDATES, UPDATES_A_STEP = 36_000, 2.5  # the most in a run; for each step of a short one
SHORT_RUN = 7000  # steps; a longer run is taken for a harder task, and has more updates a step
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

    starts = starts_in(agent, experience)
    visited = starts.visited
    actor_critic.parts.fill_(
        enough_parts(
            agent.encoder, agent.dt, agent.action_repeat, world.tensor(visited[len(visited) // 2 :])
        )
    )
    has_curriculum = (
        agent.settings.curriculum
        and not world.has_impacts
        and not world.memory
        and world.system.domain is None
    )
    if has_curriculum or agent.encoder.needs_goal:
        goals = locate_goal(actor_critic, agent.dt * agent.action_repeat, x, rewards)
        starts.goals = goals if has_curriculum else starts.goals
    return starts


def starts_in(agent: Agent, experience: Experience) -> Starts:
    runs = [z[z.isfinite().all(1)] for z in experience.states(agent.encoder.world)]
    visited, firsts = torch.cat([run[:-1] for run in runs]), torch.cat([run[:1] for run in runs])
    return Starts(agent.encoder.world, visited, firsts)


def train_policy(
    agent: Agent,
    learner: Learner,
    experience: Experience,
    starts: Starts,
    progress: tuple[float, float],
    effort: float = 1.0,
    tick: Callable[[float], object] = lambda done: None,
) -> None:
    """Rates and noise fall with the `progress` before and after this round's episodes, and nearly
    to nothing in the last round."""
    settings, dream, (before, now) = agent.settings, agent.dream(), progress
    if isinstance(learner, OffPolicyLearner):
        dream.sample()
        trust = trust_in(agent)
        real = experience.decisions(agent.encoder, agent.action_repeat) if trust.real else ()
        update = learner.round(dream, starts, list(real), trust)
        total = min(
            CRITIC_UPDATES,
            UPDATES_A_STEP * settings.steps * max(1, settings.steps / SHORT_RUN),
        )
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


def trust_in(agent: Agent) -> Trust:
    """By the model's errors on the last episodes, before it had learned them."""
    errors = agent.model.facts.get(
        "errors_ahead", [0.0 if agent.model.is_physical else 1.0] * AHEAD
    )
    horizon = int(np.clip((np.array(errors) < TRUSTED).cumprod().sum(), SHORTEST, AHEAD))
    if errors[-1] < EXACT_AHEAD:
        return Trust(AHEAD, True, 0.0)
    return Trust(horizon, False, float(np.clip(errors[0] / USELESS, *REAL)))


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
