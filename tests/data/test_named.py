import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import physzoo as pz
from physzoo.data.named import manifest

LOG = b"volts,level\n1,2\n3,4\n5,6\n7,8\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files`, notes the `requests`, and has a `manifest` that points to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            self.send_response(200 if self.path in served.files else 404)
            self.end_headers()
            self.wfile.write(served.files.get(self.path, b""))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("PHYSZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PHYSZOO_DATA", raising=False)
    served = HTTPServer(("127.0.0.1", 0), Handler)
    served.files, served.requests, served.manifest = {}, [], tmp_path / "tank.toml"
    served.manifest.write_text(f"""
        source = "the tank's page"
        folder = "tank"
        url = "http://127.0.0.1:{served.server_port}"
        state = [{{name = "level"}}]
        inputs = [{{name = "volts"}}]
        logs = {{step = 0.5}}
        files."log.csv".sha256 = "{hashlib.sha256(LOG).hexdigest()}"
        splits.train = [{{file = "log.csv", rows = [0, 2]}}]
        splits.test = [{{file = "log.csv", rows = [2, 4]}}]
    """)
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


def zipped():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("files/log.csv", LOG)
    return stream.getvalue()


@pytest.mark.parametrize("content", [LOG, zipped()], ids=["plain", "zipped"])
def test_a_file_is_downloaded_once_and_split(server, content):
    server.files["/log.csv"] = content
    train, test = (pz.dataset(server.manifest, split)[0] for split in ("train", "test"))
    assert (train.x[:, 0].tolist(), test.x[:, 0].tolist()) == ([2, 4], [6, 8])
    assert test.t.tolist() == [0, 0.5] and len(server.requests) == 1


def test_a_changed_file_is_refused_and_not_kept(server, tmp_path):
    server.files["/log.csv"] = LOG + b"9,9\n"
    with pytest.raises(pz.PhyszooError, match="checksum"):
        pz.dataset(server.manifest)
    assert not list(tmp_path.glob("cache/**/*.csv"))


def test_a_failed_download_says_where_to_put_the_file(server, tmp_path):
    with pytest.raises(pz.PhyszooError, match=r"404.*the tank's page.*PHYSZOO_DATA"):
        pz.dataset(server.manifest)
    (tmp_path / "tank").mkdir()
    (tmp_path / "tank/log.csv").write_bytes(LOG)
    assert pz.dataset(server.manifest, folder=tmp_path).rows == 2 and len(server.requests) == 1


def test_every_real_file_has_a_checksum_and_credit():
    real = [found for found in map(manifest, pz.datasets()) if found["source"] != "simulated"]
    assert len(real) >= 5
    for found in real:
        assert found["credit"] and found["licence"] and pz.System.from_dict(found)
        for part in (part for split in found["splits"].values() for part in split):
            assert len(found["files"][part["file"]]["sha256"]) == 64


def test_simulated_runs_follow_the_seed_and_the_split():
    first, again, test = (pz.dataset("duffing", split).x[0] for split in ("train", "train", "test"))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first[:, 0], test[:, 0]) and np.isnan(first[:, 1]).all()
    assert pz.dataset("spring-chain", "test").system.domain is not None
    with pytest.raises(pz.PhyszooError, match="Did you mean 'duffing'"):
        pz.dataset("dufing")
