"""Errors that a user can put right. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class PhyszooError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class DivergenceError(PhyszooError):
    """A free run left the finite numbers, or needed more steps than are allowed."""


class FitWarning(UserWarning):
    """A reason not to trust a model or a prediction."""


class NoteWarning(FitWarning):
    """One that is also kept among the notes of the result."""


def unknown(kind: str, name: object, known: Iterable[str]) -> PhyszooError:
    """The error for a name that is not among `known`."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return PhyszooError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise PhyszooError(
            f'This needs {error.name}. Run: pip install "physzoo[{extra}]"'
        ) from error
