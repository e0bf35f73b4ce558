"""Model cards, in Hugging Face's format. Every figure comes from the saved model.

A released model's config has a `card` entry, with its data's credit and its test scores. Any other
model's card gives the errors on the runs that its fit held out.
"""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from physzoo.io.templates import render
from physzoo.models.interface import Dynamics

NEAR_LINEAR = 0.8  # of the linear model's error, above which a card points it out
# These say what was trained and for how long, or are filled in from the environment.
NOT_TUNING = ("model", "steps", "seed", "eval_episodes", "dt", "action_repeat", "observe")
USUAL = {"gradient": "model", "width": 64, "route": 0, "invariant": [], "loads": 0}


def card(
    model: Dynamics,
    source: str,
    about: Mapping[str, Any] | None = None,
    *,
    agent: bool = False,
    settings: Mapping[str, Any] | None = None,
    chosen: Sequence[str] = (),
    conditions: Sequence[str] = (),
    picture: str | None = None,
    license: str | None = None,
) -> str:
    """The Markdown of a model that `physzoo.load(source)` opens.

    `settings` are an agent's, as saved, of which it has `chosen` some itself. `conditions` are
    sentences that qualify the scores.
    """
    import yaml

    system, facts, about = model.system, model.facts, dict(about or {})
    members = list(parts(model))
    tags = ["physics", "dynamics", "system-identification", *(part.family for part in members)]
    header = {
        "library_name": "physzoo",
        "license": license or about.get("license"),
        "pipeline_tag": "reinforcement-learning" if agent else "time-series-forecasting",
        "tags": list(dict.fromkeys(tags)),
    }
    channels = [*system.columns, *system.inputs]
    ranges = facts.get("range") or about.get("range") or [[None] * len(channels)] * 2
    units = iter(about.get("units") or [channel.unit or "-" for channel in channels])
    rows = [
        [name, type(channel).__name__.lower(), next(units, "-"), _span(channel.limits), _span(r)]
        for name, channel, r in zip(system.names + system.input_names, channels, zip(*ranges))
    ]
    scores = about.get("scores") or _held_out(model)
    errors = [[name, *map(_number, row.values())] for name, row in scores.get("rmse", {}).items()]
    descriptions = (inspect.getdoc(inspect.getmodule(part)) for part in members)
    return render(
        "hub/card.md",
        header=yaml.safe_dump({key: value for key, value in header.items() if value}),
        name=source.removeprefix("hf://"),
        source=source,
        agent=agent,
        picture=picture,
        about=about,
        facts=facts,
        title=title(model),
        terms=network_free_terms(model),
        tuning=tuning({k: v for k, v in (settings or {}).items() if k not in chosen}),
        has_route=bool(settings and settings.get("route")),
        conditions=conditions,
        near_linear=model.family != "linear" and _near_linear(scores.get("rmse", {})),
        has_stops=model.has_stops,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        sites=" x ".join(map(str, system.sites)),
        channels=table(["channel", "kind", "unit", "limits", "valid range"], rows),
        descriptions=list(dict.fromkeys(filter(None, descriptions))),
        protocol=scores.get("protocol"),
        errors=errors and table(["RMSE", *next(iter(scores["rmse"].values()))], errors),
        horizons=_by_horizon(scores),
        plain=plain,
    )


def title(model: Dynamics) -> str:
    """Such as projected(filtered(lnn))."""
    inner = dict.fromkeys(map(title, _inner(model)))
    return model.family + (f"({', '.join(inner)})" if inner else "")


def parts(model: Dynamics) -> Iterator[Dynamics]:
    """The models inside a wrapper, then the wrapper."""
    for inner in _inner(model):
        yield from parts(inner)
    yield model


def network_free_terms(model: Dynamics) -> dict[str, list[str]] | None:
    """Return the terms by channel, if no part of a field's model holds a network."""
    answers = [part.network_free_terms() for part in parts(model) if not _inner(part)]
    found = [terms for terms in answers if terms is not None]
    if len(found) < len(answers):
        return None
    return {name: list(dict.fromkeys(t for each in found for t in each[name])) for name in found[0]}


def tuning(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those of an agent's saved settings that differ from the defaults, each as it is shown."""
    from physzoo.rl.settings import Settings

    defaults = json.loads(json.dumps(Settings().described()))
    return {
        name: name if isinstance(value, dict) else f"{name}={value!r}"
        for name, value in settings.items()
        if name not in NOT_TUNING and value not in (defaults.get(name), USUAL.get(name))
    }


def over_linear(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return a released model's error as a share of the linear model's, by horizon."""
    rows = scores.get("by_horizon", {}).items()
    return {horizon: row["this model"] / row["a linear model"] for horizon, row in rows}


def plain(text: object) -> str:
    """Markdown that shows `text` as it is, on one line."""
    line = "".join(c if c.isprintable() else " " for c in str(text))
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(plain, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _inner(model: Dynamics) -> list[Dynamics]:
    """What a model wraps. A family's private parts are not in its config, and do not count."""
    if not model.config().keys() & {"model", "members"}:
        return []
    children = [c if isinstance(c, torch.nn.ModuleList) else [c] for c in model.children()]
    return [child for group in children for child in group if isinstance(child, Dynamics)]


def _held_out(model: Dynamics) -> dict[str, Any]:
    if not (found := model.facts.get("held_out")):
        return {}
    rows = {"this model": "model", "holding the last measurement": "persistence"}
    names = model.system.names
    return {
        "protocol": f"Free runs of {found['times'][-1]:.3g} s, on data held out of the fit.",
        "rmse": {label: dict(zip(names, found[key]["rmse"][-1])) for label, key in rows.items()},
    }


def _by_horizon(scores: Mapping[str, Any]) -> str:
    if not (shares := over_linear(scores)):
        return ""
    rows = scores["by_horizon"]
    head = ["free runs of", *next(iter(rows.values())), "over the linear model's"]
    return table(head, [[h, *map(_number, [*rows[h].values(), shares[h]])] for h in rows])


def _near_linear(rmse: Mapping[str, Mapping[str, float]]) -> list[str]:
    """The channels on which a linear model does nearly as well, or better."""
    linear = rmse.get("a linear model", {})
    return [name for name in linear if rmse["this model"][name] > NEAR_LINEAR * linear[name]]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _span(ends: Any) -> str:
    if ends is None or all(end is None for end in ends):
        return "-"
    return " to ".join("open" if end is None else f"{end:.3g}" for end in ends)
