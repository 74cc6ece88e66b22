"""Plans made by TorchRec's own planner, in every form, against the object that it returned."""

import functools
import gzip
import json
import logging
import pprint
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torchrec
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheParams
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import shardwise as sw
from shardwise.cli.main import run

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.common.errors.ShardwiseWarning")

CLUSTER = sw.Cluster.of("h100", 4, ranks_per_host=2)
SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel", "table_row_wise"]
SHARDINGS += ["table_column_wise", "grid_shard"]


@functools.cache
def job():
    """Return the model, TorchRec's plan for it, and the lines that its planner logged."""
    meta, module = torch.device("meta"), torch.nn.Module()
    rules = {
        name: ParameterConstraints([name], ["fused", "dense"], 32, pooling_factors=[3.0, 7.0])
        for name in SHARDINGS
    }
    rules["cached"] = ParameterConstraints(
        ["table_wise"], ["fused_uvm_caching"], cache_params=CacheParams(load_factor=0.2)
    )
    rules["cached"].pooling_factors = [1.0, 1.0]
    rules["history"] = ParameterConstraints(["row_wise"], ["fused"], pooling_factors=[50.0])
    bags = [
        torchrec.EmbeddingBagConfig(100_001 + i, 128, name, feature_names=[f"a{i}", f"b{i}"])
        for i, name in enumerate([*SHARDINGS, "cached"])
    ]
    module.bags = torchrec.EmbeddingBagCollection(bags, device=meta)
    history = torchrec.EmbeddingConfig(10**6, 64, "history", feature_names=["h"])
    module.sequences = torchrec.EmbeddingCollection([history], device=meta)
    apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 0.1})

    topology = Topology(4, "cuda", hbm_cap=40 * 2**30, local_world_size=2)
    plan, lines = logged(EmbeddingShardingPlanner(topology, 512, constraints=rules), module)
    factors = {**dict.fromkeys(SHARDINGS, 5), "cached": 1, "history": 50}
    return sw.Model.from_module(module, 512, pooling_factors=factors), plan, lines


def logged(planner, module):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("torchrec.distributed.planner.stats")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    plan = planner.plan(module, [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()])
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    return plan, lines


def saved_by_torcheasyrec(plan):
    keys = ("sharding_type", "compute_kernel", "ranks")
    return json.dumps(
        {
            path: {name: {key: getattr(one, key) for key in keys} for name, one in tables.items()}
            for path, tables in plan.plan.items()
        }
    )


def one_by_one(plan):
    return "".join(
        f"{path}\n" + "".join(f"{name} \n {one} \n\n" for name, one in tables.items())
        for path, tables in plan.plan.items()
    )


def in_a_log(lines, prefix="[rank0]:INFO:torchrec.distributed.planner.stats:"):
    noise = "Epoch #1: 10%|█ | [5/50] module: none\n"
    return noise + "".join(f"{prefix}{line}\n" for line in lines) + noise


def two_ranks(lines):
    lagging = ["starting"] * 7 + lines
    pairs = zip(lines + ["done"] * 7, lagging, strict=True)
    return "".join(f"[default0]:{one}\n[default1]:{other}\n" for one, other in pairs)


EXACT = {
    "object": lambda plan, _: plan,
    "dict": lambda plan, _: plan.plan,
    "str": lambda plan, _: str(plan),
    "str in a log": lambda plan, _: in_a_log(str(plan).split("\n"), "[default0]:"),
    "str of two ranks": lambda plan, _: two_ranks(str(plan).split("\n")),
    "repr": lambda plan, _: repr(plan),
    "pprint": lambda plan, _: pprint.pformat(plan),
    "torchrec_dlrm": lambda plan, _: one_by_one(plan),
    "torchx": lambda plan, _: in_a_log(one_by_one(plan).split("\n"), "dlrm_main/0 [0]:"),
    "TorchEasyRec": lambda plan, _: saved_by_torcheasyrec(plan),
    "statistics and str": lambda plan, lines: in_a_log(lines) + str(plan),
}
LOGS = {
    "bare": lambda lines: "\n".join(lines),
    "prefixed": in_a_log,
    "coloured": lambda lines: in_a_log([f"\x1b[32m{x}\x1b[0m" for x in lines], "task #3 | "),
    "json lines": lambda lines: "\n".join(json.dumps({"message": x, "n": 1}) for x in lines),
    "two ranks": two_ranks,
    "two ranks unmarked": lambda lines: "".join(f"{x}\n{x}\n" for x in lines),
    "squeezed": lambda lines: "\n".join(" ".join(line.split()) for line in lines),
}


