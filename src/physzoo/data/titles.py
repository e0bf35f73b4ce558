"""The parts of a column's title: its name, and what it says of the unit."""

import re
import unicodedata

from physzoo.data.units import is_known, without_remarks

BRACKET = r"\[[^\[\]]*\]|\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\}"
_LAST_BRACKET = re.compile(rf"(?<=\S)\s?(?:{BRACKET})$")


def tidy(title: object) -> str:
    """Return a title with single spaces, and without the marks of a comment."""
    text = unicodedata.normalize("NFKC", str(title).replace("º", "°"))
    return " ".join(text.split()).lstrip("#% ")


def key(title: object) -> str:
    """Return what two spellings of one name have in common."""
    return tidy(title).casefold()


def stems(title: object) -> list[str]:
    """Return the names that a title answers to: "x[0] (mm)", "x[0]" and "x"."""
    found = [tidy(title)]
    while len(found) < 4 and (match := _LAST_BRACKET.search(found[-1], len(found[-1]) - 100)):
        found.append(found[-1][: match.start()])
    return found


def statements(title: str, under: str = "") -> list[str]:
    """Return what may be a unit in a title's brackets and in the cell `under` it."""
    under = under.strip()
    text = tidy(title)[-200:]
    name = stems(f"_{text}")[-1][1:]
    # A bracket with more of the name after it is part of the name, unless it holds a unit.
    texts = [found[1:-1] for found in re.findall(BRACKET, name) if is_known(found[1:-1])]
    texts += [found[1:-1] for found in re.findall(BRACKET, text[len(name) :])]
    texts.append(under[1:-1] if re.fullmatch(BRACKET, under) else under)
    return [unit for text in texts if (unit := without_remarks(text))]
