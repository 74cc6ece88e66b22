import io
import os
import re
import subprocess
import sys
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import click
import pytest

from shardwise.cli import progress, show
from shardwise.cli.main import COMMANDS, run
from shardwise.common.errors import InputError, NoPlanError, ShardwiseError, ShardwiseWarning
from tests.reports.plans import hostile_plan

MANUAL = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text(encoding="utf-8")


@pytest.fixture
def command(monkeypatch):
    """Makes `shardwise show` call the given function."""
    return lambda body: monkeypatch.setattr(show, "command", click.Command("show", callback=body))


def test_help_lists_every_command_without_loading_the_library():
    code = (
        "import sys; from shardwise.cli.main import run; run(['--help']);"
        "sys.exit(sorted({'numpy', 'pydantic', 'rich', 'pandas', 'torch'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)


def test_reports_load_neither_torch_nor_pandas(tmp_path):
    hostile_plan().save(tmp_path / "plan.json")
    commands = [
        "show plan.json -o plan.html",
        "explain plan.json",
        "diff plan.json plan.json",
        "compare plan.json --strategy row_wise -o all.csv",
        "size tzrec-taobao --device h100 --max-world-size 1",
    ]
    code = (
        "import sys; from shardwise.cli.main import run;"
        "assert not any(run(line.split()) for line in sys.argv[1:]);"
        "assert not {'pandas', 'torch'} & set(sys.modules)"
    )
    args = [sys.executable, "-c", code, *commands]
    done = subprocess.run(args, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr


def documented_flags(heading):
    """The flags in the first column of a section's table, and in the shared groups it names."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", MANUAL, re.M | re.S | re.I)[1]
    cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.M))
    groups = re.findall(r"(model|host|job|TorchRec|output)\sflags", section.partition("\n|")[0])
    return set(re.findall(r"`(-[\w-]+)", cells)).union(
        *(documented_flags(f"{g} flags") for g in groups)
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_lists_the_flags_of_each_command(name, capsys):
    assert run([name, "-h"]) == 0
    listed = re.findall(r"^  (?:(-\w), )?(--[\w-]+)", capsys.readouterr().out, re.M)
    flags = {flag for pair in listed for flag in pair} - {"", "-h", "--help"}
    assert flags == documented_flags(name)


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"shardwise {version('shardwise')}\n"


@pytest.mark.parametrize(
    ("args", "message"), [(["comapre"], "Did you mean 'compare'?"), (["show", "--jsn"], "--json")]
)
def test_a_misspelling_gets_a_suggestion(args, message, capsys):
    assert run(args) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("bad \x1b[31mfile"), 2, "Error: bad \\x1b[31mfile"),
        (NoPlanError("too big"), 3, "Error: too big"),
        (ShardwiseError("rank 1 died"), 1, "Error: rank 1 died"),
        (KeyboardInterrupt(), 1, "Error: interrupted"),
        (KeyError("x"), 1, "Error: KeyError: 'x'\nSet SHARDWISE_DEBUG=1 for a traceback."),
    ],
)
def test_a_failure_is_a_message_and_a_status(error, status, message, command, capsys, monkeypatch):
    def fail():
        raise error

    monkeypatch.delenv("SHARDWISE_DEBUG", raising=False)
    command(fail)
    assert run(["show"]) == status
    out, err = capsys.readouterr()
    assert (out, err.strip()) == ("", message)


def test_the_debug_variable_lets_a_traceback_through(command, monkeypatch):
    monkeypatch.setenv("SHARDWISE_DEBUG", "1")
    command(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(["show"])


def test_a_warning_is_printed_plainly_and_once(command, capsys):
    def warn():
        for _ in range(2):
            warnings.warn("SGD is assumed.", ShardwiseWarning, stacklevel=1)

    command(warn)
    assert run(["show"]) == 0
    assert capsys.readouterr().err == "Warning: SGD is assumed.\n"


def test_a_closed_pipe_ends_quietly_after_the_files_are_written(tmp_path):
    hostile_plan().save(tmp_path / "plan.json")
    reader, writer = os.pipe()
    os.close(reader)
    args = [sys.executable, "-m", "shardwise", "show", "plan.json", "-o", "plan.csv"]
    done = subprocess.run(args, stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
    assert (tmp_path / "plan.csv").read_text(encoding="utf-8").startswith("table,")


def test_a_log_gets_only_the_latest_news_and_none_from_quick_work(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress, "FIRST_LINE_S", 60)
    with progress.progress("Quick") as tell:
        tell("done")
    assert log.getvalue() == ""
    monkeypatch.setattr(progress, "FIRST_LINE_S", 0.3)
    with progress.progress("Slow") as tell:
        for step in range(100):
            tell(f"step\x1b{step}")
        while not log.getvalue():
            time.sleep(0.01)
    assert log.getvalue().endswith(" s] Slow: step\\x1b99\n")
    assert log.getvalue().count("\n") == 1


def test_a_terminal_gets_a_spinner_that_reads_no_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("Planning") as tell:
        tell("[/oops] :smile:")
    assert "Planning: [/oops] :smile:" in terminal.getvalue()
