"""Mixed-integer programs, solved by HiGHS through PuLP. The only module that imports either.

PuLP 3.3 and 4 report status differently, and both call a stopped search optimal. So PuLP states
the program, and the status, the bound and the values are read from HiGHS itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np
import pulp

from shardwise.estimators.cost import Floats
from shardwise.planner.budget import Budget

Terms = Iterable[tuple[int, float]]
_Status = highspy.HighsModelStatus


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

    def solve(
        self,
        budget: Budget,
        nodes: int | None = None,
        gap: float = 0.0,
        start: Mapping[int, float] | None = None,
        cutoff: float = np.inf,
        **settings: Any,
    ) -> Outcome:
        """Search up to `nodes` nodes, or with None solve the linear relaxation.

        `gap` is absolute. `start` gives the integers of a known solution. Solutions that cost
        `cutoff` or more are of no interest.
        """
        whole = nodes is not None and any(column[2] for column in self._columns)
        solver = _Highs(
            start if whole else None,
            mip=whole,
            msg=False,
            threads=1,
            timeLimit=max(budget.seconds_left, 1e-3),
            gapRel=0.0,
            gapAbs=gap,
            mip_max_nodes=nodes or 1,
            objective_bound=float(cutoff if whole else np.inf),
            **settings,
        )
        problem = self._state()
        # The thread pool is shared by the process, and refuses a different number of threads.
        highspy.Highs.resetGlobalScheduler(True)
        try:
            problem.solve(solver)
        except _Solved:
            pass
        finally:
            highspy.Highs.resetGlobalScheduler(True)
        return _outcome(problem.solverModel, whole, cutoff, budget)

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


def _outcome(highs: Any, whole: bool, cutoff: float, budget: Budget) -> Outcome:
    status, info, solution = highs.getModelStatus(), highs.getInfo(), highs.getSolution()
    if status == _Status.kTimeLimit:
        budget.cut_short = True
    if status in (_Status.kInfeasible, _Status.kUnboundedOrInfeasible):
        return Outcome(None, cutoff if whole else np.inf)
    feasible = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    values = np.array(solution.col_value) if feasible else None
    if whole and status in (_Status.kOptimal, _Status.kSolutionLimit, _Status.kTimeLimit):
        return Outcome(values, min(cutoff, info.mip_dual_bound))
    if status == _Status.kOptimal:
        return Outcome(values, info.objective_function_value, -np.array(solution.row_dual))
    return Outcome(None, -np.inf)
