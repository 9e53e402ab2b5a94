"""Training on the past and evaluating on the future."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta

import polars as pl

from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import duration
from meds_lightning.settings.recipes import stored_as
from meds_lightning.settings.split_names import HELD_OUT, TRAIN, TUNING
from meds_lightning.splits.base import Split


@stored_as("meds_lightning.TemporalSplit", "tuning_from held_out_from gap")
@dataclass(frozen=True)
class TemporalSplit(Split):
    """Splits by each subject's first event other than birth, and cuts records at the boundaries.

    Periods include their start. Subjects with no such event are in no split.

    Args:
        tuning_from: Where the training period ends and the tuning period starts, as an ISO date or
            time such as "2018-01-01". For data with zones, one without a zone is in UTC.
        held_out_from: Where the tuning period ends and the held-out period starts. If it equals
            `tuning_from`, there is no tuning split.
        gap: A duration such as "30d". Labels this close to their period's end are cut too, since
            their outcome may lie beyond it. Set it to the task's horizon. Labels need it, but for
            those of `Survival`, which are censored at the cut. "0d" keeps every label.
    """

    tuning_from: str | datetime | date
    held_out_from: str | datetime | date
    gap: str | None = None

    def __post_init__(self) -> None:
        for name in ("tuning_from", "held_out_from"):  # One spelling, and so one cache, for each.
            object.__setattr__(self, name, self._time(name).isoformat().removesuffix("T00:00:00"))
        if self._time("held_out_from") < self._time("tuning_from"):
            raise SettingError(
                f"held_out_from={self.held_out_from!r} is before tuning_from={self.tuning_from!r}. "
                "Swap them."
            )
        self._gap()

    def assign(self, subjects: pl.DataFrame) -> pl.DataFrame:
        tuning_from = self._time("tuning_from")
        held_out_from = self._time("held_out_from")
        trains = pl.col("first_time") < tuning_from
        tunes = pl.col("first_time") < held_out_from
        split = pl.when(trains).then(pl.lit(TRAIN)).when(tunes).then(pl.lit(TUNING))
        until = pl.when(trains).then(tuning_from).when(tunes).then(held_out_from)
        return subjects.drop_nulls("first_time").select(
            "subject_id",
            split=split.otherwise(pl.lit(HELD_OUT)),
            until=until,
            labels_until=until - self._gap(),
        )

    def _in_one_spelling(self) -> Split:
        is_zero = type(self) is TemporalSplit and not self._gap()
        return replace(self, gap=None) if is_zero else self

    def _gap(self) -> timedelta:
        span = 0 if self.gap is None else duration("gap", self.gap, may_be_zero=True)
        return timedelta(microseconds=span)

    def _time(self, name: str) -> datetime:
        value = getattr(self, name)
        try:
            time = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else value)
        except (TypeError, ValueError):
            raise SettingError(
                f"{name}={value!r} is not valid: use an ISO date or time, such as '2021-01-01'."
            ) from None
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
