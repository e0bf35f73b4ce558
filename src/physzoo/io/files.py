"""Paths, writes that happen whole and one at a time, and TOML read within limits."""

import os
import re
import threading
import tomllib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from physzoo.errors import PhyszooError

MAX_TOML = 2**20  # bytes
# tomllib takes time and memory by the square of the parts of a key such as a.b.c.
LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){32}""")
WRITING, RUNNING = ".writing.lock", ".lock"
_held: set[tuple[int, int, Path]] = set()  # process, thread and lock file


def shipped(name: str) -> Path:
    """Return a folder of content: in the package if that came from a wheel, or in the checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name


def expanded(path: str | os.PathLike[str]) -> Path:
    """Return the path with a leading ~ replaced by the home folder."""
    return Path(os.path.expanduser(path))


def write_atomically(path: str | Path, content: str | bytes, *, overwrite: bool = False) -> None:
    """Write a file, creating its folder. An existing file is replaced only when asked."""
    path = expanded(path)
    if not overwrite:
        with _holding(path.with_name(f".{path.name}.lock")):
            refuse_existing(path)
            write_atomically(path, content, overwrite=True)
        return
    with _staged(path, content) as partial:
        partial.replace(path)


def replace_together(files: Mapping[Path, str | bytes], outdated: Iterable[Path] = ()) -> None:
    """Write files that belong together, in place of those and of the `outdated` ones.

    The old files go only once the new are whole, and no new file ever lies beside an old one.
    """
    with ExitStack() as stack:
        partials = {path: stack.enter_context(_staged(path, files[path])) for path in files}
        for path in [*outdated, *files]:
            path.unlink(missing_ok=True)
        for path, partial in partials.items():
            partial.replace(path)


@contextmanager
def _staged(path: Path, content: str | bytes) -> Iterator[Path]:
    """Yield a hidden file beside `path`, whose content is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def refuse_existing(*paths: str | Path) -> None:
    for path in paths:
        if expanded(path).exists():
            raise PhyszooError(f"{path} already exists. Choose another name, or ask to overwrite.")


@contextmanager
def locked(folder: str | Path) -> Iterator[Path]:
    """Create a folder, wait until no other writer is in it, and yield its expanded path.

    Check for existing files inside the block. A thread may nest blocks on one folder.
    """
    with _holding(expanded(folder) / WRITING):
        yield expanded(folder)


def claimed(folder: str | Path) -> AbstractContextManager[None]:
    """Hold a folder for a long run. Whoever else claims it meanwhile is refused at once."""
    return _holding(expanded(folder) / RUNNING, wait=False)


@contextmanager
def _holding(lock: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock file, and remove it afterwards."""
    from filelock import FileLock, Timeout

    key = os.getpid(), threading.get_ident(), lock.resolve()
    if key in _held:
        yield
        return
    if lock.parent.is_file():
        raise PhyszooError(f"{lock.parent} is a file, where a folder is needed.")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        while True:
            # The last holder removes the file, and a lock on a removed file excludes nobody.
            with lock.open("ab") as opened, suppress(FileNotFoundError):
                try:
                    stack.enter_context(FileLock(lock, timeout=-1 if wait else 0))
                except Timeout:
                    raise PhyszooError(
                        f"{lock.parent} is in use by a run or a save that is still going. Choose "
                        "another folder."
                    ) from None
                if os.path.samestat(os.fstat(opened.fileno()), lock.stat()):
                    break
            stack.close()
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)
            with suppress(OSError):  # Windows keeps an open file; filelock removes it there
                lock.unlink()


def read_toml(path: str | Path) -> dict[str, Any]:
    path = expanded(path)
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
