"""The short summary."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from meds_lightning.inspection.wording import Report, TextTable

_MAX_ROWS = {"codes": 5, "shifts": 3, "fit_shift": 8, "leaks": 10, "labels": 10}
"""For each task and split, where a table has those."""
_MAX_DESCRIPTION = 40


def columns(headings: list[str], rows: list[list[str]], to_right: list[bool]) -> Iterator[str]:
    """Indented lines, with the cells of each column aligned."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in headings, *rows:
        cells = zip(row, widths, to_right, strict=True)
        line = "  ".join(text.rjust(n) if right else text.ljust(n) for text, n, right in cells)
        yield f"  {line}".rstrip()


def brief(frame: pl.DataFrame) -> pl.DataFrame:
    """With descriptions cut short and moved to the end of the line."""
    if "description" not in frame.columns:
        return frame
    text = pl.col("description").str.replace(rf"(?s)^(.{{{_MAX_DESCRIPTION}}}).{{4,}}", "${1}...")
    return frame.select(pl.exclude("description"), text)


def summary_lines(report: Report) -> Iterator[str]:
    """The warnings come last, where they stay on the screen."""
    for name, value in report.settings.items():
        yield f"{name.capitalize() + ':':9}{value}"
    for name, table in report.tables.items():
        if name != "values":
            yield from _table(table, _MAX_ROWS.get(name, len(table.frame)))
    yield from ("", report.footnote, "")
    yield from [f"Warning: {text}" for _, text in report.warnings] or ["No warnings."]


def _table(table: TextTable, max_rows: int) -> Iterator[str]:
    rank = pl.int_range(pl.len())
    groups = [name for name in ("task", "split") if name in table.frame.columns]
    rank = rank.over(groups) if groups else rank
    short = replace(table, frame=brief(table.frame.filter(rank < max_rows)))
    yield from ("", f"{table.title}. {table.note}" if table.note else table.title)
    yield from columns(short.headings, short.rows, short.is_numeric)
    rest = len(table.frame) - len(short.frame)
    if rest:
        yield f"  and {rest:,} more, which --html shows"
