"""All the figures, as frames."""

import polars as pl

from meds_lightning.arguments import whole
from meds_lightning.data import MEDSData
from meds_lightning.inspection.codes import CodeCounts, commonest, shifts
from meds_lightning.inspection.disclosure import Disclosure
from meds_lightning.inspection.findings import findings
from meds_lightning.inspection.labels import label_balance, label_values
from meds_lightning.inspection.leaks import find_leaks
from meds_lightning.inspection.lengths import Lengths, history_lengths, length_bins, padding
from meds_lightning.inspection.scope import Scope
from meds_lightning.inspection.splits import left_out, split_sizes

MIN_COUNT = 10


def summarize(data: MEDSData, min_count: int = MIN_COUNT) -> dict[str, pl.DataFrame]:
    """A frame for each table. A figure that rests on fewer than `min_count` subjects is null."""
    scope = Scope(data, Disclosure(whole("min_count", min_count, 1)))
    sources = {split: dataset._source for split, dataset in scope.served.items()}
    lengths = {split: Lengths(source, scope.disclosure) for split, source in sources.items()}
    counts = {split: CodeCounts.of(source, data.vocab_size) for split, source in sources.items()}
    frames = {
        "leaks": find_leaks(scope),
        "splits": split_sizes(scope),
        "labels": label_balance(scope),
        "label_values": label_values(scope),
        "left_out": left_out(scope),
        "lengths": history_lengths(lengths),
        "length_bins": length_bins(lengths),
        "padding": padding(scope),
        **commonest(scope, counts),
        "shifts": shifts(scope, counts),
    }
    return {"warnings": findings(scope, frames, lengths), **frames}
