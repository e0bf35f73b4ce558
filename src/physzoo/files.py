"""Writes that either happen whole or not at all."""

import os
import uuid
from pathlib import Path

from physzoo.errors import PhyszooError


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
