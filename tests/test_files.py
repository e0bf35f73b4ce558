"""One writer at a time, and ~ in every path."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.cli import main
from physzoo.hub import downloads
from physzoo.hub.index import ZOO
from physzoo.io import files, storage
from physzoo.rl.run_folder import RunFolder

WRITERS = 4


def winners(write):
    """The numbers of the writers that were not refused, of several that start together."""
    gate = threading.Barrier(WRITERS)

    def attempt(number):
        gate.wait()
        try:
            return write(number) is None
        except pz.PhyszooError:
            return False

    with ThreadPoolExecutor(WRITERS) as pool:
        return [number for number, won in enumerate(pool.map(attempt, range(WRITERS))) if won]


def save(folder, number, **options):
    storage.save(folder, {"by": number}, {"by": torch.tensor([number])}, **options)


@pytest.mark.parametrize("trial", range(10))
def test_one_writer_of_a_file_wins(tmp_path, trial):
    (winner,) = winners(lambda number: files.write_atomically(tmp_path / "a", str(number)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": str(winner)}


@pytest.mark.parametrize("overwrite", [False, True] * 5)
def test_a_folder_holds_the_whole_of_one_save(tmp_path, overwrite):
    won = winners(lambda number: save(tmp_path, number, overwrite=overwrite))
    config, tensors = storage.read(tmp_path)
    assert len(won) == (WRITERS if overwrite else 1)
    assert config["by"] == tensors["by"].item() and config["by"] in won
    assert {path.name for path in tmp_path.iterdir()} == {storage.CONFIG, storage.WEIGHTS}


def test_a_lock_excludes_although_each_holder_removes_its_file(tmp_path):
    inside = []

    def visit(number):
        for _ in range(30):
            with files.locked(tmp_path), files.locked(tmp_path):
                inside.append(number)
                time.sleep(0.001)
                assert inside == [number]
                inside.pop()

    assert len(winners(visit)) == WRITERS and not list(tmp_path.iterdir())


def test_only_the_run_saves_into_its_folder(tmp_path):
    with RunFolder(tmp_path).claimed({}, resume=False):
        assert winners(lambda number: save(tmp_path, number, overwrite=True)) == []
        save(tmp_path, 7)
    assert storage.read(tmp_path)[0]["by"] == 7 and not list(tmp_path.glob(".*"))


def test_a_folder_that_is_claimed_refuses_a_sweep(tmp_path):
    with files.claimed(tmp_path):
        assert winners(lambda _: pz.sweep("pendulum", out=tmp_path, resume=True)) == []


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    assert not (tmp_path / "~").exists()


def test_writes_and_reads_expand_the_home_folder(home):
    files.write_atomically("~/rig.toml", "a = 1")
    save("~/saved", 3)
    assert files.read_toml("~/rig.toml") == {"a": 1} and storage.read("~/saved")[0]["by"] == 3
    with pytest.raises(pz.PhyszooError, match="already exists"):
        files.refuse_existing("~/rig.toml")
    assert main(["pull", "pendulum-sindy", "--out=~/arm"]) == 0
    assert pz.load(home / "arm").family == "sindy"


def test_readers_expand_the_home_folder(home, monkeypatch):
    files.write_atomically("~/logs/a.csv", "t,y\n0,1\n1,2\n")
    for source in ("~/logs", "~/logs/*.csv", "~/logs/a.csv"):
        assert pz.read_logs(source, pz.System([pz.Scalar("y")])).rows == 2
    np.save(home / "field.npy", np.zeros((3, 8)))
    system = pz.System([pz.Scalar("y")], domain=pz.Grid((8,), (1.0,)))
    assert pz.read_fields("~/field.npy", system, step=1).rows == 3
    shutil.copytree(ZOO / "pendulum-sindy", home / "pendulum-sindy")
    shutil.copy(ZOO / "index.json", home)
    assert pz.pull("pendulum-sindy", index="~") == home / "pendulum-sindy"
    monkeypatch.setenv("PHYSZOO_CACHE", "~/cache")
    assert downloads.cache() == home / "cache"
