"""The layouts and plans that the resharding tests move between."""

import random

from shardwise.training.state import migrate, transfer
from tests.kernels.twins import POOLED, SEQUENCE, columns, copies, plan_of, rows, whole

SEQUENCE_LAYOUTS = [whole(0), whole(1), rows(2), columns((0, 1)), columns((1, 0, 1))]
LAYOUTS = [*SEQUENCE_LAYOUTS, columns((1, 1, 0), (4, 12, 8)), copies(2)]


def in_many_rounds():
    transfer.MESSAGE_BYTES, migrate.RUN_BYTES = 4096, 300


def random_plans(seed, count, optimizer):
    rng = random.Random(seed)
    choices = dict.fromkeys(POOLED, LAYOUTS) | dict.fromkeys(SEQUENCE, SEQUENCE_LAYOUTS)
    return [
        plan_of({name: rng.choice(each) for name, each in choices.items()}, optimizer)
        for _ in range(count)
    ]