def expected_shards(name):
    _, plan, _ = job()
    one = {name: one for tables in plan.plan.values() for name, one in tables.items()}[name]
    if not one.sharding_spec:
        return None
    shards = one.sharding_spec.shards
    return sorted((s.placement.rank(), (*s.shard_offsets,), (*s.shard_sizes,)) for s in shards)


@pytest.mark.parametrize("form", EXACT.values(), ids=EXACT)
def test_each_form_gives_torchrecs_shards(form):
    model, theirs, lines = job()
    plan = sw.evaluate(form(theirs, lines), model, CLUSTER)
    plan.validate()
    assert [table.sharding for table in plan.tables[:7]] == SHARDINGS
    assert plan.by_name["cached"].layout.cache_fraction == 0.2
    for table in plan.tables:
        assert expected_shards(table.name) in (None, sorted(map(tuple, table.shards)))


@pytest.mark.parametrize("form", LOGS.values(), ids=LOGS)
def test_a_log_gives_the_model_the_cluster_and_the_step(form, tmp_path):
    model, theirs, lines = job()
    (tmp_path / "train.log").write_text(form(lines), encoding="utf-8")
    plan = sw.evaluate(tmp_path / "train.log")
    tables = {table.replace(optimizer=None) for table in model.tables}
    assert set(plan.model.tables) == tables
    assert (plan.model.batch_size, plan.model.optimizer) == (512, "adagrad")
    assert plan.cluster == sw.Cluster.of("h100", 4, ranks_per_host=2, memory="40GiB")
    assert plan.step_ms == pytest.approx(sw.evaluate(theirs, model, CLUSTER).step_ms)


ROTATED = {
    "compressed": lambda log: gzip.compress(log),
    "compressed and cut short": lambda log: gzip.compress(log + b"loss 0.3\n" * 999)[:-12],
    "a hole of zeros": lambda log: bytes(100_000) + log,
    "cut within a character": lambda log: log[log.index("█".encode()) + 1 :],
    "without its title": lambda log: log[log.index(b"Evaluated") :],
    "a second plan cut short": lambda log: log + log[: log.index(b"bags.row_wise")],
}


@pytest.mark.parametrize("damage", ROTATED.values(), ids=ROTATED)
def test_a_log_as_rotation_leaves_it(damage, tmp_path):
    log = in_a_log(job()[2])
    (tmp_path / "train.log.1").write_bytes(damage(log.encode()))
    assert sw.load_model(tmp_path / "train.log.1").tables == sw.load_model(log).tables


def busy_log(dtypes, optimizer, memory_gib=80):
    """The log of tables whose outputs outweigh their weights, without newer releases' totals."""
    meta, module = torch.device("meta"), torch.nn.Module()
    half, other = (torchrec.DataType[name.upper()] for name in dtypes)
    history = torchrec.EmbeddingConfig(2 * 10**6, 128, "history", half, ["h"])
    module.sequences = torchrec.EmbeddingCollection([history], device=meta)
    bags = [torchrec.EmbeddingBagConfig(10**5, 256, name, other, [name]) for name in SHARDINGS]
    module.bags = torchrec.EmbeddingBagCollection(bags, device=meta)
    apply_optimizer_in_backward(optimizer, module.parameters(), {"lr": 0.1})
    rules = {
        name: ParameterConstraints([name], ["fused", "dense"], 64, [30.0]) for name in SHARDINGS
    }
    rules["history"] = ParameterConstraints(["row_wise"], ["fused"], pooling_factors=[1500.0])
    topology = Topology(8, "cuda", hbm_cap=memory_gib * 2**30, local_world_size=4)
    reserve = FixedPercentageStorageReservation(0.5)
    _, lines = logged(
        EmbeddingShardingPlanner(topology, 2560, None, reserve, constraints=rules), module
    )
    return "\n".join(
        x for x in lines if "Embedding Weights" not in x and "Optimizer State" not in x
    )


