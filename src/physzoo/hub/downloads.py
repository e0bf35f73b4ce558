"""Files from an https server, within a limit of size, and the cache that keeps them."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from physzoo.errors import PhyszooError
from physzoo.io import storage
from physzoo.io.files import expanded, write_atomically

DIGEST = re.compile(r"[0-9a-f]{64}")
TIMEOUT = 30  # seconds of silence
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Unreachable(PhyszooError):
    """The server gave no answer, or broke off."""


def cache() -> Path:
    from platformdirs import user_cache_path

    return expanded(os.environ.get("PHYSZOO_CACHE") or user_cache_path("physzoo"))


def is_address(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source))


def check_address(address: str) -> None:
    try:
        parts = urlsplit(address)
    except ValueError as error:
        raise PhyszooError(f"{address} is not an address: {error}") from error
    if parts.scheme != "https" and (parts.scheme != "http" or parts.hostname not in LOOPBACK):
        raise PhyszooError(f"{address} is refused: use https, or plain http to this machine only.")


def fetch(address: str, limit: int) -> bytes:
    """The progress bar appears once a download has taken half a second."""
    import requests
    from tqdm import tqdm

    def check_redirect(response: requests.Response, **_: Any) -> None:
        if response.is_redirect:
            response.close()  # its body is not wanted, and could be endless
            check_address(urljoin(response.url, response.headers["location"]))

    check_address(address)
    content, hooks = bytearray(), {"response": check_redirect}
    try:
        with requests.get(address, stream=True, timeout=TIMEOUT, hooks=hooks) as response:
            if not response.ok:
                failure = Unreachable if response.status_code >= 500 else PhyszooError
                raise failure(f"{address} answers {response.status_code} {response.reason}.")
            stated = response.headers.get("content-length", "")
            size = int(stated) if re.fullmatch(r"[0-9]{1,20}", stated) else None
            storage.check_size(address, size or 0, limit)
            name = address.rpartition("/")[2]
            with tqdm(desc=name, total=size, unit="B", unit_scale=True, delay=0.5) as bar:
                for chunk in response.iter_content(2**16):
                    content += chunk
                    bar.update(len(chunk))
                    storage.check_size(address, len(content), limit)
    except requests.RequestException as error:
        raise Unreachable(f"Cannot download {address}: {error}") from error
    return bytes(content)


def latest(address: str, limit: int, check: Callable[[bytes, str], object]) -> bytes:
    """A file that may change. When its server is down, the last copy that passed `check`."""
    copy = cache() / "latest" / storage.checksum(address.encode(errors="replace"))
    try:
        content = fetch(address, limit)
    except Unreachable:
        if not copy.is_file():
            raise
        warnings.warn(f"Cannot reach {address}; using the cached copy.", stacklevel=2)
        return copy.read_bytes()
    check(content, address)
    write_atomically(copy, content, overwrite=True)
    return content
