"""What the user knows: parts of the equations, and terms to add, keep or forbid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError
from physzoo.models.known import as_text, parsed, saved_form
from physzoo.sparse.terms import Points, Term
from physzoo.system.equations import FUNCTIONS, words
from physzoo.system.system import System

# Terms for every equation, or for the equations of some channels.
Terms = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None

ADDED_COST = 1.0  # the prior cost of a term that the user suggests
MOST_TERMS = 500


class TermConstraints:
    """`channels` are the state columns whose equations are sought."""

    def __init__(
        self,
        system: System,
        channels: Sequence[int],
        known: Any = None,
        add: Terms = None,
        keep: Terms = None,
        forbid: Terms = None,
    ) -> None:
        self.system, self.channels = system, channels
        if callable(known := saved_form(known)):
            raise PhyszooError('known must be equation text here, as in {"w": "-9.81*sin(q)"}.')
        self.known = {self._sought(name): parsed(text, system).text for name, text in known.items()}
        self.add, self.keep, self.forbid = map(self._by_channel, (add, keep, forbid))
        # Two spellings of a term are told to be one by their values at these points.
        random = np.random.default_rng(0)
        x, u = (random.uniform(-2, 3, (40, n)) for n in (system.size, len(system.inputs)))
        self._points = Points(system, x, u)
        for channel in channels:
            for text in self.add[channel] + self.keep[channel]:
                if self._is_function(text):
                    raise PhyszooError(f"{text} is a function. Give a term, such as {text}(x).")
                if self._is_forbidden(Term(channel, text, 0)):
                    raise PhyszooError(f"The term {text} is both asked for and forbidden.")

    @property
    def kept(self) -> list[Term]:
        return [Term(channel, text, 0.0) for channel in self.keep for text in self.keep[channel]]

    def check_room(self, most: int) -> None:
        for channel, texts in self.keep.items():
            if len(texts) > most:
                raise PhyszooError(
                    f"keep holds {len(texts)} terms for {self.system.names[channel]!r}, and "
                    f"max_terms allows {most}."
                )

    def applied(self, channel: int, terms: list[Term]) -> list[Term]:
        """`terms` with the added ones, and without those that are forbidden or given already."""
        given = self.add[channel] + self.keep[channel]
        terms = [t for t in terms if not (self._is_forbidden(t) or self._is_among(t, given))]
        return [Term(channel, text, ADDED_COST) for text in self.add[channel]] + terms

    def _is_forbidden(self, term: Term) -> bool:
        texts = self.forbid[term.channel]
        if not texts:
            return False
        functions = {text for text in texts if self._is_function(text)}
        used = words(f"{term.base} {term.shape.text}")
        return bool(functions & used) or self._is_among(
            term, [t for t in texts if t not in functions]
        )

    def _is_among(self, term: Term, texts: Sequence[str]) -> bool:
        if term.shape.inner or not texts:
            return False
        own = self._direction(self._points.term(term))
        return any(abs(own @ self._direction(self._points(text))) > 1 - 1e-9 for text in texts)

    def _direction(self, values: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(np.broadcast_to(values, 40), nan=0, posinf=0, neginf=0)
        return values / (np.linalg.norm(values) or 1)

    def _is_function(self, text: str) -> bool:
        return text in FUNCTIONS and text not in self.system.names + self.system.input_names

    def _sought(self, name: str) -> int:
        if self.system.index(name) not in self.channels:
            raise PhyszooError(
                f"The derivative of {name!r} follows from its declared velocity; it has no terms."
            )
        return self.system.index(name)

    def _by_channel(self, given: Terms) -> dict[int, list[str]]:
        result: dict[int, list[str]] = {channel: [] for channel in self.channels}
        if not isinstance(given, Mapping):
            given = {self.system.names[channel]: given or () for channel in self.channels}
        for name, texts in given.items():
            listed: Any = texts if isinstance(texts, list | tuple | set) else [texts]
            if len(listed) > MOST_TERMS:
                raise PhyszooError(f"At most {MOST_TERMS} terms can be given for {name!r}.")
            result[self._sought(name)] = list(dict.fromkeys(map(self._factor, listed)))
        return result

    def _factor(self, term: Any) -> str:
        """The term's text, fit to follow "constant*"."""
        text = as_text(term).strip()
        if self._is_function(text):
            return text
        tree = parsed(text, self.system).tree
        is_sum = isinstance(tree, tuple) and getattr(tree[0], "__name__", "") in ("add", "sub")
        return f"({text})" if is_sum or text[0] in "+-" else text
