"""Checkpoints across plans and world sizes, against an unsharded model that never stopped."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import shardwise as sw
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.measure.synthetic import Tables
from shardwise.training.state import store
from tests.kernels import plans, twins
from tests.kernels.twins import Pair, Twin, columns, copies, plan_of, rows, whole
from tests.ranks import on_ranks

SAMPLES = Path(__file__).parents[1] / "samples"
UNEVEN = columns((1, 1, 0), (4, 12, 8))
GRID = ("grid_shard", (2, 3, 0, 1), (16, 8))
#: By world size. Of 3 ranks, the last holds no table.
LAYOUTS = {
    1: {"b": copies(1), "c": columns((0, 0))},
    2: {"a": copies(2), "b": UNEVEN, "c": rows(2), "s": columns((1, 0)), "t": whole(1)},
    3: {"a": columns((1, 0)), "b": whole(1)},
    4: {"a": GRID, "b": copies(4), "c": columns((3, 0, 2)), "s": rows(4), "t": columns((2, 1))},
}


def resume(folder, optimizer, worlds, fsdp):
    """One leg of a run that has had each of `worlds` in turn, for two steps each."""
    store.SLAB_BYTES = 1000
    *earlier, world = worlds
    twin = Twin()
    for size in earlier:
        twin.follow(plan_of(LAYOUTS[size], optimizer, 2 if size == 4 else None, size))
        twin.step(size), twin.step(size)
        twin.lr /= 2
    plan = plan_of(LAYOUTS[world], optimizer, 2 if world == 4 else None)
    pair = Pair(plan, twin if earlier else None, fsdp)
    if earlier:
        assert sw.load_checkpoint(pair.sharded, folder, pair.optimizer) == {"step": twin.steps}
        pair.check()
    pair.train(2)
    pair.check()
    pair.optimizer.param_groups[0]["lr"] /= 2
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer, extra={"step": pair.twin.steps})


@pytest.mark.parametrize(
    ("optimizer", "worlds"),
    [("adagrad", (2, 4, 3)), ("rowwise_adagrad", (4, 2, 1, 3)), ("sgd", (1, 2))],
)
def test_resuming_under_other_plans_and_world_sizes(tmp_path, optimizer, worlds):
    for leg, world in enumerate(worlds):
        arguments = (tmp_path / "new" / "run", optimizer, worlds[: leg + 1], leg % 2)
        on_ranks(resume, world, *arguments, ranks_per_host=2 if world == 4 else None)
    assert len(list((tmp_path / "new" / "run").iterdir())) == 2


def through_plain_torchrec(folder):
    pair = Pair(plan_of(LAYOUTS[2]))
    pair.train(2)
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer)

    module, options = twins.Net(), {"lr": 1.0, "eps": twins.EPS}
    for collection in (module.bags, module.lists):
        apply = _apply_optimizer_in_backward
        apply(torch.optim.Adagrad, collection.parameters(), dict(options))
    plan = plan_of({"a": rows(2), "b": copies(2)})
    pair.sharded = DistributedModelParallel(module, plan=to_torchrec(plan, module, "cpu"))
    rest = dict(in_backward_optimizer_filter(pair.sharded.named_parameters()))
    replicated = {twins.key_of("b"): rest.pop(twins.key_of("b"))}
    pair.optimizer = CombinedOptimizer(
        [
            pair.sharded.fused_optimizer,
            KeyedOptimizerWrapper(replicated, lambda p: torch.optim.Adagrad(p, **options)),
            KeyedOptimizerWrapper(rest, torch.optim.Adam),
        ]
    )
    sw.load_checkpoint(pair.sharded, folder, pair.optimizer)
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer)

    pair = Pair(plan_of(LAYOUTS[2]), pair.twin)
    sw.load_checkpoint(pair.sharded, folder, pair.optimizer)
    pair.train(2)
    pair.check()


def test_plain_torchrec_with_an_ordinary_optimizer_for_its_replicated_table(tmp_path):
    on_ranks(through_plain_torchrec, 2, tmp_path, device_type="cpu")


def save_twice(folder, victim, moment):
    pair = Pair(plan_of(LAYOUTS[2]))
    pair.train(2)
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer, extra="first")
    pair.train()
    owner, name, calls = {
        "writing": (store._Saver, "resolve_data", 5),
        "committing": (Path, "replace", 0),
    }[moment]
    real, left = getattr(owner, name), iter(range(calls))

    def until_killed(*args):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)

    if dist.get_rank() == victim:
        setattr(owner, name, until_killed)
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer, extra="second")


def resume_first(folder, layouts=LAYOUTS[3], optimizer="adagrad", save=False):
    twin = Twin()
    twin.follow(plan_of(LAYOUTS[2], optimizer))
    twin.step(2), twin.step(2)
    pair = Pair(plan_of(layouts, optimizer), twin)
    assert sw.load_checkpoint(pair.sharded, folder, pair.optimizer) == "first"
    pair.train()
    pair.check()
    if save:
        sw.save_checkpoint(pair.sharded, folder)


@pytest.mark.parametrize(("victim", "moment"), [(1, "writing"), (0, "committing")])
def test_a_killed_save_leaves_the_last_checkpoint_whole(tmp_path, victim, moment):
    with pytest.raises(sw.ShardwiseError, match=f"rank {victim} was killed"):
        on_ranks(save_twice, 2, tmp_path, victim, moment)
    assert len(list(tmp_path.glob("data-*"))) == 2
    on_ranks(resume_first, 2, tmp_path, LAYOUTS[3], "adagrad", True)
    assert len(list(tmp_path.glob("data-*"))) == 1


def test_the_sample_of_format_version_1_loads():
    on_ranks(resume_first, 2, SAMPLES / "checkpoint-v1", LAYOUTS[3], "rowwise_adagrad")


def test_torch_alone_reads_the_weights():
    (data,) = (SAMPLES / "checkpoint-v1").glob("data-*")
    twin, net = Twin(), twins.Net()
    twin.follow(plan_of(LAYOUTS[2], "rowwise_adagrad", world_size=2))
    twin.step(2), twin.step(2)
    dcp.load({"model": net.state_dict()}, checkpoint_id=data, no_dist=True)
    twins.close(net.state_dict(), twin.net.state_dict())


def flip_a_bit(folder):
    (path,) = folder.glob("data-*/__1_0.distcp")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def from_the_future(folder):
    (folder / "shardwise.json").write_text(json.dumps({"format_version": 2}))


DAMAGE = {
    "__1_0.distcp is not as it was saved": flip_a_bit,
    "metadata is missing": lambda folder: next(folder.glob("data-*/.metadata")).unlink(),
    "shardwise.json cannot be read": lambda folder: (folder / "shardwise.json").write_text("[1"),
    "format version 2.*Upgrade": from_the_future,
    "no finished checkpoint": shutil.rmtree,
}


def bad_loads(folder):
    saved = Pair(plan_of(LAYOUTS[2]))
    sw.save_checkpoint(saved.sharded, folder / "good", saved.optimizer)
    sw.save_checkpoint(saved.sharded, folder / "bare")
    pair = Pair(plan_of({}))
    pair.train()

    def refused(message, path, sharded=pair.sharded, optimizer=pair.optimizer):
        with pytest.raises(sw.InputError, match=message):
            sw.load_checkpoint(sharded, path, optimizer)

    for index, (message, damage) in enumerate(DAMAGE.items()):
        if dist.get_rank() == 0:
            damage(shutil.copytree(folder / "good", folder / str(index)))
        dist.barrier()
        refused(message, folder / str(index))
    good = folder / "good"
    refused("different checkpoints", folder / ["good", "bare"][dist.get_rank()])
    refused("saved with no optimizer, not Adam", folder / "bare")
    refused("saved with Adam, not SGD", good, optimizer=sw.optimizer(pair.sharded))
    refused("none of this model's", good, optimizer=saved.optimizer)
    refused("is a URL", "s3://bucket/run")
    wider = twins.Net()
    wider.top[2] = torch.nn.Linear(7, 5)
    refused(r"another model: top.2.weight is \[24, 7\]", good, sw.shard(wider, plan_of({})), None)
    by_row = Pair(plan_of({}, "rowwise_adagrad"), Twin())
    refused("'sum' by weight, not 'sum' by row", good, by_row.sharded, None)
    pair.train()
    pair.check()

    sw.load_checkpoint(by_row.sharded, good, weights_only=True)
    by_row.train()
    by_row.check()


def test_a_damaged_or_wrong_checkpoint_is_refused_on_all_ranks_and_changes_nothing(tmp_path):
    on_ranks(bad_loads, 2, tmp_path)


def loads_under_other_optimizers(folder):
    def replicated(optimizer):
        plan = plans.plan_of([(copies(2), {})], optimizer=optimizer)
        return sw.shard(Tables(plan.model), plan)

    sw.save_checkpoint(replicated("adam"), folder)
    sw.load_checkpoint(replicated("adam"), folder)
    for optimizer, message in {"sgd": "not no state", "lamb": "with adam, not lamb"}.items():
        with pytest.raises(sw.InputError, match=message):
            sw.load_checkpoint(replicated(optimizer), folder)


def test_a_replicated_table_refuses_the_state_of_another_optimizer(tmp_path):
    on_ranks(loads_under_other_optimizers, 2, tmp_path)


def bad_saves(folder):
    pair = Pair(plan_of(LAYOUTS[2]))
    sw.save_checkpoint(pair.sharded, folder, extra="kept")
    with pytest.raises(sw.InputError, match="state_dict"):
        sw.save_checkpoint(pair.sharded, folder, extra=Twin)
    with pytest.raises(sw.InputError, match="cannot save to"):
        sw.save_checkpoint(pair.sharded, folder / "shardwise.json")
    with pytest.raises(sw.InputError, match="all ranks share"):
        sw.save_checkpoint(pair.sharded, folder / "elsewhere" if dist.get_rank() else folder)

    def disk_full(*args):
        raise OSError("No space left on device")

    if dist.get_rank():
        store._Saver.resolve_data = disk_full
    with pytest.raises(sw.ShardwiseError, match=r"is kept\. On rank 1: No space left"):
        sw.save_checkpoint(pair.sharded, folder)
    assert sw.load_checkpoint(pair.sharded, folder) == "kept"


def test_a_failed_save_raises_on_all_ranks_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    on_ranks(bad_saves, 2, tmp_path)
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["data-", "notes", "shard"]
