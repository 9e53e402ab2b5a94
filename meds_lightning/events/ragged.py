"""One subject's data, unpadded, as meds-torch-data gives it. Missing values are NaN."""

from typing import NamedTuple

import numpy as np
from nested_ragged_tensors.ragged_numpy import JointNestedRaggedTensorDict

from meds_lightning.arrays import Array, offsets
from meds_lightning.events.layout import BatchLayout
from meds_lightning.events.modes import Mode
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, EVENT_SIZE, VALUE
from meds_lightning.store.reading import Pieces, split_values


class StaticData(NamedTuple):
    code: list[int]
    numeric_value: list[float]


def read_statics(store: Store, statics: Spans) -> StaticData:
    pieces = statics.pieces()
    return StaticData(store.read(CODE, pieces).tolist(), _values(store, pieces).tolist())


def read_ragged(
    store: Store, spans: Spans, layout: BatchLayout, mode: Mode
) -> JointNestedRaggedTensorDict:
    """Spans of events as events of measurements, or spans of measurements as one flat run."""
    outer = spans.pieces()
    inner, depth = (store.measurements_of(spans).pieces(), 1) if mode.is_nested else (outer, 0)
    tensors: dict[str, Array] = {f"dim{depth}/code": store.read(CODE, inner).astype(np.int32)}
    if mode.is_nested:
        tensors["dim1/bounds"] = offsets(store.read(EVENT_SIZE, outer))[1:]
    if layout.include_numeric_value:
        tensors[f"dim{depth}/numeric_value"] = _values(store, inner)
    if layout.include_time_delta:
        tensors["dim0/time_delta_days"] = store.read(mode.time_delta, outer)
    return JointNestedRaggedTensorDict(processed_tensors=tensors)


def _values(store: Store, pieces: Pieces) -> Array:
    values, present = split_values(store.read(VALUE, pieces))
    return np.where(present, values, np.float32("nan"))
