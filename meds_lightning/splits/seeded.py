"""Random splits that depend only on the set of subject ids, their settings and their tables."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.errors import DataError, SettingError
from meds_lightning.labels.files import find_label_files
from meds_lightning.settings.arguments import flag, optional_path, share, whole
from meds_lightning.settings.recipes import stored_as
from meds_lightning.settings.split_names import HELD_OUT, TRAIN, TUNING
from meds_lightning.splits.base import Split
from meds_lightning.splits.dealing import deal, deal_groups
from meds_lightning.splits.tables import read_groups, read_strata

_UNDECIDED = pl.lit(None, pl.String)


def seeded_order(ids: pl.Series, seed: int, purpose: str) -> pl.Series:
    """The ids by their seeded hash. Purposes differ so that a subset does not follow a split."""

    def rank(subject: object) -> bytes:
        return hashlib.blake2b(f"{purpose}/{seed}/{subject}".encode(), digest_size=16).digest()

    return pl.Series(ids.name, sorted(ids.to_list(), key=rank), ids.dtype)


class _SeededSplit(Split):
    """What `PatientSplit` and `KFoldSplit` share."""

    seed: int
    stratify: str | Path | None
    groups: str | Path | None

    def __post_init__(self) -> None:
        whole("seed", self.seed)
        for name in ("stratify", "groups"):
            object.__setattr__(self, name, optional_path(name, getattr(self, name)))

    def files_by_folder(self) -> dict[Path, list[Path]]:
        folders = [Path(self.stratify)] if self.stratify else []
        return {
            folder: find_label_files(folder, "stratify") for folder in folders if folder.is_dir()
        }

    def _deal(
        self, subjects: pl.DataFrame, weights: Sequence[float], names: list[str]
    ) -> pl.DataFrame:
        """Share out the subjects whose `split` is null among parts with these names."""
        ids = subjects["subject_id"]
        subjects = subjects.with_columns(
            stratum=read_strata(Path(self.stratify), ids) if self.stratify else 0,
            group=read_groups(Path(self.groups), ids) if self.groups else None,
        )
        order = seeded_order(ids.filter(subjects["split"].is_null()), self.seed, "split")
        dealt = order.to_frame().join(subjects, "subject_id", maintain_order="left")
        if self.groups:
            self._check_groups(subjects, dealt["group"].n_unique(), sum(map(bool, weights)))
            parts = deal_groups(dealt["group"], dealt["stratum"], weights)
        else:
            parts = deal(dealt["stratum"], weights)
        dealt = dealt.with_columns(split=pl.Series(names).gather(parts))
        return pl.concat([dealt, subjects.drop_nulls("split")]).select("subject_id", "split")

    def _check_groups(self, subjects: pl.DataFrame, n_groups: int, n_parts: int) -> None:
        divided = subjects.filter(pl.col("split").n_unique().over("group") > 1).drop_nulls("split")
        if len(divided):
            raise DataError(
                f"The group {divided['group'][0]!r} of {self.groups} has subjects both in and "
                f"outside the dataset's {divided['split'][0]!r} split, which the folds leave as it "
                "is. Pass rotate_held_out=True to fold everyone, or correct the dataset's split."
            )
        if n_groups < n_parts:
            raise DataError(
                f"{self.groups} has {n_groups} group(s) to share among {n_parts} splits or folds, "
                "so one would be empty. Ask for fewer, or use smaller groups."
            )


@stored_as("meds_lightning.PatientSplit", "ratios seed")
@dataclass(frozen=True)
class PatientSplit(_SeededSplit):
    """A random split of all subjects, whatever split the dataset came with.

    Args:
        ratios: The shares of train, tuning and held_out, or of train and held_out. They add up
            to 1.
        seed: The same seed and the same subjects give the same split.
        stratify: A parquet or CSV file of `subject_id` and one more column, such as sex. The
            subjects with each of its values are split in these ratios. It may also be a file or
            folder of boolean labels, where a subject with any True is positive.
        groups: A parquet or CSV file of `subject_id` and one more column, such as the hospital.
            Subjects with the same value stay in one split, so ratios and strata are approximate.
    """

    ratios: tuple[float, ...] = (0.8, 0.1, 0.1)
    seed: int = 0
    stratify: str | Path | None = None
    groups: str | Path | None = None

    def __post_init__(self) -> None:
        given = self.ratios if isinstance(self.ratios, Sequence | np.ndarray) else ()
        ratios = tuple(share("ratios", ratio) for ratio in given)
        if len(ratios) not in (2, 3) or not math.isclose(sum(ratios), 1, abs_tol=1e-6):
            raise SettingError(
                f"ratios={self.ratios!r} is not valid: use two or three shares that add up to 1, "
                "such as (0.8, 0.1, 0.1)."
            )
        object.__setattr__(self, "ratios", ratios)
        super().__post_init__()

    def assign(self, subjects: pl.DataFrame) -> pl.DataFrame:
        names = [TRAIN, TUNING, HELD_OUT] if len(self.ratios) == 3 else [TRAIN, HELD_OUT]
        return self._deal(subjects.select("subject_id", split=_UNDECIDED), self.ratios, names)


@stored_as("meds_lightning.KFoldSplit", "n_folds fold seed")
@dataclass(frozen=True)
class KFoldSplit(_SeededSplit):
    """Cross-validation over the dataset's train and tuning subjects. Other splits stay as they are.

    If the dataset has no split of its own, the folds are of all subjects.

    Args:
        n_folds: How many folds there are.
        fold: Which fold is the tuning split, from 0 to `n_folds - 1`. The others train.
        seed: The same seed and the same subjects give the same folds. Keep it for every `fold`.
        stratify: A table or labels, as in `PatientSplit`. Each fold gets its share of each stratum.
        groups: A table, as in `PatientSplit`. Each group lies in one fold.
        rotate_held_out: If True, the folds are of all subjects, whatever split the dataset came
            with. Fold `fold` is then held_out, and the next one is tuning.
    """

    n_folds: int
    fold: int
    seed: int = 0
    stratify: str | Path | None = None
    groups: str | Path | None = None
    rotate_held_out: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if whole("n_folds", self.n_folds, 2) <= whole("fold", self.fold):
            raise SettingError(f"fold={self.fold} is not valid: use 0 to {self.n_folds - 1}.")
        if flag("rotate_held_out", self.rotate_held_out) and self.n_folds == 2:
            raise SettingError(
                "rotate_held_out=True holds one fold out and tunes on another, so n_folds=2 leaves "
                "none to train on. Use 3 or more."
            )

    def assign(self, subjects: pl.DataFrame) -> pl.DataFrame:
        roles = {self.fold: TUNING}
        given = pl.col("given_split").cast(pl.String)
        if self.rotate_held_out:
            roles = {self.fold: HELD_OUT, (self.fold + 1) % self.n_folds: TUNING}
        if self.rotate_held_out or subjects["given_split"].is_null().all():
            subjects = subjects.select("subject_id", split=_UNDECIDED)
        else:
            kept = pl.when(~given.is_in([TRAIN, TUNING])).then(given)
            subjects = subjects.drop_nulls("given_split").select("subject_id", split=kept)
        names = [roles.get(fold, TRAIN) for fold in range(self.n_folds)]
        return self._deal(subjects, [1] * self.n_folds, names)
