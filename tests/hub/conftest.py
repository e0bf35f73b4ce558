import base64
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, and as much of the Hugging Face Hub's API as a push and a pull use."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        content, headers = self.server.files.get(self.path), {}
        if callable(content):
            return content(self)
        if "/resolve/" in self.path:
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            commit = self.server.branches.get((repository, unquote(revision)), revision)
            content = self.server.commits.get(commit, {}).get(name)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content or b"").hexdigest()}
        self.answer(404 if content is None else 200, content or b"", headers)

    do_HEAD = do_GET

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        repository = "/".join(self.path.split("/")[3:5])
        reply = {}
        if self.path == "/api/repos/create":
            server.created.append(json.loads(body))
            reply = {"url": f"{server.url}/owner/made"}
        elif "/branch/" in self.path:
            branch = unquote(self.path.rpartition("/")[2])
            assert not branch.startswith("refs/")
            if main := server.branches.get((repository, "main")):
                server.branches.setdefault((repository, branch), main)
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [file | plain for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            files = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            commit = hashlib.sha1(body).hexdigest()
            branch = repository, unquote(self.path.rpartition("/")[2])
            added = {f["path"]: base64.b64decode(f["content"]) for f in files}
            server.commits[commit] = server.commits.get(server.branches.get(branch), {}) | added
            server.branches[branch] = commit
            reply = {"commitUrl": f"{server.url}/{repository}/commit/{commit}", "commitOid": commit}
        self.answer(200, json.dumps(reply).encode())

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server on loopback, and an empty cache. No other connection can be made."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files, server.commits, server.branches = {}, {}, {}
    server.requests, server.created = [], []
    server.handle_error = lambda *arguments: None  # clients hang up on purpose
    lookup = socket.getaddrinfo

    def only_this_server(host, port, *arguments, **settings):
        assert (host, port) == server.server_address
        return lookup(host, port, *arguments, **settings)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("PHYSZOO_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "none")
    return server
