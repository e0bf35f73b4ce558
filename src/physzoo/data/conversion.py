"""The unit in which each channel is held, and the way to it from the unit that a file states."""

from collections.abc import Mapping

from physzoo.data.titles import key, statements, stems, tidy
from physzoo.data.units import (
    SUBSCRIPTS,
    Converter,
    converter,
    is_known,
    suffix,
    ticks_per_second,
    unchanged,
)
from physzoo.errors import PhyszooError, unknown
from physzoo.system.channels import Angle, AngularVelocity, Position, Velocity
from physzoo.system.system import System

UNREADABLE = "\N{REPLACEMENT CHARACTER}"
ENCODING_REMEDY = (
    "The file has another encoding: Excel on Windows writes cp1252 (--encoding, or encoding=)."
)


class Conversions:
    """Serves all files of one reading, so that they agree. `given` adds to their titles.

    A channel is held in its declared unit, and an angle in radians. A position and its velocity
    follow each other. Any other channel keeps the first unit that a file states.
    """

    def __init__(self, system: System, given: Mapping[str, str] | None = None) -> None:
        names = system.names + system.input_names
        self.channels = dict(zip(names, (*system.columns, *system.inputs)))
        self.given = {name: str(unit) for name, unit in (given or {}).items()}
        for name in self.given.keys() - self.channels:
            raise unknown("channel", name, names)
        self.held = {name: str(c.unit).strip() for name, c in self.channels.items() if c.unit}
        self.rates = {c.of: c.name for c in system.state if isinstance(c, Velocity)}
        self.angular = {c.name: "rad" for c in system.state if isinstance(c, Angle)}
        self.angular |= {rate: "rad/s" for of, rate in self.rates.items() if of in self.angular}
        self.angular |= {system.names[i]: "rad/s" for i in system.indices(AngularVelocity)}

    def of(self, columns: Mapping[str, tuple[str, str]]) -> dict[str, tuple[Converter, str]]:
        """Return a converter and a notice for each channel that needs one.

        `columns` holds each channel's title, and the unit that stands under it.
        """
        found = {}
        for name in sorted(columns, key=lambda name: name in self.rates.values()):
            title, under = columns[name]
            wanted = self._wanted(name)
            self._check_declaration(name, title, wanted)
            if not (stated := self._stated(name, title, under, wanted)):
                continue
            self._check_pair(name)
            self.held.setdefault(name, wanted or stated)
            convert = converter(stated, wanted or stated)
            if convert is None:
                remedy = f"say which unit it holds (--unit {name}=UNIT, or units=)"
                raise _mismatch(title, stated, f"{name!r} is held in {wanted!r}", remedy)
            if convert is not unchanged:
                target = "radians" if name in self.angular else wanted
                found[name] = convert, f"{name!r} is converted to {target}, from {stated}."
        return found

    def _wanted(self, name: str) -> str:
        channel = self.channels[name]
        if known := self.angular.get(name) or self.held.get(name):
            return known
        if isinstance(channel, Velocity) and is_known(length := self.held.get(channel.of, "")):
            return _per_second(length)
        if name in self.rates and is_known(speed := self.held.get(self.rates[name], "")):
            return speed.removesuffix("/s") if speed.endswith("/s") else f"{speed}*s"
        return ""

    def _stated(self, name: str, title: str, under: str, wanted: str) -> str:
        # Brackets that belong to the channel's name, as in x[0] or V(out), state nothing.
        own = next((stem for stem in stems(title) if key(stem) == key(name)), "")
        texts = statements(tidy(title).removeprefix(own), under)
        texts = [text for text in texts if text != "-" or converter("%", wanted)]
        if name in self.given:
            _chosen(title, [*texts, self.given[name]], self.given[name])
            return self.given[name]
        if texts:
            return _chosen(title, texts, wanted)
        ending, channel = suffix(stems(title)[-1]), self.channels[name]
        if not ending or (own and wanted):
            return ""
        if ending in SUBSCRIPTS:
            if wanted and converter(ending, wanted) not in (None, unchanged):
                raise PhyszooError(
                    f"the {ending!r} of the column {title.strip()!r} may or may not be its unit. "
                    f"Say which unit it holds (--unit {name}=UNIT, or units=)."
                )
            return ""
        if not wanted:
            return ending if isinstance(channel, Position) and converter(ending, "m") else ""
        endings = (
            [ending, f"{ending}/s"] if isinstance(channel, Velocity | AngularVelocity) else [ending]
        )
        return next((text for text in endings if converter(text, wanted)), "")

    def _check_declaration(self, name: str, title: str, wanted: str) -> None:
        """A name such as q_deg must not end up over values in another unit."""
        ending = suffix(name)
        is_unit = ending not in SUBSCRIPTS and (len(ending) > 1 or ending == "°")
        texts = [*statements(name), *[ending] * is_unit]
        if name in self.angular:
            texts = [*texts, *filter(None, [self.held.get(name)])]
            texts += [f"{text}/s" for text in texts if wanted == "rad/s" and text != wanted]
        elif name in self.given or not wanted:
            return
        if any(converter(text, wanted) not in (None, unchanged) for text in texts):
            held = "Angles are held in radians"
            raise PhyszooError(
                f"{held if name in self.angular else f'{name!r} is held in {wanted}'}, and the "
                f"name or unit of {name!r} says otherwise. Declare it without, and say which "
                f"column holds it (--column NAME={title.strip()}, or columns=)."
            )

    def _check_pair(self, name: str) -> None:
        for of, rate in self.rates.items():
            length, speed = self.channels[of].unit, self.channels[rate].unit
            if name in (of, rate) and of not in self.angular and length and speed:
                needed = _per_second(length)
                if converter(speed, needed) not in (None, unchanged):
                    raise PhyszooError(
                        f"{rate!r} is declared in {speed}, but it is the rate of {of!r} in "
                        f"{length}. Declare it in {needed}; its column is then converted."
                    )


