"""The search: the bound's tree proposes options, and the local search places and improves them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from shardwise.estimators.cost import Ints
from shardwise.planner import baselines
from shardwise.planner.bound.branching import Tree
from shardwise.planner.budget import Budget, one_thread
from shardwise.planner.options import MEMORY, Mask
from shardwise.planner.parameters import BALANCING, EFFORT, PLAINNESS, REINSERTION
from shardwise.planner.problem import Problem
from shardwise.planner.search.local import LocalSearch
from shardwise.planner.search.plainer import plainer
from shardwise.planner.search.score import Scorer
from shardwise.planner.state import State


class Goal(Enum):
    """What is wanted of a plan."""

    FIT = "any plan that fits"
    FAST = "the shortest step"
    SIMPLE = "the shortest step, made plainer where that is free"
    PLAIN = "the plainest among those with nearly the shortest step"


@dataclass(frozen=True)
class Result:
    """What a search found, and what it proved."""

    problem: Problem
    #: The best plan found. None, or overflowing, when none fits.
    state: State | None
    #: Infinite when it is proven that no plan of the problem's options fits.
    bound_ms: float
    stop_reason: str
    #: What a byte on every rank is worth. Zero while memory is ample.
    byte_ms: float = 0.0

    @property
    def fits(self) -> bool:
        """Whether a plan that fits was found."""
        return self.state is not None and not self.state.overflow_bytes

    def with_bound(self, bound_ms: float) -> "Result":
        """Return this result with a bound that was proven over a wider problem."""
        reason = self.stop_reason
        if self.state and reason != "time_limit":
            gap = 1 - bound_ms / max(self.state.step_ms, 1e-30)
            close = "gap" if gap <= EFFORT.target_gap else "budget"
            reason = "optimal" if gap <= EFFORT.optimal_gap else close
        return replace(self, bound_ms=bound_ms, stop_reason=reason)


@one_thread()
def lower_bound(
    problem: Problem, budget: Budget, count_memory: bool, enough_ms: float = np.inf
) -> float:
    """Return a bound on the steps of a problem's plans, raised no further than `enough_ms`."""
    tree = _Search(problem, budget, count_memory, 0.0).tree
    tree.grow(EFFORT.brief_share * EFFORT.work[0], enough_ms)
    return tree.bound_ms


@one_thread()
def solve(
    problem: Problem, budget: Budget, count_memory: bool = True, goal: Goal = Goal.PLAIN
) -> Result:
    """Return the best plan that the counted work finds, with a bound.

    Args:
        problem: What to solve.
        budget: The clock, and the count of work.
        count_memory: If false, the bound ignores memory. It then also holds for the plans that
            offload tables, though `problem` need not have such options.
        goal: What is wanted of the plan.
    """
    search = _Search(problem, budget, count_memory, enough_ms=np.inf if goal is Goal.FIT else 0.0)
    if search.tree.bound_ms == np.inf:
        return Result(problem, None, np.inf, "optimal")
    search.run()
    fastest, bound_ms = search.best, search.bound_ms
    best, close = fastest, search.done()
    if goal in (Goal.SIMPLE, Goal.PLAIN) and not fastest.overflow_bytes:
        best = _plainest(search, PLAINNESS.most_given_up if goal is Goal.PLAIN else 0.0)
    reason = "time_limit" if budget.cut_short else "gap" if close else "budget"
    if not best.overflow_bytes and best.step_ms * (1 - EFFORT.optimal_gap) <= bound_ms:
        reason = "optimal"
    return Result(problem, best, bound_ms, reason, search.tree.byte_ms)


@one_thread()
def search_with(
    usable: Mask, start: State, budget: Budget, worth_ms: float = np.inf, close: bool = False
) -> State | None:
    """Search briefly among other options than those of `start`, to tell what they would change.

    Args:
        usable: The options to choose from.
        start: The plan to start from.
        budget: Only its clock is read.
        worth_ms: Slower plans are of no interest.
        close: Whether the plan must be near its bound, or else come from a full search.

    Returns:
        The best plan found, if it fits and meets those terms.
    """
    if not budget.seconds_left:
        return None
    # The plan is settled, so a time limit that cuts this search short must not mark it.
    search = _Search(replace(start.problem, usable=usable), Budget(budget.seconds_left), True, 0.0)
    if search.tree.bound_ms >= worth_ms:
        return None
    search.run_briefly(start)
    if close and (
        search.best.overflow_bytes or search.best.step_ms > EFFORT.aside_gap * search.bound_ms
    ):
        if len(start.option) > EFFORT.aside_items:
            return None
        search.run()
    fits = not (search.best.overflow_bytes or search.budget.cut_short)
    return search.best if fits and search.best.step_ms < worth_ms else None


