"""What a run tells of itself: scores for each round, and a verdict at the end."""

from collections.abc import Sequence

import numpy as np
import torch

from physzoo.data.trajectories import Trajectories
from physzoo.rl.agent import Agent
from physzoo.rl.episodes import Episode
from physzoo.rl.experience import Experience
from physzoo.rl.model_errors import relative_errors
from physzoo.rl.validation import MATERIAL, imagined_rewards, mean_reward

AHEAD = 8  # decisions over which a model is checked
COMPARED = 50  # decisions of the returns that are compared
POOR_MODEL, POOR_REWARD = 0.15, 0.2  # relative errors


@torch.no_grad()
def scores(agent: Agent, experience: Experience, first: int) -> dict[str, float]:
    """Score the agent on the episodes from the `first` on, which it has played and not learned.

    The model's errors are kept in its facts too, one for each decision ahead.
    """
    data, repeat, known = experience.data, agent.action_repeat, experience.first_run(first)
    if known == len(data):  # the camera saw nothing of them
        return {}
    new = Trajectories.from_runs(data.system, list(data)[known:])
    errors = relative_errors(agent.model, new, AHEAD * repeat, data)
    ahead = agent.model.facts["errors_ahead"] = errors[
        min(repeat, len(errors)) - 1 :: repeat
    ].tolist()
    row = {f"model_error_{n}": ahead[n - 1] for n in (1, 2, 4, AHEAD) if n <= len(ahead)}
    episodes, actor_critic = experience.episodes[known - experience.logged :], agent.actor_critic
    x, actions = experience.steps(agent.encoder, known)
    learned = actor_critic.reward(x, agent.encoder.of_x(x).float(), actions).numpy(force=True)
    if actor_critic.known is None:
        misses = (learned - np.concatenate([e.rewards for e in episodes]))[
            ~experience.ends()[-len(x) :]
        ]
        row["reward_error"] = float(
            np.sqrt(np.square(misses).sum() / max(len(misses), 1)) / actor_critic.reward_model.unit
        )
    shortest = min(
        (len(e.rewards) for e in episodes if not e.terminated), default=COMPARED * repeat
    )
    if decisions := min(COMPARED, shortest // repeat):
        starts = torch.stack([z[0] for z in experience.states(agent.encoder.world)[known:]])
        imagined = imagined_rewards(actor_critic, agent.dream(), starts, decisions).sum(0).mean()
        real = np.mean([episode.rewards[: decisions * repeat].sum() for episode in episodes])
        row |= {"imagined_return": repeat * float(imagined), "real_return": float(real)}
    return {name: value for name, value in row.items() if np.isfinite(value)}


def verdict(
    agent: Agent, random: Sequence[Episode], last: Sequence[Episode], seen: Sequence[Episode]
) -> list[str]:
    """Say so if the `last` episodes are no better than the `random` ones, with the likely cause."""
    longest = max(len(episode.rewards) for episode in (*seen, *last))
    before, after = mean_reward(random, longest), mean_reward(last, longest)
    doubt = np.std([mean_reward([each], longest) for each in random]) / len(random) ** 0.5
    if after > before + doubt + MATERIAL * agent.actor_critic.reward_model.unit:
        return []
    row, rewards = agent.history[-1], np.concatenate([episode.rewards for episode in seen])
    if rewards.min() == rewards.max() and not any(episode.terminated for episode in seen):
        cause = (
            "The reward never changed, so nothing was found to aim for. "
            "Give more steps, or a reward= that leads there."
        )
    elif (error := row.get("model_error_1", 0)) > POOR_MODEL:
        cause = (
            f"The model misses {error:.0%} of the motion in one decision. Give more steps, declare "
            "any delay or unmeasured state in a System, or give the robot's description."
        )
    elif (error := row.get("reward_error", 0)) > POOR_REWARD:
        cause = (
            f"The learned reward errs by {error:.0%} of its span, so it may depend on something "
            "that is not observed. Add that to the observation, or give reward=."
        )
    else:
        cause = (
            "The model and the reward fit, so give more steps or updates, "
            "or raise discount if the goal is far."
        )
    return [
        f"The agent does no better than random actions: it earns {after:.3g} a step, and "
        f"they earned {before:.3g}. {cause}"
    ]
