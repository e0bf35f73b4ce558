"""Writes that either happen whole or not at all, and TOML read within limits."""

import os
import re
import tomllib
import uuid
from pathlib import Path
from typing import Any

from physzoo.errors import PhyszooError

MAX_TOML = 2**20  # bytes
# tomllib takes time and memory by the square of the parts of a key such as a.b.c.
LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){32}""")


def write_atomically(path: str | Path, content: str | bytes, *, overwrite: bool = False) -> None:
    """Write a file, creating its folder. An existing file is replaced only when asked."""
    path = Path(path)
    if not overwrite:
        refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_existing(*paths: str | Path) -> None:
    for path in paths:
        if Path(path).exists():
            raise PhyszooError(f"{path} already exists. Choose another name, or ask to overwrite.")


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise PhyszooError(f"{path}: there is no such file.")
    if path.stat().st_size > MAX_TOML:
        raise PhyszooError(f"{path} is over 1 MiB, the limit for a TOML file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not LONG_KEY.search(text):
            return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PhyszooError(f"{path} is not TOML in UTF-8: {error}") from error
    raise PhyszooError(f"{path} has a dotted key of more than 32 parts.")
