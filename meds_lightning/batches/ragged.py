"""One subject's data, unpadded, as meds-torch-data gives it. Missing values are NaN."""

from typing import NamedTuple

import numpy as np
from nested_ragged_tensors.ragged_numpy import JointNestedRaggedTensorDict

from meds_lightning.arrays import Array, offsets
from meds_lightning.batches.layout import Layout
from meds_lightning.store import Spans, Store
from meds_lightning.store.reading import Pieces, split_values


class StaticData(NamedTuple):
    code: list[int]
    numeric_value: list[float]


def read_statics(store: Store, statics: Spans) -> StaticData:
    pieces = statics.pieces()
    return StaticData(store.read("dim2/code", pieces).tolist(), _values(store, pieces).tolist())


def read_ragged(
    store: Store, spans: Spans, layout: Layout, of_events: bool
) -> JointNestedRaggedTensorDict:
    """Spans of events as events of measurements, or spans of measurements as one flat run."""
    outer = spans.pieces()
    inner, depth = (store.measurements_of(spans).pieces(), 1) if of_events else (outer, 0)
    tensors = {f"dim{depth}/code": store.read("dim2/code", inner)}
    if of_events:
        tensors["dim1/bounds"] = offsets(store.read("dim1/size", outer))[1:]
    if layout.include_numeric_value:
        tensors[f"dim{depth}/numeric_value"] = _values(store, inner)
    if layout.include_time_delta:
        column = "dim1/time_delta_days" if of_events else "dim2/flat_time_delta_days"
        tensors["dim0/time_delta_days"] = store.read(column, outer)
    return JointNestedRaggedTensorDict(processed_tensors=tensors)


def _values(store: Store, pieces: Pieces) -> Array:
    values, present = split_values(store.read("dim2/numeric_value", pieces))
    return np.where(present, values, np.float32("nan"))
