"""The statics of a block of steps, in arrays of their own beside the windows."""

import numpy as np

from meds_lightning.arrays import Array, ranges
from meds_lightning.events.padding import Padding, RowPlan
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, VALUE
from meds_lightning.store.reading import split_values

_NAMES = "static_code", "static_numeric_value", "static_numeric_value_mask"

# Reading element by element wins over joining a slice for each sample within these limits.
_WIDEST = 24
_FEWEST_SAMPLES_A_SHARD = 16


class Statics:
    """[samples, width] for each step, padded on the right.

    Step `k` has the spans `cuts[k]` to `cuts[k + 1]`. Most subjects have a handful of statics,
    and those are read for all the steps at once. Others are read as windows are, a step at a time.
    """

    def __init__(self, store: Store, spans: Spans, cuts: Array, multiple: int) -> None:
        padding = Padding(left=False, multiple=multiple)
        n_samples = len(spans.length)
        self._rows: RowPlan | None = None
        is_narrow = padding.width(spans.length) <= _WIDEST
        has_few_shards = n_samples >= _FEWEST_SAMPLES_A_SHARD * store.n_shards
        if len(cuts) > 2 and is_narrow and has_few_shards:
            self._arrays = _read_at_once(store, spans, padding.width(spans.length))
            self._cuts = cuts.tolist()
            self._widths = padding.widths(spans.length, cuts).tolist()
        else:
            self._rows = RowPlan(store, spans, np.arange(n_samples + 1), cuts, padding)

    def of(self, step: int) -> dict[str, Array]:
        if self._rows is not None:
            rows = self._rows.rows_of(step)
            return dict(zip(_NAMES, (rows.read(CODE), *rows.values()), strict=True))
        own = slice(self._cuts[step], self._cuts[step + 1]), slice(self._widths[step])
        return {name: array[own].copy() for name, array in self._arrays.items()}


def _read_at_once(store: Store, spans: Spans, width: int) -> dict[str, Array]:
    shard = spans.shard.repeat(spans.length)
    index = ranges(spans.start, spans.length)
    shape = len(spans.length), width
    real = ranges(np.arange(len(spans.length)) * width, spans.length)
    code = np.zeros(shape, np.int64)
    value = np.zeros(shape, np.float32)
    code.reshape(-1)[real] = store.take(CODE, shard, index)
    value.reshape(-1)[real] = store.take(VALUE, shard, index)
    return dict(zip(_NAMES, (code, *split_values(value)), strict=True))
