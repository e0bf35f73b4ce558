"""The list of released models. It needs only the standard library, so `physzoo list` is instant.

An index is `index.json` in a folder, with one subfolder for each model that it names.
"""

import re
from pathlib import Path
from typing import Any

from physzoo.errors import PhyszooError
from physzoo.hub import downloads
from physzoo.io import storage
from physzoo.io.files import shipped

ZOO = shipped("zoo")
INDEX = "index.json"
MAX_BYTES = 2**22
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,99}")
FIELDS = {"sha256": str, "family": str, "agent": bool, "bytes": int, "summary": str}


class Listing(list[str]):
    """A list of names that prints each beside its summary, since a name alone can mislead."""

    summaries: dict[str, str]

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        lines = (f"{name:{width}}  {self.summaries.get(name, '')}" for name in self)
        return "\n".join(lines) or "[]"


def pretrained(index: str | Path | None = None) -> list[str]:
    """The names of the released models, or of those in another index. Print it for summaries."""
    models = entries(index)
    names = Listing(models)
    names.summaries = {name: entry["summary"] for name, entry in models.items()}
    return names


def entries(index: str | Path | None = None) -> dict[str, dict[str, Any]]:
    """By name: the checksum of a model's config, which covers its weights, and what it is."""
    where = f"{root(index)}/{INDEX}"
    if downloads.is_address(where):
        return parse(downloads.latest(where, MAX_BYTES, parse), where)
    return parse(storage.read_bytes(Path(where), MAX_BYTES), where)


def root(index: str | Path | None) -> str:
    """The folder or the address that holds an index's models."""
    return str(ZOO if index is None else index).removesuffix(INDEX).rstrip("/") or "."


def parse(content: bytes, where: str) -> dict[str, dict[str, Any]]:
    index = storage.parse(content, where)
    storage.check_format(index, where)
    models = index.get("models")
    if not isinstance(models, dict):
        raise PhyszooError(f"{where} is damaged, or is no index: it lists no models.")
    for name, entry in models.items():
        if not NAME.fullmatch(name):
            raise PhyszooError(
                f"{where} lists {name[:100]!r}. A model's name holds only a-z, 0-9, - and _."
            )
        for field, kind in FIELDS.items():
            value = entry.get(field) if isinstance(entry, dict) else None
            is_valid = type(value) is kind
            if not is_valid or (field == "sha256" and not downloads.DIGEST.fullmatch(str(value))):
                raise PhyszooError(f"{where} is damaged: {name} has no valid {field}.")
        if not 0 <= entry["bytes"] < 2**40:
            raise PhyszooError(f"{where} is damaged: {name} has no valid bytes.")
        # It is printed, so it must not move a terminal's cursor.
        entry["summary"] = "".join(c if c.isprintable() else " " for c in entry["summary"])
    return models
