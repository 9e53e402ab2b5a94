"""Growing a fit by the codes and columns of other data. Nothing that it has learnt changes."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.learnt import EarlierFit, Fit, Trainers


def extend_summary(earlier: Fit, number: int, learnt: pl.DataFrame) -> pl.DataFrame:
    """A transform's earlier summary, with the rows of `learnt` for codes that the fit lacks."""
    summary = earlier.summaries[number]
    assert summary is not None
    known = pl.concat([summary["code"], earlier.table["code"], earlier.table["source_code"]])
    new = learnt.filter(~pl.col("code").is_in(known.drop_nulls().implode()))
    return pl.concat([summary, new], how="vertical_relaxed").sort("code", maintain_order=True)


def new_columns(earlier: Fit, columns: Sequence[SourceColumn]) -> list[SourceColumn]:
    return [column for column in columns if list(column) not in earlier.settings.get("columns", ())]


def extend(earlier: Fit, learnt: Fit) -> Fit | None:
    """The earlier fit with what only `learnt` has, or None if that is nothing.

    `learnt` was fitted on the new data, with extended summaries and just the new columns.
    """
    old = earlier.table
    new = learnt.table.filter(~pl.col("code").is_in(old["code"].drop_nulls().implode()))
    if new.is_empty() and not learnt.known:
        return None
    tables = [old, new.with_columns(n_trainers=learnt.n_trainers)]
    if len(new) and earlier.unknown_id > len(old) and not earlier.drops_unknown:
        counts = dict.fromkeys(("count", "n_subjects", "n_values"), 0)
        tables.insert(1, pl.DataFrame(counts))  # A row without a code keeps the unknown id's place.

    settings = dict(earlier.settings)
    if learnt.known:
        settings["columns"] = [*settings.get("columns", ()), *learnt.settings["columns"]]
    assert learnt.trainers is not None
    trainers = Trainers(learnt.origin, learnt.trainers), *learnt.other_trainers
    n_ids = len(old) + 1 + (not earlier.drops_unknown and not old["code"].has_nulls())
    return replace(
        earlier,
        settings=settings,
        summaries=learnt.summaries,
        table=pl.concat(tables, how="diagonal_relaxed", rechunk=True),
        known=(*earlier.known, *learnt.known),
        other_trainers=(*earlier.other_trainers, *trainers),
        extends=(*earlier.extends, EarlierFit(earlier.signature, n_ids)),
    )
