import json
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import physzoo as pz
import zoo
from physzoo.cli import main
from physzoo.hub import index
from physzoo.io import storage

FILES = storage.CONFIG, storage.WEIGHTS


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def publish(server, folder, seed=0):
    """A model at /arm, and an index that lists it."""
    model = zoo.scrambled("mlp", seed=seed)
    model.save(folder, overwrite=True)
    server.files |= {f"/arm/{name}": (folder / name).read_bytes() for name in FILES}
    server.files["/index.json"] = listing("arm", storage.checksum(server.files["/arm/config.json"]))
    return model


def listing(name, digest="0" * 64, **changes):
    entry = {"sha256": digest, "family": "mlp", "agent": False, "bytes": 1, "summary": "An arm"}
    return json.dumps({"format": 1, "models": {name: entry | changes}}).encode()


def test_an_address_is_cached_and_follows_a_change(server, tmp_path):
    first, address = publish(server, tmp_path / "arm"), f"{server.url}/arm"
    for spelling in (address, address + "/", address + "/config.json"):
        assert same(pz.load(spelling), first)
    assert server.requests.count(("GET", "/arm/model.safetensors")) == 1
    second = publish(server, tmp_path / "arm", seed=1)
    assert same(pz.load(address), second) and not same(first, second)
    server.files["/arm/config.json"] = lambda handler: handler.answer(503)
    with pytest.warns(UserWarning, match="cached copy"):
        assert same(pz.load(address), second)


def test_a_pinned_address_needs_the_server_once_and_refuses_a_change(server, tmp_path):
    publish(server, tmp_path / "arm")
    address = f"{server.url}/arm#sha256={storage.checksum(server.files['/arm/config.json'])}"
    folder = pz.pull(address)
    assert pz.pull(address) == folder and len(server.requests) == 2
    (folder / storage.WEIGHTS).write_bytes(b"rot")
    storage.verified(pz.pull(address))
    (folder / storage.WEIGHTS).unlink()
    publish(server, tmp_path / "arm", seed=1)
    with pytest.raises(pz.PhyszooError, match=r"config\.json is damaged or has changed"):
        pz.pull(address)


def endless(handler):
    handler.send_response(200)
    handler.end_headers()
    while True:
        handler.wfile.write(bytes(2**16))