def _plainest(search: "_Search", given_up: float) -> State:
    """Return the plainest plan found that is at most the share `given_up` slower than the best.

    Host memory is given up first, then odd options, then uneven memory. A baseline is faster
    only if that is the price of leaving host memory.
    """
    problem, best = search.problem, search.best
    limit_ms = resident_limit_ms = best.step_ms * (1 + given_up)
    if simple := search.best_baseline(limit_ms):
        search.offer(simple)
        best = min(search.best, simple, key=_step)
        limit_ms = min(best.step_ms * (1 + given_up), simple.step_ms)

    def narrowed(narrower: Problem, enough_ms: float, worth_ms: float) -> "_Search | None":
        if search.budget.spent():
            return None
        again = _Search(narrower, search.budget, True, enough_ms)
        again.give_up_ms = worth_ms
        return again if again.tree.bound_ms <= worth_ms else None

    # Leaving host memory takes a new packing of all the tables, which no single change reaches.
    offloads, starts = problem.options.offloads, problem.class_start[:-1]
    must = ~np.logical_or.reduceat(problem.usable & ~offloads, starts)[problem.options.table_class]
    if given_up and (offloads & ~must)[best.option].any():
        search.budget.tell("looking for a plan in device memory")
        resident = replace(problem, usable=problem.usable & (must | ~offloads))
        if again := narrowed(resident, best.step_ms, resident_limit_ms * (1 + given_up)):
            again.run()
            if not again.best.overflow_bytes and again.best.step_ms <= resident_limit_ms:
                search, best = again, again.best
            elif not again.best.overflow_bytes:  # Offloading must stay worth its price.
                limit_ms = min(limit_ms, again.best.step_ms / (1 + given_up))
    best = search.plainer(best, limit_ms)
    used = 1 - (best.room - best.load[MEMORY]) / problem.rank_bytes
    for ratio in PLAINNESS.even_memory:
        share = ratio * used.mean()
        if used.max() <= max(share, PLAINNESS.roomy_share):
            break
        search.budget.tell("evening out memory")
        capacity = problem.capacity - (1 - share) * problem.rank_bytes
        usable = best.problem.usable & (~offloads | offloads[best.option].any())
        tighter = replace(problem, capacity=capacity, usable=usable)
        if again := narrowed(tighter, (best.step_ms + limit_ms) / 2, limit_ms):
            again.run_briefly(best)
            if limit_ms < again.best.step_ms <= limit_ms * (1 + given_up):  # A near miss.
                again.run_briefly(again.best)
            if not again.best.overflow_bytes and again.best.step_ms <= limit_ms:
                even = again.plainer(again.best, limit_ms)
                if even.oddity < best.oddity + PLAINNESS.uneven_memory:
                    return even.under(problem)
    return best.under(problem)


def _step(state: State) -> float:
    return state.step_ms


