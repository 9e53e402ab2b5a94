"""A shard is ingested alike, however it is ordered and cut into row groups, runs and parts."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from meds_lightning.cache import Cache, Fingerprint
from meds_lightning.source import Shard, shards
from meds_lightning.source.ingest import ingest
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.shards import NOT_FINITE
from tests.cohorts import day, rows

ROWS = rows(
    (1, None, "STATIC"),
    (2, 0, "RACE"),
    (2, 0, "MEDS_BIRTH"),
    (2, 0, "SEX"),
    (2, 7, "A", float("nan")),
    (2, 8, "MEDS_DEATH//SEPSIS"),
    (2, 9, "MEDS_DEATH"),
    (3, 1, "MEDS_BIRTH"),
    (3, 1, "SEX"),
    (4, 2, "PRENATAL", float("inf")),
    (4, 3, "MEDS_BIRTH//HOME"),
    (4, 4, "A", 1.0),
    (5, 1, "MEDS_BIRTHDAY"),
    (5, 2, "MEDS_DEATH_RISK"),
)


@pytest.fixture(
    params=[(100, 100, 100, None), (4, 1, 100, 0), (4, 3, 3, 1), (1, 5, 7, 2), (5, 2, 2, None)]
)
def ingested(request, tmp_path, monkeypatch):
    part_rows, chunk_rows, group_rows, seed = request.param
    monkeypatch.setattr(shards, "PART_ROWS", part_rows)
    monkeypatch.setattr(shards, "_CHUNK_ROWS", chunk_rows)
    mixed = ROWS if seed is None else ROWS[np.random.default_rng(seed).permutation(len(ROWS))]
    mixed = mixed.with_columns(line=pl.int_range(pl.len()), note=pl.format("of {}", "code"))
    pq.write_table(mixed.to_arrow(), path := tmp_path / "0.parquet", row_group_size=group_rows)
    source = {"0": Shard(Fingerprint.of(path))}
    return ingest(Cache(tmp_path / "cache"), source, tmp_path, ["note", "line"], None), mixed


def test_the_survey_of_each_subject(ingested):
    found, _ = ingested
    columns = "subject_id", "n_rows", "birth", "first_time", "death"
    assert found.subjects().select(columns).rows() == [
        (1, 1, None, None, None),
        (2, 6, day(0), day(7), day(8)),
        (3, 2, day(1), None, None),
        (4, 3, day(3), day(2), None),
        (5, 2, None, day(1), None),
    ]
    assert found.tally.total(NOT_FINITE) == 2


def test_the_parts_hold_every_row_once_with_ties_in_the_order_of_the_file(ingested):
    found, mixed = ingested
    parts = [RowFile(found.entry.file(name)).read().to_frame() for name in found.parts]
    assert (len(parts) > 1) == (len(ROWS) > shards.PART_ROWS)
    value = pl.col("numeric_value")
    expected = mixed.sort("subject_id", "time", "line").with_columns(
        pl.when(value.is_finite()).then(value)
    )
    assert pl.concat(parts).equals(expected)
    assert sum(part["subject_id"].n_unique() for part in parts) == 5
