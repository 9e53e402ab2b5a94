"""All the figures, as frames."""

import polars as pl

from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.findings import MIN_COUNT
from meds_lightning.inspection.summary.codes import CodeCounts, commonest, shifts
from meds_lightning.inspection.summary.disclosure import Disclosure
from meds_lightning.inspection.summary.duplicates import find_duplicates
from meds_lightning.inspection.summary.findings import findings
from meds_lightning.inspection.summary.fit_shift import fit_shift
from meds_lightning.inspection.summary.flow import study_flow
from meds_lightning.inspection.summary.history_leaks import find_history_leaks
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.labels import label_balance, label_values
from meds_lightning.inspection.summary.leaks import find_leaks
from meds_lightning.inspection.summary.lengths import (
    Lengths,
    epoch_share,
    history_lengths,
    length_bins,
    padding,
)
from meds_lightning.inspection.summary.splits import left_out, split_sizes
from meds_lightning.settings.arguments import whole


def summarize(front_end: EventFrontEnd, min_count: int = MIN_COUNT) -> dict[str, pl.DataFrame]:
    """A frame for each table. A figure that rests on fewer than `min_count` subjects is null."""
    inputs = SummaryInputs(front_end, Disclosure(whole("min_count", min_count, 1)))
    readers = {split: dataset.reader for split, dataset in inputs.served.items()}
    lengths = {split: Lengths(reader, inputs.disclosure) for split, reader in readers.items()}
    counts = {
        split: CodeCounts.of(reader, len(inputs.vocabulary)) for split, reader in readers.items()
    }
    flow = study_flow(inputs)
    frames = {
        "leaks": find_leaks(inputs, counts),
        "history_leaks": find_history_leaks(inputs),
        "duplicates": find_duplicates(inputs),
        "flow": flow,
        "splits": split_sizes(inputs),
        "labels": label_balance(inputs),
        "label_values": label_values(inputs),
        "left_out": left_out(inputs, flow),
        "lengths": history_lengths(lengths),
        "length_bins": length_bins(lengths),
        "epoch": epoch_share(inputs),
        "padding": padding(inputs),
        **commonest(inputs, counts),
        "shifts": shifts(inputs, counts),
        "fit_shift": fit_shift(inputs),
    }
    return {"warnings": findings(inputs, frames, lengths), **frames}
