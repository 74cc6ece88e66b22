"""Finding the cuts that a choice of options violates most."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from shardwise.estimators.cost import Floats
from shardwise.planner.budget import Budget
from shardwise.planner.problem import TIME, Option
from shardwise.planner.search.cuts import Cuts, Quantum, Strips
from shardwise.planner.search.milp import Program
from shardwise.planner.state import State

#: Shards and violations below this share of the step are not worth a cut.
NEGLIGIBLE = 0.002
#: How many cuts of each sort one call adds.
NEW_CUTS = 2
#: Tiers are tried on choices with at most so many distinct strips.
MAX_STRIPS = 120


def separate(
    cuts: Cuts, chosen: Iterable[Option], known: State, tiers: bool, budget: Budget
) -> Cuts:
    """`cuts`, and a few more that rule out `chosen` at its pooled cost."""
    problem, uses = known.problem, Counter(chosen)
    strips = Strips(uses, problem)
    if not strips.users:
        return cuts
    counts = np.array([sum(uses[o] * n for o, n in users.items()) for users in strips.users])
    means = counts * strips.spans @ strips.loads / problem.world
    floors = np.maximum(means, strips.loads.max(axis=0))
    # Memory counts like time when it is short, a device's worth for a step.
    worth = np.full(len(means) - 1, 1 / known.step_ms)
    worth[-1] = known.full / problem.memory_unit

    holes: list[tuple[float, Quantum]] = []
    marks: dict[tuple[int, bytes], tuple[Quantum, int]] = {}
    for span in sorted({1, problem.ranks_per_host} - {problem.world}):
        slots = problem.world // span
        for column, unit in enumerate(worth):
            sizes = strips.loads[strips.spans >= span, column]
            for size in _largest(sizes[sizes * unit > 2 * NEGLIGIBLE]):
                quantum = Quantum(column, span, size * (1 - 1e-9))
                level = np.ceil(counts @ strips.quanta(quantum) / slots) * size
                floors[column] = max(floors[column], level)
                if level > 0.97 * means[column] and quantum not in cuts.pigeonholes:
                    holes.append(((level - 0.97 * means[column]) * unit, quantum))
                quanta = strips.quanta(quantum, 0.5)
                if mark := int(counts @ quanta) % slots:
                    marks.setdefault((span, quanta.tobytes()), (quantum, mark))
    pigeonholes = (*cuts.pigeonholes, *(q for _, q in sorted(holes, reverse=True)[:NEW_CUTS]))

    found = dict(cuts.tiers)
    if tiers and len(counts) <= MAX_STRIPS:
        # A quantum that is already in use counts the same shards, and its tiers are cheaper.
        in_use = {(q.span, strips.quanta(q, 0.5).tobytes()): q for q in found}
        scored = [
            (_excess(strips, counts, floors, known, quantum, mark, budget), quantum, mark)
            for key, (new, mark) in marks.items()
            if mark not in found.get(quantum := in_use.get(key, new), ())
        ]
        for excess, quantum, mark in sorted(scored, reverse=True)[:NEW_CUTS]:
            if excess > NEGLIGIBLE * known.step_ms:
                found[quantum] = found.get(quantum, frozenset()) | {mark}
    return Cuts(pigeonholes, found)


def _excess(
    strips: Strips,
    counts: Floats,
    floors: Floats,
    known: State,
    quantum: Quantum,
    mark: int,
    budget: Budget,
) -> float:
    """How far the peaks must pass `floors` once the first `mark` slots hold an extra quantum."""
    world, program = known.problem.world, Program()
    upper = [program.variable(most=count) for count in counts.tolist()]
    quanta, above = strips.quanta(quantum, 0.5), mark * quantum.span
    each = counts @ quanta // (world // quantum.span) + 1
    program.at_most(zip(upper, -quanta, strict=True), -mark * float(each))
    for column, floor in enumerate(floors[TIME] / known.step_ms):
        rise, loads = program.variable(1.0), strips.loads[:, column] * strips.spans / known.step_ms
        program.at_most([*zip(upper, loads / above, strict=True), (rise, -1)], floor)
        rest = loads / (world - above)
        program.at_most([*zip(upper, -rest, strict=True), (rise, -1)], floor - rest @ counts)
    return program.relax(budget).bound * known.step_ms


def _largest(sizes: Floats, most: int = 4) -> list[float]:
    """The few largest distinct sizes. Of nearly equal ones, the smallest stands for all."""
    kept, top = list[float](), np.inf
    for size in np.unique(sizes)[::-1].tolist():
        if size > 0.95 * top:
            kept[-1] = size
        elif len(kept) < most:
            kept.append(top := size)
    return kept
