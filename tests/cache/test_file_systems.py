"""What network file systems, mounted buckets and strict kernels do differently."""

import errno
import fcntl
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from meds_lightning import MEDSDataModule
from meds_lightning.cache import ArrayFile, Cache, Fingerprint, array_content, entries, locks
from meds_lightning.cache.files import write_atomically
from meds_lightning.cache.fingerprints import FileStat
from tests.cache.jobs import content, leftovers, prepare, toy


def test_without_flock_no_soft_lock_is_taken_that_a_kill_would_leave(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    entered = []
    with locks.locked(tmp_path / "toy", wait=False), locks.locked(tmp_path / "toy", wait=False):
        entered.append(True)
    assert entered
    assert content(toy(tmp_path))["first"] == b"first a"


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")
@pytest.mark.parametrize("n_stale", [2, 4])
def test_a_stale_view_of_a_published_entry_leaves_its_files_alone(tmp_path, monkeypatch, n_stale):
    published, read, stale = toy(tmp_path), entries.read_manifest, iter(range(n_stale))
    monkeypatch.setattr(
        entries, "read_manifest", lambda path: read(path) if next(stale, None) is None else None
    )
    assert toy(tmp_path).files == published.files  # With their inodes and times.
    assert not leftovers(tmp_path)


def test_new_inodes_cause_no_hashing_and_no_rebuild(root, cache_dir, monkeypatch):
    prepare(root, cache_dir)
    stamp, inodes = FileStat.of, iter(range(10**6))
    monkeypatch.setattr(FileStat, "of", lambda path: stamp(path)._replace(inode=next(inodes)))
    with monkeypatch.context() as patch:
        patch.setattr(Fingerprint, "of", lambda path, **_: pytest.fail(f"{path} was hashed"))
        events = prepare(root, cache_dir)
        assert (events.entry.is_new, len(events.subjects)) == (False, 37)
    assert prepare(root, cache_dir / "another").entry.is_new


def test_another_file_with_the_same_size_and_times_is_hashed(tmp_path, monkeypatch):
    found = set()
    for inode, text in enumerate("ab"):
        monkeypatch.setattr(FileStat, "of", lambda _, inode=inode: FileStat(1, 5, 5, inode))
        (tmp_path / "file").write_text(text)
        found.add(Cache(tmp_path).fingerprint([tmp_path / "file"])[0].digest)
    assert len(found) == 2


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it needs Linux")
def test_shards_are_mapped_read_only_and_are_not_read_ahead(cohort, cache_dir):
    data = MEDSDataModule(cohort.root, cache_dir=cache_dir)
    assert len(data.train_dataset)
    maps = Path("/proc/self/smaps").read_text().split(str(cache_dir))[1:]
    flags = [each.partition("VmFlags:")[2].splitlines()[0].split() for each in maps]
    assert len(flags) == 6  # Three shards, and the rows whose times they share.
    assert all("rr" in own and "wr" not in own for own in flags)


def test_our_files_of_arrays_are_safetensors(tmp_path):
    kinds = "? u1 u2 i4 i8 f4 f8".split()  # noqa: SIM905
    arrays = {kind: np.arange(size).astype(kind) for size, kind in enumerate(kinds)}
    write_atomically(tmp_path / "ours", array_content(arrays, {"n": 1}))
    safetensors.numpy.save_file(arrays, tmp_path / "theirs")
    ours, theirs = ArrayFile.map(tmp_path / "ours"), ArrayFile.map(tmp_path / "theirs")
    assert ours.facts == {"n": 1}
    for found in (safetensors.numpy.load_file(tmp_path / "ours"), ours.arrays, theirs.arrays):
        for kind, array in arrays.items():
            np.testing.assert_array_equal(found[kind], array, strict=True)
