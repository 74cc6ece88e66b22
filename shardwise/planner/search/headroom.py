"""Among plans of nearly equal time, prefer the one with the most memory left free."""

from collections.abc import Callable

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
