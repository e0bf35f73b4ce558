"""The command as a process of its own, which may therefore tune the interpreter."""

import gc
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from physzoo import cli

# These serve torch's compiler alone, and take a third of the time of its import.
COMPILER = ("torch._meta_registrations", "torch.export")


def main() -> int:
    """torch's imports leave many objects that never die. By default the collector goes over them
    again and again, and once more at exit."""
    gc.set_threshold(20_000)
    if sys.argv[1:2] == ["predict"]:
        _predict()
    status = cli.main()
    gc.freeze()
    return status


def _predict() -> None:
    """Its time is nearly all start-up and exit, and it leaves nothing to clean up."""
    gc.set_threshold(2_000_000)
    sys.modules.update({name: _Deferred(name) for name in COMPILER if name not in sys.modules})
    status = cli.main()
    try:
        sys.stdout.flush()
    except OSError as error:
        print(f"physzoo: {error}", file=sys.stderr)
        status = 1
    os._exit(status)


class _Deferred(ModuleType):
    """Stands for a module, and imports that when something in it is first asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


if __name__ == "__main__":
    raise SystemExit(main())
