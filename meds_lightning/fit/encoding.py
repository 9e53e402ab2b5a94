"""The one way from rows to ids: through a fit, into the columns of a store."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, blocks
from meds_lightning.cache import Content, array_content
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.learnt import Fit, load_fit
from meds_lightning.fit.pipeline import DROPPED, Pipeline
from meds_lightning.source import CodedRows, Timeline
from meds_lightning.source.cuts import Cuts
from meds_lightning.store import EncodedShard, join_values, lay_out
from meds_lightning.store.columns import VALUE
from meds_lightning.transforms.base import Transform

_LARGEST = np.finfo(np.float32).max


def encode_part(
    part: CohortPart,
    fit_path: Path,
    transforms: Sequence[Transform],
    columns: Sequence[SourceColumn],
    may_share: bool,
) -> Content:
    """The task that makes one shard of the cache. It `may_share` the times in the part's file."""
    members = part.members()
    rows, cuts = part.read(members)
    shared = rows.timeline if may_share and len(rows) == part.n_rows else None
    return encode(load_fit(fit_path), transforms, members, rows, cuts, shared, columns).content()


def encode_source_values(
    part: CohortPart, fit_path: Path, transforms: Sequence[Transform]
) -> Content:
    """The task that makes a shard's column of values again, without normalising them."""
    fit = load_fit(fit_path)
    members = part.members()
    has_values = pl.when(pl.col("scale").is_not_null())
    unscaled = fit.table.with_columns(center=has_values.then(0.0), scale=has_values.then(1.0))
    shard = encode(replace(fit, table=unscaled), transforms, members, *part.read(members))
    return array_content({name: array for name, array in shard.columns.items() if name == VALUE})


def encode(
    fit: Fit,
    transforms: Sequence[Transform],
    members: pl.DataFrame,
    rows: CodedRows,
    cuts: Cuts,
    shared: Timeline | None = None,
    columns: Sequence[SourceColumn] = (),
) -> EncodedShard:
    """Transform, number and normalise rows. This touches no file.

    Args:
        fit: What was learned from training.
        transforms: The fit's.
        members: `subject_id` and `split`, by ascending id.
        rows: Of exactly those subjects, as `CodedRows.from_frame(frame).in_order(ids)` gives them.
        cuts: Where their periods end. A record that was cut gets no end token.
        shared: A timeline whose columns of time are stored already, and so are left out.
        columns: Other columns of the rows to store.
    """
    pipeline = fit.pipeline(transforms)
    tally = Tally()
    rows = _transform(pipeline, members, rows, cuts, tally, {column.name for column in columns})
    if fit.drops_unknown:
        is_unknown = pl.Series(fit.rows_of(rows.codes) < 0)
        rows = pipeline.drop_unknown(rows, is_unknown, tally)
    at_midnight = rows.timeline.is_at_midnight()
    rows = pipeline.finish(rows, cuts, tally)
    cut = cuts.owners

    entry = fit.rows_of(rows.codes)
    ids = np.where(entry < 0, fit.unknown_id, entry + 1)  # 0 is padding.
    code = ids.astype(np.min_scalar_type(len(fit.table) + 1)).take(rows.code)
    value, n_masked = _normalized(rows, fit.table, entry)

    timeline = rows.timeline
    stored = np.diff(np.searchsorted(np.flatnonzero(code == fit.unknown_id), timeline.subject_rows))
    owners = np.searchsorted(
        timeline.subject_id, np.concatenate([cut[:0], *tally.subjects[DROPPED]])
    )
    tally.note_all(
        {
            "rows cut at the end of their split's period": len(cut),
            "rows stored with the unknown code": int(stored.sum()),
            DROPPED: len(owners),
            "values masked, as their code has none in training": n_masked,
        }
    )
    is_cut = np.isin(timeline.subject_id, cut)
    facts = {
        "is_cut": is_cut,
        "is_closed": pipeline.marks_ends & ~is_cut,
        "at_midnight": at_midnight,
        "n_unknown": stored + np.bincount(owners, minlength=len(stored)),
    }
    times = {} if timeline is shared else timeline.time_columns()
    arrays = lay_out(timeline, facts, code, value) | times
    for column in columns:
        own, counts = fit.column(column).encode(rows)
        arrays |= own
        tally.note_all(counts)
    return EncodedShard(arrays, Tally(tally.counts))


def _transform(
    pipeline: Pipeline,
    members: pl.DataFrame,
    rows: CodedRows,
    cuts: Cuts,
    tally: Tally,
    kept: set[str],
) -> CodedRows:
    """A user's own transform gets one split at a time, so it can carry nothing to another."""
    splits = members["split"].unique(maintain_order=True)
    if not pipeline.gets_frames or len(splits) == 1:
        return pipeline.apply(rows, cuts, tally)
    apart = (rows.of_subjects(members["split"].eq_missing(name).to_numpy()) for name in splits)
    return CodedRows.merge([_with_only(kept, pipeline.apply(own, cuts, tally)) for own in apart])


def _with_only(names: set[str], rows: CodedRows) -> CodedRows:
    if rows.extra is None:
        return rows
    extra = [column for column in rows.extra if column.name in names]
    return replace(rows, extra=pl.DataFrame(extra) if extra else None)


def _normalized(rows: CodedRows, table: pl.DataFrame, entry: Ints) -> tuple[Array, int]:
    """The column of values as it is stored, and how many were masked for want of a scale."""
    known = pl.Series(entry).replace(-1, None)
    center = table["center"].gather(known).to_numpy()
    scale = table["scale"].gather(known).to_numpy()
    stored = np.zeros(len(rows), np.float32)
    n_masked = 0
    for block in blocks(len(rows)):
        at = np.flatnonzero(~np.isnan(rows.value[block]))
        code = rows.code[block].take(at)
        values = (rows.value[block].take(at) - center.take(code)) / scale.take(code)
        values = values.clip(-_LARGEST, _LARGEST).astype(np.float32)
        n_masked += int(np.count_nonzero(np.isnan(values)))
        stored[block][at] = join_values(values)
    return stored, n_masked
