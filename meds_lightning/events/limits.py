"""Refusing, before training starts, a batch that would not fit in memory."""

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.events.reader import SampleReader

MAX_BATCH_BYTES = 8 << 30
_STATIC_BYTES = 13  # A code, a value and its mask.


def check_batch_size(reader: SampleReader, batch_size: int) -> None:
    """Each axis of a batch is as long as its longest run, so one subject can blow all of it up."""
    if not len(reader.samples):
        return
    _check_label_fields(reader, batch_size)
    if reader.layout.static_inclusion_mode == "include":
        _check_statics(reader, batch_size)
    if reader.layout.mode.is_nested:
        _check_events(reader, batch_size)
    else:
        _check_windows(reader, batch_size)


def _check_statics(reader: SampleReader, batch_size: int) -> None:
    sizes = reader.records.n_static[reader.samples.record]
    n_windows = min(batch_size, len(sizes))
    if reader.layout.mode.is_packed:
        n_windows = _most_packed(reader, batch_size)
    remedy = "Give such rows a time, lower batch_size, or use static_inclusion_mode='omit'."
    _check_axis(reader, sizes, n_windows * _STATIC_BYTES, "statics", remedy)


def _check_events(reader: SampleReader, batch_size: int) -> None:
    """In `SEM`, every event of a batch is as wide as the widest."""
    layout, records, samples = reader.layout, reader.records, reader.samples
    sizes = records.widest_event[samples.record]
    if layout.static_inclusion_mode == "prepend":
        sizes = np.maximum(sizes, records.n_static[samples.record])
    longest_window = layout.padding.width(np.minimum(samples.length, samples.room))
    n_events = min(batch_size, len(samples)) * longest_window
    remedy = (
        "Use batch_mode='SM', lower batch_size or max_seq_len, or thin such events out with a "
        "transform."
    )
    _check_axis(reader, sizes, n_events * _bytes_per_measurement(reader), "an event", remedy)


def _check_windows(reader: SampleReader, batch_size: int) -> None:
    layout, samples = reader.layout, reader.samples
    sizes = np.minimum(samples.length, samples.room)
    n_rows = min(batch_size, len(samples))
    cell = _bytes_per_measurement(reader) + 4 * layout.include_time_delta + 8 * layout.include_time
    if layout.mode.is_packed:  # Short windows add up to full rows, which have positions too.
        n_cells = min(batch_size * reader.windows.max_seq_len, int(sizes.sum(dtype=np.int64)))
        n_rows = max(n_rows, n_cells // layout.padding.width(sizes))
        cell += 8
    _check_axis(reader, sizes, n_rows * cell, "a window", "Lower batch_size or max_seq_len.")


def _bytes_per_measurement(reader: SampleReader) -> int:
    layout = reader.layout
    n_bytes = 14 if layout.include_numeric_value else 9  # A code, a value, and a mask for each.
    for filler in reader.fillers.values():
        if filler.is_by_measurement or not layout.mode.is_nested:
            n_bytes += filler.bytes_per_position
    return n_bytes


def _check_axis(
    reader: SampleReader, sizes: Array, bytes_each: int, what: str, remedy: str
) -> None:
    """Refuse an axis for the samples' `sizes`, if each place on it costs a batch `bytes_each`."""
    n_bytes = reader.layout.padding.width(sizes) * bytes_each
    if n_bytes > MAX_BATCH_BYTES:
        subject = reader.records.subject_id[reader.samples.record[sizes.argmax()]]
        raise SettingError(
            f"Subject {subject} has {what} of {sizes.max():,} measurements, so a "
            f"{reader.layout.mode.name} batch could take {n_bytes / 2**30:,.0f} GiB; the limit is "
            f"{MAX_BATCH_BYTES >> 30} GiB. {remedy}"
        )


def _check_label_fields(reader: SampleReader, batch_size: int) -> None:
    for name, filler in reader.fillers.items():
        if not filler.bytes_per_label:
            continue
        n_labels = _most_labels(reader, batch_size)
        n_bytes = n_labels * filler.bytes_per_label
        if n_bytes > MAX_BATCH_BYTES:
            size, remedy = filler.describe_size(name)
            raise SettingError(
                f"{size}, so a batch of {n_labels:,} labels could take {n_bytes / 2**30:,.0f} GiB; "
                f"the limit is {MAX_BATCH_BYTES >> 30} GiB. {remedy}"
            )


def _most_labels(reader: SampleReader, batch_size: int) -> int:
    """How many labels a batch may hold."""
    n_windows = _most_packed(reader, batch_size) if reader.layout.mode.is_packed else batch_size
    if reader.shared is None:
        return min(n_windows, len(reader.samples))
    labels_by_window = np.diff(reader.shared.bounds)
    return int(np.sort(labels_by_window)[-n_windows:].sum())


def _most_packed(reader: SampleReader, batch_size: int) -> int:
    """How many windows a packed batch may hold. Each has a row of statics."""
    taken = np.sort(np.maximum(reader.planned_lengths, 1)).cumsum(dtype=np.int64)
    return int(np.searchsorted(taken, batch_size * reader.windows.max_seq_len, side="right"))
