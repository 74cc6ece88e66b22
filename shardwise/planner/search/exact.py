"""The exact integer program, with a variable for each shard type and rank group.

    minimise    Z
    subject to  sum_o n[o] = count[k]               over the options o of each table class k
                sum_g x[o,s,g] = shards[o,s] n[o]   each shard of type s takes a rank group g
                T[p] >= sum load[s,r,p] x[o,s,g]    for each phase p and rank r, with r in g
                sum bytes[s,r] x[o,s,g] + common bytes <= capacity[r], and likewise on hosts
                n[o] <= count[k] y[f]               for each fixed cost f that o brings
                Z >= constant + weights T + common n + fixed y            for each path

PuLP states it and HiGHS solves it. PuLP 3.3 and 4 report status differently, and both call a
stopped search optimal, so the status, the bound and the values are read from HiGHS itself.
"""

from contextlib import suppress
from typing import Any

import highspy
import numpy as np
import pulp

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY
from shardwise.planner.parameters import EFFORT
from shardwise.planner.problem import Problem
from shardwise.planner.state import State

_Status = highspy.HighsModelStatus
#: The step is about this many units, and so is a rank's memory. HiGHS's tolerances are absolute,
#: and on this scale they come to about a billionth.
_UNITS = 1000.0
#: A node limit does not count sub-searches, restarts or strong branching, and they take most of
#: the time on these programs. Without them the limit bounds the work.
_LEAN = {
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_allow_restart": False,
    "mip_pscost_minreliable": 0,
}


def solve_exactly(
    problem: Problem, options: Ints, unit_ms: float, count_memory: bool, budget: Budget
) -> tuple[State | None, float]:
    """Search the plans made of `options`, up to a fixed number of nodes.

    Returns:
        The best plan found, if any, and a bound on the step of all those plans. The bound is
        infinite if none fits.
    """
    program = _Program(problem, options, unit_ms, count_memory)
    # The thread pool is shared by the process, and refuses a different number of threads.
    highspy.Highs.resetGlobalScheduler(True)
    limits = {"timeLimit": max(budget.seconds_left, 1e-9), "mip_max_nodes": EFFORT.exact_nodes}
    with suppress(_Solved):
        program.lp.solve(_Highs(msg=False, threads=1, gapRel=0.0, gapAbs=0.0, **limits, **_LEAN))
    highs = program.lp.solverModel
    status, info = highs.getModelStatus(), highs.getInfo()
    budget.cut_short |= status == _Status.kTimeLimit
    if status in (_Status.kInfeasible, _Status.kUnboundedOrInfeasible):
        return None, np.inf
    if status not in (_Status.kOptimal, _Status.kSolutionLimit, _Status.kTimeLimit):
        return None, 0.0
    found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    state = program.state(np.array(highs.getSolution().col_value)) if found else None
    return state, info.mip_dual_bound * unit_ms / _UNITS


