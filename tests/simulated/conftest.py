from pathlib import Path

import pytest

from tests.environment import IS_SIMULATED
from tools import simulator


def pytest_collection_modifyitems(config, items):
    """These tests run in this process, so it has to be on the simulated TPU."""
    here = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    if here and not IS_SIMULATED:
        config.hook.pytest_deselected(items=here)
        items[:] = [item for item in items if item not in here]


@pytest.fixture(autouse=True)
def released(seeded_and_settled):
    """It depends on that fixture, so that nothing is held when that one waits for the device."""
    yield
    simulator.reset()
