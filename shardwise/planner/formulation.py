"""Building a `Problem` from a model and a cluster: every option is enumerated and costed."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from shardwise.core import rules
from shardwise.core.layout import Layout
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cost import CostModel, Floats, traits
from shardwise.estimators.costing import host_pool_bytes
from shardwise.estimators.objective import Objective, objective_of
from shardwise.planner import enumerator
from shardwise.planner.budget import one_thread
from shardwise.planner.options import MEMORY, TIME, OptionBuilder, joined
from shardwise.planner.parameters import ENUMERATION
from shardwise.planner.problem import Problem


@one_thread()
def build(
    model: Model,
    cluster: Cluster,
    costs: CostModel,
    offload: bool,
    *,
    given: Mapping[str, Sequence[Layout]] | None = None,
    extra: Mapping[str, Layout] | None = None,
    exact: Collection[str] = (),
    ungrouped: bool = False,
) -> Problem:
    """Enumerate and cost every option.

    Args:
        model: The tables and their rules. Each table must have a legal layout.
        cluster: Where they are to go.
        costs: The cost model for both.
        offload: If false, host memory is used only where the rules leave nothing else.
        given: For some tables, by name: the only layouts to consider.
        extra: For some tables, by name: one more layout to consider.
        exact: The names of the tables whose optimizer must keep its arithmetic. Layouts that
            change it are costed but not usable, except for a table's `extra` one.
        ungrouped: Whether to let the tables of a `group` rule lie on different ranks.
    """
    layouts_of = _Layouts(model, cluster, costs, offload, given or {}, extra or {}, exact)
    groups: dict[Hashable, list[Table]] = defaultdict(list)
    for index, table in enumerate(model.tables):
        groups[(not ungrouped and layouts_of.rules[table.constraint].group) or index].append(table)
    items = tuple(map(tuple, groups.values()))

    # Distinct tables are costed in batches, and a table class is a sequence of distinct tables.
    distinct: dict[Hashable, int] = {}
    batches: dict[int, list[tuple[int, Table]]] = defaultdict(list)
    classes: dict[tuple[int, ...], int] = {}
    item_class = []
    for tables in items:
        members = []
        for table in tables:
            batch = layouts_of.batch(table)
            if (key := (batch, costs.signature(table))) not in distinct:
                batches[batch].append((len(distinct), table))
            members.append(distinct.setdefault(key, len(distinct)))
        item_class.append(classes.setdefault(tuple(members), len(classes)))
    builder, parts = OptionBuilder(model, cluster, costs), []
    for batch, pairs in batches.items():
        numbers, tables = zip(*pairs, strict=True)
        parts.append(builder.cost(tables, np.array(numbers), *layouts_of.by_batch[batch]))
    single, class_of = joined(parts), np.full(len(distinct), -1)
    parts, complete = [], True
    for numbers, table_class in classes.items():
        if len(numbers) == 1:
            class_of[numbers[0]] = table_class
        else:
            each = [single.take(single.table_class == number) for number in numbers]
            mixes, all_mixes = builder.combine(each, table_class)
            parts, complete = [*parts, mixes], complete and all_mixes
    options = joined([single._replace(table_class=class_of[single.table_class]), *parts])
    order = np.argsort(options.table_class, kind="stable")
    options = options.take(order[options.table_class[order] >= 0])

    whole = objective_of(costs)
    to_paths = np.vstack([whole.weights, np.ones(len(costs.phases))]).T
    loads, type_span = builder.shard_types()
    loads, shares = _merge_phases(loads)
    fixed_costs = sorted({each for fixed_set in builder.fixed_sets for each in fixed_set})
    allowed_sets = np.zeros((len(builder.allowed_sets), cluster.world_size), bool)
    for ranks, index in builder.allowed_sets.items():
        allowed_sets[index, list(ranks)] = True
    return Problem(
        items=items,
        item_class=np.array(item_class),
        options=options._replace(common_ms=options.common_ms @ to_paths),
        usable=~options.barred,
        loads=loads,
        type_span=type_span,
        objective=Objective(whole.weights @ shares, whole.constant_ms),
        base_ms=costs.base_ms @ to_paths,
        fixed_ms=np.reshape([each.ms for each in fixed_costs], (-1, len(to_paths))) @ to_paths,
        fixed_sets=np.array(
            [[x in each for x in fixed_costs] for each in builder.fixed_sets], bool
        ),
        allowed_sets=allowed_sets,
        device_of=builder.device_of,
        rank_bytes=np.array(cluster.capacity_bytes, float).clip(1),
        capacity=np.array(cluster.capacity_bytes, float) - sum(costs.base_items.values()),
        ranks_per_host=cluster.ranks_per_host,
        pool_ranks=costs.host_pool_ranks,
        pool_bytes=host_pool_bytes(cluster, costs),
        complete=complete,
    )


class _Layouts:
    """Sorts tables into batches that share their layouts, so that each is enumerated once."""

    def __init__(
        self,
        model: Model,
        cluster: Cluster,
        costs: CostModel,
        offload: bool,
        given: Mapping[str, Sequence[Layout]],
        extra: Mapping[str, Layout],
        exact: Collection[str],
    ) -> None:
        self._model, self._cluster, self._offload, self._exact = model, cluster, offload, exact
        self._given, self._extra, self._dedup = given, extra, costs.name == "shardwise"
        ruled = {table.constraint: table for table in model.tables}
        self.rules = {own: model.constraint_of(table) for own, table in ruled.items()}
        # Where one table needs a sharding type, the others can share its collectives.
        samples = {(t.constraint, t.collection, t.dim): t for t in model.tables}.values()
        self._in_use = {
            sharding
            for table in samples
            for sharding in enumerator.shardings(table, cluster, self.rules[table.constraint])
        }
        self._large = _largest_tables(model)
        self._known: dict[Hashable, int] = {}
        self._batches: dict[Hashable, int] = {}
        #: A batch's layouts, and those of them that are barred.
        self.by_batch: dict[Hashable, tuple[tuple[Layout, ...], frozenset[Layout]]] = {}

    def batch(self, table: Table) -> int:
        """Return the table's batch. Rules that allow the same things give the same one."""
        given, extra = tuple(self._given.get(table.name, ())), self._extra.get(table.name)
        shape, large = (
            enumerator.shape(table, self._model, self._cluster),
            traits(table) in self._large,
        )
        exact = table.name in self._exact
        if (key := (shape, table.constraint, large, given, extra, exact)) not in self._known:
            found = [x for x in given if self._offload or not x.kernel.offloads] or list(given)
            found = found or enumerator.layouts(
                *(table, self._model, self._cluster, self._offload, self._dedup),
                every_count=large,
                also=self._in_use,
            )
            layouts = tuple(dict.fromkeys([*found, extra] if extra else found))
            ranks = self.rules[table.constraint].ranks or tuple(range(self._cluster.world_size))
            barred = frozenset(
                x for x in found if exact and rules.changes_arithmetic(table, x, self._model)
            ) - {extra}
            batch = self._batches.setdefault((shape, layouts, barred, ranks), len(self._batches))
            self._known[key], self.by_batch[batch] = batch, (layouts, barred)
        return self._known[key]


