"""Each writer is stopped before each change to its folder, and meets a full disk."""

import errno
import itertools
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import physzoo as pz
from physzoo.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")
WATCHERS = []
sys.addaudithook(lambda event, given: WATCHERS and WATCHERS[0](event, given))


@cache
def model(version):
    return pz.load(("driven-pendulum-ude", "duffing-phnn")[version])


@cache
def cube(version):
    from physzoo.models.table import build

    mjcf = f'<mujoco><worldbody><body><joint name="j"/><geom size="{version + 1}"/></body>'
    mjcf += "</worldbody></mujoco>"
    return build("mujoco", pz.read_system(mjcf), mjcf=mjcf)


def exported(format):
    return lambda version, out: pz.export(model(version), out, format, overwrite=True)


def mpc(version, out):
    controller = pz.MPC(model(0), "q**2", horizon=2 + version)
    pz.export(controller, out, overwrite=True)


def report(version, out):
    t, u = 0.02 * np.arange(30), np.ones(30)
    x = model(version).predict(t, [[0.1, 0]], u)
    data = pz.Trajectories(model(version).system, [t], [x], [u])
    pz.report(model(version), data, out / "report.html", overwrite=True)


def prediction(version, out):
    (log := out.parent / "log.csv").write_text(f"t,q,w,torque\n0,{version},0,0\n0.1,,,0\n")
    words = ["driven-pendulum-ude", str(log), "--out", str(out / "x.csv"), "--overwrite"]
    if main(["predict", *words]):
        raise OSError


def field(version, out):
    np.savez(log := out.parent / "log.npz", t=[0, 0.02], u=np.full((2, 64), version))
    if main(["predict", "burgers-pde", str(log), "--out", str(out / "x.npz"), "--overwrite"]):
        raise OSError


WRITERS = {format: exported(format) for format in ("c", "onnx", "casadi", "fmu")} | {
    "mpc": mpc,
    "report": report,
    "prediction": prediction,
    "field": field,
    "mjcf": lambda version, out: cube(version).write_mjcf(out / "robot.xml", overwrite=True),
}


def shown(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def moments(folder, work):
    """What the folder shows before each opening, renaming or removal in it."""
    found = []

    def watch(event, given):
        if event in ("open", "os.rename", "os.remove") and str(folder) in str(given[0]):
            is_written = event == "open" and given[2] & (os.O_WRONLY | os.O_RDWR)
            assert not is_written or Path(given[0]).name.startswith("."), "written in place"
            WATCHERS.clear()
            found.append(shown(folder))
            WATCHERS.append(watch)

    WATCHERS.append(watch)
    try:
        work()
    finally:
        WATCHERS.clear()
    return found


@pytest.mark.parametrize("name", WRITERS)
def test_a_kill_or_a_full_disk_never_leaves_old_and_new_files_mixed(name, tmp_path, monkeypatch):
    write, out, kept = WRITERS[name], tmp_path / "out", tmp_path / "kept"
    write(0, out)
    old = shown(shutil.copytree(out, kept))
    seen = moments(out, lambda: write(1, out))
    new = shown(out)
    assert len(seen) >= 2 and all(old.get(file) != new[file] for file in new)
    assert all(each.items() <= old.items() or each.items() <= new.items() for each in seen)

    def fsync(_):  # the last file finds no room
        if next(calls) == len(new):
            raise OSError(errno.ENOSPC, "No space left on device")

    calls = itertools.count(1)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError):
        write(1, kept)
    assert shown(kept) == old and not list(kept.glob(".*.partial"))


def test_a_solution_never_lies_beside_the_table_of_another(tmp_path):
    def solve(start):
        text = f'equations = "y_t = -y"\nover.t = [0, 1]\nconditions."t=0" = "y = {start}"'
        (problem := tmp_path / "problem.toml").write_text(text)
        assert main(["solve", str(problem), "--out", str(out), "--overwrite"]) == 0

    out = tmp_path / "out"
    solve(1)
    old, seen = shown(out), moments(out, lambda: solve(2))
    assert old != shown(out) and any("solution.csv" not in each for each in seen)
    assert all(each in (old, shown(out)) for each in seen if "solution.csv" in each)
