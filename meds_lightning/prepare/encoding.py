"""Encoding: one part of the source, through the fit, into one shard."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.prepare.cohort import Member
from meds_lightning.source import ROW_SCHEMA, in_order, index_in, times_of
from meds_lightning.store import encode_shard
from meds_lightning.transforms import Transform, Vocabulary
from meds_lightning.transforms.fit import Fit
from meds_lightning.transforms.pipeline import Tally, extra_columns


def encode(member: Member, fit_path: Path, transforms: Sequence[Transform]) -> bytes:
    fit = Fit.from_bytes(fit_path.read_bytes(), fit_path)
    pipeline, vocabulary = fit.pipeline(transforms), Vocabulary(fit.table, not fit.drops_unknown)
    roster = member.roster()
    rows, cut = member.read(roster, extra_columns(transforms), coded=not transforms)
    tally = Tally()
    if transforms:
        # One split at a time, so that no transform can carry anything from one to another.
        groups = (group["subject_id"].implode() for group in roster.partition_by("split"))
        apart = (rows.filter(pl.col("subject_id").is_in(ids)) for ids in groups)
        rows = in_order(pl.concat([pipeline.apply(r, tally).select(*ROW_SCHEMA) for r in apart]))
    if fit.drops_unknown:
        rows = pipeline.keep(rows, pl.lit(index_in(rows["code"], fit.table["code"]) >= 0), tally)
    rows = pipeline.finish(rows, cut, tally)

    code, value = vocabulary._encode(rows)
    owner, ids = rows["subject_id"].to_numpy(), roster["subject_id"].to_numpy()
    stored = owner[:0] if fit.drops_unknown else owner[code == vocabulary.unknown_index]
    unknown = np.concatenate([stored, *(subjects.to_numpy() for subjects in tally.dropped)])
    n_masked = int(np.isnan(value).sum()) - rows["numeric_value"].null_count()
    tally.counts.update(
        {
            "rows cut at the end of their split's period": len(cut),
            "rows stored with the unknown code": len(stored),
            "rows dropped as unknown": len(unknown) - len(stored),
            "values masked, as their code has none in training": n_masked,
        }
    )
    subjects = roster.select(
        "subject_id",
        is_closed=pipeline.marks_ends & ~pl.col("subject_id").is_in(cut.implode()),
        n_unknown=np.bincount(np.searchsorted(ids, unknown), minlength=len(ids)),
    )
    return encode_shard(subjects, owner, times_of(rows["time"]), code, value, +tally.counts)