@pytest.mark.parametrize("dtypes", [("fp16", "fp32"), ("fp32", "fp16"), ("fp16", "fp16")])
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowWiseAdagrad"])
def test_data_types_and_the_optimizer_are_read_from_each_tables_storage(dtypes, optimizer):
    cls = getattr(torch.optim, optimizer, torchrec.optim.RowWiseAdagrad)
    model = sw.load_model(busy_log(dtypes, cls))
    assert [table.dtype for table in model.tables] == [*[dtypes[1]] * 7, dtypes[0]]
    assert str(model.optimizer or "sgd").replace("_", "") == optimizer.lower()


def test_a_job_that_ran_gets_a_plan_though_its_buffers_lay_in_the_reserve():
    with pytest.warns(sw.ShardwiseWarning, match="the reserve is cut from 50%"):
        old = sw.evaluate(busy_log(("fp16", "fp16"), torch.optim.SGD, memory_gib=12))
    peak = max(load.memory_bytes for load in old.ranks)
    assert peak <= old.cluster.capacity_bytes[0] < 1.01 * peak
    assert sw.plan(old.model, old.cluster, time_limit=2).step_ms <= old.step_ms


OLDER = {
    "0.4": (
        "FQN|Sharding|Compute Kernel|Perf (ms)|Pooling Factor|Number of Poolings|Output|Features|"
        "Emb Dim|Hash Size|Ranks",
        "ebc.item|CW|fused|0.1|30.0|2.0|pooled|2|64|9000|0,3",
    ),
    "1.0": (
        "FQN|Sharding|Compute Kernel|Perf (ms)|Storage (HBM, DDR)|Cache Load Factor|Pooling Factor|"
        "Num Poolings|Output|Weighing|Sharder|Features|Emb Dim (CW Dim)|Hash Size|Ranks|"
        "Batch Sizes",
        "ebc.item|CW|fused|0.1 (0.02,0.03,0.02,0.03,0)|(0.002 GB, 0.0 GB)|None|30.0|2.0|pooled|"
        "unweighted|EmbeddingBagCollectionSharder|2|64 (32)|9000|0,3|8 * 2",
    ),
}


@pytest.mark.parametrize("rows", OLDER.values(), ids=OLDER)
def test_the_columns_of_older_releases(rows):
    log = "".join(f"#   {row.replace('|', '    ')}   #\n" for row in (*rows, "Batch Size: 8"))
    plan = sw.evaluate(log)
    facts = {"rows": 9000, "dim": 64, "pooling_factor": 15, "num_features": 2}
    assert plan.model.tables == (sw.Table(name="item", module="ebc", **facts),)
    assert (plan.tables[0].ranks, plan.tables[0].layout.widths) == ((0, 3), (32, 32))


def test_every_function_that_takes_a_plan_takes_torchrecs():
    model, theirs, _ = job()
    old = sw.evaluate(theirs, model, CLUSTER)
    new = sw.plan(model, CLUSTER, strategy="row_wise")
    assert sw.diff(theirs, new).gain_ms == old.step_ms - new.step_ms
    explained = sw.explain(theirs, "row_wise", model=model, cluster=CLUSTER)
    assert explained.frame.equals(sw.explain(old, "row_wise").frame)
    assert sw.compare(model, CLUSTER, strategies=[], plans={"today": theirs}).plans == (old,)
    assert sw.diff(old, sw.plan(model, CLUSTER, previous=theirs, move_budget=0)).moved_bytes == 0
    larger = sw.plan(model, sw.Cluster.of("h100", 8, ranks_per_host=2), strategy="row_wise")
    assert sw.diff(theirs, larger).moved_bytes == sw.diff(old, larger).moved_bytes


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("always", sw.ShardwiseWarning)
    model, theirs, lines = job()
    Path("train.log").write_text(in_a_log(lines), encoding="utf-8")
    Path("plan").write_text(saved_by_torcheasyrec(theirs))
    model.save("m.yaml")
    assert run(["plan", "train.log", "--strategy", "row_wise", "-o", "new.json"]) == 0
    out, err = capsys.readouterr()
    assert "Against TorchRec's plan in train.log" in out and "h100 is assumed" in err
    steps = []
    for command in (
        "show train.log --device h100",
        "show plan --model m.yaml --device h100",
        "explain train.log",
    ):
        assert run([*command.split(), "--json"]) == 0
        steps.append(json.loads(capsys.readouterr().out)["step_ms"])
    assert steps == pytest.approx([sw.evaluate(theirs, model, CLUSTER).step_ms] * 3)
    for command in (
        "diff plan new.json",
        "compare train.log --strategy row_wise",
        "compare m.yaml plan new.json --strategy row_wise",
        "plan m.yaml --from plan --device h100 --move-budget 0",
    ):
        assert run(command.split()) == 0
    assert run(["show", "plan"]) == 2
    assert "--model" in capsys.readouterr().err
    assert run(["plan", "train.log", "--memory", "8MiB", "--host-memory", "0"]) == 3
    assert "TorchRec did plan this job" in capsys.readouterr().err
    with pytest.raises(sw.InputError, match="Read it with evaluate"):
        sw.Plan.load("train.log")


