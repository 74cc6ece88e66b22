"""A random training loop, run on a sharded model and, by plain torch, on the unsharded one."""

import contextlib
import dataclasses
import math

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.optim import RowWiseAdagrad

import shardwise as sw
from shardwise.formats.modules import match_tables
from shardwise.kernels.agreement import all_gather_objects
from shardwise.measure.synthetic import Tables, matrices

STEPS, MIDWAY, SKIPPED_STEP = 6, 3, 1
MAX_NORM, DECAY = 0.5, 0.7
#: An eps that keeps Adagrad from turning the rounding of a gradient near 0 into a whole step.
LR, EPS = 0.1, 0.1
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=LR),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, lr=LR, eps=EPS),
    "rowwise_adagrad": lambda weights: RowWiseAdagrad(weights, lr=LR, eps=EPS),
}


@dataclasses.dataclass(frozen=True)
class Loop:
    """What a loop does beyond the plainest one. Each field that is set names a trait."""

    meta_weights: bool
    seeds_by_rank: bool
    update_in_backward: bool
    #: One rank overflows in one step.
    scaler: bool
    #: Over three batches: "no_sync", or "accumulation" with every pass synchronised.
    accumulation: str
    called_twice: bool
    #: Which of two heads, and of two bottom layers, a batch uses: by "rank" or by "step".
    heads_by: str
    evaluation: str
    #: "TorchRec's pipeline" or "TrainPipeline".
    pipeline: str
    clipping: bool
    #: One step's gradients are dropped, and it is not taken.
    skipped_step: bool
    #: Each loss has two backward passes, of half of it each.
    retained_graph: bool
    scheduler: bool
    #: The first table is frozen when it is sharded, and unfrozen midway.
    unfreezing: bool
    #: Every forward pass has a lookup whose output nobody reads.
    unread_output: bool
    midway: str
    #: Ranks' batches differ in size, and some have no sample, or no id.
    uneven_batches: bool
    batch_size_by_feature: bool
    ids_out_of_range: bool

    def traits(self):
        """Name what this loop does."""
        fields = dataclasses.asdict(self) | {
            "heads_by": self.heads_by and f"heads by {self.heads_by}"
        }
        return [name if value is True else value for name, value in fields.items() if value]


def random_loop(rng):
    def sometimes(share=0.3):
        return rng.random() < share

    pipeline = rng.choice(["", "", "", "TorchRec's pipeline", "TrainPipeline", "TrainPipeline"])
    # TorchRec's pipeline runs one plain step, and calls each collection once.
    free = pipeline != "TorchRec's pipeline"
    in_step = sometimes(0.8)
    return Loop(
        meta_weights=sometimes(),
        seeds_by_rank=sometimes(),
        update_in_backward=not in_step,
        scaler=free and in_step and sometimes(0.25),
        accumulation=rng.choice(["", "", "no_sync", *["accumulation"] * in_step]) if free else "",
        called_twice=free and sometimes(),
        clipping=free and in_step and sometimes(),
        skipped_step=not pipeline and in_step and sometimes(),
        retained_graph=not pipeline and in_step and sometimes(0.2),
        scheduler=sometimes(0.4),
        unfreezing=sometimes(0.2),
        unread_output=free and sometimes(0.15),
        heads_by=rng.choice(["", "", "rank", "step"]),
        evaluation=rng.choice(["", "", "no_grad", "inference_mode"]),
        pipeline=pipeline,
        midway=rng.choice(["", "", "reshard", "resume"]),
        uneven_batches=sometimes(0.4),
        batch_size_by_feature=sometimes(0.2),
        ids_out_of_range=sometimes(0.2),
    )


@dataclasses.dataclass
class Batch(torchrec.Pipelineable):
    #: For each call of the collections, the ids of each.
    calls: list
    head: int
    factor: float

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


class Bottom(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(2))

    def forward(self, head):
        return self.layers[head](torch.ones(1))


class Top(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(max(widths), 1) for _ in range(2))

    def forward(self, outputs, shift, head):
        """The second head leaves out all of a sequence collection's features but the last."""
        layer = self.heads[head]
        total = (shift + layer(torch.zeros(layer.in_features))).sum() / 10
        for output in outputs:
            for matrix in matrices(output)[-head:]:
                scores = matrix @ layer.weight[0, : matrix.shape[1]] + layer.bias + shift
                total = total + (scores + torch.arange(len(matrix))).sin().sum() / (len(matrix) + 1)
        return total


class Net(nn.Module):
    def __init__(self, model, loop, device):
        super().__init__()
        self.calls, self.bottom, self.tables = (
            1 + loop.called_twice,
            Bottom(),
            Tables(model, device),
        )
        self.top, self.unread = Top(self.tables.widths), loop.unread_output

    def forward(self, batch):
        shift, collections = self.bottom(batch.head), self.tables.collections
        if self.unread and self.calls:
            collections[0](batch.calls[0][0])
        outputs = [
            collection(batch.calls[call][index])
            for call in range(self.calls)
            for index, collection in enumerate(collections)
        ]
        loss = self.top(outputs, shift, batch.head)
        return loss * batch.factor, loss.detach()