def clock_rate(title: str, under: str = "", given: str | None = None) -> float | None:
    """Return the ticks in a second by the unit that a clock states, or None if it states none."""
    texts = [given] if given else [text for text in statements(title, under) if text != "-"]
    if not texts:
        ending = suffix(stems(title)[-1])
        is_unit = ending and ending.lower() not in (*SUBSCRIPTS, "ma")  # to pint, a is a year
        return ticks_per_second(ending) if is_unit else None
    stated = _chosen(title, texts, "s")
    if (rate := ticks_per_second(stated)) is None:
        remedy = "give its unit (--time-unit, or time_unit=)"
        raise _mismatch(title, stated, "time is held in seconds", remedy)
    return rate


def _chosen(title: str, texts: list[str], wanted: str) -> str:
    """Return the one of a column's statements that is its unit, such as mm in "x (A) [mm]"."""
    if len(texts) == 1:
        return texts[0]
    fitting = [text for text in texts if wanted and converter(text, wanted)]
    for other in fitting[1:]:
        if converter(other, fitting[0]) is not unchanged:
            raise PhyszooError(
                f"the column {title.strip()!r} is given both {fitting[0]!r} and {other!r}. Remove "
                "one."
            )
    return (fitting or texts)[-1]


def _mismatch(title: str, stated: str, need: str, remedy: str) -> PhyszooError:
    """Return the error for a column whose unit cannot be converted."""
    if UNREADABLE in stated:
        return PhyszooError(f"the unit of the column {title!r} cannot be read. {ENCODING_REMEDY}")
    fault = "which does not convert to that" if is_known(stated) else "which is no known unit"
    return PhyszooError(
        f"{need}, and the column {title.strip()!r} states {stated!r}, {fault}. Correct the title, "
        f"or {remedy}."
    )


def _per_second(unit: str) -> str:
    return unit.removesuffix("*s") if unit.endswith("*s") else f"{unit}/s"
