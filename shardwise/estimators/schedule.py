"""The whole step as a small graph: which work waits for which, and which runs side by side.

A *task* is one of the tables' phases or a piece of the dense layers' work. It starts when the tasks
that it waits for have ended. Every chain of tasks is a path of the solver's `Schedule`, and the
same graph gives the reports their timeline.

The order is read from TorchRec 1.8's train pipelines, DDP and FSDP2. They share one process group,
whose collectives run in the order of their launch: outputs, the next batch's ids, the dense
gradients that are ready early, the tables' gradients, and the last dense gradients. Under
lookahead, the last batch's held gradients and the next batch's rows follow the outputs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardwise.core.model import Model
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.estimators.cost import Path, Schedule
from shardwise.estimators.dense import DenseTimes, dense_times
from shardwise.estimators.work import Coefficients

PHASES = ("id_exchange", "lookup", "output_exchange", "gradient_exchange", "update", "all_reduce")
#: A pipeline may hide only part of a phase. That part then becomes a phase of its own: on CPU the
#: time that ids spend on the network, and on a device the filling of offloaded tables' caches.
ID_TRANSFER, PREFETCH = "id_transfer", "prefetch"
#: Measured on two hosts of one core: gloo moves ids only while it gets the core, which the backward
#: pass keeps busy. About this share of their time on the network can be hidden.
ID_TRANSFER_SHARE = 0.5
#: Under lookahead: the time on the link of the next batch's rows that this step leaves alone, and
#: of the last batch's gradients that this step does not need.
ROWS_AHEAD, GRADIENTS_BEHIND = "rows_ahead", "gradients_behind"
#: Also under lookahead: a rank's work on those tables' rows, such as pooling them and summing their
#: gradients. It delays the dense layers, but the link goes on meanwhile.
ROW_POOLING = "row_pooling"
#: Where the time of each of those phases goes in a step that does not have it.
_EXPOSED_IN = {
    ID_TRANSFER: "id_exchange",
    ROWS_AHEAD: "output_exchange",
    GRADIENTS_BEHIND: "gradient_exchange",
    ROW_POOLING: "output_exchange",
}
DENSE_FORWARD, DENSE_BACKWARD = "dense_forward", "dense_backward"

#: Assumed: a CPU rank's transfers leave its core free only on a network at least this many times
#: slower than the copies that feed it.
_IDLE_NETWORK_RATIO = 2.0


class Task(NamedTuple):
    """One stretch of work in a step."""

    #: What reports call it. The pieces of one activity share a name.
    name: str
    #: The indices of the earlier tasks that must end before it starts.
    after: tuple[int, ...]
    #: Its length. None: it is one of the tables' phases, as long as the plan makes it.
    ms: float | None
    on_link: bool


class Span(NamedTuple):
    """When a task runs, in milliseconds from the start of the step."""

    name: str
    start_ms: float
    ms: float
    #: The start and end of each part that lengthens the step. The rest is hidden by other work.
    exposed: tuple[tuple[float, float], ...]

    @property
    def exposed_ms(self) -> float:
        """What the task adds to the step."""
        return sum(end - start for start, end in self.exposed)


class StepGraph:
    """The tasks of one model's step on one cluster.

    A model that describes neither its dense time nor a pipeline has the tables' phases alone, one
    after another.
    """

    def __init__(self, model: Model, cluster: Cluster, c: Coefficients) -> None:
        self.tasks: list[Task] = []
        self._model, self._on_cpu = model, cluster.kind is DeviceKind.CPU
        self._overlaps = not self._on_cpu or _waits_for_network(cluster, c)
        self.phases: tuple[str, ...] = PHASES
        if model.pipeline != "none" and self._on_cpu and self._overlaps:
            self.phases += (ID_TRANSFER,)
        elif model.pipeline == "prefetch" and not self._on_cpu:
            self.phases += (PREFETCH,)
        if model.pipeline == "lookahead" and self._overlaps and not model.inference:
            self.phases += (ROWS_AHEAD, GRADIENTS_BEHIND, ROW_POOLING)
        #: For each sort of time that a table takes: the phases that it falls in, and their shares.
        self.phase_shares = {name: self._shares(name) for name in (*self.phases, *_EXPOSED_IN)}
        self.dense = dense_times(model, cluster, c) if model.plans_whole_step else DenseTimes()
        if model.plans_whole_step:
            self._add_whole_step()
        else:
            for phase in PHASES:
                self._add(phase, len(self.tasks) - 1 if self.tasks else None)

    def _shares(self, name: str) -> list[tuple[int, float]]:
        index = self.phases.index
        if name not in self.phases:
            return [(index(_EXPOSED_IN[name]), 1.0)]
        if name == ID_TRANSFER and self._model.pipeline != "lookahead":
            return [(index(name), ID_TRANSFER_SHARE), (index(PHASES[0]), 1 - ID_TRANSFER_SHARE)]
        return [(index(name), 1.0)]

    def _add(
        self, name: str, *after: int | None, ms: float | None = None, on_link: bool = False
    ) -> int:
        """Append a task that waits for the tasks `after`, and return its index."""
        if not self._overlaps and self.tasks:
            after = (len(self.tasks) - 1,)
        self.tasks.append(Task(name, tuple(i for i in after if i is not None), ms, on_link))
        return len(self.tasks) - 1

    def _add_whole_step(self) -> None:
        model, dense, add = self._model, self.dense, self._add
        piped = model.pipeline != "none" and self._overlaps
        # Only CPU ranks do the work on the next batch's ids in the thread that trains.
        ahead = ROWS_AHEAD in self.phases
        late_ids = piped and (ahead or not self._on_cpu)
        ids = None if late_ids else add("id_exchange", on_link=not piped)
        lookup = add("lookup", ids)
        if PREFETCH in self.phases:
            add(PREFETCH, lookup)
        outputs = add("output_exchange", lookup, on_link=True)
        # `beside` is the share of the dense layers that needs no embeddings.
        beside, rest = model.dense_overlap, 1 - model.dense_overlap
        bottom = add(DENSE_FORWARD, lookup, ms=dense.forward_ms * beside)
        pooled = add(ROW_POOLING, outputs) if ahead else outputs
        if ahead and self._on_cpu:
            pooled = add("id_exchange", pooled)
        top = add(DENSE_FORWARD, pooled, bottom, ms=dense.forward_ms * rest)
        link = add("dense_all_gather", outputs, ms=dense.gather_ms, on_link=True)
        forward = top, link
        if ahead:
            behind = add(GRADIENTS_BEHIND, link, on_link=True)
            link = add(ROWS_AHEAD, behind, on_link=True)
        if piped:
            name = ID_TRANSFER if self._on_cpu else "id_exchange"
            if model.has_dense_time and not model.inference:
                # A device's host launches them while the forward pass still runs.
                link = add(name, link, top if self._on_cpu else None, on_link=True)
            else:  # No backward pass of a known length lies ahead: they need only the link.
                add(name, on_link=True)
        if model.inference:
            add("gradient_exchange", *forward)
            add("all_reduce", add("update", len(self.tasks) - 1))
            return
        sharded = model.dense_sharding == "fsdp"
        reduction = "dense_reduce_scatter" if sharded else "dense_all_reduce"
        top_ms, late_ms = dense.backward_ms * rest, dense.reduce_ms * dense.bucket_share
        link = add("dense_all_gather", link, *forward, ms=dense.gather_ms, on_link=True)
        first = add(DENSE_BACKWARD, *forward, ms=top_ms * dense.bucket_share)
        top = add(DENSE_BACKWARD, first, ms=top_ms * (1 - dense.bucket_share))
        link = add(reduction, link, first, ms=dense.reduce_ms - late_ms, on_link=True)
        gradients = add("gradient_exchange", top, link, on_link=True)
        bottom = add(DENSE_BACKWARD, top, ms=dense.backward_ms * beside)
        update = add("update", gradients, bottom)
        # Autograd runs layers in the reverse of their forward order. Only if some ran while the
        # outputs travelled is the last bucket ready between the gradients' launch and the update.
        link = add(reduction, gradients, bottom if beside else update, ms=late_ms, on_link=True)
        add("all_reduce", update, link, on_link=True)

    def schedule(self) -> Schedule:
        """Return every path that can be the longest under some plan."""
        chains: list[list[list[Task]]] = []
        for task in self.tasks:
            before = [chain for index in task.after for chain in chains[index]] or [[]]
            chains.append(_undominated([[*chain, task] for chain in before]))
        link = [task for task in self.tasks if task.on_link]
        kept = _undominated([*(chain for ending in chains for chain in ending), link])
        return Schedule(tuple(map(self._path, kept)))

    def _path(self, chain: Sequence[Task]) -> Path:
        names = dict.fromkeys(task.name for task in chain if task.ms != 0)
        phases, constant_ms = _contents(chain)
        return Path(", ".join(names), tuple(float(p in phases) for p in self.phases), constant_ms)

    def timeline(self, phase_ms: Mapping[str, float]) -> list[Span]:
        """Return when each task runs, given the time of each of the tables' phases.

        Every instant of the step is exposed in exactly one task: the device's own work if there is
        any, and else the transfer that it waits for. So the exposed times add up to the step.
        """
        lengths = [phase_ms.get(t.name, 0.0) if t.ms is None else t.ms for t in self.tasks]
        starts: list[float] = []
        for task in self.tasks:
            starts.append(max((starts[i] + lengths[i] for i in task.after), default=0.0))
        step_ms = max(start + ms for start, ms in zip(starts, lengths, strict=True))
        link_ms = sum(ms for task, ms in zip(self.tasks, lengths, strict=True) if task.on_link)
        # Work for the next batch is exposed last. What the link has no room for ends the step.
        ahead = [self._is_ahead(task) for task in self.tasks]
        if link_ms > step_ms and any(ahead):
            index = max(i for i, task in enumerate(self.tasks) if ahead[i] and task.on_link)
            starts[index] = link_ms - lengths[index]
        exposed: list[tuple[tuple[float, float], ...]] = [()] * len(self.tasks)
        covered: list[tuple[float, float]] = []
        for i in sorted(range(len(starts)), key=lambda i: (ahead[i], self.tasks[i].on_link)):
            exposed[i] = tuple(_uncovered(starts[i], starts[i] + lengths[i], covered))
            covered += exposed[i]
        names = [task.name for task in self.tasks]
        return [Span(*row) for row in zip(names, starts, lengths, exposed, strict=True) if row[2]]

    def _is_ahead(self, task: Task) -> bool:
        """Tell whether a task serves another batch, beside this one's work."""
        if task.name == PHASES[0]:
            return self._model.pipeline != "none" and not self._on_cpu
        return task.name in (ID_TRANSFER, PREFETCH, ROWS_AHEAD, GRADIENTS_BEHIND)


