"""The contenders of a comparison, given the data and the user's options."""

from collections.abc import Mapping, Sequence
from typing import Any

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError, unknown
from physzoo.models.contenders import (
    BASELINE,
    WITH_PHYSICS,
    Contender,
    is_identified,
    is_mechanical,
    other_forms,
    usual_contenders,
)
from physzoo.models.linear.timing import Timing
from physzoo.models.table import family_class, option_names
from physzoo.runtime import seeded


def candidates(
    data: Trajectories,
    families: Sequence[str] | None,
    options: Mapping[str, Any],
    lead: float | None,
) -> list[Contender]:
    """Return them in the order of preference: those asked for, then from the fewest weights."""
    system = data.system
    if families is None:
        asked = [
            name for option, names in WITH_PHYSICS.items() if option in options for name in names
        ]
        usual = usual_contenders(data)
    else:
        asked = [families] if isinstance(families, str) else list(families)
        usual = [(BASELINE, {})] if system.domain is None and BASELINE not in asked else []
        usual += [form for family in asked for form in other_forms(family, options, data)]
        if not asked:
            raise PhyszooError("Name at least one family.")
    found, declared = Timing.of(data, lead), Timing(lead or 0)
    late = declared._replace(delays=found.delays)
    entries, accepted = [], set()
    for place, (family, settings) in enumerate([*((family, {}) for family in asked), *usual]):
        kind = family_class(family)
        names = option_names(kind.variant(options), system)
        accepted.update(names)
        given = {name: value for name, value in options.items() if name in names}
        is_asked = place < len(asked)
        if is_identified(family, {**settings, **given}, data):
            entries.append(Contender(family, settings, given, is_asked, found, True))
            continue
        # Behind unmeasured states, an input only seems late. Physics is tried both ways.
        timings = [late if data.measured.all() and families is None else declared]
        if is_asked or is_mechanical(system):
            timings = [declared, *timings * (not place and timings != [declared])]
        entries += [Contender(family, settings, given, is_asked, timing) for timing in timings]
    for option in options.keys() - accepted:
        raise unknown("option", option, sorted(accepted))
    return entries


def buildable(
    entries: list[Contender], data: Trajectories, rows: list[dict[str, Any]], exhaustive: bool
) -> list[Contender]:
    """A family that cannot serve the system is passed over; if it was asked for, with a row.

    Unless `exhaustive`, the user's options must reach some family that can.
    """
    found, refusals = [], []
    for entry in entries:
        try:
            with seeded(0):
                entry.build(data.system)
            found.append(entry)
        except PhyszooError as error:
            refusals += [(entry, error)] * entry.is_asked_for
    for entry, refusal in reversed(refusals):
        is_served = any(
            other.is_asked_for and other.given.keys() >= entry.given.keys() for other in found
        )
        if not (exhaustive or is_served):
            raise refusal
    rows += [{"model": e.label, "error": None, "seconds": 0, "note": str(r)} for e, r in refusals]
    return found
