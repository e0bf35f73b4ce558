"""The examples of the README and the manual run, and their links lead somewhere."""

import inspect
import re
import socket
from pathlib import Path
from urllib.parse import unquote

import pytest

import physzoo as pz
from physzoo.models import table

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LINKED = [*MANUAL, *sorted(ROOT.glob("*/README.md")), *sorted(ROOT.glob("model_cards/*-*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def label(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """Each ```python block, padded so that a traceback gives the line in the page."""
    text = read(page)
    blocks = [block for block in FENCE.finditer(text) if block[1] == "python"]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ +(.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    targets = re.findall(r'(?:(?<!\\)\]\(|\b(?:src|href)=")([^)"\s]+)', prose)
    return [unquote(target) for target in targets if not re.match(r"\w+:", target)]


@pytest.fixture
def empty_machine(tmp_path, monkeypatch):
    """An empty folder, an empty cache and no network. What a page registers goes with it."""

    def refuse(*arguments, **_):
        raise AssertionError(f"An example used the network: {arguments}")

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PHYSZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PHYSZOO_DATA", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    families = dict(table.FAMILIES)
    yield
    table.FAMILIES.clear()
    table.FAMILIES.update(families)


@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)], ids=label)
def test_the_examples_run(page, empty_machine):
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", LINKED, ids=label)
def test_relative_links_resolve(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        is_section = anchor and target.suffix == ".md"
        if not target.exists() or (is_section and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_api_reference_gives_each_public_name_a_page():
    rows = re.findall(r"^\| `(\w+).*\]\(.*\.md.*\) \|$", read(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(rows) == sorted(pz.__all__)


def test_the_api_reference_names_arguments_that_exist():
    calls = re.findall(r"^\| `(\w+)\((.*?)\)` ", read(ROOT / "docs/api.md"), re.MULTILINE)
    assert len(calls) > len(pz.__all__) / 2
    for name, arguments in calls:
        written = set(re.findall(r"\w+", re.sub(r"=[^,]*", "", arguments)))
        assert written <= set(inspect.signature(getattr(pz, name)).parameters), name
