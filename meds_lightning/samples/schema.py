"""Where samples end, in events and in time."""

import numpy as np
import polars as pl

from meds_lightning.samples.index import Records, Samples
from meds_lightning.samples.windows import Windows
from meds_lightning.source.columns import TIME
from meds_lightning.store import Store


def window_ends(
    store: Store, records: Records, samples: Samples, windows: Windows, counts_events: bool
) -> pl.DataFrame:
    """`end_event_index` and, if the windows are fixed, `window_last_observed` (null if empty)."""
    frame = pl.DataFrame({"end_event_index": samples.end_event_index.astype(np.int64)})
    if not windows.is_fixed:
        return frame
    offset, length = windows.cut(samples, np.arange(len(samples)), seed=0, epoch=0)
    last, events = samples.start + offset + length - 1, records.events(samples.record)
    if not counts_events:
        last = events.start + store.count_up_to("dim2/bounds", events, last)
    last = np.where(length > 0, last, events.start - 1)
    if windows.strategy == "step_through":
        frame = frame.with_columns(end_event_index=(last - events.start + 1).astype(np.int64))
    time = pl.Series(store.take("dim1/time", events.shard, last)).cast(TIME)
    return frame.with_columns(window_last_observed=pl.when(pl.Series(length > 0)).then(time))