class _Search:
    """The best plan and the best bound of one problem so far."""

    def __init__(self, problem: Problem, budget: Budget, count_memory: bool, enough_ms: float):
        """Solve the root relaxation. The search will stop at `enough_ms`, or near the bound."""
        self.problem, self.budget, self._enough_ms = problem, budget, enough_ms
        self._count_memory, self._exact_bound_ms = count_memory, 0.0
        plain = problem.plain_options
        paid = problem.fixed_sets[np.unique(problem.options.fixed_set[plain])].any(axis=0)
        scale_ms = problem.even_ms[plain].sum() + paid @ problem.fixed_ms[:, -1]
        self.scorer = Scorer(problem, scale_ms + problem.base_ms[-1])
        budget.tell("solving the linear relaxation")
        self.tree = Tree(problem, self.scorer.scale_ms, count_memory, budget)
        self.tree.solve_root()
        self.local = LocalSearch(self.scorer, self.tree.byte_ms, budget)
        base, per_item, most = EFFORT.work
        items = len(problem.items)
        self._work = min(base + per_item * items, EFFORT.most_item_work * items, most)
        #: The search stops once its bound passes this.
        self.give_up_ms = np.inf
        self._found: list[State] = []
        self._placed: dict[bytes, State] = {}

    @property
    def best(self) -> State:
        """The plan with the best score, among those that fit if any does."""
        return self._found[0]

    @property
    def bound_ms(self) -> float:
        """The best lower bound so far on the step of any plan."""
        return max(self.tree.bound_ms, self._exact_bound_ms)

    def offer(self, state: State) -> None:
        """Keep a plan if it is the best so far."""
        self._found = [min([*self._found, state], key=self.scorer.standing)]
        if not state.overflow_bytes:
            self.tree.cut_off(state.step_ms)
        found = "no fit yet" if self.best.overflow_bytes else f"{self.best.step_ms:.4f} ms"
        self.budget.tell(f"searching: {found}, bound {self.bound_ms:.4f} ms")

    def done(self) -> bool:
        """Tell whether the best plan is good enough, or none can be."""
        if self.bound_ms > self.give_up_ms:
            return True
        fits = not self.best.overflow_bytes
        return self.best.step_ms <= self._target_ms() if fits else self.bound_ms == np.inf

    def _target_ms(self) -> float:
        return max(self._enough_ms, self.bound_ms + EFFORT.target_gap * self.scorer.scale_ms)

    def _goes_on(self) -> bool:
        return not (self.done() or self.budget.spent())

    def run(self) -> None:
        """Alternate between raising the bound and lowering the step."""
        self._guess(EFFORT.start_heights)
        # The relaxation fills every byte with shards of any size, so its options may not pack.
        for limits in EFFORT.packable:
            if self.best.overflow_bytes and self._goes_on():
                self._start_from(self.problem.packable(*limits))
        # Thrifty options are tried even with no time left, since any plan is better than none.
        for fill in EFFORT.thrifty_fills:
            if self.best.overflow_bytes:
                self.offer(self._balanced(self.local.construct(self.problem.thrifty_options(fill))))
        exact_first = not self.best.overflow_bytes and self._solve_if_small()
        for shares in EFFORT.rounds:
            self._round(*shares)
        wide = self.best.step_ms - self.bound_ms > EFFORT.wide_gap * self.scorer.scale_ms
        if wide and len(self.problem.items) <= EFFORT.wide_gap_items:
            self._round(*EFFORT.wide_gap_round)
        if not exact_first:
            self._solve_if_small()

    def _round(self, bound_share: float, start_share: float, best_share: float) -> None:
        """Spend these shares of the work on the bound, on a new start, and on the best plan."""
        if self._goes_on():
            close_ms = self.best.step_ms - EFFORT.target_gap * self.scorer.scale_ms
            self.tree.grow(
                bound_share * self._work, np.inf if self.best.overflow_bytes else close_ms
            )
        if self._goes_on() and start_share:
            self._start_anew(start_share)
        if self._goes_on() and best_share:
            self.offer(self._improved(self.best, best_share))

    def run_briefly(self, start: State) -> None:
        """Search a little, from the tree's proposal and from a plan of a wider problem."""
        start = start.under(self.problem)
        unusable = np.flatnonzero(~self.problem.fitting[start.option])
        proposal = self._usable(next(self.tree.guess(1.0, self.local.rng), None))
        starts = [self._balanced(self.local.construct(proposal, start.without(unusable)))]
        self.offer(starts[-1])
        if self._goes_on():
            starts.append(self._balanced(self.local.construct(proposal)))
            self.offer(starts[-1])
        if self._goes_on() and not self.best.overflow_bytes:
            self._solve_if_small()
        if self._goes_on():
            self.offer(self._improved(self._closest([self.best, *starts]), EFFORT.brief_share))

    def _closest(self, starts: Iterable[State]) -> State:
        """Return the most promising start. One that overflows a little is often easily repaired."""
        byte_ms = self.scorer.byte_ms / self.problem.world**0.5  # More ranks offer more room.
        return min(starts, key=lambda s: s.step_ms + byte_ms * s.overflow_bytes)

    def _usable(self, options: Ints | None) -> Ints:
        """Return `options`, with each that does not fit replaced by the item's fastest that does.

        If `options` is None, every item gets its fastest option that fits.
        """
        plain = self.problem.plain_options
        return plain if options is None else np.where(self.problem.fitting[options], options, plain)

    def _guess(self, heights: tuple[float, ...]) -> None:
        """Build first plans by rounding the relaxation, and improve the most promising one.

        Each of `heights` gives one plan. It caps a shard's time, as a multiple of a phase's peak.
        """
        starts: list[State] = []
        until = self.budget.work + EFFORT.brief_share * self._work
        for height in heights:
            if starts and (self.budget.work > until or not self._goes_on()):
                break
            starts.append(self._start(self.tree.guess(height, self.local.rng)))
        if self._goes_on():
            self.offer(self._improved(self._closest(starts), EFFORT.dive_share))

    def _start(self, proposals: Iterator[Ints]) -> State:
        """Place proposals in turn until one fits and the next is no better, and return the best."""
        starts: list[State] = []
        for options in itertools.chain([next(proposals, None)], proposals):
            options = self._usable(options)
            if (key := options.tobytes()) not in self._placed:
                self._placed[key] = self._balanced(self.local.construct(options))
                self.offer(self._placed[key])
            starts.append(self._placed[key])
            closest = self._closest(starts)
            if not self._goes_on() or (closest is not starts[-1] and not closest.overflow_bytes):
                break
        return closest

    def _start_from(self, narrower: Problem) -> None:
        """Build a plan from the relaxation of a problem with less memory or fewer options."""
        tree = Tree(narrower, self.scorer.scale_ms, True, self.budget)
        tree.solve_root()
        self._start(itertools.islice(tree.guess(1.0, self.local.rng), 1))

    def _start_anew(self, share: float) -> None:
        """Build a new plan from a depth-first dive in the branch-and-bound tree, and improve it."""
        state = self._start(self.tree.dive(EFFORT.dive_share * self._work, self.local.rng))
        gap_ms = self.best.step_ms - self.bound_ms
        if state.step_ms > self.best.step_ms + gap_ms and not self.best.overflow_bytes:
            state = self.best
        if self._goes_on():
            self.offer(self._improved(state, share))

    def _balanced(self, state: State, sharp: bool = False) -> State:
        """Return a balanced state. One that was balanced before needs only a few `sharp` rounds."""
        base, per_shard, most = BALANCING.balance_rounds
        rounds = int(min(base + per_shard * len(state.shards), most))
        if sharp:
            return self.local.balance(state, rounds // 2, REINSERTION.search_softness)
        return self.local.balance(state, rounds)

    def _improved(self, state: State, share: float) -> State:
        found = self.local.improve(state, share * self._work, self._target_ms())
        return found if found is state or not self._goes_on() else self._balanced(found, sharp=True)

    def _solve_if_small(self) -> bool:
        """Run the exact program if the problem is tiny, or small with no fit; tell if it ran."""
        problem, fits = self.problem, not self.best.overflow_bytes
        step_ms = self.best.step_ms if fits else np.inf
        if step_ms * (1 - EFFORT.optimal_gap) <= max(self.bound_ms, self._enough_ms):
            return False
        options = self.tree.hopeful_options()
        size = (
            problem.world // problem.options.span[options] @ (problem.options.counts[options] > 0)
        )
        if size.sum() <= EFFORT.exact_size[not fits] and not self.budget.spent():
            # PuLP takes a while to import, and most searches never need it.
            from shardwise.planner.search.exact import solve_exactly

            scale_ms = self.scorer.scale_ms
            state, bound_ms = solve_exactly(
                problem, options, scale_ms, self._count_memory, self.budget
            )
            self._exact_bound_ms = min(bound_ms, step_ms)
            if state:
                self.offer(state)
                self.offer(self.local.balance(state, BALANCING.balance_rounds[0]))
            return True
        return False

    def plainer(self, state: State, limit_ms: float) -> State:
        """Return a plan with plainer options, whose step is within `limit_ms`."""
        self.budget.tell("making the plan plainer")
        return plainer(self.local, state, limit_ms, EFFORT.plainness_share * self._work)

    def best_baseline(self, limit_ms: float) -> State | None:
        """Return the fastest baseline's plan that fits, if it is faster than `limit_ms`."""
        hopeful = (n for n in baselines.BASELINES if baselines.may_beat(self.problem, n, limit_ms))
        found = (baselines.baseline(self.problem, n) for n in hopeful if not self.budget.spent())
        fitting = (each for each in found if not each.overflow_bytes and each.step_ms < limit_ms)
        return min(fitting, key=_step, default=None)
