"""Whether windows reach as far back as `max_history` seems to promise."""

from collections.abc import Iterator

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingWarning
from meds_lightning.events.reader import SampleReader
from meds_lightning.findings import (
    Finding,
)
from meds_lightning.labels.checks import NEARLY_ALL
from meds_lightning.store.columns import EVENT_TIME

_MAX_SAMPLES = 100_000  # Evenly spaced. Enough for a share, and `setup` stays quick.


def check_reach(reader: SampleReader, split: str) -> Iterator[Finding]:
    """For a dataset with labels and `max_history`."""
    if not len(reader.samples):
        return
    owner, is_halved = halved(reader)
    if is_halved.mean() > 0.5:
        sides = [len(np.unique(owner[side])) for side in (is_halved, ~is_halved) if side.any()]
        text = _describe_halved(reader, split, f"{is_halved.mean():.0%}")
        hidden = _describe_halved(reader, split, "most")
        yield Finding("short_window", split, None, text, SettingWarning, min(sides), hidden)
    if is_emptied(reader):
        text = (
            f"max_history leaves nearly all {split} samples without any event: theirs lie further "
            "back. Raise it, or check the prediction times."
        )
        yield Finding("short_window", split, None, text, SettingWarning)


def halved(reader: SampleReader) -> tuple[Array, Array]:
    """Samples' records, and whether their window spans under half the time that they may see."""
    every = -(-len(reader.samples) // _MAX_SAMPLES)
    samples = reader.samples.take(np.arange(0, len(reader.samples), every))
    is_cut = samples.length > samples.room
    cut = samples.take(np.flatnonzero(is_cut))
    events = reader.records.events(cut.record)

    def span_from(position: Array) -> Array:
        event = reader.layout.mode.event_at(reader.store, events, position)
        return cut.prediction_time - reader.store.take(EVENT_TIME, events.shard, event)

    window_span = span_from(cut.start + cut.length - cut.room)
    history_span = span_from(cut.start)
    is_halved = np.zeros(len(samples), bool)
    is_halved[is_cut] = 2 * window_span < history_span
    return samples.record, is_halved


def is_emptied(reader: SampleReader) -> bool:
    """Whether nearly all samples have events, but only before the stretch that they may see."""
    samples = reader.samples
    return bool(((samples.length == 0) & (samples.end_event_index > 0)).mean() > NEARLY_ALL)


def _describe_halved(reader: SampleReader, split: str, share: str) -> str:
    return (
        f"max_seq_len={reader.windows.max_seq_len} cuts {share} of the {split} samples to under "
        "half of the time that max_history gives them. Raise max_seq_len, thin the rows out with a "
        "transform, or set max_history to what a window holds."
    )
