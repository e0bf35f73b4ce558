"""From a name, a folder or an address to a folder on this machine."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from physzoo.errors import PhyszooError, require, unknown
from physzoo.hub import downloads
from physzoo.hub import index as indexes
from physzoo.io import storage
from physzoo.io.files import expanded, locked, write_atomically
from physzoo.io.storage import CONFIG, MAX_BYTES, WEIGHTS

HUB = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


def pull(source: str | Path, *, index: str | Path | None = None) -> Path:
    """The folder that holds a saved model, downloaded into the cache if need be.

    A folder that holds a model wins over a released model of its name. With `index`, a folder or
    an address, `source` is a name in that index. An address may end in `#sha256=` and the checksum
    of its config.json, which covers the weights too.
    """
    if not isinstance(source, str | os.PathLike):
        raise PhyszooError(f"Give a folder, a model's name or an address, not {source!r:.100}.")
    text = os.fspath(source)
    if index is not None:
        return _released(text, index)
    if text.startswith("hf://"):
        return _from_hub(text)
    if downloads.is_address(text):
        address, pinned, digest = text.partition("#sha256=")
        if pinned and not downloads.DIGEST.fullmatch(digest.lower()):
            raise PhyszooError(f"{text}: a SHA-256 checksum is 64 hexadecimal digits.")
        return _from_server(_folder_of(address), digest.lower())
    path = expanded(text)
    if path.name in (CONFIG, WEIGHTS) and path.is_file():
        return path.parent
    if not indexes.NAME.fullmatch(text) or any((path / f).exists() for f in (CONFIG, WEIGHTS)):
        return path
    # A run that was killed before its first save must not be mistaken for a released model.
    return path if path.is_dir() and any(path.glob("*.json")) else _released(text, None)


def repository(address: str) -> tuple[str, str | None]:
    """The repository and the revision in `hf://owner/repo@revision`."""
    match = HUB.fullmatch(address)
    if not match or ".." in address:
        raise PhyszooError(f"Write hf://owner/repo or hf://owner/repo@revision, not {address!r}.")
    return match[1], match[2]


@contextmanager
def hub_errors(address: str) -> Iterator[None]:
    try:
        yield
    except PhyszooError:
        raise
    except Exception as error:  # huggingface_hub passes on whatever its HTTP client raises
        raise PhyszooError(f"{address}: {error}") from error


def _released(name: str, index: str | Path | None) -> Path:
    entries, root = indexes.entries(index), indexes.root(index)
    if name not in entries:
        local = f"The folder {name} holds nothing saved by physzoo. " if index is None else ""
        raise PhyszooError(local + str(unknown("model", name, entries)))
    if downloads.is_address(root):
        return _from_server(f"{root}/{name}", entries[name]["sha256"])
    folder = expanded(root) / name
    _check(storage.read_bytes(folder / CONFIG), entries[name]["sha256"], folder / CONFIG)
    return folder


def _folder_of(address: str) -> str:
    if "?" in address or "#" in address:
        raise PhyszooError(f"{address}: give the address of a model's folder, with no query.")
    return address.removesuffix(f"/{CONFIG}").removesuffix(f"/{WEIGHTS}").rstrip("/")


def _from_server(address: str, digest: str) -> Path:
    """Folders in the cache are named by checksum, so nothing that a server says becomes a path."""
    models, where, content = downloads.cache() / "models", f"{address}/{CONFIG}", b""
    if not digest:
        content = downloads.latest(where, MAX_BYTES[CONFIG], storage.parse_config)
        digest = storage.checksum(content)
    with locked(models / digest) as folder:
        with suppress(PhyszooError):
            _check(storage.read_bytes(folder / CONFIG), digest, folder)
            storage.verified(folder)
            return folder
        content = content or downloads.fetch(where, MAX_BYTES[CONFIG])
        _check(content, digest, where)
        config = storage.parse_config(content, where)
        weights = downloads.fetch(f"{address}/{WEIGHTS}", MAX_BYTES[WEIGHTS])
        _check(weights, config["sha256"], f"{address}/{WEIGHTS}")
        write_atomically(folder / WEIGHTS, weights, overwrite=True)
        write_atomically(folder / CONFIG, content, overwrite=True)
    return folder


def _from_hub(address: str) -> Path:
    name, revision = repository(address)
    hub = require("huggingface_hub", "hub")

    def download(afresh: bool) -> Path:
        with hub_errors(address):
            config = hub.hf_hub_download(name, CONFIG, revision=revision, force_download=afresh)
            folder = Path(config).parent  # named by its commit, which a branch may since have left
            hub.hf_hub_download(name, WEIGHTS, revision=folder.name, force_download=afresh)
        return folder

    folder = download(False)
    try:
        storage.verified(folder)
    except PhyszooError:
        storage.verified(folder := download(True))
    return folder


def _check(content: bytes, digest: str, where: object) -> None:
    if storage.checksum(content) != digest:
        raise PhyszooError(f"{where} is damaged or has changed: its checksum is not {digest}.")
