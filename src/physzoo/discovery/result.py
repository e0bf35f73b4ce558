"""`Discovery`: the equations that were found, as a model and as a report."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from physzoo.discovery.candidates import placeholder, with_numbers
from physzoo.errors import PhyszooError
from physzoo.models.flow import Flow
from physzoo.models.known import values_by_name
from physzoo.system.equations import Expression
from physzoo.system.system import System

DIGITS, NUMBER = 4, r"(?<![\w`.])\d+\.\d+(e[-+]?\d+)?"
VERDICTS = {
    "found": "these equations explain the data down to their noise.",
    "ambiguous": "these equations explain the data, but so do others. Runs from other starts, or "
    "with larger inputs, would tell them apart.",
    "approximate": "these equations leave an error that is not noise, so a term may be missing or "
    "may stand in for another.",
    "unexplained": "no short equation explains these data; the closest is shown. A state or an "
    "input may be missing from the logs.",
}


class Discovery(Flow):
    """`derivatives` maps each channel to text, with placeholders for the `constants`. `shown` is
    the same physics as a person would write it, by the name of each left side. With `discrete`,
    both give each channel's next value."""

    family = "discovered"

    def __init__(
        self,
        system: System,
        *,
        derivatives: Mapping[str, str],
        shown: Mapping[str, str],
        constants: Sequence[float],
        discrete: bool = False,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        super().__init__(
            system,
            derivatives=dict(derivatives),
            shown=dict(shown),
            constants=[float(value) for value in constants],
            discrete=discrete,
            integrator="map" if discrete else integrator,
            adjoint=adjoint,
        )
        self.places = [placeholder(i).strip("`") for i in range(len(constants))]
        self.expressions = [self._parsed(derivatives[name]) for name in system.names]
        self.changes = nn.Parameter(torch.zeros(len(constants)))  # as shares of each constant

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        found = self._rates(self._quantities(x, u), x)
        return (found - x) / self.facts.get("step", 1.0) if self.options["discrete"] else found

    @property
    def constants(self) -> list[float]:
        return self._constants().tolist()

    @property
    def text(self) -> dict[str, str]:
        """Each channel's derivative as equation text, to the last digit."""
        texts = self.options["derivatives"]
        return {name: with_numbers(text, self.constants) for name, text in texts.items()}

    @property
    def equations(self) -> dict[str, Any]:
        """Each channel's derivative as a SymPy expression over `sympy.Symbol(name)`."""
        return {name: self._parsed(text).sympy() for name, text in self.text.items()}

    @property
    def lagrangian(self) -> Any:
        """L as a SymPy expression, or None if the equations were found in explicit form."""
        text = self.options["shown"].get("L")
        return text and self._parsed(with_numbers(text, self.constants)).sympy()

    @property
    def latex(self) -> str:
        import sympy

        names = {sympy.Symbol(name): _latex_name(name) for name in self._names}
        lines = []
        for side, text in self.options["shown"].items():
            if side.endswith("'"):
                side = rf"\dot{{{_latex_name(side[:-1])}}}"
            elif side.endswith("[k+1]"):
                side = f"{_latex_name(side.removesuffix('[k+1]'))}[k+1]"
            elif side.startswith("Q["):
                side = f"Q_{{{_latex_name(side[2:-1])}}}"
            right = self._parsed(with_numbers(text, self.constants, DIGITS)).sympy()
            lines.append(f"{side} &= {sympy.latex(right, symbol_names=names)}")
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    @property
    def verdict(self) -> str:
        """ "found", "ambiguous", "approximate" or "unexplained"."""
        return self._findings["verdict"]

    @property
    def terms(self) -> list[dict[str, Any]]:
        """For each constant: its `equation`, `term`, `value`, 95% `interval`, the `inclusion` rate
        of the term, its `lookalikes`, and whether the constant is `inner` to the term."""
        return self._findings["terms"]

    @property
    def rivals(self) -> list[dict[str, Any]]:
        """Other `equations` that fit as well, with their `probability`."""
        return self._findings["rivals"]

    @property
    def front(self) -> list[dict[str, Any]]:
        """The least `error` of short free runs at each `size`, and those `equations`."""
        return self._findings["front"]

    def plot(self, path: str | Path | None = None, *, overwrite: bool = False) -> Any:
        """The Pareto front as a Matplotlib figure, which is written to `path` if one is given."""
        from physzoo.discovery.plot import plot_front

        return plot_front(self.front, path, overwrite)

    def __str__(self) -> str:
        shown = self.options["shown"].items()
        lines = [f"{side} = {with_numbers(text, self.constants, DIGITS)}" for side, text in shown]
        if "findings" not in self.facts or self.changes.any():
            return "\n".join(lines)
        found = self._findings
        for name, text in found.get("outputs", {}).items():
            lines.append(f"{name} = {re.sub(NUMBER, lambda m: f'{float(m[0]):.{DIGITS}g}', text)}")
        lines += ["", textwrap.fill(f"{self.verdict.capitalize()}: {VERDICTS[self.verdict]}", 100)]
        lines += found["notes"]
        if self.terms:
            lines += ["", *_table(self.terms)]
        lines += [""]
        for term in self.terms:
            if term["lookalikes"]:
                others = " or ".join(term["lookalikes"])
                lines += [
                    f"The data cannot tell {term['term']} in {term['equation']} from {others}."
                ]
        own = next(point["equations"] for point in self.front if point["chosen"])
        for rival in self.rivals:
            sides = (
                f"{side} = {text}"
                for side, text in rival["equations"].items()
                if text != own.get(side)
            )
            lines += [f"Fits as well ({rival['probability']:.0%}): {'; '.join(sides)}"]
        units = {
            name: channel.unit for name, channel in zip(self.system.names, self.system.columns)
        }
        levels = (
            f"{name} {level:.2g} {units[name]}".strip() for name, level in found["noise"].items()
        )
        return "\n".join([*lines, f"Noise: {', '.join(levels)}."])

    @property
    def _findings(self) -> dict[str, Any]:
        if "findings" not in self.facts or self.changes.any():
            raise PhyszooError(
                "These constants were fitted again, so the findings no longer hold. Run discover "
                "on the new data."
            )
        return self.facts["findings"]

    @property
    def _names(self) -> tuple[str, ...]:
        return self.system.names + self.system.input_names

    def _quantities(self, x: Tensor, u: Tensor) -> dict[str, Tensor]:
        return values_by_name(self.system, x, u)

    def _rates(self, values: dict[str, Tensor], x: Tensor) -> Tensor:
        values = values | dict(zip(self.places, self._constants().unbind()))
        zero = torch.zeros_like(x[..., 0])
        return torch.stack([zero + expression(values) for expression in self.expressions], -1)

    def _constants(self) -> Tensor:
        return self.changes.new_tensor(self.options["constants"]) * (1 + self.changes)

    def _parsed(self, text: str) -> Expression:
        return Expression(text, [*self._names, *self.places])


def _table(terms: list[dict[str, Any]]) -> list[str]:
    rows = [("equation", "term", "constant", "95% interval", "inclusion")]
    for term in terms:
        low, high = term["interval"]
        name = f"inside {term['term']}" if term["inner"] else term["term"]
        numbers = f"{term['value']:.5g}", f"{low:.5g} to {high:.5g}", f"{term['inclusion']:.0%}"
        rows.append((term["equation"], name, *numbers))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _latex_name(name: str) -> str:
    import sympy

    if re.fullmatch(r"[A-Za-z]+(_?\d+|_[A-Za-z]+)?", name):
        return sympy.latex(sympy.Symbol(name))
    special = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"}
    return (
        r"\text{" + re.sub(r"[\\^~{}_#$%&]", lambda m: special.get(m[0], "\\" + m[0]), name) + "}"
    )