class Data:
    """Every rank's batches, the same on every rank."""

    def __init__(self, model, loop, seed):
        self._loop, self._seed, self._size = loop, seed, model.batch_size
        self._collections = Tables(model).collections

    def batch(self, step, part, rank, in_range=False):
        """`in_range` has 0 for each id that is out of range, which is what that is to mean."""
        loop = self._loop
        torch.default_generator.manual_seed(hash((self._seed, step, part, rank)) % 2**32)
        size, longest = self._size, 4
        if loop.uneven_batches:
            size, longest = _below(size + 1), 4 * (_below(5) > 0)
        by_feature = loop.batch_size_by_feature and step != 1
        calls = [
            [self._ids(each, size, longest, by_feature, in_range) for each in self._collections]
            for _ in range(1 + loop.called_twice)
        ]
        if in_range and not size:  # The unsharded collections cannot take a batch of no samples.
            calls = []
        overflows = loop.scaler and (step, part, rank) == (SKIPPED_STEP, 0, 1)
        head = {"": 0, "rank": rank % 2, "step": step % 2}[loop.heads_by]
        return Batch(calls, head, math.inf if overflows else 1.0)

    def _ids(self, collection, size, longest, by_feature, in_range):
        pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
        configs = collection.embedding_bag_configs() if pooled else collection.embedding_configs()
        rows = {key: config.num_embeddings for config in configs for key in config.feature_names}
        by_feature = by_feature and size > 0
        bags = [1 + _below(size) if by_feature else size for _ in rows]
        lengths = [torch.randint(longest + 1, (count,)) for count in bags]
        beyond, ids = 3 * self._loop.ids_out_of_range, []
        for height, own in zip(rows.values(), lengths, strict=True):
            drawn = torch.randint(-beyond, height + beyond, (int(own.sum()),))
            ids.append(drawn * ((drawn >= 0) & (drawn < height)) if in_range else drawn)
        values, more = torch.cat(ids), {}
        if by_feature:
            inverse = torch.stack([torch.randint(count, (size,)) for count in bags])
            more["stride_per_key_per_rank"] = [[count] for count in bags]
            more["inverse_indices"] = list(rows), inverse
        weights = torch.rand(len(values)) if pooled and collection.is_weighted() else None
        return torchrec.KeyedJaggedTensor(list(rows), values, weights, torch.cat(lengths), **more)


def _below(limit):
    return int(torch.randint(limit, ()))


class Sharded:
    """The loop as a user writes it."""

    def __init__(self, loop, data, seed):
        self._loop, self._data, self._seed = loop, data, seed
        self._scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=loop.scaler)
        self.losses = []

    def build(self, plan):
        loop = self._loop
        torch.manual_seed(self._seed + dist.get_rank() * loop.seeds_by_rank)
        net = Net(plan.model, loop, "meta" if loop.meta_weights else "cpu")
        next(net.tables.parameters()).requires_grad_(not loop.unfreezing)
        mode = BoundsCheckMode.IGNORE if loop.ids_out_of_range else BoundsCheckMode.FATAL
        self.model = sw.shard(net, plan, lr=LR, eps=EPS, bounds_check_mode=mode)
        in_step = False if loop.update_in_backward else None
        self.optimizer = sw.optimizer(self.model, lr=LR, momentum=0.5, update_in_step=in_step)
        self._scheduler = _scheduler(loop, self.optimizer)
        self._pipeline = sw.TrainPipeline(
            self.model,
            self.optimizer,
            accumulate=len(_parts(loop)),
            max_norm=MAX_NORM if loop.clipping else None,
            scaler=self._scaler,
        )
        return sw.full_state_dict(self.model)

    def start_batches(self, first_step):
        steps, parts = range(first_step, STEPS), _parts(self._loop)
        self._batches = (self._batch(step, part) for step in steps for part in parts)

    def evaluate(self, step):
        if self._loop.evaluation:
            with getattr(torch, self._loop.evaluation)():
                self.losses.append(self.model.eval()(self._batch(step, -1))[1].item())
            self.model.train()

    def train(self, steps):
        self.evaluate(steps[0])
        loop = self._loop
        if loop.pipeline == "TorchRec's pipeline":
            pipeline = TrainPipelineSparseDist(self.model, self.optimizer, torch.device("cpu"))
            batches = iter([self._batch(step, 0) for step in steps])
        for step in steps:
            if loop.pipeline == "TorchRec's pipeline":
                self.losses.append(pipeline.progress(batches).item())
            elif loop.pipeline:
                self.losses += [self._pipeline.progress(self._batches).item() for _ in _parts(loop)]
            else:
                self._plain_step(step)
            self._scheduler.step()
        if loop.pipeline == "TorchRec's pipeline":
            pipeline.detach()

    def _plain_step(self, step):
        loop = self._loop
        for part in _parts(loop):
            quiet = loop.accumulation == "no_sync" and part != _parts(loop)[-1]
            with self.model.no_sync() if quiet else contextlib.nullcontext():
                loss, shown = self.model(next(self._batches))
                if loop.retained_graph:
                    loss = loss / 2
                    self._scaler.scale(loss).backward(retain_graph=True)
                self._scaler.scale(loss).backward()
            self.losses.append(shown.item())
        if not (loop.skipped_step and step == SKIPPED_STEP):
            if loop.clipping:
                self._scaler.unscale_(self.optimizer)
                sw.clip_grad_norm_(self.model, MAX_NORM)
            self._scaler.step(self.optimizer)
            self._scaler.update()
        self.model.module.zero_grad()

    def _batch(self, step, part):
        return self._data.batch(step, part, dist.get_rank())


