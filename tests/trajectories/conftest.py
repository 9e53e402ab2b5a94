import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet():
    """Most small hospitals earn this warning. The tests that are about it ask for it."""
    warnings.filterwarnings("ignore", "Check these trajectories")
