import sys
import time
from contextlib import suppress

import pytest

from shardwise.common.deadline import Overdue, deadline


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def test_a_block_that_swallows_the_first_interruption_is_still_cut_short():
    def stubborn():
        with deadline(0.01):
            with suppress(Overdue):
                spin(30)
            spin(30)

    with pytest.raises(Overdue):
        stubborn()
    spin(0.4)  # Nothing is raised once the block is left.


def test_an_interruption_that_lands_in_a_finaliser_prints_no_traceback(monkeypatch):
    class Slow:
        def __del__(self):
            spin(30)

    def tidying():
        with deadline(0.05):
            Slow()
            spin(30)

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with pytest.raises(Overdue):
        tidying()
    assert not reported
    assert sys.unraisablehook == reported.append
