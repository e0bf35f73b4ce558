import html
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from hypothesis import given
from hypothesis import strategies as st
from rigs import PENDULUM, pendulum, simulate

import physzoo as pz
from physzoo.envs.plant import Plant
from physzoo.hub.cards import card, over_linear, parts, plain
from physzoo.hub.index import ZOO, entries
from physzoo.io import storage
from physzoo.rl.episodes import evaluate

ROOT = Path(__file__).parents[2]
FORMAT_1 = sorted(Path(__file__).with_name("format1").iterdir())  # saved by 0.2.0
pytestmark = pytest.mark.filterwarnings("ignore::physzoo.errors.FitWarning")


def replay(source):
    stored = safetensors.numpy.load_file(pz.pull(source) / "replay.safetensors")
    model = pz.load(source)
    x = model.predict(stored["t"], stored["x"][:1], stored["u"])[stored["rows"]]
    assert np.abs((x - stored["x"]) / model.scales.spread.numpy()).max() < 1e-4
    if "actions" in stored:
        agent = pz.load_agent(source)
        actions = np.array([agent.act(row) for row in stored["observations"]])
        assert actions == pytest.approx(stored["actions"], abs=1e-4)
    return stored


@pytest.mark.parametrize("name", pz.pretrained())
def test_a_released_model_repeats_its_stored_run(name):
    assert ("actions" in replay(name)) == entries()[name]["agent"]


@pytest.mark.parametrize("name", pz.pretrained())
def test_a_released_model_has_a_recipe_and_a_card_with_its_scores(name):
    assert list(ROOT.glob(f"training/**/{name}.toml"))
    text = (ROOT / "model_cards" / f"{name}.md").read_text(encoding="utf-8")
    assert yaml.safe_load(text.split("---")[1])["library_name"] == "physzoo"
    assert (ROOT / "model_cards" / re.search(r"!\[.*\]\((.*)\)", text)[1]).is_file()
    about = storage.verified(pz.pull(name))[0]["card"]
    for label, errors in about["scores"]["rmse"].items():
        assert " | ".join([label, *(f"{error:.3g}" for error in errors.values())]) in text
    assert about.get("source") in (None, "simulated") or about["credit"] in text


@pytest.mark.parametrize("name", pz.pretrained())
def test_a_released_model_is_what_its_name_says_and_beats_a_linear_one(name):
    model, (config, _) = pz.load(name), storage.verified(pz.pull(name))
    family = next(parts(model)).family
    assert name.endswith(f"-{family}") and ("pixels" in name) == bool(
        config.get("agent", {}).get("camera")
    )
    if model.system.domain is not None:
        has_network = any(key.startswith("network.") for key in model.state_dict())
        assert has_network == (family != "pde")
        assert ("holds no neural network" in card(pz.Projected(model), name)) != has_network
    shares = over_linear(config["card"]["scores"])
    assert len(shares) == 3 and (family == "linear" or max(shares.values()) <= 0.8)


@pytest.mark.parametrize("path", sorted(ROOT.glob("training/agents/*.toml")), ids=lambda p: p.stem)
def test_an_agents_card_names_what_its_recipe_changes(path):
    recipe = tomllib.loads(path.read_text(encoding="utf-8"))
    changed = recipe.keys() - {"summary", "env", "model", "steps", "seed", "action_repeat"}
    changed -= {"observe"}
    changed -= {"route"} if recipe.get("route") == 0 else set()
    text = (ROOT / "model_cards" / f"{path.stem}.md").read_text(encoding="utf-8")
    line = re.search(r"not trained with the defaults.*", text)
    assert bool(line) == bool(changed)
    assert all(setting in line[0] for setting in changed)


def test_a_card_points_out_where_a_linear_model_does_as_well():
    rmse = {"this model": {"q": 0.9, "w": 0.1}, "a linear model": {"q": 1.0, "w": 1.0}}
    about = {"scores": {"protocol": "Free runs.", "rmse": rmse}}
    assert "On q, this model is little" in card(pz.load("duffing-phnn"), "arm", about)


def test_the_cards_and_the_index_are_what_the_release_script_writes(tmp_path):
    shutil.copytree(ROOT / "zoo", tmp_path / "zoo")
    command = [sys.executable, ROOT / "training" / "release.py", "--cards", "--root", tmp_path]
    subprocess.run(command, check=True, timeout=300)
    for path in [ROOT / "zoo" / "index.json", *ROOT.glob("model_cards/*.md")]:
        assert (tmp_path / path.relative_to(ROOT)).read_bytes() == path.read_bytes(), path.name
    stated = tomllib.loads((ROOT / "model_cards" / "conditions.toml").read_text(encoding="utf-8"))
    assert {name for each in stated["condition"] for name in each["models"]} <= set(entries())


def test_a_released_route_still_swings_up_the_acrobot():
    [episode] = evaluate(Plant("acrobot"), pz.load_agent("acrobot-lnn"), 1)
    assert episode.rewards.sum() > 900


@pytest.mark.parametrize("folder", FORMAT_1, ids=lambda folder: folder.name)
def test_what_was_saved_in_format_1_still_loads_and_runs_alike(folder):
    """If this fails, users' files break too: raise the format, and keep reading this one."""
    assert ("actions" in replay(folder)) == (folder.name == "agent")


def test_a_card_of_a_users_model_gives_held_out_errors_and_keeps_names_as_text():
    names = ["<b>pôle</b> | *1*", "a_b\n# [x](y)"]
    data = simulate(PENDULUM, pendulum, runs=5, rows=120)
    system = pz.System([pz.Angle(names[0]), pz.Velocity(names[1], of=names[0])], data.system.inputs)
    model = pz.fit("lnn", pz.Trajectories(system, data.t, data.x, data.u))
    text = card(pz.Projected(model), "hf://owner/arm")
    assert f"| this model | {model.facts['held_out']['model']['rmse'][-1][0]:.3g} |" in text
    assert "projected(lnn)" in text and "<b>" not in text and "\n# [" not in text
    assert all(f"\n| {plain(name)} |" in text for name in names)


@given(st.text(st.sampled_from("a_é *`|\\<>&;[]()#$~\"'"), max_size=12))
def test_escaped_text_reads_back(text):
    assert not set(re.sub(r"\\.", "", plain(text))) & set("*`|<>[]#$~")
    assert html.unescape(re.sub(r"\\(.)", r"\1", plain(text))) == text


def test_the_zoo_has_every_family_and_fits_in_a_wheel():
    released = {entry["family"] for entry in entries().values()}
    assert len(pz.pretrained()) >= 20 and set(pz.families()) - released == {"body"}
    assert sum(path.stat().st_size for path in ZOO.glob("*/*")) < 15e6
