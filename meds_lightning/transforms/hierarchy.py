"""Each code's parent: from a user's table, or from the code's own spelling."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.source import cells
from meds_lightning.source.columns import Columns, require
from meds_lightning.source.files import is_csv, read_table

_LISTED = "parent_codes"


def shortened(codes: pl.Series) -> pl.Series:
    """Each code less its last character, or null if none would remain after its last `//`."""
    shorter = codes.str.head(-1)
    is_top = (shorter == "") | shorter.str.ends_with("//") | codes.str.ends_with("//")
    return shorter.set(is_top.fill_null(True), None)


def spelled_parents(codes: pl.Series) -> dict[str, str]:
    """Of these codes and of all their ancestors."""
    parents: dict[str, str] = {}
    while len(codes):
        above = shortened(codes)
        parents.update(pair for pair in zip(codes, above, strict=True) if pair[1] is not None)
        codes = above.drop_nulls().unique()
    return parents


def read_parents(path: Path) -> dict[str, str]:
    """A code with an empty parent is at the top, and so is one that is its own.

    Without a column `parent`, it is the first of the standard's `parent_codes`, less the code.
    """
    columns = Columns(path, read_table(path, ["code", ("parent", _LISTED)]))
    names = columns.table.column_names
    is_listed = _LISTED in names and "parent" not in names
    require(path, names, "code", _LISTED if is_listed else "parent")
    code = columns.complete(columns.text("code"))
    parent = _first_parents(columns, code) if is_listed else columns.text("parent")
    is_doubtful = parent.str.contains(cells.MISSING) | parent.str.contains(cells.FORMULA_ERROR)
    is_doubtful &= ~parent.is_in(code.implode())
    doubtful = parent.filter(is_doubtful)
    if is_csv(path) and len(doubtful):
        raise DataError(
            f"{path} has the parent {doubtful[0]!r}, which may mean that there is none. Leave the "
            f"parent of a top code empty or, if {doubtful[0]!r} is a code, give it a row too."
        )
    is_top = parent.str.strip_chars().eq_missing("") | parent.eq_missing(code)
    table = pl.DataFrame([code, parent.set(is_top, None)]).unique(maintain_order=True)
    twice = table.filter(pl.col("code").is_duplicated())
    if len(twice):
        raise DataError(f"{path} gives the code {twice['code'][0]!r} two parents. Keep one row.")
    parents = dict(table.drop_nulls().iter_rows())
    try:
        top_down(parents)
    except CycleError as error:
        raise DataError(
            f"{path} makes {error.args[1][0]!r} its own ancestor. Correct its parent, or that of "
            f"{error.args[1][1]!r}."
        ) from error
    return parents


def _first_parents(columns: Columns, code: pl.Series) -> pl.Series:
    lists = columns.anything(_LISTED)
    if lists.null_count() == len(lists):
        return pl.Series("parent", [None] * len(lists), pl.String)
    if lists.dtype != pl.List:
        raise DataError(
            f"Column {_LISTED!r} of {columns.path} holds {lists.dtype}. Write it as lists of text "
            "in parquet, or give each code's one parent in a column 'parent'."
        )
    pairs = zip(code, lists.cast(pl.List(pl.String)).to_list(), strict=True)
    first = [next((p for p in parents or () if p and p != own), None) for own, parents in pairs]
    return pl.Series("parent", first, pl.String)


def top_down(parents: dict[str, str]) -> list[str]:
    """The codes and their parents, each parent before its children."""
    graph = {code: [parent] for code, parent in parents.items()}
    return list(TopologicalSorter(graph).static_order())
