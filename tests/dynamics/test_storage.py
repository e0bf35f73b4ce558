import json
import os
import pickle
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import physzoo as pz
import zoo
from physzoo.cli import main
from physzoo.io import storage
from physzoo.io.storage import CONFIG, WEIGHTS
from physzoo.models.restoring import restore


@cache
def saved(name):
    model = zoo.make(name)
    return storage.as_json(model.config()), model.state_dict()


def save(folder, name="mlp", **changes):
    text, weights = saved(name)
    storage.save(folder, json.loads(text) | changes, weights, overwrite=True)


def flipped(content):
    return content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]


DAMAGE = [
    (WEIGHTS, flipped, "damaged"),
    (WEIGHTS, lambda content: content[:100], "damaged"),
    (WEIGHTS, lambda content: b"", "damaged"),
    (CONFIG, lambda content: content[:-20], "damaged"),
    (CONFIG, lambda content: content.replace(b'"step": 0.0', b'"step": 0.1'), "edited"),
    (CONFIG, lambda content: content.replace(b'"format": 1', b'"format": 2'), "Upgrade"),
    (CONFIG, lambda content: b'{"model_type": "bert"}', "not physzoo's"),
    (CONFIG, lambda content: b"[" * 10**5, "damaged"),
    (CONFIG, lambda content: b'{"a":' * 40 + b"1" + b"}" * 40, "nested"),
]


@pytest.mark.parametrize(("name", "change", "message"), DAMAGE)
def test_a_bad_file_is_refused_by_name(tmp_path, name, change, message):
    save(tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(pz.PhyszooError, match=f"{name}.*{message}"):
        pz.load(tmp_path)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_an_oversized_or_missing_file_is_refused_by_name(tmp_path, monkeypatch, name):
    save(tmp_path)
    monkeypatch.setitem(storage.MAX_BYTES, name, 2**20)
    os.truncate(tmp_path / name, 2**20 + 1)
    with pytest.raises(pz.PhyszooError, match=f"{name} is over the limit of 1 MiB"):
        pz.load(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(pz.PhyszooError, match=f"{name} is missing"):
        pz.load(tmp_path)


def test_a_config_survives_another_editor_and_system(tmp_path):
    save(tmp_path)
    text = json.dumps(json.loads((tmp_path / CONFIG).read_text()), indent="\t", sort_keys=True)
    (tmp_path / CONFIG).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pz.load(tmp_path).family == "mlp"


def test_loading_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    known = {"known": {"w": f"open({str(tmp_path / 'ran')!r}, 'w')"}}
    for changes in ({"family": "builtins:open"}, {"family": "ude", "options": known}):
        save(tmp_path, **changes)
        with pytest.raises(pz.PhyszooError, match=CONFIG):
            pz.load(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("safetensors.torch.save", lambda tensors: pickle.dumps(Trap()))
        save(tmp_path)
    with pytest.raises(pz.PhyszooError, match=WEIGHTS):
        pz.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_small_config_cannot_ask_for_a_huge_model(tmp_path):
    save(tmp_path, "rssm", options={"recurrent": 4096, "width": 4096})
    with pytest.raises(pz.PhyszooError, match="far larger"):
        pz.load(tmp_path)
    save(tmp_path, "sindy", system={"state": [{"name": f"x{i}"} for i in range(4000)]})
    with pytest.raises(pz.PhyszooError, match="4000 channels"):
        pz.load(tmp_path)
    grid = {"shape": [10**6] * 2, "extent": [1, 1]}
    save(tmp_path, system={"state": [{"name": "a"}, {"name": "b"}], "domain": grid})
    with pytest.raises(pz.PhyszooError, match="more than"):
        pz.load(tmp_path)


@pytest.mark.parametrize("survives", range(3))
def test_an_interrupted_save_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, survives):
    save(tmp_path)
    rename, count = Path.replace, iter(range(survives))

    def failing(path, target):
        if next(count, None) is None:
            raise OSError("No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", failing)
        save(tmp_path, "lnn")
    assert pz.load(tmp_path).family == ("lnn" if survives == 2 else "mlp")


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield (*path, key)
        if isinstance(value[key], dict | list):
            yield from places(value[key], (*path, key))


ODD = [None, True, -1, 0, 3, 4000, 10**9, 10**30, 0.5, float("nan"), "", "q", "x" * 999, [], {}]
ODD += [[0], ["q", "q"], [[]], {"q": 1}, {"w": "9**9**9"}, storage.FUNCTION]


@settings(max_examples=300)
@given(st.sampled_from(zoo.NAMES), st.data())
def test_any_config_with_a_valid_checksum_is_loaded_or_refused(name, data):
    text, weights = saved(name)
    config = json.loads(text)
    *path, key = data.draw(st.sampled_from(list(places(config))))
    reduce(getitem, path, config)[key] = data.draw(st.sampled_from(ODD))
    try:
        model = restore(config, weights, "the file", {})
    except pz.PhyszooError as error:
        assert str(error).startswith("the file")
    else:
        assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())


@given(
    st.sampled_from([CONFIG, WEIGHTS]), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4)
)
def test_no_change_of_bytes_gives_another_model(name, share, inserted, removed):
    with TemporaryDirectory() as scratch:
        save(folder := Path(scratch))
        before, content = storage.verified(folder), (folder / name).read_bytes()
        place = int(share * len(content))
        (folder / name).write_bytes(content[:place] + inserted + content[place + removed :])
        try:
            assert storage.verified(folder) == before
        except pz.PhyszooError as error:
            assert name in str(error)


def test_a_copy_of_an_interrupted_save_in_the_home_folder_loads(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    pz.load("pendulum-sindy").save("~/arm")
    (tmp_path / "arm" / storage.CONFIG).rename(tmp_path / "arm" / storage.NEXT_CONFIG)
    assert main(["pull", "~/arm", "--out", "copy"]) == 0
    assert pz.load("copy").family == "sindy"
