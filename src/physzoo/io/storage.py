"""The saved format: a folder with `config.json` and `model.safetensors`. Nothing in it is code.

The config holds a checksum of the weights, and one of its own values.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from physzoo.errors import PhyszooError
from physzoo.io.files import claimed, expanded, locked, refuse_existing, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
NEXT_CONFIG = ".config.json.next"
FUNCTION = {"function": "supplied at load"}
MAX_BYTES = {CONFIG: 2**26, NEXT_CONFIG: 2**26, WEIGHTS: 2**31}
MAX_DEPTH = 32  # of lists and objects in JSON
_HEADER = ("format", "sha256", "config_sha256")


def save(
    folder: str | Path,
    config: dict[str, Any],
    tensors: Mapping[str, "Tensor"],
    *,
    overwrite: bool = False,
) -> None:
    """Whenever this is interrupted, `read` finds either the old contents or the new."""
    import safetensors.torch

    folder = expanded(folder)
    weights = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})
    body = {name: value for name, value in config.items() if name not in _HEADER}
    body = parse(as_json({"sha256": checksum(weights)} | body).encode(), folder / CONFIG)
    header = {"format": FORMAT, "config_sha256": _own_checksum(body)}
    write(folder, header | body, weights, overwrite=overwrite)


def write(folder: Path, config: dict[str, Any], weights: bytes, *, overwrite: bool) -> None:
    """Write what `verified` returns, while no other writer or run is in the folder."""
    text = as_json(config)
    for name, size in ((CONFIG, len(text)), (WEIGHTS, len(weights))):
        check_size(folder / name, size, MAX_BYTES[name])
    with locked(folder) as folder, claimed(folder):
        if not overwrite:
            refuse_existing(folder / CONFIG, folder / WEIGHTS)
        if (folder / WEIGHTS).exists() and _pending(folder, read_bytes(folder / WEIGHTS)):
            (folder / NEXT_CONFIG).replace(folder / CONFIG)
        write_atomically(folder / NEXT_CONFIG, text, overwrite=True)
        write_atomically(folder / WEIGHTS, weights, overwrite=True)
        (folder / NEXT_CONFIG).replace(folder / CONFIG)


def read(folder: str | Path) -> tuple[dict[str, Any], dict[str, "Tensor"]]:
    import safetensors.torch

    config, weights = verified(folder := expanded(folder))
    try:
        return config, safetensors.torch.load(weights)
    except (safetensors.SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise PhyszooError(f"{folder / WEIGHTS} is damaged: {error}") from error


def verified(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The config and the bytes of the weights, once both match their checksums."""
    weights = read_bytes(folder / WEIGHTS)
    config = _pending(folder, weights) or parse_config(read_bytes(folder / CONFIG), folder / CONFIG)
    if config["sha256"] != checksum(weights):
        raise PhyszooError(f"{folder / WEIGHTS} is damaged: its checksum is not that in {CONFIG}.")
    return config, weights


def parse_config(content: bytes, where: object) -> dict[str, Any]:
    config = parse(content, where)
    check_format(config, where)
    if config.get("config_sha256") != _own_checksum(config) or "sha256" not in config:
        raise PhyszooError(
            f"{where} is damaged or was edited: its values do not match its checksum. To change a "
            "model, load it and save it again."
        )
    return config


def check_format(content: dict[str, Any], where: object) -> None:
    version = content.get("format")
    if type(version) is not int or version < 1:
        raise PhyszooError(f"{where} is damaged, or is not physzoo's: it names no format.")
    if version > FORMAT:
        raise PhyszooError(
            f"{where} has the newer format {version}, and this physzoo reads up to {FORMAT}. "
            "Upgrade physzoo."
        )


def parse(content: bytes, where: object) -> dict[str, Any]:
    """A JSON object, within the limit of nesting."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PhyszooError(f"{where} is damaged, or is not physzoo's: {error}") from error
    except MemoryError:
        raise PhyszooError(f"{where} holds more values than fit in memory.") from None
    if not isinstance(value, dict):
        raise PhyszooError(f"{where} is damaged, or is not physzoo's: it is no JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    if level:
        raise PhyszooError(f"{where} is nested more than {MAX_DEPTH} deep.")
    return value


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1, default=_encode)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    path = expanded(path)
    if not path.is_file():
        raise PhyszooError(f"{path.parent} holds nothing saved by physzoo: {path.name} is missing.")
    check_size(path, path.stat().st_size, limit or MAX_BYTES[path.name])
    return path.read_bytes()


def check_size(where: object, size: int, limit: int) -> None:
    if size > limit:
        raise PhyszooError(f"{where} is over the limit of {limit >> 20} MiB.")


def _own_checksum(config: dict[str, Any]) -> str:
    """Of the values, so that other line endings or indentation do no harm."""
    body = {name: config[name] for name in config.keys() - {"format", "config_sha256"}}
    return checksum(json.dumps(body, sort_keys=True).encode())


def _pending(folder: Path, weights: bytes) -> dict[str, Any] | None:
    """The config of a save that stopped between writing these weights and renaming it."""
    path = folder / NEXT_CONFIG
    config = parse_config(read_bytes(path), path) if path.exists() else None
    return config if config and config["sha256"] == checksum(weights) else None


def _encode(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    if callable(value):
        return FUNCTION
    raise PhyszooError(f"{value!r} cannot be saved: options must be JSON values.")
