"""What users bring fits, and what does not is refused early, with the way out."""

import resource

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from examples.text_transform import TextCodes
from meds_lightning import MEDSDataModule
from meds_lightning.cohort import source as enrolment
from meds_lightning.errors import DataError, SettingError
from meds_lightning.events import limits
from meds_lightning.source import sorting, text_limit
from tests.cohorts import Cohort, day, rows


@pytest.fixture
def few_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_2000_shards_with_256_file_descriptors(tmp_path, few_descriptors):
    """More shards have rows than there are descriptors. The rest are empty, to save time."""
    table = rows(*((subject, 0, "A", float(subject)) for subject in range(270))).to_arrow()
    for number in range(2_000):
        folder = tmp_path / "data" / ("held_out" if number % 100 else "train")
        folder.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.slice(number, 1), folder / f"{number}.parquet")
    data = MEDSDataModule(tmp_path, normalization="none", predict_split="all", batch_size=300)
    [batch] = data.predict_dataloader()
    assert batch.numeric_value[:, 0].tolist() == batch.subject_id.tolist() == list(range(270))


def test_one_enormous_event_is_refused_in_sem_and_served_in_sm(tmp_path):
    enormous = pl.DataFrame({"subject_id": np.full(50_000, 77), "time": day(0), "code": "A"})
    others = rows(*((1, n, "A") for n in range(512)), *((s, 0, "A") for s in range(2, 40)))
    Cohort(pl.concat([others, enormous], how="diagonal")).write(tmp_path)
    with pytest.raises(SettingError, match=r"Subject 77 has an event of 50,000 .*batch_mode='SM'"):
        MEDSDataModule(tmp_path, batch_mode="SEM").setup()
    assert next(iter(MEDSDataModule(tmp_path, batch_size=64).train_dataloader())).code.shape == (
        40,
        512,
    )


@pytest.mark.parametrize(
    ("time", "cause", "way_out"),
    [
        (0, "a window of 90", {"max_seq_len": 9}),
        (None, "statics of 90", {"static_inclusion_mode": "omit"}),
    ],
)
def test_flat_batches_have_the_same_limit(tmp_path, monkeypatch, time, cause, way_out):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1_000)
    Cohort(rows((1, 0, "A"), *[(5, time, "A")] * 90)).write(tmp_path)
    with pytest.raises(SettingError, match=f"Subject 5 has {cause} .*{next(iter(way_out))}"):
        MEDSDataModule(tmp_path).setup()
    assert len(MEDSDataModule(tmp_path, **way_out).train_dataset) == 2


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(enrolment, "MAX_SHARDS", "has 3 shards"), (sorting, "MAX_SUBJECT_ROWS", r"Subject \d+ has")],
)
def test_the_limits_on_a_source(cohort, tmp_path, monkeypatch, module, limit, cause):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(DataError, match=f"{cause}.* the limit is 2"):
        MEDSDataModule(cohort.root, cache_dir=tmp_path).setup()


def test_a_batch_size_that_is_set_later_is_checked_too(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 1_000)
    entries = [(subject, 0, "A") for subject in range(9) for _ in range(20)]
    data = Cohort(rows(*entries)).write(tmp_path).data(batch_size=2)
    assert len(data.train_dataloader()) == 5
    data.batch_size = 8
    with pytest.raises(SettingError, match=r"a window of 20 .*Lower batch_size"):
        data.train_dataloader()


def test_a_packed_batch_has_statics_for_each_of_its_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_BYTES", 2_000)
    entries = [*[(0, None, "S")] * 20, *((subject, 0, "A") for subject in range(30))]
    cohort = Cohort(rows(*entries)).write(tmp_path)
    assert len(cohort.data(batch_size=2, max_seq_len=16).train_dataset) == 30
    with pytest.raises(SettingError, match="Subject 0 has statics of 20"):
        cohort.data(batch_size=2, max_seq_len=16, batch_mode="packed").setup()


@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize(
    ("column", "length", "n_long", "message"),
    [
        ("code", 10_001, 1, "a text of 10,001 bytes.* limit is 10,000"),
        ("code", 20_000, 200, "limit is 10,000"),
        ("text_value", 10_000_001, 1, "limit is 10,000,000"),
        ("text_value", 300_000, 200, "too much text"),
    ],
)
def test_long_text_is_refused_if_it_is_read(
    tmp_path, monkeypatch, column, length, n_long, message, use_dictionary
):
    monkeypatch.setattr(text_limit, "MAX_PART_BYTES", 20_000_000)
    text = pl.when(pl.int_range(200) < n_long).then(pl.lit("x" * length)).otherwise(pl.lit("A"))
    frame = rows(*[(1, 0, "A")] * 200).with_columns(text.alias(column))
    (tmp_path / "train").mkdir()
    pq.write_table(frame.to_arrow(), tmp_path / "train/0.parquet", use_dictionary=use_dictionary)
    with pytest.raises(DataError, match=rf"'{column}' of .*0\.parquet has .*{message}"):
        MEDSDataModule(tmp_path, transforms=[TextCodes()] * (column != "code")).setup()
    if column != "code":
        assert len(MEDSDataModule(tmp_path).train_dataset) == 1
