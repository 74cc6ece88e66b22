"""Flags that take several values."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click


def several(flag: str, metavar: str, text: str) -> Callable[..., Any]:
    """A flag that may be repeated, or given a list with commas. Its parameter is a list."""
    text += " Repeat it, or list several with commas."
    return click.option(flag, metavar=metavar, multiple=True, callback=_split, help=text)


def _split(_context: object, _parameter: object, given: Sequence[str]) -> list[str]:
    lists = ([text] if Path(text).is_file() else text.split(",") for text in given)
    return [value.strip() for values in lists for value in values]
