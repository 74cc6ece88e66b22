"""Best-first branch and bound over a linear program, for an exactly counted amount of work.

HiGHS's own search spends most of its time on cutting planes at the root, which no count limits.
On the pooled relaxation, which has few integers and is wanted for its bound, plain branching on
warm-started LPs gets as far and can stop after any node.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats, Ints

#: The objective, and the values unless there are none, with the integers between two bounds.
Solve = Callable[[Floats, Floats], tuple[float, Floats | None]]

#: Up to so many variables are tried at a node, until each has this many trials behind it.
CANDIDATES, TRUSTED = 4, 3


class _Node(NamedTuple):
    bound: float
    order: int
    lower: Floats
    upper: Floats
    values: Floats | None


def branch(
    solve: Solve, integers: Ints, upper: Floats, cutoff: float, go_on: Callable[[], bool]
) -> tuple[float, Floats | None]:
    """A lower bound, and the values at the node that sets it. They may be fractional."""
    lower = np.zeros(len(integers))
    bound, values = solve(lower, upper)
    nodes, solved = [_Node(bound, 0, lower, upper, values)], 0
    # Down and up, by variable: the rise in the bound per unit of change, and the trials behind it.
    gains, trials = np.zeros((2, len(integers))), np.zeros((2, len(integers)))
    while (node := nodes[0]).bound < cutoff and node.values is not None and go_on():
        point = node.values[integers]
        distances = np.array([point - np.floor(point), np.ceil(point) - point])
        fractional = np.flatnonzero(distances.min(axis=0) > 1e-5)
        if not len(fractional):
            break
        expected = np.where(trials > 0, gains / np.maximum(trials, 1), 1e3) * distances
        promise = np.maximum(expected, 1e-3).prod(axis=0)[fractional]
        splits = []
        for index in fractional[np.argsort(-promise, kind="stable")[:CANDIDATES]]:
            upper, lower = node.upper.copy(), node.lower.copy()
            upper[index], lower[index] = np.floor(point[index]), np.ceil(point[index])
            children = []
            for side, box in enumerate(((node.lower, upper), (lower, node.upper))):
                bound, values = solve(*box)
                bound, solved = max(bound, node.bound), solved + 1
                children.append(_Node(bound, -solved, *box, values))
                gains[side, index] += min(bound - node.bound, 1e3) / distances[side, index]
                trials[side, index] += 1
            splits.append(children)
            if trials[0, index] >= TRUSTED:
                break
        rises = np.clip(
            [[child.bound - node.bound for child in pair] for pair in splits], 1e-3, 1e3
        )
        heapq.heappop(nodes)
        for child in splits[rises.prod(axis=1).argmax()]:
            heapq.heappush(nodes, child)
    return (node.bound, node.values) if node.bound < cutoff else (cutoff, None)
