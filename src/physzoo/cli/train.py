"""`physzoo train`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from physzoo.cli.options import add_system_arguments, assignment, read_system

# setting: (type, help)
FLAGS: dict[str, tuple[type, str]] = {
    "model": (str, "a family; by default lnn where the system has joints, else node"),
    "steps": (int, "environment steps to learn from (default 5000)"),
    "seed": (int, "default 0"),
    "eval_episodes": (int, "episodes that score the last policy; 0 for none (default 5)"),
    "action_repeat": (int, "steps that an action is held for (default: about 0.04 s)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", nargs="?", help="pendulum, cartpole, ..., dmc:<domain>-<task> or a Gymnasium id"
    )
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the run")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    for name, (kind, text) in FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text)
    parser.add_argument("--safety", action="store_true", default=None, help="guard the limits")
    parser.add_argument(
        "--phyfilter", action="store_true", default=None, help="cancel disturbances"
    )
    parser.add_argument(
        "--set",
        type=assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting, as JSON",
    )
    add_system_arguments(parser)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def run(options: argparse.Namespace) -> None:
    from physzoo.rl.train import train

    given = {name: getattr(options, name) for name in (*FLAGS, "safety", "phyfilter")}
    settings = {name: value for name, value in given.items() if value is not None}
    try:
        agent = train(
            options.env,
            read_system(options) if options.system or options.channels else None,
            out=options.out,
            resume=options.resume,
            device=options.device,
            progress=not options.quiet,
            **settings | {name: _parsed(value) for name, value in options.set},
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Go on with: physzoo train --resume --out {options.out}") from None
    last = agent.history[-1]
    score = f", return {last['return']:.1f}" if "return" in last else ""
    print(f"{last['steps']} steps{score}. The agent and its metrics are in {options.out}")
    _draw(agent, options.out)


def _draw(agent: Any, folder: Path) -> None:
    from physzoo.envs.plant import Plant
    from physzoo.files import write_atomically
    from physzoo.reports.training import animation, learning_curve
    from physzoo.rl.episodes import evaluate

    write_atomically(folder / "curve.png", learning_curve(agent.history), overwrite=True)
    print(f"Learning curve: {folder / 'curve.png'}")
    plant = Plant(agent.env)
    if agent.settings.eval_episodes and plant.mujoco_model is not None:
        poses = plant.record_poses()
        evaluate(plant, agent, 1)
        picture = animation(plant.mujoco_model, poses, agent.dt)
        write_atomically(folder / "policy.gif", picture, overwrite=True)
        print(f"Animation: {folder / 'policy.gif'}")


def _parsed(value: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value
