"""Many processes, and many users, on one cache folder."""

import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from meds_lightning.cache import EVERYONE, Cache, Fingerprint
from meds_lightning.cache.inventory import stored_entries
from meds_lightning.errors import CacheError
from tests.cache import jobs
from tests.cache.jobs import Logged, content, exit_code, leftovers, prepare, start, toy, wait_for

N_CALLS = 12  # Three shards: one pass to fit, and one for each of three splits to encode.


@pytest.fixture
def logged(tmp_path):
    return Logged(str(tmp_path / "log"))


def run_race(has_locks, *args):
    barrier = jobs.CONTEXT.Barrier(4)
    racers = [start(jobs.race, barrier, has_locks, *args) for _ in range(4)]
    assert [exit_code(racer) for racer in racers] == [0] * 4


def test_racing_processes_build_once(cohort, cache_dir, logged):
    run_race(True, cohort.root, cache_dir, logged)
    assert len(logged.calls()) == N_CALLS
    assert len(set(logged.calls())) == 1
    assert not leftovers(cache_dir)


def test_without_locks_a_race_only_wastes_work(cohort, cache_dir, expected):
    run_race(False, cohort.root, cache_dir)
    entry = prepare(cohort.root, cache_dir).entry
    assert (entry.is_new, content(entry)) == (False, expected)


def test_a_builder_that_loses_its_receipts_lists_all_its_files(cache_dir):
    def build(workspace):
        workspace.make(workspace.root / "first", lambda: b"1")
        for receipt in workspace.scratch.glob(".*.made"):  # As a rival does that has finished.
            receipt.unlink()
        workspace.make(workspace.root / "second", lambda: b"2")
        return {}

    entry = Cache(cache_dir, EVERYONE).entry(
        "toy", settings={}, sources={}, origin=cache_dir, build=build
    )
    assert content(entry) == {"first": b"1", "second": b"2"}


def test_an_entry_that_another_process_removes_while_it_is_checked(cache_dir, monkeypatch):
    path, original = toy(cache_dir).path, Fingerprint.of
    (path / "first").write_text("wrong")

    def too_late(file, **kwargs):
        monkeypatch.setattr(Fingerprint, "of", original)
        shutil.rmtree(path)
        return original(file, **kwargs)

    monkeypatch.setattr(Fingerprint, "of", too_late)
    assert content(toy(cache_dir))["first"] == b"first a"


@pytest.fixture
def builder(cohort, cache_dir, logged):
    """A process that is held in the middle of a build."""
    Path(f"{logged.log}.hold").touch()
    process = start(prepare, cohort.root, cache_dir, logged)
    wait_for(logged.calls)
    yield process
    process.kill()


def test_a_dead_builder_blocks_nobody(cohort, cache_dir, logged, builder):
    waiter = start(prepare, cohort.root, cache_dir, logged)
    waiter.join(0.5)
    assert set(logged.calls()) == {str(builder.pid)}
    builder.kill()
    Path(f"{logged.log}.hold").unlink()
    assert exit_code(waiter) == 0
    assert not prepare(cohort.root, cache_dir, logged).entry.is_new


def test_a_running_build_cannot_be_removed_and_any_user_can_wait_for_it(cache_dir, builder):
    [holding, _], [lock] = stored_entries(cache_dir), cache_dir.glob("*.lock")
    with pytest.raises(CacheError, match="is being built"):
        holding.remove()
    assert stat.S_IMODE(lock.stat().st_mode) == 0o666


@pytest.fixture
def public():
    """A folder that other users can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def freeze(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)


def reuse(root):
    events = prepare(root, root / ".meds_lightning")
    assert not events.entry.is_new
    assert len(events.subjects) == 37


def test_a_complete_cache_works_from_a_read_only_copy(root, public):
    prepare(root, root / ".meds_lightning")
    freeze(copy := shutil.copytree(root, public / "meds"))
    assert exit_code(start(jobs.unprivileged, reuse, copy)) == 0


@pytest.mark.parametrize("damaged", [False, True])
def test_a_read_only_folder_without_a_sound_entry_asks_for_cache_dir(public, damaged):
    if damaged:
        (toy(public / "cache").path / "first").write_text("wrong")
    freeze(public)
    assert exit_code(start(jobs.unprivileged, toy, public / "cache")) == jobs.REFUSED


def test_another_user_adds_to_a_shared_folder(public):
    toy(public, "mine")
    public.chmod(0o1777)
    assert exit_code(start(jobs.unprivileged, toy, public, "theirs")) == 0
    assert [holding.state for holding in stored_entries(public)] == ["complete", "complete"]
    assert not leftovers(public)
