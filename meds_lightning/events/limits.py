"""Refusing, before training starts, a batch that would not fit in memory."""

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.events.reader import SampleReader

MAX_BATCH_BYTES = 8 << 30


def check_batch_size(reader: SampleReader, batch_size: int) -> None:
    """Each axis of a batch is as long as its longest run, so one subject can blow all of it up."""
    layout, records, samples = reader.layout, reader.records, reader.samples
    if not len(samples):
        return

    n_rows = min(batch_size, len(samples))

    def check(sizes: Array, bytes_each: int, what: str, remedy: str, n_runs: int = n_rows) -> None:
        n_bytes = n_runs * layout.padding.width(sizes) * bytes_each
        if n_bytes > MAX_BATCH_BYTES:
            raise SettingError(
                f"Subject {records.subject_id[samples.record[sizes.argmax()]]} has {what} of "
                f"{sizes.max():,} measurements, so a {layout.mode.name} batch could take "
                f"{n_bytes / 2**30:,.0f} GiB; the limit is {MAX_BATCH_BYTES >> 30} GiB. {remedy}"
            )

    _check_label_fields(reader, batch_size)
    cell = 14 if layout.include_numeric_value else 9  # A code, a value, and a mask for each.
    for filler in reader.fillers.values():
        if filler.is_by_measurement or not layout.mode.is_nested:
            cell += filler.bytes_per_position
    windows, statics = np.minimum(samples.length, samples.room), records.n_static[samples.record]
    if layout.static_inclusion_mode == "include":
        remedy = "Give such rows a time, lower batch_size, or use static_inclusion_mode='omit'."
        n_windows = _most_packed(reader, batch_size) if layout.mode.is_packed else n_rows
        check(statics, 13, "statics", remedy, n_windows)
    if layout.mode.is_nested:
        events = records.widest_event[samples.record]
        if layout.static_inclusion_mode == "prepend":
            events = np.maximum(events, statics)
        remedy = (
            "Use batch_mode='SM', lower batch_size or max_seq_len, or thin such events out with a "
            "transform."
        )
        check(events, layout.padding.width(windows) * cell, "an event", remedy)
    else:
        times = 4 * layout.include_time_delta + 8 * layout.include_time
        if layout.mode.is_packed:  # Short windows add up to full rows, which have positions too.
            n_cells = min(batch_size * reader.windows.max_seq_len, int(windows.sum(dtype=np.int64)))
            n_rows, times = max(n_rows, n_cells // layout.padding.width(windows)), times + 8
        check(windows, cell + times, "a window", "Lower batch_size or max_seq_len.", n_rows)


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