FAULTS = {
    "checksum": b"other bytes",
    "404": None,
    "Cannot download": lambda handler: handler.answer(200, b"half", {"Content-Length": 999}),
    "over the limit": lambda handler: handler.answer(200, b"", {"Content-Length": 2**40}),
    "limit of 1 MiB": endless,
    "use https": lambda handler: handler.answer(
        302, b"", {"Location": handler.server.url.replace("http", "ftp")}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_download_is_refused_and_leaves_nothing(server, tmp_path, monkeypatch, message):
    publish(server, tmp_path / "arm")
    monkeypatch.setitem(storage.MAX_BYTES, storage.WEIGHTS, 2**20)
    server.files["/arm/model.safetensors"] = FAULTS[message]
    with pytest.raises(pz.PhyszooError, match=message):
        pz.load(f"{server.url}/arm")
    assert not list((tmp_path / "cache" / "models").glob("*/*"))


def test_two_processes_pull_at_once_and_download_once(server, tmp_path):
    model = publish(server, tmp_path / "arm")
    weights = server.files["/arm/model.safetensors"]

    def slowly(handler):
        """Not before both have asked for the index, so that they meet at the lock."""
        for _ in range(600):
            time.sleep(0.1 * (server.requests.count(("GET", "/index.json")) < 2))
        handler.answer(200, headers={"Content-Length": len(weights)})
        time.sleep(0.6)
        handler.wfile.write(weights)

    server.files["/arm/model.safetensors"] = slowly
    command = [sys.executable, "-m", "physzoo", "pull", "arm", "--index", server.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    results = [
        p.communicate(timeout=120) for p in [subprocess.Popen(command, **pipes) for _ in "ab"]
    ]
    assert results[0][0] == results[1][0] and same(pz.load(results[0][0].strip()), model)
    assert server.requests.count(("GET", "/arm/model.safetensors")) == 1
    assert "100%" in results[0][1] + results[1][1]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..", "a\\..\\..\\out", "a\n", "{}/out"])
def test_an_index_cannot_write_outside_the_cache(server, tmp_path, name):
    name = name.format(tmp_path)
    for content in (listing(name), listing("arm", name)):
        server.files["/index.json"] = content
        with pytest.raises(pz.PhyszooError, match=r"index\.json"):
            pz.pull(next(iter(json.loads(content)["models"])), index=server.url)
    assert not list(tmp_path.iterdir())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)


@given(
    st.binary(max_size=40)
    | JSON.map(lambda value: json.dumps({"format": 1, "models": value}).encode())
    | st.builds(lambda k, v: listing("a", **{k: v}), st.sampled_from(list(index.FIELDS)), JSON)
)
def test_any_index_is_read_or_refused_by_name(content):
    try:
        models = index.parse(content, "the index")
    except pz.PhyszooError as error:
        assert "the index" in str(error)
    else:
        assert all(entry["summary"].isprintable() for entry in models.values())


def test_an_index_has_limits(tmp_path):
    deep = b'{"format": 1, "models": ' + b"[" * 40 + b"]" * 40 + b"}"
    for content, message in ((deep, "nested"), (b"[" * 10**6, "damaged"), (bytes(2**23), "4 MiB")):
        (tmp_path / "index.json").write_bytes(content)
        with pytest.raises(pz.PhyszooError, match=message):
            pz.pretrained(tmp_path)


def test_a_folder_wins_over_a_name_and_a_typo_gets_a_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cartpole-lnn").mkdir()
    assert pz.load("cartpole-lnn").system.size == 4
    zoo.make("mlp").save("cartpole-lnn")
    assert pz.load("cartpole-lnn").family == "mlp"
    with pytest.raises(pz.PhyszooError, match="Did you mean 'cartpole-lnn'"):
        pz.load("cartpole-lnnn")
    with pytest.raises(pz.PhyszooError, match="no agent"):
        pz.load_agent("cartpole-lnn")


def test_the_commands_list_and_copy(tmp_path, capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[0] for line in lines] == pz.pretrained()
    command = ["pull", "cartpole-lnn", "--out", str(tmp_path)]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    assert same(pz.load(tmp_path), pz.load("cartpole-lnn"))


def test_listing_imports_no_heavy_library():
    code = (
        "import sys, physzoo, physzoo.cli; physzoo.pretrained(); physzoo.cli.main(['list']);"
        "assert not {'torch', 'numpy', 'requests', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=60)


def test_a_push_comes_back_by_branch_and_by_commit(hub, tmp_path):
    first, second = (zoo.scrambled("lnn", seed=seed) for seed in range(2))
    pinned = pz.push(first, "hf://owner/arm", license="mit")
    assert hub.created[0].get("visibility") == "private" or hub.created[0]["private"]
    text = hub.commits[pinned.partition("@")[2]]["README.md"].decode()
    assert "license: mit" in text and 'pz.load("hf://owner/arm")' in text
    assert same(pz.load("hf://owner/arm"), first)
    pz.push(second, "owner/arm")
    assert same(pz.load("hf://owner/arm@main"), second) and same(pz.load(pinned), first)
    (pz.pull(pinned) / storage.WEIGHTS).write_bytes(b"rot")
    assert same(pz.load(pinned), first)
    for address in ("hf://owner/none", "hf://owner/arm@none", "hf://owner", "hf://a/b@../c"):
        with pytest.raises(pz.PhyszooError, match=address):
            pz.load(address)


def test_a_released_model_is_pushed_with_its_scores_and_picture(hub):
    assert main(["push", "cartpole-lnn", "hf://owner/cart@next"]) == 0
    files = hub.commits[hub.branches["owner/cart", "next"]]
    assert b"a linear model" in files["README.md"] and files["picture.png"].startswith(b"\x89PNG")
    assert same(pz.load("hf://owner/cart@next"), pz.load("cartpole-lnn"))


def card_on(hub, branch):
    return hub.commits[hub.branches["owner/arm", branch]]["README.md"]


@pytest.mark.parametrize("branch", ["main", "trial/2"])
def test_a_push_keeps_a_readme_that_someone_wrote(hub, branch):
    hub.commits["a" * 40] = {"README.md": b"Our rig, in our words."}
    hub.branches["owner/arm", "main"] = "a" * 40
    with pytest.warns(UserWarning, match="keeps its own README.md"):
        pinned = pz.push("pendulum-sindy", f"owner/arm@{branch}")
    assert card_on(hub, branch) == b"Our rig, in our words." and pz.load(pinned).family == "sindy"
    assert main(["push", "pendulum-sindy", f"owner/arm@{branch}", "--replace-card"]) == 0
    assert b"pz.load" in card_on(hub, branch)


def test_a_generated_card_follows_the_model_until_it_is_edited(hub):
    pz.push("pendulum-sindy", "owner/arm")
    pinned = pz.push("cartpole-lnn", "owner/arm")
    assert b"cart" in card_on(hub, "main")
    edited = hub.commits[pinned.partition("@")[2]]["README.md"] = card_on(hub, "main") + b"Note"
    with pytest.warns(UserWarning, match="keeps its own"):
        pz.push("pendulum-sindy", "owner/arm")
    assert card_on(hub, "main") == edited


@pytest.mark.parametrize("revision", ["next", "refs/pr/3"])
def test_a_push_to_a_revision_leaves_main_alone(hub, revision):
    pinned = pz.push("pendulum-sindy", "owner/arm")
    pz.push("cartpole-lnn", f"owner/arm@{revision}")
    assert f'pz.load("hf://owner/arm@{revision}")'.encode() in card_on(hub, revision)
    assert [pz.load(f"hf://owner/arm@{r}").family for r in ("main", revision)] == ["sindy", "lnn"]
    with pytest.raises(pz.PhyszooError, match="names a commit"):
        pz.push("cartpole-lnn", pinned)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(pz.PhyszooError, match=r'pip install "physzoo\[hub\]"'):
        pz.load("hf://owner/arm")