def _largest_tables(model: Model) -> set[Hashable]:
    """Return the traits of the tables with the largest shares of the lookups, outputs or bytes."""
    tables = {traits(table): table for table in model.tables}
    sizes = np.array([(t.ids_per_sample, t.bags, t.rows, t.dim) for t in tables.values()], float)
    sizes = sizes[:, :-1] * sizes[:, -1:]
    shares = (sizes / sizes.sum(axis=0).clip(1e-30)).max(axis=1)
    keys = list(tables)
    return {keys[i] for i in np.argsort(-shares, kind="stable")[: ENUMERATION.large_tables]}


def _merge_phases(loads: Floats) -> tuple[Floats, Floats]:
    """Add up the phases whose loads are proportional, and drop those with no load.

    Proportional phases have the same slowest rank, so every plan costs what it did. Returns the
    merged loads, and by old and new phase the old one's share of the new one's time.
    """
    ms = loads[TIME].reshape(len(loads) - 2, -1)
    gram = ms @ ms.T
    norms = gram.diagonal()
    parallel = gram**2 >= np.outer(norms, norms) * (1 - 1e-13)
    members: dict[int, list[int]] = defaultdict(list)
    for phase in np.flatnonzero(norms).tolist() or [0]:
        members[next((other for other in members if parallel[phase, other]), phase)].append(phase)
    shares = np.zeros((len(ms), len(members)))
    for merged, phases in enumerate(members.values()):
        sizes = np.sqrt(norms[phases]).clip(1e-300)
        shares[phases, merged] = sizes / sizes.sum()
        loads[merged] = loads[phases].sum(axis=0)
    loads[len(members) : len(members) + 2] = loads[MEMORY:]
    return loads[: len(members) + 2], shares
