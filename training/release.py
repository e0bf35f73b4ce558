"""Train released models from their recipes, score them, and write zoo/ and model_cards/.

python training/release.py                      every released model
python training/release.py NAME...              these
python training/release.py NAME --from FOLDER   a model or agent that is already trained
python training/release.py --cards              only the cards and the index, from zoo/
"""

import argparse
import sys
import time
import tomllib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pictures import picture
from scoring import scores
from sources import HOLD, Source, as_trajectories, plant_of, source

import physzoo as pz
from physzoo.errors import FitWarning, unknown
from physzoo.estimation.prediction import ranges
from physzoo.hub.cards import NEAR_LINEAR, card, over_linear, parts, table, title
from physzoo.hub.loading import load_either
from physzoo.io import storage
from physzoo.io.files import write_atomically
from physzoo.rl import episodes

TRAINING = Path(__file__).resolve().parent
CONDITIONS = TRAINING.parent / "model_cards" / "conditions.toml"
EPISODES, EPISODE_SEED = 5, 30_000  # no training run or evaluation starts from these seeds
REPLAY_STEPS, REPLAY_STRIDE = 20, 5
REPLAYED_PICTURES = 6


def recipes() -> dict[str, Path]:
    paths = [*sorted(TRAINING.glob("*.toml")), *sorted(TRAINING.glob("agents/*.toml"))]
    return {path.stem: path for path in paths}


