"""Writing a report to a file, in the format that the file's suffix names."""

from shardwise.common.files import PathLike
from shardwise.spec.plan import Plan


def write_plan(plan: Plan, path: PathLike) -> None:
    plan.save(path)
