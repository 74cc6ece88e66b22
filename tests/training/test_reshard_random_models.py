"""Random models keep their state and outputs through reshards and a checkpoint."""

import random

import numpy as np
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.kernels.agreement import all_gather_objects
from shardwise.measure.synthetic import Tables, draw_batch
from shardwise.planner.random_plans import random_plan
from shardwise.training.state.state_dicts import full_table_state
from tests.kernels import twins
from tests.ranks import on_ranks
from tests.training.resharding import in_many_rounds


def any_model(rng):
    tables = []
    for index in range(rng.randint(2, 6)):
        pooling = rng.choice(["sum", "mean", "none"])
        table = sw.Table(
            name=f"t{index}",
            rows=rng.choice([1, 5, 37, 5000]),
            dim=rng.choice([8, 32, 48] + [1, 6] * (pooling != "none")),
            pooling=pooling,
            pooling_factor=2,
            num_features=rng.randint(1, 2),
            weighted=pooling == "sum" and rng.random() < 0.4,
            dtype=rng.choice(["fp32", "fp16"]),
            optimizer=rng.choice(["sgd", "adagrad", "rowwise_adagrad"]),
        )
        tables.append(table)
    return sw.Model(tables=tables, batch_size=5, inference=rng.random() < 0.15)


def any_plan(model, rng):
    cluster = sw.Cluster.of("cpu", world_size=3)
    return random_plan(model, cluster, np.random.default_rng(rng.getrandbits(32)))


def row_totals(sharded):
    """Each row's squared gradients so far, by Adagrad's sums: no plan changes those."""
    totals = {}
    for key, state in full_table_state(sharded).items():
        widths = torch.tensor(sharded.plan.by_name[key.split(".")[-2]].layout.widths)
        for sums in state.values():
            totals[key] = (sums * widths if sums.shape[1] == len(widths) else sums).sum(1)
    return totals


def random_models(seeds, folder):
    in_many_rounds()
    for seed in seeds:
        rng, ids = random.Random(seed), np.random.default_rng([seed, dist.get_rank()])
        model = any_model(rng)
        rate = {} if model.inference else {"lr": 0.01}
        sharded = sw.shard(Tables(model), any_plan(model, rng), **rate)
        unsharded = Tables(model, "cpu")
        for through_disk in (False, False, True):
            if not model.inference:
                sum(each.square().sum() for each in sharded(draw_batch(model, ids))).backward()
            weights, totals = sw.full_state_dict(sharded), row_totals(sharded)
            if through_disk:
                sw.save_checkpoint(sharded, folder)
                sharded = sw.shard(Tables(model), any_plan(model, rng), **rate)
                sw.load_checkpoint(sharded, folder)
            else:
                sharded = sw.reshard(sharded, any_plan(model, rng))
            torch.testing.assert_close(sw.full_state_dict(sharded), weights, atol=0, rtol=0)
            twins.close(row_totals(sharded), totals)
            unsharded.float().load_state_dict(all_gather_objects(weights, dist.group.WORLD)[0])
            batch = draw_batch(model, ids, ragged=True)
            with torch.no_grad():
                twins.close(sharded(batch), unsharded(batch))


def test_random_models_keep_every_bit_and_their_outputs(tmp_path):
    on_ranks(random_models, 3, range(4), tmp_path)