def _scheduler(loop, optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY if loop.scheduler else 1.0)


def _parts(loop):
    return range(3 if loop.accumulation else 1)


def unsharded(loop, data, model, start):
    """Return each rank's losses and the last weights, from one process that sees all batches."""
    net, ranks = Net(model, loop, "cpu").float(), range(dist.get_world_size())
    net.load_state_dict(start)
    tables = {name: found.weight for name, found in match_tables(net, model).items()}
    dense = [*net.bottom.parameters(), *net.top.parameters()]
    optimizers = [torch.optim.SGD(dense, lr=LR, momentum=0.5)] + [
        OPTIMIZERS[model.optimizer_of(model.by_name[name])]([weight])
        for name, weight in tables.items()
    ]
    losses, schedulers = [[] for _ in ranks], [_scheduler(loop, each) for each in optimizers]
    for step in range(STEPS):
        next(net.tables.parameters()).requires_grad_(step >= MIDWAY or not loop.unfreezing)
        evaluating = loop.evaluation and step in (0, MIDWAY)
        for part in [-1] * bool(evaluating) + list(_parts(loop)):
            for rank in ranks:
                batch = data.batch(step, part, rank, in_range=True)
                net.calls = len(batch.calls)
                loss, shown = net(batch)
                losses[rank].append(shown.item())
                if part >= 0:
                    (loss / len(ranks)).backward()
        if not ((loop.scaler or loop.skipped_step) and step == SKIPPED_STEP):
            if loop.clipping:
                nn.utils.clip_grad_norm_(net.parameters(), MAX_NORM)
            for optimizer in optimizers:
                if any(each.grad is not None for each in optimizer.param_groups[0]["params"]):
                    optimizer.step()
        net.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        for name, weight in tables.items():
            if model.by_name[name].dtype == "fp16":
                weight.data.copy_(weight.half())
    return torch.tensor(losses), net.state_dict()


def run_loop(loop, plans, seed, folder, tolerance=math.inf):
    """On every rank. Rank 0 returns the largest difference, in a loss or in a weight."""
    data, pairs = Data(plans[0].model, loop, seed), []
    run = Sharded(loop, data, seed)
    start = run.build(plans[0])
    run.start_batches(0)
    run.train(range(MIDWAY))
    if loop.midway == "reshard":
        sw.reshard(run.model, plans[1])
    elif loop.midway == "resume":
        sw.save_checkpoint(run.model, folder, run.optimizer)
        again = run.build(plans[1])
        if loop.meta_weights or not loop.seeds_by_rank:  # One seed, one start, under any plan.
            pairs += [(again[key], start[key]) for key in start]
        sw.load_checkpoint(run.model, folder, run.optimizer)
        run.start_batches(MIDWAY)
    run.model.requires_grad_(True)
    run.train(range(MIDWAY, STEPS))
    weights = sw.full_state_dict(run.model)
    losses = all_gather_objects(run.losses, dist.group.WORLD)
    if dist.get_rank():
        return 0.0
    expected = unsharded(loop, data, plans[0].model, start)
    difference = _largest_difference(pairs + _paired((torch.tensor(losses), weights), expected))
    if difference > tolerance:
        print(f"Seed {seed}: {_rounding(loop, data, plans[0].model, start, expected)}", flush=True)
    return difference


def _rounding(loop, data, model, start, expected):
    """Say how far the unsharded model's own result moves when its start changes in the last bit."""
    torch.manual_seed(0)
    nudged = [{k: v.nextafter(v + torch.randn_like(v)) for k, v in start.items()} for _ in range(3)]
    pairs = (_paired(unsharded(loop, data, model, each), expected) for each in nudged)
    moved = max(map(_largest_difference, pairs))
    return f"changing the first weights' last bit moves the unsharded model by up to {moved:.1e}."


def _paired(got, expected):
    """Pair the losses, and then each weight, of two runs."""
    return [(got[0], expected[0]), *((got[1][key], want) for key, want in expected[1].items())]


def _largest_difference(pairs):
    shares = [(got - want).abs().max() / want.abs().max().clamp(min=1) for got, want in pairs]
    return torch.stack([each.float() for each in shares]).max().item()
