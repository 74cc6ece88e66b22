"""Among plans of nearly equal time, prefer the one with the most memory left free."""

from collections.abc import Callable

from shardwise.planner.problem import HOST, Option
from shardwise.planner.state import State

#: A plan this much slower is preferred, if it frees the share `ROOM_GAIN` of the fullest device.
NEARLY_EQUAL, ROOM_GAIN = 0.001, 0.01


def make_room(fastest: State, limit_ms: float, search: Callable[[State, float], State]) -> State:
    """`search` takes the share of the step that a whole free device would make up for."""
    best = fastest
    for worth in (0.002, 0.1):
        state = search(fastest, worth)
        gain = (state.headroom_bytes - fastest.headroom_bytes) / state.problem.memory_unit
        slack = NEARLY_EQUAL if gain >= ROOM_GAIN else 0.0
        near = state.step_ms <= min(fastest.step_ms * (1 + slack), limit_ms) * (1 + 1e-12)
        if near and state.headroom_bytes > best.headroom_bytes and not state.overflow_bytes:
            best = state
    return best


def without_idle_offloads(found: State) -> State:
    """Bring tables back to their devices, smallest first, where offloading gains nothing.

    The search is blind to tables too small to change the step, and leaves them anywhere.
    """
    state, problem = found, found.problem
    least_room = found.headroom_bytes - ROOM_GAIN * problem.memory_unit
    offloaded = [item for item, (option, _) in found.picks.items() if option.offloads]
    for item in sorted(offloaded, key=lambda item: found.picks[item][0].load[..., HOST].sum()):
        option, slots = found.picks[item]
        for twin in problem.kind_of[item].options:
            if not twin.offloads and _cuts(twin) == _cuts(option):
                trial = state.copy()
                trial.take(item)
                trial.put(item, twin, slots)
                no_worse = trial.standing <= (0, state.step_ms * (1 + 1e-12))
                if no_worse and trial.headroom_bytes > least_room:
                    state = trial
    return state


def _cuts(option: Option) -> list[object]:
    return [(layout.sharding, layout.widths) for layout in option.layouts]
