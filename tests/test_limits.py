"""Each parser at and past its limits (docs/reference), in a process with capped memory and time."""

import json
import subprocess
import sys

import pytest

import physzoo as pz
from physzoo.io import storage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

CAPPED = """
import argparse, resource, sys
from pathlib import Path
from physzoo.errors import PhyszooError

parser, files = sys.argv[1], map(Path, sys.argv[2:])
if parser == "equation":
    from physzoo.system.equations import Expression
    read = lambda path: Expression(path.read_text(), ["x"])
elif parser == "system":
    from physzoo.cli.declaring import read_system
    import physzoo.system.system
    flags = dict.fromkeys(("channels", "limits", "delay"))
    read = lambda path: read_system(argparse.Namespace(system=path, **flags))
elif parser == "config":
    from physzoo.io.storage import verified
    read = lambda path: verified(path.parent)
else:
    from physzoo.hub.index import entries as read

# What the imports took is not the parser's.
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (seconds + 20,) * 2)
for file in files:
    try:
        read(file)
        print("accepted")
    except PhyszooError as error:
        print(ascii(str(error)[-300:]))
"""
STATE = 'state = [{name = "x"}]\n'
ENTRY = {"sha256": "0" * 64, "family": "lnn", "agent": False, "bytes": 1, "summary": ""}


def equation():
    yield "+".join(["x"] * 200), "accepted"
    yield "x" + " " * 20_000 + "+ 1", "20000 characters"
    yield "+".join(["x"] * 9000), "200 nested"
    yield "(" * 9000 + "x" + ")" * 9000, "200 nested"
    yield "-" * 19_000 + "x", "200 nested"
    yield "9**" * 150 + "9", "finite"
    yield "9" * 19_000, "not an arithmetic"


def system():
    yield "state = [" + ",".join(f'{{name="x{i}"}}' for i in range(50_000)) + "]", "accepted"
    yield STATE + "#" * 2**20, "1 MiB"
    yield "state = " + "[" * 500_000, "not TOML"
    yield "state = " + "{a=" * 300_000, "not TOML"
    yield STATE + "a." * 500_000 + "a = 1", "32 parts"
    yield STATE + "[" + '\'a\' . "\\"".' * 80_000 + "a]", "32 parts"
    yield STATE + "#" + '."' + '.\\"' * 300_000, "accepted"
    yield STATE + "a = " + "9" * 1_000_000, "not TOML"


def damaged_json():
    yield "[" * 2**21, "damaged"
    yield '{"a":' * 33 + "1" + "}" * 33, "32 deep"
    yield '{"format":' + "9" * 2**21 + "}", "damaged"
    yield '{"a":[' + "[]," * 2**20 + "[]]}", "no format"


def config():
    yield from damaged_json()
    yield '{"a":[' + "[]," * (2**26 // 3 - 4) + "[]]}", "fit in memory"
    yield " " * (2**26 + 1), "64 MiB"


def index():
    yield from damaged_json()
    yield json.dumps({"format": 1, "models": {f"m{i}": ENTRY for i in range(20_000)}}), "accepted"
    yield " " * (2**22 + 1), "4 MiB"


@pytest.mark.parametrize("cases", [equation, system, config, index])
def test_extreme_input_is_read_or_refused_within_the_caps(tmp_path, cases):
    files, (texts, expected) = [], zip(*cases())
    for place, text in enumerate(texts):
        (folder := tmp_path / str(place)).mkdir()
        (folder / "model.safetensors").touch()
        files.append(folder / f"{cases.__name__}.json")
        files[-1].write_text(text)
    command = [sys.executable, "-c", CAPPED, cases.__name__, *files]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, (done.stdout, done.stderr[-1000:])
    for words, outcome in zip(expected, done.stdout.splitlines(), strict=True):
        assert words in outcome, done.stdout


@pytest.mark.parametrize("kind", ["certificate", "operator"])
def test_a_small_file_cannot_ask_for_a_huge_network(tmp_path, kind):
    system = pz.System([pz.Scalar("y")]).to_dict()
    wide = {"inputs": 1, "outputs": 1, "width": 512, "depth": 32, "held": None, "modes": 4}
    load, config = {
        "certificate": (pz.Certificate.load, {"system": system, "width": 7000}),
        "operator": (pz.load_operator, wide | {"grid": {"shape": [64], "extent": [1]}}),
    }[kind]
    storage.save(tmp_path, {kind: config}, {})
    with pytest.raises(pz.PhyszooError, match="far larger than its weights"):
        load(tmp_path)
