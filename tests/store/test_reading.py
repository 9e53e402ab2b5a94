from dataclasses import replace

import numpy as np
import pytest

from meds_lightning import QuantileBins, TimelineTokens
from meds_lightning.fit.encoding import encode
from meds_lightning.loading.plan import Step
from meds_lightning.source import CodedRows
from meds_lightning.source.cuts import Cuts
from meds_lightning.store import Spans, Store
from tests.checks import assert_same_batch
from tests.cohorts import random_cohort


@pytest.mark.parametrize("batch_mode", ["SM", "SEM", "packed"])
def test_rows_encoded_in_memory_are_served_as_the_cache_serves_them(tmp_path, batch_mode):
    cohort, transforms = random_cohort(3).write(tmp_path, 1), [QuantileBins(3), TimelineTokens()]
    data = cohort.data(transforms=transforms, batch_mode=batch_mode, include_time=True)
    events, mapped = data.front_end.prepared.events, data.dataset("all").reader
    roster = events.subjects.select("subject_id", "split")
    ids = roster["subject_id"].to_numpy()
    rows = CodedRows.from_frame(cohort.rows).in_order(ids)
    shard = encode(events.fit, transforms, roster, rows, Cuts(ids))
    in_memory, step = replace(mapped, store=Store([[shard.columns]])), Step(np.arange(len(roster)))
    assert_same_batch(in_memory.read(step), mapped.read(step))


@pytest.mark.parametrize("n_pieces", [0, 1, 511, 512, 513, 5_000])
def test_any_number_of_pieces_is_read_in_order_into_writable_memory(n_pieces):
    rng, columns = np.random.default_rng(n_pieces), np.arange(200, dtype=np.float32).reshape(2, -1)
    spans = Spans(*(rng.integers(limit, size=n_pieces) for limit in (2, 90, 10)))
    found = Store([[{"x": column}] for column in columns]).read("x", spans.pieces())
    where = zip(spans.shard, spans.start, spans.length, strict=True)
    assert found.tolist() == [100 * shard + at + i for shard, at, n in where for i in range(n)]
    assert found.flags.writeable
