"""Fixtures for the planner's tests."""

import pytest

from shardwise.planner.parameters import STAGES


@pytest.fixture
def tune(monkeypatch):
    """A function that changes some of the search's parameters for one test."""

    def change(**values):
        for name, value in values.items():
            (stage,) = (each for each in STAGES if name in vars(each))
            monkeypatch.setitem(vars(stage), name, value)

    return change
