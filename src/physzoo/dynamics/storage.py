"""The saved format: a folder with `config.json` and `model.safetensors`. Nothing in it is code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from physzoo.errors import PhyszooError
from physzoo.files import refuse_existing, write_atomically

FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
NEXT_CONFIG = ".config.json.next"
FUNCTION = {"function": "supplied at load"}
MAX_BYTES = {CONFIG: 2**26, NEXT_CONFIG: 2**26, WEIGHTS: 2**32}


def save(
    folder: Path, config: dict[str, Any], tensors: Mapping[str, Tensor], *, overwrite: bool = False
) -> None:
    """Whenever this is interrupted, `read` finds either the old contents or the new."""
    if not overwrite:
        refuse_existing(folder / CONFIG, folder / WEIGHTS)
    weights = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors.items()})
    header = {"format": FORMAT, "sha256": hashlib.sha256(weights).hexdigest()}
    text = as_json(header | config)
    if (folder / WEIGHTS).exists() and _is_pending(folder, _read_bytes(folder / WEIGHTS)):
        (folder / NEXT_CONFIG).replace(folder / CONFIG)
    write_atomically(folder / NEXT_CONFIG, text, overwrite=True)
    write_atomically(folder / WEIGHTS, weights, overwrite=True)
    (folder / NEXT_CONFIG).replace(folder / CONFIG)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = _read_bytes(folder / WEIGHTS)
    config = _read_config(folder / (NEXT_CONFIG if _is_pending(folder, weights) else CONFIG))
    if config.get("sha256") != hashlib.sha256(weights).hexdigest():
        raise PhyszooError(f"{folder / WEIGHTS} is damaged: its checksum is not that in {CONFIG}.")
    try:
        return config, safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise PhyszooError(f"{folder / WEIGHTS} is damaged: {error}") from error


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1, default=_encode)


def _is_pending(folder: Path, weights: bytes) -> bool:
    """Whether a save stopped between writing these weights and renaming their config."""
    path = folder / NEXT_CONFIG
    return path.exists() and _read_config(path).get("sha256") == hashlib.sha256(weights).hexdigest()


def _read_config(path: Path) -> dict[str, Any]:
    content = _read_bytes(path)
    try:
        config = json.loads(content)
        is_newer = config["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise PhyszooError(f"{path} is damaged, or is not physzoo's: {error!r}") from error
    if is_newer:
        raise PhyszooError(
            f"{path} has format {config['format']}, and this physzoo reads up to {FORMAT}. "
            "Upgrade physzoo."
        )
    return config


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise PhyszooError(f"{path.parent} holds nothing saved by physzoo: {path.name} is missing.")
    if path.stat().st_size > MAX_BYTES[path.name]:
        raise PhyszooError(f"{path} is over the limit of {MAX_BYTES[path.name] >> 20} MiB.")
    return path.read_bytes()


def _encode(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    if callable(value):
        return FUNCTION
    raise PhyszooError(f"{value!r} cannot be saved: options must be JSON values.")
