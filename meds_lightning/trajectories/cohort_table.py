"""The table that `cohort` names, with one episode in each row."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from meds_lightning.cohort.cohort import Cohort
from meds_lightning.errors import DataError
from meds_lightning.findings import Tally
from meds_lightning.labels.mixed_tasks import check_one_task
from meds_lightning.settings.spelling import misspelled
from meds_lightning.source.columns import ID_NAMES, Columns, id_column, require
from meds_lightning.source.files import read_table
from meds_lightning.trajectories.episodes import ADMISSION_COLUMN
from meds_lightning.trajectories.record import as_ids

VERSION = 1
"""The version of the rules for reading a table. Cache keys hold it."""

_STARTS, _END = ("start_time", "prediction_time"), "end_time"
_MISNAMED = (_END, "end", "end_date", "stop", "stop_time", "outtime", "dischtime", "discharge_time")
_LIKE_AN_END = "^end|end(date|time|dt|ts|at|$)|stop|out(time|date)|disch|exit|until|finish"
_A_DATE = r"\d+[-/. ]\w+[-/. ]\d|[A-Za-z]+ \d+,? \d"
_ADMISSION_IDS = ("admission_id", ADMISSION_COLUMN)


def read_listed(files: Sequence[Path], cohort: Cohort, tally: Tally) -> pl.DataFrame:
    """The episodes to build, by subject and start.

    The columns are `subject_id`, `start` and `end` in microseconds, `admission_id`, and the number
    of the subject's `part`. An `end` is null where `episode_end` decides.
    """
    where = files[0] if len(files) == 1 else f"{files[0]} and the files beside it"
    frames = {path: _read_file(path, cohort.ingested.zoned) for path in files}
    as_labels = {
        path: f.select("subject_id", prediction_time="start") for path, f in frames.items()
    }
    for finding in check_one_task(as_labels, "cohort"):
        tally.doubt(1, f"pair of files to check. {finding.text}")
    given = pl.concat(frames.values(), how="vertical_relaxed")
    listed = given.unique(["subject_id", "start", "end"], keep="first", maintain_order=True)
    _check(listed, where)

    rosters = pl.concat(part.members().with_columns(part=part.number) for part in cohort.parts)
    known = listed.join(rosters, on="subject_id")
    if known.is_empty():
        raise DataError(
            f"No row of {where} matches any subject. The cohort has ids such as "
            f"{listed['subject_id'][0]}, and the data such as {rosters['subject_id'][0]}. Use the "
            "table that was made for this dataset."
        )
    kept = known.filter((pl.col("start") < pl.col("until").to_physical()).fill_null(True))
    tally.doubt(len(given) - len(listed), "row(s) that repeat another, taken as one episode")
    tally.doubt(len(listed) - len(known), "row(s) for subjects without data, left out")
    tally.doubt(len(known) - len(kept), "row(s) past their split's period, left out")
    return kept.drop("split", "until").sort("subject_id", "start")


def _read_file(path: Path, zoned: bool | None) -> pl.DataFrame:
    columns = Columns(path, read_table(path, [ID_NAMES, _STARTS], [_END, *_ADMISSION_IDS]))
    names = columns.table.column_names
    start = next((name for name in _STARTS if name in names), _STARTS[0])
    times = [start, _END] if _END in names else [start]
    require(path, names, id_column(names), *times)
    odd = [name for name in names if misspelled(name, _MISNAMED)]
    odd += [name for name in columns.resembling(_LIKE_AN_END) if columns.has_digits(name, _A_DATE)]
    if odd and _END not in names:
        raise DataError(
            f"{path} has a column {odd[0]!r}, which would be ignored. Rename it to {_END!r}, or "
            "remove it to let episode_end decide."
        )
    for name in times:
        if {columns.is_zoned(name), zoned} == {True, False}:
            sides = "have a zone, and the data's are naive", "are naive, and the data's have a zone"
            raise DataError(
                f"The times in column {name!r} of {path} {sides[bool(zoned)]}, so they cannot be "
                "compared. Write both with a zone, or both without."
            )
    ids = next((name for name in _ADMISSION_IDS if name in names), None)
    missing = pl.lit(None, pl.Int64)
    return pl.DataFrame(columns.subject_ids()).with_columns(
        start=columns.complete(columns.times(start)).to_physical(),
        end=columns.times(_END).to_physical() if _END in names else missing,
        admission_id=_admission_ids(columns, ids) if ids else missing,
    )


def _admission_ids(columns: Columns, name: str) -> pl.Series:
    """Integers if they all are, so that a CSV file gives what its parquet twin does."""
    try:
        return columns.integers(name)
    except DataError:
        return as_ids(columns.present(name))


def _check(listed: pl.DataFrame, where: Path | str) -> None:
    if listed.is_empty():
        raise DataError(f"There are no rows in {where}. Give one row for each episode.")
    faults = {
        "an end_time before its start. Correct the row, or remove it": (
            pl.col("end") < pl.col("start")
        ),
        "two rows with one start and different ends. Keep one of them": (
            pl.struct("subject_id", "start").is_duplicated()
        ),
    }
    for fault, found in faults.items():
        rows = listed.filter(found)
        if len(rows):
            raise DataError(f"In {where}, subject {rows['subject_id'][0]} has {fault}.")
