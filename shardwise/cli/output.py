"""The flags that say where a report goes, shared by every command that makes one."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from shardwise.common.errors import InputError
from shardwise.formats.plan_file import MAX_FILE_BYTES
from shardwise.formats.text import format_suffix, read_text
from shardwise.reports.report import Report, check_output
from shardwise.reports.terminal import print_sections
from shardwise.reports.text import printable


def output_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --json, -o and --all, as the parameters that `emit` takes."""
    options = [
        click.option("--all", "everything", is_flag=True, help="Print long lists in full."),
        click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the report."),
        click.option(
            "-o",
            "--output",
            metavar="FILE",
            multiple=True,
            callback=_check_files,
            help="Also write a .json, .html, .md or .csv file. May be repeated.",
        ),
    ]

    @functools.wraps(command)
    def guarded(**arguments: Any) -> Any:
        refuse_inputs(arguments["output"])
        return command(**arguments)

    return functools.reduce(lambda inner, option: option(inner), reversed(options), guarded)


def _check_files(_context: object, _parameter: object, paths: Sequence[str]) -> Sequence[str]:
    for path in paths:
        check_output(path)
    return paths


def emit(report: Report, as_json: bool, output: Sequence[str], everything: bool) -> None:
    """Save the report and then print it, so that a reader who closes the pipe still gets files."""
    for path in output:
        report.save(path)
    if as_json:
        click.echo(report.to_json().rstrip("\n"))
    else:
        print_sections(report.sections(everything))
    for path in output:
        click.echo(f"Wrote {printable(path)}", err=True)


def refuse_inputs(paths: Sequence[str]) -> None:
    """Refuse outputs that would overwrite an input. Only a plan may replace a plan."""
    writes_plan = click.get_current_context().info_name in ("plan", "show")
    for path in filter(_is_input, paths):
        if not (writes_plan and is_plan_file(path)):
            raise InputError(f"-o {path} would overwrite an input. Name another file.")


def _is_input(path: str) -> bool:
    """Tell whether another argument of the running command names the same file."""
    given = [v for name, v in click.get_current_context().params.items() if name != "output"]
    values = [item for v in given for item in (v if isinstance(v, list | tuple) else [v])]
    return Path(path).resolve() in {Path(v).resolve() for v in values if isinstance(v, str)}


def is_plan_file(path: str) -> bool:
    """Tell whether a path names a plan that Shardwise saved."""
    if not (format_suffix(path) == ".json" and Path(path).is_file()):
        return False
    return bool(re.search(r'"step_ms"\s*:', read_text(path, MAX_FILE_BYTES)))