def _waits_for_network(cluster: Cluster, c: Coefficients) -> bool:
    """Tell whether CPU ranks are idle in a collective. Inside a host, their cores do the moving."""
    slow = c["network_byte_ns"] >= _IDLE_NETWORK_RATIO * c["all_to_all_byte_ns"]
    return cluster.hosts > 1 and slow


def _contents(chain: Sequence[Task]) -> tuple[frozenset[str], float]:
    """Return the phases on a chain, and the time of its other tasks."""
    phases = frozenset(task.name for task in chain if task.ms is None)
    return phases, sum(task.ms or 0.0 for task in chain)


def _undominated(chains: list[list[Task]]) -> list[list[Task]]:
    """Drop each chain whose phases all lie on another chain with no less constant time."""
    kept: list[list[Task]] = []
    for chain in sorted(chains, key=lambda c: (len(_contents(c)[0]), _contents(c)[1]))[::-1]:
        phases, ms = _contents(chain)
        if not any(phases <= other and ms <= more for other, more in map(_contents, kept)):
            kept.append(chain)
    return kept


def _uncovered(
    start: float, end: float, covered: Sequence[tuple[float, float]]
) -> list[tuple[float, float]]:
    """Return the parts of an interval that lie outside the disjoint intervals `covered`."""
    parts = []
    for low, high in [*sorted(covered), (end, end)]:
        if start < min(low, end):
            parts.append((start, min(low, end)))
        start = max(start, high)
    return parts
