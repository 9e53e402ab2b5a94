"""Large tables of subjects, labels and samples are mapped from the cache, and serve the same."""

import errno
import shutil

import numpy as np
import polars as pl
import pytest

from meds_lightning import TemporalSplit
from meds_lightning.cache import Workspace
from meds_lightning.errors import DataWarning
from meds_lightning.events import tables as index
from tests.checks import assert_same_batches
from tests.cohorts import write

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.MEDSWarning")


def served(data):
    return [*data.train_dataloader(), *data.val_dataloader()]


def maps_everything(monkeypatch):
    monkeypatch.setattr(index, "MAPPED_FROM", 0)


def test_each_setting_gets_its_own_samples_from_one_cache(cohort, tmp_path, monkeypatch):
    names = pl.Series("categorical_value", ["a class with a long name", "b"] * 37)
    classes = write(cohort.labels[:, :2].with_columns(names), tmp_path / "classes.parquet")
    labels = {"task_labels_dir": cohort.root / "labels"}
    variants = [
        {},
        {"batch_mode": "SEM"},
        {"max_seq_len": 6, "static_inclusion_mode": "prepend"},
        {"max_seq_len": 6},
        {"max_seq_len": 6, "seq_sampling_strategy": "step_through", "step_through_stride": 2},
        {"min_seq_len": 9},
        {"train_fraction": 0.5},
        {"train_fraction": 0.5, "subset_seed": 1},
        labels,
        labels | {"max_history": "30d"},
        labels | {"split": TemporalSplit("2021-06-01", "2022-06-01", "0d")},
        {"task_labels_dir": classes},
    ]
    settings = [{"cache_dir": tmp_path / "cache", "seed": 0, **each} for each in variants]
    expected = [served(cohort.data(**each)) for each in settings]
    assert not list(tmp_path.glob("cache/index-*"))
    maps_everything(monkeypatch)
    for each, batches in zip(settings, expected, strict=True):
        assert_same_batches(served(cohort.data(**each)), batches)


def test_a_second_rank_maps_what_the_first_made_and_gets_its_warnings(
    cohort, tmp_path, monkeypatch
):
    maps_everything(monkeypatch)
    empty = cohort.labels.with_columns(boolean_value=pl.lit(None, pl.Boolean))
    settings = {"task_labels_dir": write(empty, tmp_path / "labels.parquet"), "min_seq_len": 3}
    first = cohort.data(cache_dir=tmp_path / "cache", **settings).train_dataset
    monkeypatch.delattr(Workspace, "make")
    with pytest.warns(DataWarning) as caught:
        second = cohort.data(cache_dir=tmp_path / "cache", **settings).train_dataset
    for words in ("has no values in boolean_value", "shorter than min_seq_len"):
        assert any(words in str(each.message) for each in caught)
    assert second.labels_df.equals(first.labels_df)
    shutil.rmtree(tmp_path / "cache")
    address = second.reader.samples.prediction_time.ctypes.data
    psutil = pytest.importorskip("psutil")
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if "index-" in m.path]
    spans = np.array([[int(end, 16) for end in each.addr.split("-")] for each in maps])
    assert ((spans[:, 0] <= address) & (address < spans[:, 1])).any()


def test_changed_labels_are_read_again(cohort, tmp_path, monkeypatch):
    maps_everything(monkeypatch)
    for value in (True, False):
        path = write(cohort.labels.with_columns(boolean_value=value), tmp_path / "labels.parquet")
        data = cohort.data(cache_dir=tmp_path / "cache", task_labels_dir=path)
        assert data.train_dataset.labels_df["boolean_value"].unique().to_list() == [value]


def test_a_cache_that_cannot_be_written_still_serves(cohort, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    expected = served(cohort.data(labelled=True, cache_dir=tmp_path))
    maps_everything(monkeypatch)
    monkeypatch.setattr(Workspace, "make", refuse)
    assert_same_batches(served(cohort.data(labelled=True, cache_dir=tmp_path)), expected)
