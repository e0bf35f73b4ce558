"""Units as people write them in titles, read and converted by pint."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from typing import Any

Converter = Callable[[Any], Any]
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
DEFINITIONS = (
    "newton_meter = newton * meter = Nm",
    "@alias turn = rev",
    "@alias radian = rads",
    "@alias count = tick = step = pulse = sample = frame = cnt",
    "dps = degree / second",
)
# pattern: what pint calls it
SPELLINGS = {
    r"^in\s+(?=\S)|\.$": "",
    r"(?i)(?:°|\bdeg(?:rees?)?)[\s_]*(c|f)(?:elsius|ahrenheit)?\b": lambda m: f"deg{m[1].upper()}",
    r"(?i)^(milli|micro|nano)s?$": r"\1second",
    r"\b(kmh|kmph)\b": "km/h",
    r"\bRPM\b": "rpm",
    r"\bN([cm]m)\b": r"N \1",
    r"\b[A-Z][a-z]{3,}\b": lambda m: m[0].lower(),
    r"(?<=[^\W\d]|\))(?:\^|\*\*)?\(?(-?\d)(?:(?<=\(\d)\)|(?<=\(-\d)\))?(?![\w])": r"^\1",
    r"(?<=\w)[-.·⋅](?=[^\W\d])": " ",
}
# What a symbol means where its first meaning has the wrong dimension.
SECOND_MEANINGS = {"C": "degC", "c": "degC", "F": "degF", "f": "degF", "lb": "lbf", "oz": "ozf"}
SECOND_MEANINGS |= {"g": "gravity", "G": "gravity", "mg": "milligravity"}
_CAPITALS = "K V mV kV A mA W kW N kN Nm mNm Pa hPa kPa Hz kHz"  # lost in titles of small letters
SECOND_MEANINGS |= {symbol.lower(): symbol for symbol in _CAPITALS.split()}
# At the end of a title these are as often subscripts, as in T_c, i_a or h_in.
SUBSCRIPTS = ("a", "c", "f", "k", "n", "v", "w", "in")
# Words and small powers only: pint would work out 9**9**9. "Grad" is a degree in German, and to
# pint a gon; a foot is as often a limb; MV and MA are mostly mV and mA in capitals.
_UNCLEAR = re.compile(r"\b((?i:grad|foot)|MV|MA)\b")
_PLAIN = re.compile(r"(?:1/)?(?:(?:[^\W\d]|[°%)])(?:\^-?\d|2O)?|[ */(])+")
_REMARK = re.compile(
    r"(?i)\b(?:since|from|after)\b.*|(?<![\w/])(?:"
    r"meas(?:ured)?|actual|true|raw|(?:un)?filt(?:ered)?|smooth(?:ed)?|est(?:imated?)?|mean|avg|"
    r"sim(?:ulated)?|calc(?:ulated)?|cmd|command(?:ed)?|ref(?:erence)?|set(?:point)?|target|"
    r"desired|applied|(?:un)?wrapped|abs(?:olute)?|rel(?:ative)?|elapsed|utc|gmt|local|epoch|unix|"
    r"input|output|sensor|encoder|imu|motor|load|side|joint|link|rod|chain|hand|left|right|front|"
    r"pole|pendulum|cart|arm|wheel|shaft|rotor|tip|base|point|tank|ambient|heater|"
    r"rear|upper|lower|inlet|outlet|double|float\d*|u?int\d*|none|nan|n/a)(?![\w/])"
)
# Only these count at the end of a title, where pint would take x_rod or t_a for a unit.
_ENDING = (
    r"(?i:[nuμmck]?(?:m|s|g|V|W|N|Nm|Pa|J|L|Hz|bar|rad|sec)|hPa|(?-i:[uμmk]A|ma)|A|[KCF%]|(?:°|deg)[CF]?|h|hr|min|"
    r"(?:milli|micro|nano|centi|kilo)(?:s|secs?)?|(?:milli|micro|nano|centi|kilo)?"
    r"(?:second|meter|metre|volt)s?|(?:sec|min|hr|minute|hour|day|deg|degree|rad|radian|rev|turn|"
    r"revolution)s?|celsius|fahrenheit|kelvin|percent|rpm|rps|dps|mps|kph|kmh|mph|psi|ft|in|inch)"
)
_SUFFIX = re.compile(rf"(?:.*?[_/ ])??({_ENDING}(?:(?:_per_|[_/])(?i:s|sec|min|h)\^?2?)?)")


def unchanged(values: Any) -> Any:
    return values


def without_remarks(text: str) -> str:
    """Return what may be a unit in a bracket: "mm" of "mm, filtered", and "" of "left" or "2"."""
    rest = _REMARK.sub("", text).strip(" ,;:")
    is_remark = rest != text.strip(" ,;:") and rest.isdigit()
    return "" if is_remark or re.fullmatch(r"\d|0\d|--+", rest) else rest


def suffix(title: str) -> str:
    """Return the unit at the end of a title such as time_ms or w_deg_s, or else ""."""
    match = _SUFFIX.fullmatch(title[-100:])
    if not match or (len(title) == 1 and title not in "hs°"):
        return ""
    return re.sub("_per_|_", "/", match[1])


def is_known(text: str) -> bool:
    return text in PER_SECOND or bool(_meanings(text))


def ticks_per_second(unit: str) -> float | None:
    """Return how many of this unit make a second, or None if it is no unit of time."""
    if unit in PER_SECOND:
        return PER_SECOND[unit]
    convert = converter(unit, "s")
    if convert is None:
        return None
    size = float(convert(1.0))
    return 1 / size if size >= 1 else float(f"{1 / size:.15g}")


@lru_cache(1024)
def converter(stated: str, wanted: str) -> Converter | None:
    """Return the function from one unit to the other, or None if there is none.

    Units that are written alike need not be known. A radian counts as a dimension, so that a
    percentage is no angle, and a hertz is one turn a second.
    """
    if stated == wanted:
        return unchanged
    for source, target in product(_meanings(stated), _meanings(wanted)):
        with suppress(TypeError, ValueError, ArithmeticError):  # pint's errors derive from these
            if (turns := _angular_factor(source, target)) is not None:
                return _between(source, target, turns)
    are_known = is_known(stated) and is_known(wanted)
    return unchanged if not are_known and stated.casefold() == wanted.casefold() else None


def _between(source: Any, target: Any, factor: float) -> Converter:
    def convert(values: Any) -> Any:
        return factor * _registry().convert(values, source, target)

    is_same = convert(0.0) == 0 and math.isclose(convert(1.0), 1, rel_tol=1e-14)
    return unchanged if is_same else convert


def _angular_factor(source: Any, target: Any) -> float | None:
    """What pint's conversion lacks, since to it a radian is the number 1."""
    registry = _registry()
    (size, root), (other_size, other_root) = map(registry.get_root_units, (source, target))
    if root == other_root:
        return 1.0
    for bare, scale, ratio, power in (
        (source, size, other_root / root, 1),
        (target, other_size, root / other_root, -1),
    ):
        if ratio == registry.radian and "hertz" in str(bare):
            return math.tau**power
        # 1/s is rad/s by the SI, but 1/min is as often turns a minute.
        if ratio == registry.radian and scale == 1:
            return 1.0
    return None


@lru_cache(1024)
def _meanings(text: str) -> list[Any]:
    """The units that a text may stand for, the likeliest first."""
    if not 0 < len(text) <= 40 or _UNCLEAR.search(text):
        return []
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).replace("\N{MINUS SIGN}", "-")
    for pattern, replacement in SPELLINGS.items():
        text = re.sub(pattern, replacement, text.strip())  # type: ignore[call-overload]
    if text in ("-", "1"):
        return [_registry().dimensionless]
    second = re.sub(r"\w+", lambda word: SECOND_MEANINGS.get(word[0], word[0]), text)
    lower, *others = (_parsed(spelling) for spelling in (text.lower(), text, second))
    # Case tells mV from MV, but nobody logs megaseconds or megametres.
    is_motion = lower is not None and set(lower.dimensionality) <= {"[length]", "[time]"}
    return [unit for unit in [lower if is_motion else None, *others] if unit is not None]


def _parsed(text: str) -> Any:
    if _PLAIN.fullmatch(text):
        with suppress(Exception):  # pint passes on whatever its tokenizer runs into
            return _registry().parse_units(text)
    return None


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry(on_redefinition="ignore")
    for definition in DEFINITIONS:
        registry.define(definition)
    return registry
