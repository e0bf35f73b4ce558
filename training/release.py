"""Train released models from their recipes, score them, and write zoo/ and model_cards/.

python training/release.py                      every released model
python training/release.py NAME...              these
python training/release.py NAME --from FOLDER   a model or agent that is already trained
python training/release.py --cards              only the cards and the index, from zoo/
"""

import argparse
import json
import time
import tomllib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pictures import picture
from sources import HOLD, Source, as_trajectories, source

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.errors import FitWarning, unknown
from physzoo.estimation.prediction import ranges
from physzoo.hub.cards import NO_NETWORK, card, network_free_terms, table, title
from physzoo.hub.loading import load_either
from physzoo.io import storage
from physzoo.io.files import write_atomically
from physzoo.rl import episodes
from physzoo.runtime import seeded

TRAINING = Path(__file__).resolve().parent
CONDITIONS = TRAINING.parent / "model_cards" / "conditions.toml"
EPISODES, EPISODE_SEED = 5, 30_000  # no training run or evaluation starts from these seeds
REPLAY_STEPS, REPLAY_STRIDE = 20, 5
MOST_COLUMNS = 8
MOST_LINEAR = 12  # channels of a system that has a linear baseline
BASELINES: dict[str, dict[str, float]] = {}  # by a recipe's data, which several models share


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
        model, data = agent.model, {"env": recipe["env"], "scoring": scoring}
        runs = source(data, agent)
    else:
        runs = source(data := recipe.pop("data"))
        model = subject or pz.fit(recipe.pop("family"), runs.train, **recipe)

    about = runs.about | {"license": "mit", "command": f"python training/release.py {name}"}
    about["summary"], about["units"] = summary or about["summary"], units
    about["scores"] = scores(model, runs, json.dumps([data, bool(agent)]))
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
    print(name, *about["scores"]["rmse"].items(), about.get("returns", ""), sep="\n  ")


def scores(model: pz.Dynamics, runs: Source, key: str) -> dict[str, Any]:
    found = pz.evaluate(model, runs.test, **runs.scoring)
    rmse = {"this model": found.rmse}
    if model.system.domain is None and model.system.size <= MOST_LINEAR:
        if key not in BASELINES:
            with seeded(0):
                linear = pz.fit("linear", runs.train)
            BASELINES[key] = pz.evaluate(linear, runs.test, **runs.scoring).rmse
        rmse["a linear model"] = BASELINES[key]
    rmse["holding the last measurement"] = found.persistence
    if len(found.rmse) > MOST_COLUMNS and not model.system.indices(pz.Velocity):
        pooled = {
            label: np.sqrt(np.mean(np.square([*row.values()]))) for label, row in rmse.items()
        }
        rmse = {label: {"all channels": value} for label, value in pooled.items()}
    length = f"of {runs.scoring['horizon']:g} s" if "horizon" in runs.scoring else "to the end"
    return {"protocol": f"{found.windows} free runs {length}, on the test data.", "rmse": rmse}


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
    plant = Plant(env, agent.model.system)
    wander = episodes.RandomPolicy(plant.bounds, HOLD, np.random.default_rng(0))
    played = {
        label: episodes.evaluate(plant, controller, EPISODES, EPISODE_SEED)
        for label, controller in (("agent", agent), ("random actions", wander))
    }
    seen = played["agent"][0].observations[:: agent.action_repeat]
    # The search for a route magnifies rounding, so such an agent is replayed at its goal.
    seen = seen[-REPLAY_STEPS:] if agent.settings.route else seen[:REPLAY_STEPS]
    agent.reset()
    replay |= {"observations": seen, "actions": np.array([agent.act(row) for row in seen])}
    visited = [*as_trajectories(played["agent"], agent.reader, agent.dt), *runs.test]
    baseline = f"; the linear model is fitted to {runs.train.rows} other such rows"
    baseline *= agent.model.system.size <= MOST_LINEAR
    return {
        "returns": {
            label: [float(e.rewards.sum()) for e in each] for label, each in played.items()
        },
        "range": ranges(agent.model, pz.Trajectories.from_runs(agent.model.system, visited)),
        "data": f"The agent learned from {agent.settings.steps} steps of {env}. Its world model is "
        f"tested on {runs.test.rows} new rows under random or noisy actions{baseline}.",
    }


def catalogue(root: Path) -> None:
    """The index and the cards, from what zoo/ holds."""
    models, rows = {}, []
    stated = tomllib.loads(CONDITIONS.read_text(encoding="utf-8"))["condition"]
    for folder in sorted(path.parent for path in root.glob(f"zoo/*/{storage.CONFIG}")):
        config, model, name = storage.verified(folder)[0], pz.load(folder), folder.name
        summary, settings = config["card"]["summary"], config.get("agent", {}).get("settings")
        if network_free_terms(model) is not None:
            summary += f" ({NO_NETWORK})"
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
    try:
        for name in [] if options.cards else options.names or pz.pretrained():
            start = time.process_time()
            release(name, options.root, options.trained)
            print(f"  {time.process_time() - start:.0f} CPU seconds", flush=True)
    finally:
        catalogue(options.root)


if __name__ == "__main__":
    main()
