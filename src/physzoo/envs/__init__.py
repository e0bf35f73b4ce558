"""Environments to learn in. Importing this registers the built-in ones with Gymnasium."""

import gymnasium

from physzoo.envs.pole_tasks import TASKS

for _name in TASKS:
    gymnasium.register(
        f"physzoo/{_name}-v0",
        "physzoo.envs.poles:Poles",
        max_episode_steps=1000,
        kwargs={"task": _name},
    )
