"""Best-first branch and bound over a linear program, for an exactly counted amount of work.

HiGHS's own search spends most of its time on cutting planes at the root, which no count limits.
On the pooled relaxation, which has few integers and is wanted for its bound, plain branching on
warm-started LPs gets as far and can stop after any node. It can also branch on a `Peak`.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats, Ints

#: The objective, and the values unless there are none, with the variables inside a box.
Solve = Callable[[Floats], tuple[float, Floats | None]]

#: Up to so many integers are tried at a node, until each has this many trials behind it.
CANDIDATES, TRUSTED = 4, 3


class Peak(NamedTuple):
    """A variable that is at least the height of each of its `users` that is not zero.

    So at any level, either it reaches the level, or all the users that high are zero.
    """

    variable: int
    users: Ints
    heights: Floats


class _Node(NamedTuple):
    bound: float
    order: int
    #: Lower and upper bounds, by variable.
    box: Floats
    values: Floats | None


class _Split(NamedTuple):
    variable: int
    #: How far the solution lies from each of the two boxes.
    distances: Floats
    boxes: tuple[Floats, Floats]


def branch(
    solve: Solve,
    box: Floats,
    integers: Ints,
    peaks: Sequence[Peak],
    cutoff: float,
    go_on: Callable[[], bool],
) -> tuple[float, Floats | None]:
    """A lower bound, and the values at the node that sets it. They may be fractional."""
    bound, values = solve(box)
    nodes, solved = [_Node(bound, 0, box, values)], 0
    # Down and up, by variable: the rise in the bound per unit of change, and the trials behind it.
    gains, trials = np.zeros_like(box), np.zeros_like(box)
    while (node := nodes[0]).bound < cutoff and node.values is not None and go_on():
        rates = np.where(trials > 0, gains / np.maximum(trials, 1), 1e3)
        splits = [
            *_peak_splits(node.box, node.values, peaks),
            *_integer_splits(node.box, node.values, integers, rates),
        ]
        if not splits:
            break
        splits.sort(key=lambda split: -_promise(rates[:, split.variable] * split.distances))
        tried = []
        for variable, distances, boxes in splits[:CANDIDATES]:
            children = []
            for side, box in enumerate(boxes):
                bound, values = solve(box)
                bound, solved = max(bound, node.bound), solved + 1
                children.append(_Node(bound, -solved, box, values))
                gains[side, variable] += min(bound - node.bound, 1e3) / distances[side]
                trials[side, variable] += 1
            tried.append(children)
            if trials[0, variable] >= TRUSTED:
                break
        rises = np.array([[child.bound - node.bound for child in pair] for pair in tried])
        heapq.heappop(nodes)
        for child in tried[_promise(rises.T).argmax()]:
            heapq.heappush(nodes, child)
    return (node.bound, node.values) if node.bound < cutoff else (cutoff, None)


def _promise(rises: Floats) -> Floats:
    """A split is good when both of its sides, along the first axis, raise the bound."""
    return np.clip(rises, 1e-3, 1e3).prod(axis=0)


def _integer_splits(box: Floats, values: Floats, integers: Ints, rates: Floats) -> Iterator[_Split]:
    point = values[integers]
    distances = np.array([point - np.floor(point), np.ceil(point) - point])
    promise = _promise(rates[:, integers] * distances) * (distances.min(axis=0) > 1e-5)
    for index in np.argsort(-promise, kind="stable")[: min(CANDIDATES, np.count_nonzero(promise))]:
        variable, down, up = integers[index], box.copy(), box.copy()
        down[1, variable], up[0, variable] = np.floor(point[index]), np.ceil(point[index])
        yield _Split(variable, distances[:, index], (down, up))


def _peak_splits(box: Floats, values: Floats, peaks: Sequence[Peak]) -> Iterator[_Split]:
    """For each peak: at the level that most of the solution overtops by most."""
    for variable, users, heights in peaks:
        over = np.flatnonzero((heights > values[variable] + 1e-2) & (values[users] > 1e-5))
        if len(over):
            over = over[np.argsort(-heights[over], kind="stable")]
            distances = np.array([values[users[over]].cumsum(), heights[over] - values[variable]])
            index, down, up = distances.prod(axis=0).argmax(), box.copy(), box.copy()
            level = heights[over[index]]
            down[1, variable] = up[0, variable] = level
            down[1, users[heights >= level]] = 0
            yield _Split(variable, distances[:, index], (down, up))
