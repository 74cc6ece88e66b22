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
