"""Rows that tighten the pooled relaxation, because shards are whole.

Count each shard as a whole number of *quanta* of one size. Two things then hold in any plan.

Pigeonholes. Some slot gets its rounded-up share of the quanta, and has at least that load:

    slots K >= sum of floor(shard / size),    T >= size K,    K an integer

Tiers. Sort the slots by their quanta, and cut the list into tiers. No tier carries more than T
per rank in any phase, and at each cut some integer J parts the slots above from those below:

    quanta in the tier above >= its slots J,    quanta in the tier below <= its slots J

So when large shards cannot be dealt out evenly, the small ones must make up for it in every phase
at once, which they seldom can. Shards are shared among the tiers as a fluid.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats
from shardwise.planner.problem import HOST, Option, Problem
from shardwise.planner.search.formulation import Formulation


class Quantum(NamedTuple):
    """A size in one column of the load, counted over slots of one span."""

    column: int
    span: int
    size: float


@dataclass(frozen=True)
class Cuts:
    pigeonholes: tuple[Quantum, ...] = ()
    #: For a quantum: after how many slots the sorted list is cut.
    tiers: Mapping[Quantum, frozenset[int]] = field(default_factory=dict)


class Strips:
    """The distinct strips of some options that do not cover every rank, a row each."""

    def __init__(self, options: Iterable[Option], problem: Problem) -> None:
        users: dict[tuple[float, ...], Counter[Option]] = defaultdict(Counter)
        for option in options:
            for first, count in option.runs() if option.span < problem.world else ():
                least = option.load[:, first].min(axis=(0, 1))
                users[(option.span, *least.tolist())][option] += count
        #: How many such strips each option has.
        self.users = list(users.values())
        table = np.array(list(users)).reshape(-1, 1 + problem.base.shape[1])
        self.spans: Floats = table[:, 0]
        #: The least load that a strip puts on each of its ranks.
        self.loads: Floats = table[:, 1:]

    def quanta(self, quantum: Quantum, rounding: float = 0.0) -> Floats:
        """Of one strip, over all the slots that it covers."""
        each = np.floor(self.loads[:, quantum.column] / quantum.size + rounding)
        return each * (self.spans // quantum.span)


def add_cuts(model: Formulation, cuts: Cuts) -> None:
    problem, program = model.fixed.problem, model.program
    variable_of = {
        option: n
        for demand, counts in zip(model.demands, model.counts, strict=True)
        if not demand.sand
        for option, n in counts.items()
    }
    strips = Strips(variable_of, problem)

    def share_out(parts: int) -> list[list[int]]:
        """By part: how many of each strip it holds."""
        shares = [[program.variable() for _ in strips.users] for _ in range(parts)]
        for users, *each in zip(strips.users, *shares, strict=True):
            supply = [(variable_of[option], -count) for option, count in users.items()]
            program.equal([*((share, 1) for share in each), *supply], 0)
        return shares

    empty = problem.base.min(axis=0)
    most = {quantum: program.variable(whole=True) for quantum in cuts.pigeonholes}

    def hold(part: list[int], ranks: int, span: int) -> None:
        for quantum, peak in most.items():
            if quantum.span <= span:
                terms = zip(part, strips.quanta(quantum), strict=True)
                program.at_most([*terms, (peak, -(ranks // quantum.span))], 0)

    if most:
        hold(share_out(1)[0], problem.world, problem.world)
    for quantum, peak in most.items():
        model.limit(quantum.column, [(peak, quantum.size)], empty[quantum.column])

    for quantum, marks in cuts.tiers.items():
        sizes = np.diff([0, *sorted(marks), problem.world // quantum.span]).tolist()
        tiers = list(zip(share_out(len(sizes)), sizes, strict=True))
        for part, slots in tiers:
            ranks = slots * quantum.span
            hold(part, ranks, quantum.span)
            for column, base in enumerate(empty[:HOST]):
                shares = strips.loads[:, column] * strips.spans / ranks
                model.limit(column, zip(part, shares, strict=True), base)
        quanta = strips.quanta(quantum, 0.5)
        for (above, high), (below, low) in itertools.pairwise(tiers):
            divide = program.variable(whole=True)
            program.at_most([*zip(above, -quanta, strict=True), (divide, high)], 0)
            program.at_most([*zip(below, quanta, strict=True), (divide, -low)], 0)
