"""What the search minimises: the step with soft peaks, plus small terms that break ties.

    score = step + hidden phases + memory of the fullest rank + oddity + migration + overflow

A *soft peak* is `width * log(sum(exp(load / width)))`. It lies a little above the true peak, and
falls when any of several slow ranks is relieved. *Softness* is the width as a share of the peak.
"""

import numpy as np

from shardwise.estimators.cost import Floats
from shardwise.estimators.objective import Objective
from shardwise.planner.options import HOST, MEMORY, TIME
from shardwise.planner.parameters import SCORE
from shardwise.planner.problem import Problem
from shardwise.planner.state import State

#: Exponents are kept within this, so that the product of two powers fits a 32-bit float.
MAX_EXPONENT = 36.0
#: The precision of 32-bit floats, with a margin.
ROUNDING = 3e-7


def bounded_exp(exponents: Floats) -> Floats:
    """Return the powers of e, with the exponents kept within `MAX_EXPONENT`."""
    bounded = exponents.clip(-MAX_EXPONENT, MAX_EXPONENT)
    return np.exp(bounded, out=bounded)


class Scorer:
    """Scores the states of one problem. Its peaks are those of the phases, then of memory."""

    def __init__(self, problem: Problem, scale_ms: float) -> None:
        """`scale_ms` is about the tables' part of the step. It sets the size of the small terms."""
        self.problem, self.scale_ms = problem, max(scale_ms, 1e-9)
        #: The price of a byte if a whole device were worth a whole step.
        self.byte_ms = self.scale_ms / problem.memory_unit
        weights, hidden = problem.objective.weights, SCORE.hidden_weight
        memory = np.full(len(weights), SCORE.memory_weight * self.byte_ms)
        self.objective = Objective(
            np.column_stack([weights + hidden, memory]), problem.objective.constant_ms
        )
        #: Turns times by path and in series into the score's times by path.
        self.fold = np.vstack([np.eye(len(weights)), np.full(len(weights), hidden)])
        pieces = max(len(problem.items), problem.world)
        self.oddity_ms = SCORE.oddity_weight * self.scale_ms / pieces

    def widths(self, peaks: Floats, softness: float) -> Floats:
        """Return the widths of the soft peaks, for phases whose peaks are about `peaks`."""
        least = SCORE.least_peak * max(peaks.max(), SCORE.least_peak * self.scale_ms)
        memory = max(softness, SCORE.memory_softness) * self.problem.memory_unit
        return np.array([softness * max(peak, least) for peak in peaks.tolist()] + [memory])

    def soften(self, load: Floats, room: Floats, widths: Floats) -> tuple[Floats, Floats]:
        """Return the soft peaks of a load, and the logarithm of each rank's share in each."""
        heights = load[:HOST] / widths[:, None]
        heights[-1] -= room / widths[-1]
        tops = heights.max(axis=1)
        tops += np.log(np.exp(heights - tops[:, None]).sum(axis=1))
        return tops * widths, heights - tops[:, None]

    def path_ms(self, state: State, peaks: Floats) -> Floats:
        """Return the score's length of each path, for a state with these peaks."""
        return self.objective.path_ms(peaks, state.common_ms @ self.fold)

    def prices(self, path_ms: Floats) -> Floats:
        """Return each peak's marginal cost: its weight, averaged over the near-longest paths."""
        if len(path_ms) == 1:
            return self.objective.weights[0].copy()
        near = np.exp((path_ms - path_ms.max()) / (SCORE.path_softness * self.scale_ms))
        return near @ self.objective.weights / near.sum()

    def score(self, state: State, widths: Floats | None = None) -> float:
        """Return the score, with soft peaks if their `widths` are given."""
        if widths is None:
            peaks = np.append(state.load[TIME].max(axis=1), (state.load[MEMORY] - state.room).max())
        else:
            peaks, _ = self.soften(state.load, state.room, widths)
        return float(
            self.path_ms(state, peaks).max()
            + self.oddity_ms * self.problem.options.oddity[state.placed_options].sum()
            + self.problem.migration_ms_per_byte * state.moved_bytes
            + SCORE.overflow_penalty * self.byte_ms * state.overflow_bytes
        )

    def standing(self, state: State) -> tuple[bool, float]:
        """Return a key that sorts the states that fit first, and then by score."""
        return state.overflow_bytes > 0, self.score(state)
