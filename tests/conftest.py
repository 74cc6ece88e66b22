"""Marks the tests that `scripts/test quick` leaves out."""

from pathlib import Path

import pytest

#: These start ranks, TorchRec's planner or a browser, or solve many problems.
SLOW = (
    *("integrations", "kernels", "measure", "simulated_gpu", "training"),
    *("reports/test_benchmark.py", "reports/test_browser.py", "test_docs.py"),
    *("estimators/test_memory.py", "planner/test_brute_force.py", "planner/test_claims.py"),
    *("planner/test_replan.py", "planner/test_imported.py"),
)


def pytest_collection_modifyitems(items):
    slow = [Path(__file__).parent / name for name in SLOW]
    for item in items:
        if any(item.path.is_relative_to(path) for path in slow):
            item.add_marker(pytest.mark.slow)