def test_a_job_is_costed_at_its_best_unless_its_settings_are_given(tmp_path, capsys):
    model, theirs, _ = job()
    model = model.replace(tables=[t.replace(zipf=1.5, hashed=True) for t in model.tables])
    cluster = CLUSTER.with_network("1Gb/s")

    def costed(model=model, **settings):
        return sw.evaluate(theirs, model, cluster, torchrec=settings)

    with pytest.warns(sw.ShardwiseWarning, match="use_index_dedup on .* fp32 wire .* pipeline"):
        best = costed()
    assert [table.name for table in best.tables if table.dedup] == ["history"]
    assert best.step_ms == costed(dedup=True).step_ms < costed(dedup=False).step_ms
    assert costed(wire_dtype="fp16").step_ms == costed(model.replace(wire_dtype="fp16")).step_ms
    assert costed(model.replace(pipeline="lookahead")).model.pipeline == "prefetch"
    stated = costed(model.replace(dedup=True), dedup=False, wire_dtype="bf16", pipeline="none")
    assert not any("TorchRec's" in note for note in stated.notes)

    model.save(tmp_path / "m.yaml")
    (tmp_path / "train.log").write_text(str(theirs))
    command = f"compare {tmp_path}/m.yaml {tmp_path}/train.log --device h100 --world-size 4"
    command += " --ranks-per-host 2 --network 1Gb/s --strategy row_wise --json --no-torchrec-dedup"
    assert run([*command.split(), "--torchrec-wire-dtype", "bf16"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][-1]["step_ms"] == stated.step_ms
    assert run([*command.split(), "--torchrec-pipeline", "lookahead"]) == 2
    assert "--torchrec-pipeline: " in capsys.readouterr().err


def test_text_loads_without_torch(tmp_path):
    (tmp_path / "train.log").write_text(in_a_log(job()[2]), encoding="utf-8")
    code = (
        "import sys, shardwise; shardwise.evaluate('train.log'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=100)


def test_what_is_lost_or_unknown_is_said():
    model, theirs, lines = job()
    without_row = [line for line in lines if "bags.row_wise" not in line]
    before_rows = lines[: next(i for i, line in enumerate(lines) if "bags.row_wise" in line)]
    for text, message in [
        ("\n".join(without_row), "cut short"),
        ("\n".join(before_rows), "cut short"),
        ("\n".join(lines[len(before_rows) :]), "cut short at their start"),
        ("\n".join(lines[:8]), "no Parameter Info"),
        (str(theirs).rsplit("\n", 1)[0], "lists 0 of the 1 shards"),
        (saved_by_torcheasyrec(theirs)[:-1] + ",}", "line 1: this is not valid JSON"),
        ("loss 0.3\nloss 0.2\n", "holds neither"),
        (saved_by_torcheasyrec(theirs).replace('"row_wise",', '"rowise",', 1), "Did you mean"),
        (saved_by_torcheasyrec(theirs).replace("[0, 1, 2, 3]", "[0, 1, 3, 2]"), "in order"),
    ]:
        with pytest.raises(sw.InputError, match=message):
            sw.evaluate(text, model, CLUSTER)
    with pytest.warns(sw.ShardwiseWarning, match=r"cached \(key_value\)"):
        read = sw.load_model("\n".join(lines).replace("fused_uvm_caching", "key_value"))
    assert set(model.by_name) - set(read.by_name) == {"cached"}
    earlier = "\n".join(lines).replace("100001", "777777")
    with pytest.warns(sw.ShardwiseWarning, match="The last one is taken"):
        read = sw.load_model(earlier + "\n" + "\n".join(lines))
    assert read.by_name["table_wise"].rows == 100_001