def release(name: str, root: Path, trained: Path | None = None) -> None:
    recipe = tomllib.loads(recipes()[name].read_text(encoding="utf-8"))
    summary, subject = recipe.pop("summary", None), load_either(trained) if trained else None
    units = recipe.pop("units", None)
    agent: Any = None
    if "env" in recipe:
        agent = subject = subject or pz.train(**recipe | {"eval_episodes": 0})
        # A world model is scored as far ahead as its agent imagines.
        scoring = {"past": 10, "horizon": agent.settings.horizon * agent.action_repeat * agent.dt}
        model, runs = agent.model, source({"env": recipe["env"], "scoring": scoring}, agent)
    else:
        runs = source(recipe.pop("data"))
        model = subject or pz.fit(recipe.pop("family"), runs.train, **recipe | runs.options)

    about = runs.about | {"license": "mit", "command": f"python training/release.py {name}"}
    about["summary"], about["units"] = summary or about["summary"], units
    about["scores"] = scores(model, runs)
    print(name, *about["scores"]["by_horizon"].items(), sep="\n  ")
    check(name, model, about["scores"])
    t, test, u = shown_run(runs)
    past = min(runs.scoring.get("past", 50), len(t) // 4)
    predicted = model.predict(t, test[:past], u)
    replay = replayed(model, predicted[past], u[past:])
    if agent:
        about |= performance(agent, recipe["env"], runs, replay)

    folder = root / "zoo" / name
    config = (agent or model).config() | {"card": about}
    storage.save(folder, config, agent.tensors() if agent else model.state_dict(), overwrite=True)
    files = {
        "picture.png": picture(model.system, t - t[0], test, predicted),
        "replay.safetensors": safetensors.numpy.save({k: v.copy() for k, v in replay.items()}),
    }
    for file, content in files.items():
        write_atomically(folder / file, content, overwrite=True)
    print("", *about["scores"]["rmse"].items(), about.get("returns", ""), sep="\n  ")


def check(name: str, model: pz.Dynamics, found: dict[str, Any]) -> None:
    """A name ends in its model's family, and any other than `linear` must earn its place."""
    family = next(parts(model)).family
    if not name.endswith(f"-{family}"):
        raise pz.PhyszooError(f"{name} holds the family {family}.")
    if family != "linear" and (worst := max(over_linear(found).values())) > NEAR_LINEAR:
        raise pz.PhyszooError(f"{name} has {worst:.2f} of a linear model's error. Release that.")


def shown_run(runs: Source) -> Any:
    """The start of the first test run, whatever the model makes of it."""
    run = runs.test[0]
    length = 1.5 * runs.scoring.get("horizon", np.inf)
    first = int(np.searchsorted(run.t, run.t[0] + runs.scoring.get("start", 0)))
    return run.rows(first, int(np.searchsorted(run.t, run.t[first] + length)))


def replayed(model: pz.Dynamics, x: np.ndarray, u: np.ndarray) -> dict[str, np.ndarray]:
    """A short free run, which the tests repeat."""
    u = u[: REPLAY_STEPS + 1].round(2)
    t = model.facts["step"] * np.arange(len(u))
    rows = np.arange(0, len(t), REPLAY_STRIDE)
    return {"t": t, "u": u, "rows": rows, "x": model.predict(t, x[None], u)[rows]}


def performance(agent: Any, env: str, runs: Source, replay: dict[str, Any]) -> dict[str, Any]:
    plant = plant_of(env, agent)
    wander = episodes.RandomPolicy(plant.bounds, HOLD, np.random.default_rng(0))
    played = {
        label: episodes.evaluate(plant, controller, EPISODES, EPISODE_SEED)
        for label, controller in (("agent", agent), ("random actions", wander))
    }
    first = played["agent"][0]
    seen = (first.frames if agent.camera else first.observations)[:: agent.action_repeat]
    seen = seen[:REPLAYED_PICTURES] if agent.camera else seen
    # The search for a route magnifies rounding, so such an agent is replayed at its goal.
    seen = seen[-REPLAY_STEPS:] if agent.settings.route else seen[:REPLAY_STEPS]
    agent.reset()
    replay |= {"observations": seen, "actions": np.array([agent.act(row) for row in seen])}
    visited = [*as_trajectories(played["agent"], agent.reader, agent.dt, agent.camera), *runs.test]
    return {
        "returns": {
            label: [float(e.rewards.sum()) for e in each] for label, each in played.items()
        },
        "range": ranges(agent.model, pz.Trajectories.from_runs(agent.model.system, visited)),
        "data": f"The agent learned from {agent.settings.steps} steps of {env}. Its world model is "
        f"tested on {runs.test.rows} new rows under random or noisy actions; the linear "
        f"model is fitted to {runs.train.rows} other such rows.",
    }


def catalogue(root: Path) -> None:
    """The index and the cards, from what zoo/ holds."""
    models, rows = {}, []
    stated = tomllib.loads(CONDITIONS.read_text(encoding="utf-8"))["condition"]
    for folder in sorted(path.parent for path in root.glob(f"zoo/*/{storage.CONFIG}")):
        config, model, name = storage.verified(folder)[0], pz.load(folder), folder.name
        summary, settings = config["card"]["summary"], config.get("agent", {}).get("settings")
        if settings and settings.get("route"):
            summary += " (an optimised route under LQR)"
        models[name] = entry = {
            "family": title(model),
            "agent": "agent" in config,
            "summary": summary,
            "bytes": sum((folder / f).stat().st_size for f in (storage.CONFIG, storage.WEIGHTS)),
            "sha256": storage.checksum((folder / storage.CONFIG).read_bytes()),
        }
        image = f"../zoo/{name}/picture.png"
        text = card(
            model,
            name,
            config["card"],
            agent=entry["agent"],
            settings=settings,
            chosen=config.get("agent", {}).get("chosen", ()),
            conditions=[each["text"] for each in stated if name in each["models"]],
            picture=image,
        )
        write_atomically(root / "model_cards" / f"{name}.md", text, overwrite=True)
        rows.append([name, "agent" if entry["agent"] else "model", entry["summary"]])
    for path in root.glob("model_cards/*-*.md"):
        if path.stem not in models:
            path.unlink()
    index = storage.as_json({"format": storage.FORMAT, "models": models}) + "\n"
    write_atomically(root / "zoo" / "index.json", index, overwrite=True)
    listing = table(["card", "holds", "system"], rows)
    for name in models:
        listing = listing.replace(f"\n| {name} |", f"\n| [{name}]({name}.md) |")
    intro = "One card for each released model. `python training/release.py --cards` writes them."
    text = f"# Model cards\n\n{intro}\n\n{listing}\n"
    write_atomically(root / "model_cards" / "README.md", text, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--from", dest="trained", type=Path, metavar="FOLDER")
    parser.add_argument("--cards", action="store_true")
    parser.add_argument("--root", type=Path, default=TRAINING.parent, help="write under it instead")
    options = parser.parse_args()
    for name in set(options.names) - set(recipes()):
        parser.error(str(unknown("recipe", name, recipes())))
    if options.trained and len(options.names) != 1:
        parser.error("--from takes one name")
    warnings.simplefilter("ignore", FitWarning)  # they go on the cards
    refused = []
    try:
        for name in [] if options.cards else options.names or recipes():
            start = time.process_time()
            try:
                release(name, options.root, options.trained)
            except pz.PhyszooError as error:
                refused.append(f"{name} was not released: {error}")
                print(refused[-1])
            print(f"  {time.process_time() - start:.0f} CPU seconds", flush=True)
    finally:
        catalogue(options.root)
    sys.exit("\n".join(refused) or None)


if __name__ == "__main__":
    main()
