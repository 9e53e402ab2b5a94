"""A shard is surveyed and read alike, however it is cut into chunks and parts."""

import numpy as np
import polars as pl
import pytest

from meds_lightning.cache import Fingerprint
from meds_lightning.source import Shard, shards
from tests.cohorts import day, rows, write

ROWS = rows(
    (1, None, "STATIC"),
    (2, 0, "RACE"),
    (2, 0, "MEDS_BIRTH"),
    (2, 0, "SEX"),
    (2, 7, "A", float("nan")),
    (2, 8, "MEDS_DEATH"),
    (2, 9, "MEDS_DEATH"),
    (3, 1, "MEDS_BIRTH"),
    (3, 1, "SEX"),
    (4, 2, "PRENATAL", float("inf")),
    (4, 3, "MEDS_BIRTH"),
    (4, 4, "A", 1.0),
)


@pytest.fixture(params=[(100, 100, None), (4, 1, 0), (4, 3, 1), (1, 5, 2)])
def shard(request, tmp_path, monkeypatch):
    part_rows, chunk_rows, seed = request.param
    monkeypatch.setattr(shards, "PART_ROWS", part_rows)
    monkeypatch.setattr(shards, "_CHUNK_ROWS", chunk_rows)
    mixed = ROWS if seed is None else ROWS[np.random.default_rng(seed).permutation(len(ROWS))]
    return Shard(Fingerprint.of(write(mixed, tmp_path / "0.parquet")))


def test_the_survey_of_each_subject(shard):
    columns = "subject_id", "n_rows", "n_non_finite", "birth", "first_time", "death"
    assert shard.survey().sort("subject_id").select(columns).rows() == [
        (1, 1, 0, None, None, None),
        (2, 6, 1, day(0), day(7), day(8)),
        (3, 2, 0, day(1), None, None),
        (4, 3, 1, day(3), day(2), None),
    ]


def test_the_parts_hold_every_row_once(shard):
    parts = [part.read(inside["subject_id"]) for part, inside in shard.cut(shard.survey())]
    assert (len(parts) > 1) == (len(ROWS) > shards.PART_ROWS)
    key = "subject_id", "time", "code"
    assert pl.concat(parts).select(key).sort(key).equals(ROWS.select(key).sort(key))
    assert sum(part["subject_id"].n_unique() for part in parts) == 4
