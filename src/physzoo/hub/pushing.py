"""`push`: a model with its card, to the Hugging Face Hub."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from physzoo.dynamics import storage
from physzoo.errors import PhyszooError, require
from physzoo.hub.cards import card
from physzoo.hub.loading import load
from physzoo.hub.sources import hub_errors, pull, repository

CARD, PICTURE = "README.md", "picture.png"


def push(subject: Any, address: str, *, public: bool = False, license: str | None = None) -> str:
    """Upload a model, an agent, or what `load` opens from a source, to `hf://owner/repo@branch`.

    A new repository is private unless `public`. The card is the folder's README.md if it has one,
    and is otherwise generated. Returns the address of the commit, for `load`.
    """
    name, branch = repository(address if "://" in address else f"hf://{address}")
    hub = require("huggingface_hub", "hub")
    with TemporaryDirectory() as scratch:
        if isinstance(subject, str | Path):
            folder = pull(subject)
            model = load(folder)
        elif hasattr(subject, "config"):
            subject.save(folder := Path(scratch))
            model = subject if hasattr(subject, "system") else subject.model
        else:
            raise PhyszooError(f"Push a model, an agent or a folder, not {subject!r:.100}.")
        config, weights = storage.verified(folder)
        files = {storage.CONFIG: storage.as_json(config).encode(), storage.WEIGHTS: weights}
        files |= {f: (folder / f).read_bytes() for f in (CARD, PICTURE) if (folder / f).is_file()}
    if CARD in files and license:
        raise PhyszooError(f"{folder / CARD} is the card: state the licence there.")
    if CARD not in files:
        files[CARD] = card(
            model,
            f"hf://{name}",
            config.get("card"),
            agent="agent" in config,
            picture=PICTURE if PICTURE in files else None,
            license=license,
        ).encode()
    with hub_errors(f"hf://{name}"):
        api = hub.HfApi()
        api.create_repo(name, private=not public, exist_ok=True)
        if branch:
            api.create_branch(name, branch=branch, exist_ok=True)
        operations = [hub.CommitOperationAdd(path, content) for path, content in files.items()]
        commit = api.create_commit(name, operations, commit_message="Upload model", revision=branch)
    return f"hf://{name}@{commit.oid}"
