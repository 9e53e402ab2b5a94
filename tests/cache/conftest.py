import pytest

from tests.cache.jobs import content, prepare
from tests.cohorts import random_cohort


@pytest.fixture
def root(tmp_path):
    """A dataset that a test may edit."""
    return random_cohort(seed=0).write(tmp_path / "meds").root


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def expected(cohort, tmp_path_factory):
    """The files of an undisturbed preparation of `root`."""
    return content(prepare(cohort.root, tmp_path_factory.mktemp("cache")).entry)
