"""The subjects of a set of runs: their splits, and their numbers."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError, SettingError, SettingWarning, warn_user
from meds_lightning.settings.split_names import HELD_OUT, TRAIN, TUNING, is_standard, standardize
from meds_lightning.signals.patterns import Run
from meds_lightning.source import TIME, read_split_file
from meds_lightning.source.dataset_files import find_split_file
from meds_lightning.source.participants import PARTICIPANTS, read_participants
from meds_lightning.splits import PatientSplit, PredefinedSplit, Split, assign_checked


def split_subjects(
    root: Path, runs: Sequence[Run], split: Split | None
) -> tuple[pl.DataFrame, Split]:
    """The subjects with `subject_index` and their `split`, by index, and the split that was used.

    The splits follow one another: train, tuning, held_out, any others, and the subjects in none.
    """
    ids = pl.Series("subject_id", sorted({run.subject for run in runs}))
    filed, given, where = _given_splits(root, runs, ids, split)
    if split is None and where is None:
        split = PatientSplit()
        warn_user(
            f"{root} has no split file, no split column in {PARTICIPANTS} and no split folders, so "
            f"{split} is used. Pass a split to choose your own.",
            SettingWarning,
        )
    split = split or PredefinedSplit()

    subjects = ids.to_frame().with_columns(
        first_time=pl.lit(None, TIME),
        given_split=pl.Series([given.get(each) for each in ids], dtype=pl.String),
        raw_given_split=pl.Series([filed.get(each) for each in ids], dtype=pl.String),
    )
    subjects = assign_checked(split, subjects)
    _check(subjects, split, where)

    place = pl.col("split").replace_strict({TRAIN: 0, TUNING: 1, HELD_OUT: 2}, default=3)
    subjects = subjects.sort(place, "split", "subject_id", nulls_last=True)
    return subjects.with_columns(subject_index=pl.int_range(pl.len(), dtype=pl.Int64)), split


def _given_splits(
    root: Path, runs: Sequence[Run], ids: pl.Series, split: Split | None
) -> tuple[dict[str, str], dict[str, str], Path | None]:
    """By id, the split in a split file, and the study's own however it is given, with its place."""
    if type(split) is PatientSplit:
        return {}, {}, None
    is_named = type(split) is PredefinedSplit and split.path is not None
    split_file = Path(split.path) if is_named else find_split_file(root)  # type: ignore[union-attr]
    if split_file:
        filed = dict(read_split_file(split_file, ids).rows())
        return filed, filed, split_file
    table = root / PARTICIPANTS
    if table.exists() and "split" in read_participants(table).table.column_names:
        listed = dict(read_split_file(table, ids).rows())
        if listed:
            return {}, listed, table
    by_path = _splits_in_paths(root, runs)
    return {}, by_path, root if by_path else None


def _splits_in_paths(root: Path, runs: Sequence[Run]) -> dict[str, str]:
    """For the subjects whose runs have a split's name as a folder, or for a placeholder."""
    named: dict[Run, str] = {}
    for run in runs:
        folders = [part.removeprefix("split=") for part in run.path.relative_to(root).parent.parts]
        names = [name for name in (*folders, *run.values) if is_standard(name)]
        if names:
            named[run] = names[0]
    standard = standardize(named.values())

    by_subject: dict[str, str] = {}
    for run, name in named.items():
        if by_subject.setdefault(run.subject, standard[name]) != standard[name]:
            return {}  # Such as a test and a retest. The names are not those of subjects' splits.
    return by_subject if TRAIN in by_subject.values() else {}


def _check(subjects: pl.DataFrame, split: Split, where: Path | None) -> None:
    if not subjects["split"].count():
        source = f"ids in {where}" if where else "split: runs have no dates to go by"
        raise DataError(
            f"{split} puts none of the {len(subjects):,} subjects, such as "
            f"{subjects['subject_id'][0]!r}, in a split. Check the {source}, or pass "
            "split=PatientSplit()."
        )
    if subjects["until"].count():
        raise SettingError(
            f"{split} cuts records at a time, and runs have none. Leave out `until`."
        )
