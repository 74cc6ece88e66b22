"""Mixed-integer programs, solved by HiGHS through PuLP. The only module that imports either.

PuLP 3.3 and 4 report status differently, and both call a stopped search optimal. So PuLP states
the program, and the status, the bound and the values are read from HiGHS itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np
import pulp

from shardwise.estimators.cost import Floats
from shardwise.planner.budget import Budget
from shardwise.planner.search.branching import Peak, branch

Terms = Iterable[tuple[int, float]]
_Status = highspy.HighsModelStatus
_INFEASIBLE = (_Status.kInfeasible, _Status.kUnboundedOrInfeasible)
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


@dataclass(frozen=True)
class Outcome:
    #: By variable. None: no solution was found.
    values: Floats | None
    #: No solution has a lower objective. Infinite when there is proven to be none.
    bound: float
    #: By row, of a relaxed program: what a unit more of its limit would save.
    prices: Floats | None = None


class Program:
    """Minimises a linear cost over non-negative variables. Variables and rows are numbers."""

    def __init__(self) -> None:
        self._columns: list[tuple[float, float | None, bool]] = []
        self._rows: list[tuple[list[tuple[int, float]], int, float]] = []

    def variable(self, cost: float = 0.0, most: float | None = None, whole: bool = False) -> int:
        self._columns.append((float(cost), most, whole))
        return len(self._columns) - 1

    def at_most(self, terms: Terms, limit: float) -> int:
        return self._row(terms, pulp.LpConstraintLE, limit)

    def equal(self, terms: Terms, value: float) -> int:
        return self._row(terms, pulp.LpConstraintEQ, value)

    def _row(self, terms: Terms, sense: int, limit: float) -> int:
        self._rows.append(([(index, float(c)) for index, c in terms if c], sense, float(limit)))
        return len(self._rows) - 1

    def relax(self, budget: Budget) -> Outcome:
        """The linear relaxation."""
        highs = self._run(budget, None, mip=False)
        bound, values = _linear_result(highs, budget)
        prices = None if values is None else -np.array(highs.getSolution().row_dual)
        return Outcome(values, bound, prices)

    def bound(self, budget: Budget, work: float, cutoff: float, peaks: Sequence[Peak]) -> Outcome:
        """The best bound that `work` proves, up to `cutoff`. The values may be fractional."""
        until, highs = budget.work + work, self._run(budget, None, mip=False)
        integers = np.flatnonzero([whole for _, _, whole in self._columns])
        box = np.array([(0.0, most or np.inf) for _, most, _ in self._columns]).T
        current = box.copy()
        # HiGHS counts its time limit over all runs. From here on the clock is read between them.
        highs.setOptionValue("time_limit", np.inf)
        highs.setOptionValue("objective_bound", float(cutoff))

        def solve(box: Floats) -> tuple[float, Floats | None]:
            if (box[0] > box[1]).any():
                return np.inf, None
            changed = np.flatnonzero((box != current).any(axis=0)).astype(np.int32)
            current[:] = box
            highs.changeColsBounds(len(changed), changed, box[0, changed], box[1, changed])
            highs.run()
            size, iterations = highs.getNumNz(), highs.getInfo().simplex_iteration_count
            budget.work += 0.3 + 1e-4 * size + max(iterations, 0) * (0.02 + 8e-6 * size)
            return _linear_result(highs, budget)

        bound, values = _linear_result(highs, budget)
        if values is not None:
            bound, values = branch(
                solve,
                box,
                integers,
                peaks,
                cutoff,
                lambda: budget.work < until and not budget.spent(),
            )
        return Outcome(values, min(bound, cutoff))

    def solve(
        self, budget: Budget, nodes: int, gap: float = 0.0, start: Mapping[int, float] | None = None
    ) -> Outcome:
        """Search up to `nodes` nodes. `gap` is absolute. `start` holds a solution's integers."""
        if not any(whole for _, _, whole in self._columns):
            return self.relax(budget)
        highs = self._run(budget, start, gapRel=0.0, gapAbs=gap, mip_max_nodes=nodes, **_LEAN)
        status, info = highs.getModelStatus(), highs.getInfo()
        budget.cut_short |= status == _Status.kTimeLimit
        budget.work += 40 * (info.mip_node_count > 1) + 0.1 * max(info.simplex_iteration_count, 0)
        if status not in (_Status.kOptimal, _Status.kSolutionLimit, _Status.kTimeLimit):
            return Outcome(None, np.inf if status in _INFEASIBLE else -np.inf)
        feasible = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        values = np.array(highs.getSolution().col_value) if feasible else None
        return Outcome(values, info.mip_dual_bound)

    def _run(self, budget: Budget, start: Mapping[int, float] | None, **settings: Any) -> Any:
        """The HiGHS object, after its first run."""
        problem, seconds = self._state(), max(budget.seconds_left, 1e-9)
        # The thread pool is shared by the process, and refuses a different number of threads.
        highspy.Highs.resetGlobalScheduler(True)
        with suppress(_Solved):
            problem.solve(_Highs(start, msg=False, threads=1, timeLimit=seconds, **settings))
        budget.work += 1 + 0.005 * problem.solverModel.getNumNz()
        return problem.solverModel

    def _state(self) -> Any:
        problem = pulp.LpProblem("shardwise", pulp.LpMinimize)
        # PuLP 3 orders columns by name, and leaves out those that no expression mentions.
        columns = [
            problem.add_variable(
                f"x{i:08}", 0, most, pulp.LpInteger if whole else pulp.LpContinuous
            )
            for i, (_, most, whole) in enumerate(self._columns)
        ]
        problem += _expression(columns, [(i, column[0]) for i, column in enumerate(self._columns)])
        for terms, sense, limit in self._rows:
            row = _expression(columns, terms or [(0, 0.0)])
            problem += row == limit if sense == pulp.LpConstraintEQ else row <= limit
        return problem


def _expression(columns: list[Any], terms: Terms) -> Any:
    pairs = [(columns[index], coefficient) for index, coefficient in terms]
    build = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)
    return build(pairs)


class _Solved(Exception):
    """Leaves PuLP before it reads the result: 3.3 raises KeyError at a node limit."""


class _Highs(pulp.HiGHS):
    """PuLP 3.3 ignores warm starts for HiGHS, so this sets one itself."""

    def __init__(self, start: Mapping[int, float] | None, **settings: Any) -> None:
        super().__init__(**settings)
        self._start = start

    def callSolver(self, lp: Any, **_: Any) -> None:
        if self._start:
            indices, values = list(self._start), list(self._start.values())
            lp.solverModel.setSolution(
                len(indices), np.array(indices, np.int32), np.array(values, float)
            )
        lp.solverModel.run()
        raise _Solved


def _linear_result(highs: Any, budget: Budget) -> tuple[float, Floats | None]:
    status = highs.getModelStatus()
    budget.cut_short |= status == _Status.kTimeLimit
    if status == _Status.kOptimal:
        return highs.getObjectiveValue(), np.array(highs.getSolution().col_value)
    return np.inf if status in (*_INFEASIBLE, _Status.kObjectiveBound) else -np.inf, None
