"""Runs the examples in README.md and docs/, each page in an empty folder.

A page's ```python blocks share one namespace, and the `$ ` lines of its ```console blocks run as
commands. One whose shown output starts with "Error:" must fail. A comment on the line above a
block changes what is done with it:

    <!-- file: NAME -->   write it to that file
    <!-- ranks -->        run it on 2 gloo ranks, after the page's earlier Python blocks
    <!-- not run -->      skip it
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from shardwise.cli.main import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LINKING = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *ROOT.glob("benchmarks/*/*.md")]
BLOCK = re.compile(
    r"^(?: *<!-- *(?P<mark>[^\n]*?) *-->\n+)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    kind: str
    code: str


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("code"))
        kind = found["mark"] or found["language"]
        known = kind in ("ranks", "not run") or kind.startswith("file: ")
        assert known or not found["mark"], f"{page.name}:{line}: unknown mark {kind!r}"
        yield Block(str(page), line, kind, textwrap.dedent(found["code"]))


def run_python(blocks, namespace):
    for block in blocks:
        exec(compile("\n" * block.line + block.code, block.page, "exec"), namespace)


def run_on_rank(blocks):
    """The launcher has made the process group, which an example for torchrun makes itself."""
    with mock.patch.multiple(
        "torch.distributed", init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
    ):
        run_python(blocks, {"__name__": "__main__"})


def run_console(block):
    for command, output in COMMAND.findall(block.code):
        words = shlex.split(command.replace("\\\n", ""), comments=True)
        if words[0] == "shardwise" and not re.search(r"[|&<>;$*]", command):
            status = run(words[1:])
        else:
            shell = ["bash", "-o", "pipefail", "-c", command]
            status = subprocess.run(shell, timeout=200, check=False).returncode
        expected = (1, 2, 3) if output.startswith("Error:") else (0,)
        assert status in expected, f"{block.page}:{block.line}: `{command}` exited {status}"


def run_page(page):
    namespace, earlier = {"__name__": "__main__"}, []
    for kind, group in itertools.groupby(blocks_of(page), key=lambda block: block.kind):
        blocks = list(group)
        if kind == "python":
            run_python(blocks, namespace)
            earlier += blocks
        elif kind == "ranks":
            from tests.ranks import on_ranks

            earlier += blocks
            on_ranks(run_on_rank, 2, earlier)
        elif kind == "console":
            for block in blocks:
                run_console(block)
        elif kind.startswith("file: "):
            Path(kind.removeprefix("file: ")).write_text(blocks[-1].code, encoding="utf-8")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    run_page(page)


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]


@pytest.mark.parametrize("page", sorted(LINKING), ids=lambda page: page.name)
def test_the_links_lead_to_pages_and_headings(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize(
    ("example", "failure"),
    [
        ("```python\nx = 1\n```\n\n```python\nassert x == 2\n```\n", AssertionError),
        ("```console\n$ shardwise plan no-such-model\n```\n", AssertionError),
        ("```console\n$ true\nError: it does not fail\n```\n", AssertionError),
        (
            "<!-- file: a -->\n```\n1 / 0\n```\n```python\nexec(open('a').read())\n```\n",
            ZeroDivisionError,
        ),
    ],
)
def test_a_broken_example_is_caught(tmp_path, example, failure):
    page = tmp_path / "page.md"
    page.write_text(example)
    with pytest.raises(failure):
        run_page(page)
