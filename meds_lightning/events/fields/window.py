"""What a user's field sees of a sample, and how its results are laid out in a batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meds_lightning.arrays import Array, Ints, noise, ranges
from meds_lightning.errors import SettingError
from meds_lightning.events.layout import Canvas
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, VALUE
from meds_lightning.store.reading import Pieces, split_values

_SERVED_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


class Chance(NamedTuple):
    """Where the randomness of a dataset's fields comes from."""

    seed: int = 0
    training: bool = False

    def of(self, canvas: Canvas) -> Array:
        """64 bits for each window. They follow the sample, whatever its split or its number."""
        index, samples = canvas.step.samples, canvas.samples
        is_shared = canvas.labels.window is not None
        # A shared window's prediction time is that of its last label, the others' future.
        place = canvas.window_start if is_shared else None
        if not is_shared and samples.prediction_time is not None:
            place = samples.prediction_time[index]
        sibling = np.zeros_like(index) if samples.sibling is None else samples.sibling[index]

        bits = noise(canvas.records.subject_id[canvas.record], "subject")
        if place is not None:
            bits = noise(bits + place.astype(np.uint64), "place")
        epoch = canvas.step.epoch if self.training else "frozen"
        return noise(bits + sibling.astype(np.uint64), "field", self.seed, epoch)


class Window:
    """A subject's visible timed rows, as read-only arrays. The window is `start` to `stop` in them.

    For a `Field` the arrays end at `stop`. For a `Target` they run on.
    """

    def __init__(self, store: Store, rows: Pieces, start: int, stop: int, seed: int) -> None:
        self._store, self._rows, self._seed = store, rows, seed
        self.start, self.stop = start, stop

    @cached_property
    def code(self) -> Ints:
        """int64 ids."""
        return _read_only(self._store.read(CODE, self._rows))

    @cached_property
    def numeric_value(self) -> Array:
        """float32, as they are served, and NaN where there is none."""
        values, present = split_values(self._store.read(VALUE, self._rows))
        return _read_only(np.where(present, values, np.float32("nan")))

    @cached_property
    def time(self) -> Ints:
        """int64 microseconds since 1970."""
        is_empty = self._rows.start == self._rows.stop
        return _read_only(np.zeros(0, np.int64) if is_empty else self._store.times_of(self._rows))

    @cached_property
    def rng(self) -> np.random.Generator:
        """It depends on the seed, the sample and, in training only, the epoch."""
        return np.random.default_rng(self._seed)


Compute = Callable[[Window], ArrayLike]


def timed_spans(canvas: Canvas) -> tuple[Spans, slice]:
    """Each window's positions without prepended statics, and their place among `rows.spans`."""
    spans = canvas.rows.spans
    spans_each = len(spans.length) // len(canvas.lengths)
    own = slice(spans_each - 1, None, spans_each)
    return Spans(spans.shard[own], spans.start[own], spans.length[own]), own


def windows_of(canvas: Canvas, chance: Chance, sees_future: bool) -> Iterator[Window]:
    """One at a time, so that only one history is held."""
    store, (spans, _) = canvas.rows.store, timed_spans(canvas)
    visible = canvas.samples.start[canvas.step.samples]
    first, start, stop = (
        canvas.mode.measurement_at(store, spans.shard, position)
        for position in (visible, spans.start, spans.start + spans.length)
    )
    end = stop
    if sees_future:
        whole = canvas.records.measurements(canvas.record)
        end = whole.start + whole.length
    columns = spans.shard, first, end, start - first, stop - first, chance.of(canvas)
    for shard, low, high, *own in zip(*(column.tolist() for column in columns), strict=True):
        yield Window(store, Pieces([shard], [low], [high]), *own)


def by_token(compute: Compute, windows: Iterator[Window], canvas: Canvas) -> Array:
    """The results in the shape of `code`, with 0 on statics and padding."""
    results: list[Array] = []
    sizes = []
    for window in windows:
        size = window.stop - window.start
        sizes.append(size)
        is_last_chance = len(sizes) == len(canvas.lengths) and not results
        if not (size or is_last_chance):  # An empty window is only needed for the result's type.
            continue
        result = _checked(compute, window)
        if result.shape[:1] != (size,):
            raise SettingError(
                f"{compute.__qualname__} gave the shape {result.shape} for a window of {size} "
                "rows. With per = 'token', return an element for each row from window.start to "
                "window.stop."
            )
        results.append(result)
    _require_one_shape(compute, [result.shape[1:] for result in results])

    n_timed, (_, real) = np.array(sizes), canvas.tokens.codes()
    n_static = np.zeros_like(n_timed)
    if len(canvas.rows.spans.length) > len(n_timed):
        n_static = canvas.records.n_static[canvas.record]
    first_timed = np.cumsum(n_static + n_timed) - n_timed
    cells = np.flatnonzero(real)[ranges(first_timed, n_timed)]
    values = _served(np.concatenate(results))
    laid_out = np.zeros((real.size, *values.shape[1:]), values.dtype)
    laid_out[cells] = values
    return laid_out.reshape(*real.shape, *values.shape[1:])


def by_window(compute: Compute, windows: Iterator[Window], canvas: Canvas) -> Array:
    """The results, stacked."""
    results = [_checked(compute, window) for window in windows]
    _require_one_shape(compute, [result.shape for result in results])
    return _served(np.stack(results))


def _checked(compute: Compute, window: Window) -> Array:
    result = np.array(compute(window))
    if result.dtype.kind not in _SERVED_TYPES:
        raise SettingError(
            f"{compute.__qualname__} gave {result.dtype}, which no tensor holds. Return numbers "
            "or booleans."
        )
    return result


def _require_one_shape(compute: Compute, shapes: Sequence[tuple[int, ...]]) -> None:
    distinct = sorted(set(shapes))
    if len(distinct) > 1:
        raise SettingError(
            f"{compute.__qualname__} gave elements of the shapes {distinct[0]} and {distinct[1]}. "
            "Give all windows one shape, an empty window too."
        )


def _served(values: Array) -> Array:
    return values.astype(_SERVED_TYPES[values.dtype.kind], copy=False)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array
