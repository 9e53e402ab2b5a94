"""Tables about subjects whose ids are text, such as the `participants.tsv` of a BIDS study."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.source.columns import ID_NAMES, Columns, id_column
from meds_lightning.source.files import ANY_ID, BIDS_ID, read_table

PARTICIPANTS = "participants.tsv"


def read_participants(
    path: Path, optional: Sequence[str] = ("split", "prediction_time")
) -> Columns:
    """A table about subjects, as `read_table` reads it. It may have BIDS's name for the id."""
    table = read_table(path, [ANY_ID], optional)
    names = table.column_names
    if not set(names) & set(ID_NAMES):
        names = [ID_NAMES[0] if name == BIDS_ID else name for name in names]
    return Columns(path, table.rename_columns(names).replace_schema_metadata(table.schema.metadata))


def subject_ids(columns: Columns, known: pl.Series | None) -> pl.Series:
    """Integers or, if the `known` ids are text, text that is spelled as they are."""
    if known is None or known.dtype != pl.String:
        return columns.subject_ids()
    listed = columns.complete(columns.words(id_column(columns.table.column_names)))
    return respelled(listed, known, columns.path).alias("subject_id")


def respelled(
    listed: pl.Series, known: Iterable[str], path: Path, prefix: str = "sub"
) -> pl.Series:
    """A table's ids as the runs' names have them, where they differ by `sub-` or leading zeros.

    Spreadsheets and integer columns turn 001 into 1. An id that matches nothing stays as it is.
    """
    decoration = re.compile(f"(?:{prefix}-)?0*(?=.)")

    def by_bare_id(names: set[str]) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in sorted(names):
            found[decoration.sub("", name, count=1)].append(name)
        return found

    theirs = set(listed.drop_nulls())
    ours = set(known)
    rows = by_bare_id(theirs - ours)
    runs = by_bare_id(ours - theirs)
    spellings = {}
    for bare in sorted(rows.keys() & runs.keys()):
        if len(rows[bare]) + len(runs[bare]) > 2:
            raise DataError(
                f"{path} lists {rows[bare]} and the runs' names have {runs[bare]}, so it is not "
                "clear who is who. Write the ids as text, exactly as in the runs' names."
            )
        spellings[rows[bare][0]] = runs[bare][0]
    return listed.replace(spellings)
