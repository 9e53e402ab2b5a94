"""What a split is, and the checks that hold for every one, a user's own included."""

from abc import ABC, abstractmethod

import polars as pl

from meds_lightning.errors import SettingError
from meds_lightning.settings.recipes import Recipe
from meds_lightning.settings.split_names import ALL, standardize
from meds_lightning.source import TIME


class Split(Recipe, ABC):
    """Puts each subject in at most one split.

    For a split of your own, subclass it as a frozen dataclass and write `assign`. Its fields and
    its code go into the cache key.
    """

    @abstractmethod
    def assign(self, subjects: pl.DataFrame) -> pl.DataFrame:
        """Say where each subject belongs.

        Args:
            subjects: A row for each subject, by ascending id, with `subject_id`, `first_time` (of
                the first event other than birth) and `given_split` (the split that the dataset
                came with). The last two may be null.

        Returns:
            `subject_id` and `split`. A subject with no row or a null split is in no split. With an
            `until` column, a subject's rows and labels at or after that time are cut. With
            `labels_until`, labels are cut from that earlier time on.
        """

    def _inputs(self, subjects: pl.DataFrame) -> pl.DataFrame:
        """What `assign` gets of all that is known of the subjects."""
        return subjects.select("subject_id", "first_time", "given_split")

    def _in_one_spelling(self) -> "Split":
        """The split as keys and fits know it, if several settings mean the same."""
        return self


def assign_checked(split: Split, subjects: pl.DataFrame) -> pl.DataFrame:
    """`subjects` by ascending id, with `split`, `until` and `labels_until`, which may be null."""
    subjects = subjects.sort("subject_id")
    result = split.assign(split._inputs(subjects))  # noqa: SLF001
    name = f"{type(split).__name__}.assign"
    if not isinstance(result, pl.DataFrame) or not {"subject_id", "split"} <= set(result.columns):
        raise SettingError(f"{name} must return a polars DataFrame with subject_id and split.")

    def time(column: str) -> pl.Expr:
        if column not in result.columns:
            return pl.lit(None, TIME)
        if result[column].dtype not in (pl.Datetime, pl.Date, pl.Null):
            raise SettingError(
                f"{name} returns {column} as {result[column].dtype}. Return datetimes or dates."
            )
        return pl.col(column).cast(TIME)

    names = standardize(result["split"].cast(pl.String).drop_nulls().unique())
    if ALL in names.values():
        raise SettingError(f"A split is called {ALL!r}, which means every subject. Rename it.")
    until = time("until")
    labels_until = time("labels_until")
    assigned = result.select(
        pl.col("subject_id").cast(subjects["subject_id"].dtype),
        pl.col("split").cast(pl.String).replace(names),
        until=until,
        # Not `min_horizontal`, which fails on two constant columns in polars 1.44.
        labels_until=pl.coalesce(pl.when(until < labels_until).then(until), labels_until, until),
    )
    assigned = assigned.drop_nulls("split").unique().sort(pl.all())
    twice = assigned.filter(pl.col("subject_id").is_duplicated())
    if len(twice):
        raise SettingError(
            f"{name} puts subject {twice['subject_id'][0]} in two splits or periods, "
            f"{twice['split'][0]!r} and {twice['split'][1]!r}. Return one row for each subject."
        )
    return subjects.join(assigned, on="subject_id", how="left", maintain_order="left")
