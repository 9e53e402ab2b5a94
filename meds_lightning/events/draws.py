"""How many times an epoch serves each training sample."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from meds_lightning.arrays import Ints, ranges
from meds_lightning.errors import SettingError
from meds_lightning.events.samples import Samples
from meds_lightning.events.windows import EventWindows
from meds_lightning.labels.kinds import MEDS_COLUMNS
from meds_lightning.settings.arguments import number, path
from meds_lightning.settings.recipes import Recipe, stored_as
from meds_lightning.source.participants import read_participants
from meds_lightning.splits.tables import read_values

_MAX_DRAWS = 100_000_000
"""The most draws in an epoch. Each takes every rank about 60 bytes."""


class Draws(Recipe, ABC):
    """Gives each training sample a number of draws an epoch, each with its own random window."""

    _repeats_whole_subjects: ClassVar[bool] = False
    """Whether all of a subject's samples get one count, so that shared windows can be repeated."""

    @abstractmethod
    def counts(self, samples: pl.DataFrame) -> ArrayLike:
        """A whole number from 1 up for each row. It must be the same on every rank.

        Args:
            samples: `subject_id`, the `length` of the visible history, the `room` in a window and,
                with labels, the columns of `labels_df`.
        """


@stored_as("meds_lightning.ByLength", "power")
@dataclass(frozen=True)
class ByLength(Draws):
    """ceil((length / room) ** power) random windows, so that an epoch shows long records too.

    `length` is that of a subject's history, and `room` is `max_seq_len` less any prepended statics.

    Args:
        power: At 1 an epoch shows about as many tokens as the data has. At 0 each subject gets one
            window.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        number("power", self.power)

    def counts(self, samples: pl.DataFrame) -> ArrayLike:
        windows = (samples["length"] / samples["room"]).to_numpy() ** self.power
        return np.ceil(windows.round(9)).clip(min=1)  # 27 ** (1 / 3) must not become 4.


@stored_as("meds_lightning.ByClass", "power task")
@dataclass(frozen=True)
class ByClass(Draws):
    """round((largest class / own class) ** power) draws. A sample with no label gets one.

    Args:
        power: At 1 the classes are about equally common in an epoch, and at 0 nothing changes.
        task: The name of a boolean, integer or categorical task, if `tasks` has several.
    """

    power: float = 1.0
    task: str | None = None

    def __post_init__(self) -> None:
        number("power", self.power)

    def counts(self, samples: pl.DataFrame) -> ArrayLike:
        labels = samples.drop("subject_id", "length", "room", "prediction_time", strict=False)
        usable = [c.name for c in labels if c.dtype in (pl.Boolean, pl.Int64, pl.String)]
        name = self.task or next((n for n in usable if n in MEDS_COLUMNS.values()), None)
        if name not in usable:
            raise SettingError(
                f"{self} needs one task with boolean, integer or categorical labels. "
                + (f"Set its task to one of {usable}." if usable else "There is none.")
            )
        size = pl.when(pl.col(name).is_not_null()).then(pl.len().over(name))
        ratio = labels.select((size.max() / size).fill_null(1)).to_series().to_numpy()
        return (ratio**self.power).round()


@stored_as("meds_lightning.ByGroup", "table power")
@dataclass(frozen=True)
class ByGroup(Draws):
    """round((largest group's samples / own group's) ** power) draws. It repeats shared windows too.

    Args:
        table: A parquet or CSV file of `subject_id` and one more column, such as the
            `metadata/sites.parquet` of a pooled dataset.
        power: At 1 the groups are about equally common in an epoch, and at 0 nothing changes.
    """

    _repeats_whole_subjects = True

    table: str | Path
    power: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", path("table", self.table))
        number("power", self.power)

    def counts(self, samples: pl.DataFrame) -> ArrayLike:
        ids, subject = np.unique(samples["subject_id"].to_numpy(), return_inverse=True)
        table = read_participants(Path(self.table))
        names = read_values(table, pl.Series("subject_id", ids), "ByGroup's table")
        group = names.rank("dense").to_numpy()[subject]
        sizes = np.bincount(group)
        return ((sizes.max() / sizes[group]) ** self.power).round()


def check_windows(draws: Draws | None, windows: EventWindows) -> None:
    """Refuse draws that do not go with the windows of training."""
    given = f"draws={draws!r} does not go with seq_sampling_strategy={windows.strategy!r}"
    if draws is None:
        return
    if windows.strategy == "shared" and draws._repeats_whole_subjects:  # noqa: SLF001
        return
    if windows.strategy in ("step_through", "shared"):
        raise SettingError(f"{given}, which makes its own windows of a record. Choose one of them.")
    if isinstance(draws, ByLength) and windows.is_fixed:
        raise SettingError(
            f"{given}: every draw would show the same window. ByLength is for data without labels, "
            "under 'random' or 'balanced_random'."
        )


def draw(draws: Draws, samples: Samples, facts: pl.DataFrame) -> tuple[Samples, Ints]:
    """A sample for each draw, beside its siblings, and the sample that each was drawn from."""
    sizes = {name: getattr(samples, name).astype(np.int64) for name in ("length", "room")}
    taken = sizes.keys() & facts.columns
    if taken:
        raise SettingError(f"With draws, no task can be called {taken.pop()!r}. Rename the task.")
    counts = _checked(draws, draws.counts(facts.with_columns(**sizes)), len(samples))
    parent = np.repeat(np.arange(len(samples)), counts)
    sibling = ranges(0, counts).astype(np.int32)
    return replace(samples.take(parent), n_subject_windows=counts[parent], sibling=sibling), parent


def _checked(draws: Draws, given: ArrayLike, n_samples: int) -> Ints:
    counts = np.asarray(given)
    if counts.shape != (n_samples,) or counts.dtype.kind not in "iuf":
        raise SettingError(
            f"{type(draws).__name__}.counts gave {counts.dtype} of shape {counts.shape}. Return a "
            f"number for each of the {n_samples:,} rows, as a list, an array or a Series."
        )
    is_valid = (counts >= 1) & (counts == np.floor(counts))
    odd = counts[~is_valid]
    if len(odd):
        raise SettingError(
            f"{type(draws).__name__}.counts gave {odd[0]}. Return whole numbers from 1 up. To "
            "leave samples out, use min_seq_len or train_fraction, or remove their labels."
        )
    total = counts.sum(dtype=np.float64)
    if total > _MAX_DRAWS:
        raise SettingError(
            f"draws={draws!r} makes {total:,.0f} samples an epoch, and the limit is "
            f"{_MAX_DRAWS:,}. Lower its power, or raise max_seq_len."
        )
    return counts.astype(np.int64)
