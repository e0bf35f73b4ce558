"""Kill training and saving at random moments, and fill the disk. Needs fork: Linux or macOS.

    python benchmarks/kills.py [--kills 50] [--seed 0]

Half the kills hit `physzoo train`. The folder's agent must then load, and the resumed run must end
with the very weights of an unbroken one. The other half hit a loop that saves two models in turn
into one folder, which must then hold one of them, whole. A full disk is played by RLIMIT_FSIZE,
under which a write stops partway with an OSError. The first failure ends the script with an error.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import physzoo as pz
from physzoo import cli

TINY = "pendulum --steps 400 --eval-episodes 0 --set updates=2 --set batch=8 --quiet"
FORK = multiprocessing.get_context("fork")  # from a warm process, so no kill lands in an import


def train(folder, *flags):
    """Start the run, or resume it. Returns the command's exit status."""
    words = ["--resume", "--quiet"] if (folder / "settings.json").exists() else TINY.split()
    with contextlib.redirect_stdout(io.StringIO()):
        return cli.main(["train", *words, "--out", str(folder), *flags])


def killed(work, seconds):
    """Whether the kill came before `work` ended."""
    process = FORK.Process(target=work)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"it failed by itself: {process.exitcode}"
    return process.exitcode != 0


def on_full_disk(work, room):
    """Run `work`, which must fail, and in words, once a file passes `room` bytes."""

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = work()
        sys.exit(0 if status == 1 and "File too large" in said.getvalue() else 2)

    assert not killed(limited, 600)


def same(model, other):
    a, b = model.state_dict(), other.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_resumes(folder, unbroken, *flags):
    """Returns how far the run had come."""
    reached = "before the first agent"
    if (folder / "model.safetensors").exists() or (folder / "metrics.csv").exists():
        reached = f"with the agent of {pz.load_agent(folder).history[-1]['steps']} steps"
    assert train(folder, *flags) == 0, folder
    agent = pz.load_agent(folder)
    assert same(agent.model, unbroken.model) and same(agent.actor_critic, unbroken.actor_critic), (
        folder
    )
    return reached


def training(scratch, kills, chance):
    assert train(scratch / "unbroken") == 0
    unbroken, began = pz.load_agent(scratch / "unbroken"), time.perf_counter()
    killed(lambda: train(scratch / "timed"), 600)
    seconds, tally, folder = time.perf_counter() - began, Counter(), scratch / "run"
    while tally.total() < kills:
        shutil.rmtree(folder, ignore_errors=True)
        if killed(lambda: train(folder), chance.uniform(0, seconds)):
            tally[assert_resumes(folder, unbroken)] += 1
    print(f"{kills} kills of train, each resumed to the unbroken run's weights: {dict(tally)}")

    # The disk fills while a finished run is given more steps.
    more, size = ("--steps", "500"), (scratch / "unbroken/model.safetensors").stat().st_size
    assert train(scratch / "timed", *more) == 0
    longer, rooms = pz.load_agent(scratch / "timed"), (size // 2, 2000, 0)[:kills]
    for room in rooms:
        folder = shutil.copytree(scratch / "unbroken", scratch / f"full-{room}")
        on_full_disk(lambda: train(folder, *more), room)  # noqa: B023
        assert same(pz.load_agent(folder).actor_critic, unbroken.actor_critic)
        assert_resumes(folder, longer, *more)
    print(f"{len(rooms)} full disks in train: the last agent loaded, and the run resumed")


def saving(scratch, kills, chance):
    models, folder = [pz.load(name) for name in ("cartpole-mlp", "duffing-nss")], scratch / "model"
    models[0].save(folder)

    def save_for_ever():
        for model in itertools.cycle(models):
            model.save(folder, overwrite=True)

    def save_once():
        try:
            models[1].save(folder, overwrite=True)
        except OSError as error:
            print(error, file=sys.stderr)
            return 1

    tally = Counter()
    for _ in range(kills):
        assert killed(save_for_ever, chance.uniform(0.05, 0.2))
        found = pz.load(folder)
        assert any(same(found, model) and found.family == model.family for model in models)
        tally[found.family] += 1
    partial = len(list(folder.glob(".*.partial")))
    print(f"{kills} kills of save left a whole model: {dict(tally)}; {partial} cut a write short")

    models[0].save(folder, overwrite=True)
    for room in (0, 100, 2000):
        on_full_disk(save_once, room)
        assert same(pz.load(folder), models[0])
    print("3 full disks in save: the old model loaded")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        chance = random.Random(options.seed)
        saving(Path(name), options.kills // 2, chance)
        training(Path(name), options.kills - options.kills // 2, chance)
