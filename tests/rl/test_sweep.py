import csv
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

import physzoo as pz
from physzoo.cli import main
from physzoo.rl.sweep import _cluster

# Its first worker dies in the middle of the run.
MORTAL = """
    import os, pathlib, gymnasium, plants

    class Mortal(plants.Sled):
        def step(self, action):
            mark = pathlib.Path(__file__).with_name("died")
            if self.steps == 90 and not mark.exists():
                mark.touch()
                os._exit(1)
            return super().step(action)

    gymnasium.register("Mortal-v0", Mortal)
"""


def test_a_sweep_on_loopback_outlives_a_lost_worker_and_reports_failures(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "mortal.py").write_text(textwrap.dedent(MORTAL))
    folders = [
        tmp_path,
        os.path.dirname(os.path.dirname(__file__)),
        os.environ.get("PYTHONPATH", ""),
    ]
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    out, flags = tmp_path / "sweep", "--steps 120 --eval-episodes 1 --set updates=2 --seeds 0 1"
    with _cluster(None, 1) as ray:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        commands = [" ".join(child.cmdline()) for child in psutil.Process().children(True)]
        assert not any("dashboard.py" in command for command in commands)
        assert (
            main(["sweep", "mortal:Mortal-v0", "Nothing-v0", "--out", str(out), *flags.split()])
            == 1
        )
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        guest = ["sweep", "mortal:Mortal-v0", "--address", address, "--out", tmp_path / "guest"]
        subprocess.run([sys.executable, "-m", "physzoo", *guest, *flags.split()[:-1]], check=True)
        assert len(ray._private.state.jobs()) == 2
    assert (tmp_path / "guest" / "results.csv").read_text().splitlines()[1].split(",")[2] == "1"
    assert (tmp_path / "died").exists() and (out / "curves.png").exists()
    assert "Cannot open the environment 'Nothing-v0'" in capsys.readouterr().err
    with (out / "results.csv").open() as file:
        good, bad = csv.DictReader(file)
    assert (good["runs"], good["failures"], bad["runs"]) == ("2", "", "0")
    assert float(good["low"]) < float(good["mean"]) < float(good["high"])
    with pytest.raises(pz.PhyszooError, match="in use"):
        pz.sweep("pendulum", out=out)
