"""The search: choose, place, polish, until the plan is close enough to its bound."""

from dataclasses import dataclass

import numpy as np

from shardwise.planner import choose, polish
from shardwise.planner.baselines import BASELINES, baseline
from shardwise.planner.budget import Budget
from shardwise.planner.choose import Choice
from shardwise.planner.place import Placer
from shardwise.planner.pooled import Menus, Pool, Prices
from shardwise.planner.state import State

#: A plan this close to its bound is proven optimal.
OPTIMAL_GAP = 1e-6
#: The search stops this close to its bound, which is far within the estimates' own error.
TARGET_GAP = 0.005
#: Problems of so few variables are searched to the optimum.
TINY_SIZE = 250
#: Larger problems are polished a few ranks at a time.
WHOLE_SIZE = 300


@dataclass(frozen=True)
class Result:
    #: The best plan found. None, or overflowing, when none fits.
    state: State | None
    #: Infinite when it is proven that no plan fits.
    bound_ms: float
    stop_reason: str
    prices: Prices

    @property
    def fits(self) -> bool:
        return self.state is not None and not self.state.overflow_bytes


def solve(pool: Pool, relaxed: Choice, budget: Budget, first_fit: bool = False) -> Result:
    """The best plan of a problem. With `first_fit`, any plan that fits will do."""
    if relaxed.bound_ms == np.inf:
        return Result(None, np.inf, "optimal", relaxed.prices)
    return _Search(pool, relaxed, budget, first_fit).run()


class _Search:
    def __init__(self, pool: Pool, relaxed: Choice, budget: Budget, first_fit: bool) -> None:
        self.pool, self.problem, self.budget = pool, pool.problem, budget
        self.bound_ms, self.prices = max(relaxed.bound_ms, 0.0), relaxed.prices
        self.menus: Menus = pool.prune(self.prices, np.inf)
        cheapest = {item: self.menus[kind][0] for item, kind in self.problem.kind_of.items()}
        self.chosen = relaxed.options or cheapest
        scale = sum(pool.priced(option, self.prices) for option in self.chosen.values())
        self.placer = Placer(pool, self.prices, self.bound_ms or scale, budget)
        self.best = self.placer.construct(self.chosen)
        tiny = polish.size_of(pool.menus, self.problem.world) <= TINY_SIZE
        self.target_gap = 1.0 if first_fit else OPTIMAL_GAP if tiny else TARGET_GAP
        self.first_fit = first_fit

    def run(self) -> Result:
        if not self.first_fit:
            for name in BASELINES:
                self._offer(baseline(self.problem, name))
        stages = (
            self._place,
            self._choose,
            self._improve,
            self._choose,
            self._improve,
            self._polish,
        )
        for stage in stages:
            if self._close(self.target_gap) or self.bound_ms == np.inf or self.budget.spent():
                break
            self._report(stage.__name__.strip("_"))
            if not self.best.overflow_bytes:
                self.menus = self.pool.prune(self.prices, self.best.step_ms)
            stage()
        self._report("done")
        return Result(self.best, self.bound_ms, self._stop_reason(), self.prices)

    def _report(self, stage: str) -> None:
        best = "no fit yet" if self.best.overflow_bytes else f"best {self.best.step_ms:.4f} ms"
        self.budget.tell(f"{stage}: {best}, bound {self.bound_ms:.4f} ms")

    def _stop_reason(self) -> str:
        if self._close(OPTIMAL_GAP):
            return "optimal"
        if self.budget.cut_short:
            return "time_limit"
        return "gap" if self._close(TARGET_GAP) else "budget"

    def _close(self, gap: float) -> bool:
        return not self.best.overflow_bytes and self.best.step_ms * (1 - gap) <= self.bound_ms

    @property
    def _enough_ms(self) -> float:
        return np.inf if self.first_fit else self.bound_ms / (1 - TARGET_GAP)

    def _offer(self, state: State) -> None:
        self.best = min(self.best, state, key=lambda s: s.standing)

    def _balanced(self, state: State) -> State:
        return self.placer.balance(state)

    def _place(self) -> None:
        self._offer(self._balanced(self.best))
        if not self._close(TARGET_GAP):
            self._offer(self._balanced(self.placer.construct(self.chosen, self.menus)))

    def _choose(self) -> None:
        options = [*self.chosen.values(), *(option for option, _ in self.best.picks.values())]
        self.quanta = choose.quanta_of(self.pool, options, self.best)
        choice = choose.choose(
            self.pool, self.menus, self.best, self.quanta, 200, TARGET_GAP / 5, self.budget
        )
        self.bound_ms = max(self.bound_ms, choice.bound_ms)
        if choice.options:
            self.chosen = choice.options
            self._offer(self._balanced(self.placer.construct(self.chosen)))

    def _improve(self) -> None:
        self._offer(self.placer.improve(self.best, self.menus, 300, self._enough_ms))
        self._offer(self._balanced(self.best))

    def _polish(self) -> None:
        if polish.size_of(self.menus, self.problem.world) <= WHOLE_SIZE:
            polished = polish.polish_whole(
                self.pool, self.menus, self.best, self.quanta, 50, self.target_gap, self.budget
            )
            self._offer(polished.state)
            self.bound_ms = max(self.bound_ms, polished.bound_ms)
