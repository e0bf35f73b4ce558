"""Environments to learn in. Importing this registers the built-in ones with Gymnasium."""

import gymnasium

from physzoo.envs.pole_tasks import TASKS

FIELD_TASKS = {"burgers-control": "BurgersControl", "chain-control": "ChainControl"}
BUILT_IN = (*TASKS, *FIELD_TASKS)

for _name, _class in FIELD_TASKS.items():
    gymnasium.register(f"physzoo/{_name}-v0", f"physzoo.envs.field_tasks:{_class}")
for _name in TASKS:
    gymnasium.register(
        f"physzoo/{_name}-v0",
        "physzoo.envs.poles:Poles",
        max_episode_steps=1000,
        kwargs={"task": _name},
    )
