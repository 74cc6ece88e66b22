"""How far a plan's real step may be from its estimate. Each part of the step has its own error."""

from collections.abc import Callable

from shardwise.core.plan import Plan
from shardwise.devices.accuracy import DENSE_FLOPS, Errors, StepError, errors_on
from shardwise.estimators import backends
from shardwise.estimators.schedule import DENSE_BACKWARD, DENSE_FORWARD, PREFETCH, StepGraph


def step_range_ms(plan: Plan) -> tuple[float, float]:
    """Return the step with every part at the short end of its error, and at the long end."""
    errors = errors_on(plan.cluster)
    low = _step_ms(plan, errors, lambda error: error.range_ms(1.0)[0])
    return low, _step_ms(plan, errors, lambda error: error.range_ms(1.0)[1])


def margin(plan: Plan, other: Plan) -> float:
    """Return the share of a plan's step within which `other` cannot be told from it.

    On one cluster the dense layers and their collectives err alike in both, and do not count.
    """
    errors, dense = errors_on(plan.cluster, other.cluster), plan.cluster != other.cluster
    longer_ms = _step_ms(plan, errors, lambda error: 1 + error.share, dense)
    return longer_ms / plan.step_ms - 1 if plan.step_ms else 0.0


def is_tie(first: Plan, second: Plan) -> bool:
    """Tell whether two steps differ by no more than the error of Shardwise's estimates."""
    faster, slower = sorted((first, second), key=lambda plan: plan.step_ms)
    ours = _is_ours(first) and _is_ours(second)
    return ours and slower.step_ms <= faster.step_ms * (1 + margin(faster, slower))


def _is_ours(plan: Plan) -> bool:
    return plan.cost_model == "shardwise"


def _step_ms(
    plan: Plan, errors: Errors, factor: Callable[[StepError], float], dense: bool = True
) -> float:
    """Return the step if each task took `factor` of its error times as long as estimated.

    Without `dense`, the dense layers and their collectives stay as they are.
    """
    if not _is_ours(plan):  # Another cost model's phases are not ours to tell apart.
        return plan.step_ms * factor(errors.largest)

    def factor_of(name: str) -> float:
        if name.startswith("dense_") and not dense:
            return 1.0
        if name in (DENSE_FORWARD, DENSE_BACKWARD):
            return factor(DENSE_FLOPS) if plan.model.dense_ms is None else 1.0
        if name in ("lookup", "update", PREFETCH):
            return factor(errors.kernels)
        reduces = name == "all_reduce" or name.startswith("dense_")
        return factor(errors.reductions if reduces else errors.exchanges)

    graph = StepGraph(plan.model, plan.cluster, backends.slowest(plan.cluster))
    tasks, phase_ms = graph.tasks, plan.phase_ms

    def end_ms(scale: Callable[[str], float]) -> float:
        graph.tasks = [task._replace(ms=task.ms and task.ms * scale(task.name)) for task in tasks]
        spans = graph.timeline({name: ms * scale(name) for name, ms in phase_ms.items()})
        return max((span.start_ms + span.ms for span in spans), default=0.0)

    # A stored plan's step may be from an earlier release's costs, so only the change is taken.
    return plan.step_ms + end_ms(factor_of) - end_ms(lambda _: 1.0)
