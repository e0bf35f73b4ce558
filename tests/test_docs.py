"""The examples of the README and the manual run, and their links lead somewhere."""

import re
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import physzoo as pz
from physzoo.models import table

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LINKED = [*MANUAL, *sorted(ROOT.glob("*/README.md")), *sorted(ROOT.glob("model_cards/*-*.md"))]
FENCE = re.compile(r"^```([\w{}-]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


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


def test_each_tutorial_is_run():
    assert len([page for page in MANUAL if page.parent.name == "tutorials" and examples(page)]) == 4


def test_the_site_builds_with_search_and_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", "docs", ".", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    index, api = read(tmp_path / "searchindex.js"), read(tmp_path / "docs" / "api.html")
    assert "model_cards/cartpole-lnn" in index
    for name in pz.__all__:
        word = max(re.findall(r"[a-z]+", getattr(pz, name).__doc__), key=len)
        assert word in api.split(f'id="physzoo.{name}"')[1].split("<dt")[0], name
