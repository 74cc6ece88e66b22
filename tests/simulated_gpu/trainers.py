"""Runs one training loop twice: sharded on simulated GPUs, and unsharded on the CPU by plain torch.

A loop is a function of a `Trainer`, which hides which of the two it is.
"""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torchrec.optim import RowWiseAdagrad

import shardwise as sw
from tests.simulated_gpu.jobs import ROWS, Net
from tests.simulated_gpu.simulation import ledger

STEPS = 5
LR = 0.1
#: Keeps Adagrad and Adam from turning the rounding of a gradient near 0 into a whole step.
EPS = 0.1


class Trainer:
    """A model and its optimizer, working through a job's batches."""

    def __init__(self, job):
        self.job, self.batches_used = job, 0
        #: What the loop has computed on its way, which must agree too.
        self.seen = []

    def loss(self):
        """Run the next batch forward."""
        self.batches_used += 1
        return self.loss_of(self.batches_used - 1)

    def step(self):
        """Train on the next batch."""
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


class Sharded(Trainer):
    """One rank's part of the model."""

    def __init__(self, job):
        super().__init__(job)
        self.device = torch.device("cuda", torch.cuda.current_device())
        #: What was booked in each `step`, and elsewhere.
        self.steps, self.other_books = [], []
        self._build(job)

    def _build(self, job):
        options = job.options() if callable(job.options) else job.options
        options = options | ({} if job.optimizer == "sgd" else {"eps": EPS})
        self.model = sw.shard(Net(job), job.plan(), device=self.device, lr=LR, **options)
        self.optimizer = sw.optimizer(self.model, lr=LR)
        self._pipeline = None

    def loss_of(self, step):
        loss, value = self.model(self.job.batch(step, dist.get_rank()).to(self.device, True))
        self.seen.append(value)
        return loss

    def step(self):
        self.other_books.append(ledger.take())
        if not self.job.pipeline:
            super().step()
        else:
            if not self._pipeline:
                self._pipeline = self.job.pipeline(self.model, self.optimizer, self.device)
                steps = range(self.batches_used, STEPS)
                self._batches = (self.job.batch(step, dist.get_rank()) for step in steps)
            self.seen.append(self._pipeline.progress(self._batches))
            self.batches_used += 1
        self.steps.append(ledger.take())

    def clip(self, max_norm):
        self.seen.append(sw.clip_grad_norm_(self.model, max_norm))

    def weights(self):
        return sw.full_state_dict(self.model)

    def load(self, weights):
        sw.load_full_state_dict(self.model, weights)

    def reshard(self, **layouts):
        self.model = sw.reshard(self.model, self.job.replace(**layouts).plan())

    def resume(self, folder, **layouts):
        """Save a checkpoint, and go on in a new model that has loaded it."""
        sw.save_checkpoint(self.model, folder, self.optimizer)
        self._build(self.job.replace(**layouts))
        sw.load_checkpoint(self.model, folder, self.optimizer)


class Unsharded(Trainer):
    """The whole model. Its loss is the mean of the ranks' losses."""

    device = torch.device("cpu")

    def __init__(self, job):
        super().__init__(job)
        self.model = Net(job)
        self.optimizer = _PlainOptimizer(self.model, job.optimizer)

    def loss_of(self, step):
        batches = [self.job.batch(step, rank) for rank in range(self.job.world_size)]
        for ids in (batch.ids.values() for batch in batches):
            ids[(ids < 0) | (ids >= ROWS)] = 0
        losses = [self.model(batch)[0] for batch in batches]
        self.seen.append(losses[0].detach())
        return sum(losses) / len(losses)

    def clip(self, max_norm):
        self.seen.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm))

    def weights(self):
        return {key: value.clone() for key, value in self.model.state_dict().items()}

    def load(self, weights):
        self.model.load_state_dict(weights)

    def reshard(self, *_, **layouts):
        """Do nothing: how tables are sharded must not show."""

    resume = reshard


class _PlainOptimizer(torch.optim.SGD):
    """SGD for the dense layers, and torch's or TorchRec's own class for the tables."""

    def __init__(self, net, kind):
        super().__init__(net.parameters(), lr=LR)
        classes = {
            "adagrad": torch.optim.Adagrad,
            "rowwise_adagrad": RowWiseAdagrad,
            "adam": torch.optim.Adam,
        }
        self._tables = [p for key, p in net.named_parameters() if "embedding" in key]
        self._inner = classes[kind](self._tables, lr=LR, eps=EPS) if kind in classes else None

    @torch.no_grad()
    def step(self):
        if self._inner:
            self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            before = [[each.clone() for each in self._rows(table)] for table in self._tables]
            self._inner.step()
            for table, old in zip(self._tables, before, strict=True):
                # FBGEMM's Adam leaves the rows alone that a batch does not use.
                unused, table.grad = ~table.grad.any(1), None
                for now, then in itertools.zip_longest(self._rows(table), old):
                    now[unused] = 0 if then is None else then[unused]
        super().step()

    def _rows(self, table):
        return [table, *(value for key, value in self._inner.state[table].items() if key != "step")]


class Outcome(NamedTuple):
    """What one rank found. Only rank 0 has the weights."""

    weights: dict
    seen: list
    steps: list[ledger.Books]
    faults: list[str]


def plain(trainer):
    for _ in range(STEPS):
        trainer.step()


def reading_the_tables(trainer):
    for _ in range(STEPS):
        trainer.step()
        trainer.seen.append(trainer.weights())


def evaluating(trainer):
    for _ in range(STEPS):
        trainer.step()
        with torch.no_grad():
            trainer.loss_of(STEPS)


def loading(trainer):
    start = trainer.weights()
    for step in range(STEPS):
        trainer.step()
        if step == 1:
            trainer.load(start)


def train(job, loop=plain, *args):
    """Run `loop` on this rank's simulated GPU."""
    trainer = Sharded(job)
    loop(trainer, *args)
    weights, seen = trainer.weights(), _numbers(trainer.seen)
    books = [*trainer.steps, *trainer.other_books, ledger.take()]
    return Outcome(weights, seen, trainer.steps, [f for each in books for f in each.faults])


def run(gpus, job, loop=plain, *args):
    """Return each rank's outcome, and fail if any has booked a fault."""
    ranks = {"world_size": job.world_size, "ranks_per_host": job.ranks_per_host}
    outcomes = gpus.run(train, job, loop, *args, **ranks)
    faults = dict.fromkeys(fault for outcome in outcomes for fault in outcome.faults)
    assert not faults, "\n".join(faults)
    return outcomes


def check(gpus, job, loop=plain, *args, tolerance=1e-5):
    """Fail if the sharded run books a fault, or computes other numbers than the unsharded one."""
    outcomes, whole = run(gpus, job, loop, *args), Unsharded(job)
    start = whole.weights()
    loop(whole, *args)
    torch.testing.assert_close(
        outcomes[0].seen, _numbers(whole.seen), atol=tolerance, rtol=tolerance
    )
    for key, expected in whole.weights().items():
        # Measured against the change, so that a wide tolerance cannot pass an untrained table.
        change = float((expected - start[key]).abs().max())
        error = float((outcomes[0].weights[key] - expected).abs().max())
        assert error <= tolerance * change + 1e-6, f"{key} is off by {error}, and moved {change}"
    return outcomes


def _numbers(values):
    return [each if isinstance(each, dict) else float(each) for each in values]
