"""The objective: how long a step takes, given the peak of each phase.

A phase's *peak* is the time of its slowest rank. A schedule lists paths through the phases, and

    step = max over paths j of (constant[j] + sum over phases p of weight[j, p] * peak[p])

Plans, reports, the search and the bound all take the step from this module.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shardwise.estimators.cost import CostModel, Floats, Schedule


@dataclass(frozen=True, eq=False)
class Objective:
    """A schedule as arrays. Each method takes peaks whose last axis is the phase."""

    #: Paths by phases.
    weights: Floats
    #: By path.
    constant_ms: Floats

    @staticmethod
    def of(schedule: Schedule) -> "Objective":
        """Return the objective of a cost model's schedule."""
        return Objective(
            np.array([path.weights for path in schedule.paths], float),
            np.array([path.constant_ms for path in schedule.paths], float),
        )

    def path_ms(self, peaks: ArrayLike, common_ms: ArrayLike = 0.0) -> Floats:
        """Return the length of every path, along the last axis.

        `common_ms` is, by path, any time that all ranks spend alike and that `peaks` leave out.
        """
        return np.asarray(peaks) @ self.weights.T + self.constant_ms + np.asarray(common_ms)

    def step_ms(self, peaks: ArrayLike, common_ms: ArrayLike = 0.0) -> Floats:
        """Return the step time, which is the length of the longest path."""
        return self.path_ms(peaks, common_ms).max(axis=-1)

    def longest_path(self, peaks: ArrayLike) -> int:
        """Return the index of the path that sets the step time; the first one, if several do."""
        return int(self.path_ms(peaks).argmax())


def objective_of(costs: CostModel) -> Objective:
    """Return a cost model's objective. Its phases are serial unless it has a `schedule`."""
    return Objective.of(getattr(costs, "schedule", None) or Schedule.serial(costs.phases))
