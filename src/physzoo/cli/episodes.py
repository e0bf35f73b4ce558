"""`physzoo evaluate` on an agent: whole episodes in its environment."""

import argparse
import json
from dataclasses import replace
from typing import Any

from physzoo.cli.hierarchy import environment
from physzoo.errors import PhyszooError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for an agent")
    group.add_argument("--env", help="default: the one it was trained in")
    group.add_argument("--episodes", type=int, default=10)
    group.add_argument("--seed", type=int, default=10_000, help="of the first episode")
    group.add_argument("--safety", action="store_true", help="guard the limits")
    group.add_argument("--phyfilter", action="store_true", help="cancel disturbances")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from physzoo.hub.loading import load_agent
    from physzoo.rl.episodes import evaluate

    if options.episodes < 1 or options.seed < 0:
        raise PhyszooError("--episodes must be 1 or more, and --seed 0 or more.")
    agent = load_agent(options.folder, device=options.device)
    switches: dict[str, Any] = {
        name: True for name in ("safety", "phyfilter") if getattr(options, name)
    }
    agent.settings = replace(agent.settings, **switches)
    name = options.env or agent.env
    if name is None:
        raise PhyszooError(
            "This agent was trained on a Python object or a hierarchy. Name it with --env."
        )
    episodes = evaluate(agent.plant(environment(name)), agent, options.episodes, options.seed)
    returns = [float(episode.rewards.sum()) for episode in episodes]
    if options.json:
        print(json.dumps({"env": name, "mean_return": np.mean(returns), "returns": returns}))
    else:
        print(
            f"{name}: mean return {np.mean(returns):.1f} over {len(returns)} episodes "
            f"(from {min(returns):.1f} to {max(returns):.1f})"
        )
