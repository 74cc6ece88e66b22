import os

import pytest

from tests.simulated_gpu.server import Server
from tests.simulated_gpu.simulation import native


@pytest.fixture(scope="session")
def gpus():
    """The simulated GPUs. Where they cannot run, their tests are skipped, and in CI they fail."""
    if reason := native.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Server() as server:
        yield server
