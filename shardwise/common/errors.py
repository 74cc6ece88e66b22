"""The errors that users see. Each message names a cause and a remedy."""

import difflib
from collections.abc import Iterable


class ShardwiseError(Exception):
    """A failure that is explained by its message alone."""

    exit_status = 1


class InputError(ShardwiseError, ValueError):
    """A bad file, flag or argument."""

    exit_status = 2


class NoPlanError(ShardwiseError):
    """No plan came out. `proven` tells "none exists" from "none was found"."""

    exit_status = 3

    def __init__(self, message: str, proven: bool = False) -> None:
        super().__init__(message)
        self.proven = proven


class ShardwiseWarning(UserWarning):
    """An assumption or a side effect that the user should know of."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the choices when none is near."""
    names = list(choices)
    if near := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {some(names, 20)}."


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    items = list(names)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest
