"""Prints each dependency of pyproject.toml pinned to its floor, for `make test-floors`."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
NOT_FOR_USERS = ("all", "dev", "peers")


def requirements():
    """Those of the core and of the extras that users install."""
    extras = PROJECT["optional-dependencies"]
    optional = [line for name in extras if name not in NOT_FOR_USERS for line in extras[name]]
    return PROJECT["dependencies"] + optional


def floor(requirement):
    """The name and the lowest version that is allowed."""
    match = re.fullmatch(r"([\w.-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
    if not match:
        raise ValueError(f"{requirement} has no floor. Write it like name>=1.2.")
    return match[1], match[2]


if __name__ == "__main__":
    print("\n".join("==".join(floor(requirement)) for requirement in requirements()))
