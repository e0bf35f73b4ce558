"""What an agent may change about itself as the data grow, where the user has left it open."""

from dataclasses import replace

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.models.contenders import is_mechanical
from physzoo.rl.agent import Agent
from physzoo.rl.experience import Experience
from physzoo.rl.invariance import find_invariants
from physzoo.rl.settings import Settings

EXACT = 0.02  # the relative error of a model in which a trajectory can be optimised
PATIENCE = 3000  # steps that the policy has to itself
SHORT = 0.15  # units of reward by which the ends of episodes lie below the goal, if it was missed
ENDING = 30  # decisions
FIRST_ROUTE, LONGEST_ROUTE = 100, 250  # decisions


def with_invariants(agent: Agent, experience: Experience) -> Settings:
    """The model is told of those of the motion."""
    played, first = (
        experience.played,
        len(experience.played) - len(experience.played_from(int(agent.history[0]["episodes"]))),
    )
    data = Trajectories.from_runs(experience.data.system, experience.seen[-len(played) :])
    found = find_invariants(
        data, [episode.rewards for episode in played], first, agent.settings.invariant or ()
    )
    agent.model.ignore(found.of_motion)
    return replace(agent.settings, invariant=found.of_task)


def with_route(agent: Agent, settings: Settings, experience: Experience) -> Settings:
    """Add a route, or lengthen it, if the policy fails to reach a goal that the model can hold."""
    model, goal, row = agent.model, agent.encoder.goal, agent.history[-1]
    can_plan = is_mechanical(model.system) and not (model.has_impacts or model.memory or model.lag)
    is_exact = model.facts.get("errors_ahead", [1])[0] < EXACT
    if not (can_plan and is_exact and goal.found and row["steps"] >= PATIENCE):
        return settings
    if (
        settings.mpc
        or settings.invariant
        or agent.spaces.choices
        or agent.actor_critic.reward_model.ends
    ):
        return settings
    x, episodes = goal.state[None], experience.played_from(int(row["episodes"]))
    best = agent.actor_critic.reward(x, agent.encoder.of_x(x).float(), goal.action[None].float())
    ends = np.mean(
        [episode.rewards[-ENDING * agent.action_repeat :].mean() for episode in episodes]
    )
    if ends > best.item() - SHORT * agent.actor_critic.reward_model.unit:
        return settings
    if settings.route and agent.actor_critic.route_lengths.any():
        return settings
    if not (model.is_smooth or model.smooth_twin()):
        return settings
    route = min(2 * (settings.route or 0) or FIRST_ROUTE, LONGEST_ROUTE)
    return replace(settings, base="lqr", route=route)