class _Program:
    """States the program. Variables are known by their numbers."""

    def __init__(self, problem: Problem, options: Ints, unit_ms: float, count_memory: bool) -> None:
        self.problem, self.lp = problem, pulp.LpProblem("shardwise", pulp.LpMinimize)
        self._columns: list[Any] = []
        facts, phases = problem.options, len(problem.loads) - 2
        per_ms, per_byte = _UNITS / unit_ms, _UNITS / problem.memory_unit
        step, *peaks = (self._variable(whole=False) for _ in range(1 + phases))
        paid = [self._variable(1) for _ in problem.fixed_ms]
        #: For each n: its option, its variable, its rank groups, and for each run the x of those.
        self._uses: list[tuple[int, int, Ints, list[list[int]]]] = []
        shards, loads = [], []
        for option in options.tolist():
            span, most = facts.span[option], problem.class_count[facts.table_class[option]]
            groups = np.flatnonzero(problem.allowed_sets[facts.allowed_set[option], ::span])
            hosts = groups // problem.ranks_per_host * facts.one_host[option]
            for homes in (groups[hosts == host] for host in np.unique(hosts)):
                n, runs = self._variable(most), []
                for fixed_cost in np.flatnonzero(problem.fixed_sets[facts.fixed_set[option]]):
                    self._at_most([n, paid[fixed_cost]], [1, -most], 0)
                for shard_type, count in zip(
                    facts.types[option], facts.counts[option], strict=True
                ):
                    if count:
                        runs.append([self._variable(most * count) for _ in homes])
                        self.lp += self._sum([n, *runs[-1]], [-count] + [1] * len(homes)) == 0
                        ranks = np.arange(problem.world)
                        load = problem.load_on(shard_type, ranks)
                        loads += [load * (ranks // span == home) for home in homes]
                        shards += runs[-1]
                self._uses.append((option, n, homes, runs))
        used, counts = (np.array(each) for each in list(zip(*self._uses, strict=True))[:2])
        for table_class, count in enumerate(problem.class_count.tolist()):
            mine = counts[facts.table_class[used] == table_class]
            self.lp += self._sum(mine, np.ones(len(mine))) == count
        load = np.stack(loads, axis=2)
        for phase, peak in enumerate(peaks):
            for on_rank in load[phase]:
                self._at_most([*shards, peak], [*on_rank * per_ms, -1], 0)
        if count_memory:
            for on_rank, room in zip(load[MEMORY], problem.capacity, strict=True):
                sizes = np.append(on_rank, facts.common_bytes[used])
                self._at_most([*shards, *counts], sizes * per_byte, room * per_byte)
            for in_pool in load[HOST].reshape(-1, problem.pool_ranks, len(shards)).sum(axis=1):
                self._at_most(shards, in_pool * per_byte, problem.pool_bytes * per_byte)
        for path, weights in enumerate(problem.objective.weights):
            ms = np.append(facts.common_ms[used, path], problem.fixed_ms[:, path]) * per_ms
            constant = (problem.objective.constant_ms[path] + problem.base_ms[path]) * per_ms
            self._at_most([step, *peaks, *counts, *paid], [-1, *weights, *ms], -constant)
        # PuLP 3 leaves out the variables that no expression mentions.
        self.lp += self._sum(range(len(self._columns)), np.arange(len(self._columns)) == step)

    def _variable(self, most: Any = None, whole: bool = True) -> int:
        # PuLP 3 orders columns by name.
        name, category = f"x{len(self._columns):08}", pulp.LpInteger if whole else pulp.LpContinuous
        self._columns.append(self.lp.add_variable(name, 0, most and int(most), category))
        return len(self._columns) - 1

    def _sum(self, variables: Any, weights: Any) -> Any:
        pairs = [(self._columns[v], float(w)) for v, w in zip(variables, weights, strict=True)]
        return getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)(pairs)

    def _at_most(self, variables: Any, weights: Any, limit: float) -> None:
        if len(kept := np.flatnonzero(weights)) or limit < 0:
            kept = kept if len(kept) else np.arange(1)
            self.lp += self._sum(np.take(variables, kept), np.take(weights, kept)) <= float(limit)

    def state(self, values: Floats) -> State:
        """Return the plan that the variables' values describe."""
        problem, whole = self.problem, values.round().astype(int)
        waiting = iter(np.argsort(problem.item_class, kind="stable").tolist())
        items, options, groups = [], [], []
        for option, n, homes, runs in self._uses:
            taken = [np.repeat(homes, whole[run]) for run in runs]
            for turn in range(whole[n]):
                items.append(next(waiting))
                options.append(option)
                groups += [group for run in taken for group in run[turn :: whole[n]]]
        return State.empty(problem).with_items(np.array(items), np.array(options), groups)


class _Solved(Exception):
    """Leaves PuLP before it reads the result: 3.3 raises KeyError at a node limit."""


class _Highs(pulp.HiGHS):
    """PuLP's interface to HiGHS, stopped as soon as HiGHS has run."""

    def callSolver(self, lp: Any, **_: Any) -> None:
        lp.solverModel.run()
        raise _Solved
