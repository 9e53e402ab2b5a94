"""A cache is reused for the same bytes and settings, and for nothing else."""

import json
import os
import shutil
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl
import pytest

from meds_lightning import FilterRareCodes, MEDSDataModule, PatientSplit, PredefinedSplit, Transform
from meds_lightning.cache import Cache, Fingerprint, entries, fingerprints
from meds_lightning.errors import DataError, SettingError
from meds_lightning.events import preparation as events
from meds_lightning.settings.recipes import identify
from tests.cache.jobs import prepare, toy
from tests.cohorts import rows
from tests.source.serving import rewrite


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been hashed."""
    names, original = [], Fingerprint.of

    def noted(path, **kwargs):
        names.append(path.name)
        return original(path, **kwargs)

    monkeypatch.setattr(Fingerprint, "of", noted)
    return names


def edit_unseen(path, old, new):
    """In place, keeping the size and the mtime."""
    stat, content = path.stat(), path.read_bytes()
    assert old in content
    with path.open("r+b") as file:
        file.write(content.replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def snapshot(folder):
    return {p: (p.stat().st_ctime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def test_a_warm_start_hashes_and_writes_nothing(root, cache_dir, hashed):
    source = snapshot(root)
    assert prepare(root, cache_dir).entry.is_new
    before, hashed[:] = snapshot(cache_dir), []
    assert not prepare(root, cache_dir).entry.is_new
    assert (hashed, snapshot(cache_dir), snapshot(root)) == ([], before, source)


def test_a_touched_source_is_hashed_again_but_not_rebuilt(root, cache_dir, hashed):
    prepare(root, cache_dir)
    hashed.clear()
    (root / "data/1.parquet").touch()
    assert not prepare(root, cache_dir).entry.is_new
    assert hashed == ["1.parquet"]


def test_an_edit_that_keeps_size_and_mtime_is_noticed(tmp_path):
    (tmp_path / "train").mkdir()
    rows((1, 0, "OLD")).write_parquet(tmp_path / "train/0.parquet", compression="uncompressed")
    data = MEDSDataModule(tmp_path)
    assert data.vocabulary.decode([1]) == ["OLD"]
    edit_unseen(tmp_path / "train/0.parquet", b"OLD", b"NEW")
    with pytest.warns(UserWarning, match="source has changed"):
        data.setup()
    assert data.vocabulary.decode([1]) == ["NEW"]


def test_where_times_are_whole_seconds_a_fresh_file_is_not_remembered(tmp_path, monkeypatch):
    stamp = fingerprints.FileStat(1, 0, (int(time.time()) + 1) * 10**9, 0)
    monkeypatch.setattr(fingerprints.FileStat, "of", lambda _: stamp)
    cache, found = Cache(tmp_path), set()
    for text in "ab":
        (tmp_path / "file").write_text(text)
        found.add(cache.fingerprint([tmp_path / "file"])[0].digest)
    assert len(found) == 2


def test_moving_or_copying_a_dataset_keeps_its_cache(root, tmp_path, hashed):
    key = prepare(root, root / ".meds_lightning").entry.key
    hashed.clear()
    moved = root.rename(tmp_path / "moved")
    assert not prepare(moved, moved / ".meds_lightning").entry.is_new
    assert not hashed

    copy = shutil.copytree(moved, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(moved)
    entry = prepare(copy, copy / ".meds_lightning").entry
    assert (entry.key, entry.is_new) == (key, False)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": "meds_lightning.digests", "version": 1, "files": [[1, 2]]}']
)
def test_damaged_fingerprints_cost_only_time(root, cache_dir, content):
    prepare(root, cache_dir)
    for memo in cache_dir.rglob(fingerprints.MEMO):
        memo.write_text(content)
    assert not prepare(root, cache_dir).entry.is_new


def test_all_that_shapes_the_cache_is_in_its_key(root, cache_dir, monkeypatch):
    keys = []

    def note(*transforms, **settings):
        keys.append(prepare(root, cache_dir, *transforms, **settings).entry.key)

    note()
    note(FilterRareCodes(2))
    note(FilterRareCodes(3))
    note(split=PatientSplit())
    note(split=PatientSplit(seed=1))
    note(normalization="robust")
    note(unknown_codes="drop")
    rewrite(root / "metadata", lambda frame: frame[1:])
    note()
    (root / "data/2.parquet").unlink()
    note()
    for module in (events, entries):
        monkeypatch.setattr(module, "VERSION", module.VERSION + 1)
        note()
    assert len(set(keys)) == len(keys)


def test_tasks_windows_and_batches_share_an_entry(root, cache_dir):
    MEDSDataModule(root, cache_dir=cache_dir).setup()
    others = {"max_seq_len": 9, "batch_mode": "SEM", "train_fraction": 0.5, "seed": 3}
    defaults = {"split": PredefinedSplit(), "normalization": "zscore", "transforms": []}
    MEDSDataModule(root, cache_dir=cache_dir, task_labels_dir=root / "labels", **others).setup()
    MEDSDataModule(root / "data", cache_dir=cache_dir, **defaults).setup()
    assert len(list(cache_dir.glob("events-*"))) == 1


def test_a_split_file_of_ones_own_counts_by_content(root, cache_dir, tmp_path):
    splits = pl.read_parquet(root / "metadata/subject_splits.parquet")
    splits.write_csv(tmp_path / "a.csv")
    first = prepare(root, cache_dir, split=PredefinedSplit(tmp_path / "a.csv"))
    split = PredefinedSplit((tmp_path / "a.csv").rename(tmp_path / "b.csv"))
    assert prepare(root, cache_dir, split=split).entry.key == first.entry.key
    splits[1:].write_csv(tmp_path / "b.csv")
    assert prepare(root, cache_dir, split=split).n_unassigned == 1


def test_the_order_of_a_mapping_is_in_the_key(cache_dir):
    assert toy(cache_dir, rules={"a": 1, "b": 2}).key != toy(cache_dir, rules={"b": 2, "a": 1}).key


@dataclass(frozen=True)
class Holder(Transform):
    held: object

    def apply(self, rows, summary):
        return rows


class Undecorated(Holder):
    def __init__(self, more):
        super().__init__(None)
        self.more = more

    @cached_property
    def derived(self):
        return object()


def identity(recipe):
    return json.dumps(identify(recipe, lambda path: Fingerprint.of(path).digest))


def test_attributes_of_a_subclass_that_is_no_dataclass_are_in_the_key():
    used = Undecorated(1)
    assert used.derived
    assert identity(used) == identity(Undecorated(1)) != identity(Undecorated(2))


@pytest.mark.parametrize("recipe", [FilterRareCodes(), Holder({"steps": [FilterRareCodes()]})])
def test_a_version_is_in_the_key_however_deep(recipe, monkeypatch):
    before = identity(recipe)
    monkeypatch.setattr(FilterRareCodes, "version", 99)
    assert identity(recipe) != before


def test_a_setting_that_no_key_can_hold_is_refused():
    with pytest.raises(SettingError, match="cannot go into a cache key"):
        identity(Holder(lambda rows: rows))


@dataclass(frozen=True)
class Meddler(Transform):
    """Stands for another program, which appends to a file while the preparation runs."""

    file: str | Path

    def apply(self, rows, summary):
        with Path(self.file).open("ab") as file:
            file.write(b"more")
        return rows


@pytest.mark.parametrize("name", ["data/2.parquet", "lookup.txt"])
def test_a_file_that_changes_during_the_build_leaves_no_entry(root, cache_dir, name):
    (root / "lookup.txt").touch()
    file = root / name if name == "lookup.txt" else str(root / name)
    with pytest.raises(DataError, match=r"changed (while|during)"):
        prepare(root, cache_dir, Meddler(file))
    assert [path.name for path in cache_dir.iterdir()] == [fingerprints.MEMO]
