import contextlib
import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from physzoo.errors import PhyszooError
from physzoo.models.known import as_text
from physzoo.system.equations import FUNCTIONS, MAX_DEPTH, MAX_LENGTH, Expression, quoted, words

TOKENS = [*"xy()+-*/^,.`#'\"\\[]{}:=<%@ \n\0é²", "**", "2", "0", "1e308", "1j", "if", *FUNCTIONS]


def combined(parts):
    operator = st.builds("({} {} {})".format, parts, st.sampled_from([*"+-*/", "**"]), parts)
    single = st.sampled_from([name for name, entry in FUNCTIONS.items() if entry[0] == 1])
    double = st.sampled_from([name for name, entry in FUNCTIONS.items() if entry[0] == 2])
    calls = st.builds("{}({})".format, single, parts)
    return operator | calls | st.builds("{}({}, {})".format, double, parts, parts)


FORMULAS = st.recursive(st.sampled_from(["x", "y", "2", "0.5", "16", "-y"]), combined, max_leaves=8)


@settings(max_examples=500)
@given(st.text() | st.lists(st.sampled_from(TOKENS)).map("".join))
@pytest.mark.filterwarnings("error")
def test_any_text_is_read_or_refused(text):
    try:
        expression = Expression(text, "xy")
    except PhyszooError as error:
        assert "equation" in str(error) or "function" in str(error)
    else:
        assert expression.names <= {"x", "y"}


@settings(max_examples=100)
@given(FORMULAS)
def test_numpy_torch_and_sympy_agree(text):
    values = {"x": np.array(0.7), "y": np.array(1.3)}
    with contextlib.suppress(PhyszooError), np.errstate(all="raise"):
        expression = Expression(text, "xy")
        symbolic = expression.sympy()
        try:
            number = float(expression.numpy(values))
        except FloatingPointError:
            return
        tensor = expression({name: torch.tensor(value) for name, value in values.items()})
        if "**" not in text and "exp" not in text and "h(" not in text:  # sines of huge numbers
            assert float(tensor) == pytest.approx(number)
            assert complex(symbolic.subs({"x": 0.7, "y": 1.3})) == pytest.approx(number, abs=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "x.real",
        "x[0]",
        "lambda: x",
        "x if y else 1",
        "sin(x, y)",
        "x # y",
        "9**9**9",
        "1/0",
        "1e999",
        "9" * 5000,
        "`" * 9999,
        "x" + " " * MAX_LENGTH,
        "(" * 5000 + "x" + ")" * 5000,
        "-" * 10_000 + "x",
        "x" + "+x" * 9000,
        "x" + "**x" * 5000,
        "sin(" * (MAX_DEPTH + 1) + "x" + ")" * (MAX_DEPTH + 1),
    ],
    ids=lambda text: text[:12],
)
def test_refuses_code_and_text_past_the_limits(text):
    with pytest.raises(PhyszooError):
        Expression(text, "xy")


def test_takes_text_at_the_limits():
    assert Expression("x" + "+x" * MAX_DEPTH, "x").numpy({"x": 1.0}) == MAX_DEPTH + 1
    assert Expression("x".ljust(MAX_LENGTH), "x").names == {"x"}


def test_towers_of_exact_numbers_do_not_hang_sympy():
    for text in ("**".join(["(x - x + 16)"] * 5), "exp(" * 9 + "2" + ")" * 9):
        with pytest.raises(PhyszooError, match="finite"):
            Expression(text, "x").sympy()
    tower = Expression("(" * 30 + "x + x" + ")**16" * 30, "x").sympy()
    assert tower.free_symbols == {sympy.Symbol("x")}


@given(st.text(min_size=1) | st.sampled_from(["pi", "sin", "lambda", "E", "a`b", "ﬁ", "<b>é</b>"]))
def test_any_name_stays_itself(name):
    text = f"2*cos({quoted(name)}) - {quoted(name)}"
    assert words(text) == {"cos", name}
    symbolic = Expression(text, [name]).sympy()
    assert symbolic.free_symbols == {sympy.Symbol(name)}
    again = Expression(as_text(symbolic), [name])
    assert again.numpy({name: 0.5}) == pytest.approx(2 * math.cos(0.5) - 0.5)
