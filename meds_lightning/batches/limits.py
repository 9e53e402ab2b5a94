"""Refusing, before training starts, a batch that would not fit in memory."""

import numpy as np

from meds_lightning.batches.gather import Gather
from meds_lightning.errors import SettingError

MAX_BATCH_BYTES = 8 << 30


def check_batch_size(gather: Gather, batch_size: int) -> None:
    """A `SEM` batch is as deep as its largest event, so one enormous event blows all of it up."""
    layout, records, samples = gather.layout, gather.records, gather.samples
    if layout.batch_mode != "SEM" or not len(samples):
        return
    sizes = records.widest_event[samples.record]
    if layout.static_inclusion_mode == "prepend":
        sizes = np.maximum(sizes, records.n_static[samples.record])
    events = layout.width(np.minimum(samples.length, samples.room))
    cell = 14 if layout.include_numeric_value else 9
    n_bytes = min(batch_size, len(samples)) * events * layout.width(sizes) * cell
    if n_bytes > MAX_BATCH_BYTES:
        raise SettingError(
            f"Subject {records.subject_id[samples.record[sizes.argmax()]]} has an event of "
            f"{sizes.max():,} measurements, so a SEM batch could take {n_bytes / 2**30:,.0f} GiB; "
            f"the limit is {MAX_BATCH_BYTES >> 30} GiB. Use batch_mode='SM', lower batch_size or "
            "max_seq_len, or thin such events out with a transform."
        )
