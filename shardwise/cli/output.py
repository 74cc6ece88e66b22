"""The flags that say where a report goes, shared by every command that makes one."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from shardwise.reports.report import Report, check_output
from shardwise.reports.terminal import print_sections
from shardwise.reports.text import printable


def output_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the parameters `as_json`, `output` and `everything`, which `emit` takes."""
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
    for option in reversed(options):
        command = option(command)
    return command


def _check_files(_context: object, _parameter: object, paths: Sequence[str]) -> Sequence[str]:
    for path in paths:
        check_output(path)
    return paths


def emit(report: Report, as_json: bool, output: Sequence[str], everything: bool) -> None:
    """Files come first, so that a reader who closes the pipe early still gets them."""
    for path in output:
        report.save(path)
    if as_json:
        click.echo(report.to_json().rstrip("\n"))
    else:
        print_sections(report.sections(everything))
    for path in output:
        click.echo(f"Wrote {printable(path)}", err=True)
