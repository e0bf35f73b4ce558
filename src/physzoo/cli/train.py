"""`physzoo train`."""

import argparse
from pathlib import Path
from typing import Any

from physzoo.cli.declaring import add_system_arguments, assignment, read_system, system_file
from physzoo.cli.hierarchy import environment
from physzoo.cli.options import json_or_text, warnings_shown
from physzoo.io.files import expanded, write_atomically

# setting: (type, help)
FLAGS: dict[str, tuple[type, str]] = {
    "steps": (int, "environment steps to learn from (default 5000)"),
    "eval_episodes": (int, "episodes that score the last policy; 0 for none (default 5)"),
    "action_repeat": (int, "steps that an action is held for (default: about 0.04 s)"),
    "observe": (str, '"pixels" to learn from rendered pictures alone (default: the observations)'),
    "reward": (str, "equation text in the channels and inputs, in place of a learned reward"),
}
SWITCHES = {"safety": "guard the system's limits", "phyfilter": "cancel disturbances"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        nargs="?",
        help="pendulum, cartpole, ..., dmc:<domain>-<task>, a Gymnasium id, or a hierarchy.toml",
    )
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the run")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    parser.add_argument(
        "--model", help="a family (default: the one that predicts best), or a saved model"
    )
    parser.add_argument("--seed", type=int, help="default 0")
    add_setting_arguments(parser)
    parser.add_argument("--logs", nargs="+", help="more to learn the model from; env is optional")
    parser.add_argument("--start", metavar="AGENT", help="an agent to adapt to env")
    add_system_arguments(parser)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def add_setting_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (kind, text) in FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text)
    for name, text in SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", default=None, help=text)
    parser.add_argument(
        "--set",
        type=assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting, as JSON or plain text",
    )


def read_settings(options: argparse.Namespace) -> dict[str, Any]:
    from physzoo.rl.settings import Settings

    given = {name: getattr(options, name, None) for name in (*FLAGS, *SWITCHES, "model", "seed")}
    settings = {name: value for name, value in given.items() if value is not None}
    settings |= {name: json_or_text(value) for name, value in options.set}
    Settings.check_names(settings)
    return settings


def run(options: argparse.Namespace) -> None:
    settings = read_settings(options)
    if options.mjcf:
        own = settings.get("options", {}) | {"mjcf": str(options.mjcf)}
        settings = {"model": "mujoco"} | settings | {"options": own}
    system = read_system(options) if options.system or options.channels else None
    prior = _prior(options, system, settings)
    from physzoo.rl.train import train

    env = environment(options.env)
    try:
        with warnings_shown():
            agent = train(
                env,
                system,
                out=options.out,
                resume=options.resume,
                device=options.device,
                progress=not options.quiet,
                **prior | settings,
            )
    except KeyboardInterrupt:
        again = "physzoo train" if env is options.env else f"physzoo train {options.env}"
        raise KeyboardInterrupt(f"Go on with: {again} --resume --out {options.out}") from None
    last = agent.history[-1]
    score = f", return {last['return']:.1f}" if "return" in last else ""
    print(f"{last['steps']} steps{score}. The agent and its metrics are in {options.out}")
    if (env := agent.env or env) is not None:
        _draw(agent, env, options.out)


def _prior(options: argparse.Namespace, system: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Opens the logs and the agent to start from, and a model that is no family's name."""
    from physzoo.hub.index import pretrained
    from physzoo.hub.loading import load, load_agent
    from physzoo.models.table import families

    prior: dict[str, Any] = {}
    name = settings.get("model", "auto")
    if name not in ("auto", *families()) and (
        expanded(str(name)).exists() or "://" in str(name) or name in pretrained()
    ):
        settings["model"] = load(name)
    if options.start:
        prior["start"] = load_agent(options.start)
    if options.logs:
        from physzoo.data.logs import read_logs

        known = system or getattr(settings.get("model"), "system", None) or read_system(options)
        with warnings_shown():
            prior["logs"] = read_logs(options.logs, known, **system_file(options).get("logs", {}))
    return prior


def _draw(agent: Any, env: Any, folder: Path) -> None:
    from physzoo.reports.run_page import Film, film, page
    from physzoo.reports.training import learning_curve

    shown = film(agent, env) if agent.settings.eval_episodes else Film()
    for title, name, content in (
        ("Learning curve", "curve.png", learning_curve(agent.history)),
        ("Animation", "policy.gif", shown.gif),
        ("Report", "report.html", page(agent, shown)),
    ):
        if content is not None:
            write_atomically(folder / name, content, overwrite=True)
            print(f"{title}: {folder / name}")
