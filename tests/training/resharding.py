"""The layouts and plans that the resharding tests move between."""

import numpy as np

from shardwise.planner.random_plans import random_plan
from shardwise.training.state import migrate, transfer
from tests.kernels.twins import POOLED, SEQUENCE, columns, copies, plan_of, rows, whole

SEQUENCE_LAYOUTS = [whole(0), whole(1), rows(2), columns((0, 1)), columns((1, 0, 1))]
LAYOUTS = [*SEQUENCE_LAYOUTS, columns((1, 1, 0), (4, 12, 8)), copies(2)]


def in_many_rounds():
    transfer.MESSAGE_BYTES, migrate.RUN_BYTES = 4096, 300


def random_plans(seed, count, optimizer):
    whole_tables = plan_of(dict.fromkeys((*POOLED, *SEQUENCE), whole(0)), optimizer)
    rng = np.random.default_rng(seed)
    return [random_plan(whole_tables.model, whole_tables.cluster, rng) for _ in range(count)]
