"""A fit: all that was learned from the training subjects, and its saved form.

The saved form is a zip archive of JSON and parquet. Loading it runs no code and imports no class.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.cache import Fingerprint, read_frame
from meds_lightning.cache.files import read_archive, write_archive
from meds_lightning.cache.fingerprints import FileStat
from meds_lightning.errors import DataError, MismatchError, SettingError
from meds_lightning.fit.columns import FittedColumn, SourceColumn
from meds_lightning.fit.pipeline import FittedTransform, Pipeline
from meds_lightning.fit.signature import sign
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.stamp import FIT_HEADER
from meds_lightning.settings.recipes import DECLARED, identify, revive
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.settings.versions import check_format
from meds_lightning.source import index_in_sorted
from meds_lightning.transforms.base import Transform

FORMAT, VERSION = "meds_lightning.fit", 1
EXTENDED_FORMAT = "meds_lightning.extended_fit"
"""Its table is not sorted, so a release that cannot extend a fit must refuse it."""
_TRAINERS, _HABITS = "trainers_v1", "habits_v1"
_DAMAGE = zipfile.BadZipFile, KeyError, json.JSONDecodeError, pl.exceptions.PolarsError

Normalization = Literal["zscore", "robust", "none"]
UnknownCodes = Literal["unk", "drop"]


def identify_all(transforms: Sequence[Transform]) -> list[dict[str, Any]]:
    return [identify(t, lambda path: Fingerprint.of(path).digest) for t in transforms]


def _same(transforms: Sequence[Transform], recipes: list[dict[str, Any]]) -> bool:
    """As JSON, in which a setting of NaN equals itself."""
    first, second = (json.dumps(r, sort_keys=True) for r in (identify_all(transforms), recipes))
    return first == second


def _revive(recipe: dict[str, Any]) -> Transform:
    transform = revive(Transform, "transforms", recipe)
    if transform.version != recipe["version"]:
        raise MismatchError(
            f"fitted_from used version {recipe['version']} of {recipe['class_path']}, and this "
            f"release has version {transform.version}. Use the release that made the fit."
        )
    return transform


class Trainers(NamedTuple):
    """Training subjects: the `origin` of a fit on them, and their roster."""

    origin: dict[str, Any]
    roster: pl.DataFrame


class EarlierFit(NamedTuple):
    """A fit that another one extends. Its ids are that one's first `n_ids`."""

    signature: Signature
    n_ids: int


@dataclass(frozen=True)
class Fit:
    settings: dict[str, Any]
    """`transforms`, as `identify` gives them, `normalization`, `unknown_codes`, any `columns`."""
    origin: dict[str, Any]
    """`split`, described for users, and digests of the `subjects` and of their `assignment`."""
    summaries: tuple[pl.DataFrame | None, ...]
    table: pl.DataFrame
    """The vocabulary: a row for each code, in the order of the ids from 1.

    It is sorted, but for an extension: that adds a row without a code for the unknown id, and then
    the new codes, with the `n_trainers` that they were learnt from.
    """
    trainers: pl.DataFrame | None = None
    """Hashes by which its training subjects are recognised, if the saved fit has them."""
    known: tuple[pl.DataFrame, ...] = ()
    """`FittedColumn.known`, as a frame, for each of the `columns` in the settings."""
    habits: pl.DataFrame | None = None
    """The pairs of codes that training has in one order within an event, if that was noted."""
    other_trainers: tuple[Trainers, ...] = ()
    """Those who trained an extension, and those of a pooled dataset under their sites' ids."""
    extends: tuple[EarlierFit, ...] = ()

    @property
    def unknown_id(self) -> int:
        """It follows the codes that the first fit had."""
        places = self.table["code"].is_null().arg_true()
        return int(places[0] if len(places) else len(self.table)) + 1

    def rows_of(self, codes: pl.Series) -> Ints:
        """Each code's row in `table`, or -1."""
        if not self.extends:
            return index_in_sorted(codes, self.table["code"])
        known = self.table.select("code").with_row_index().drop_nulls().sort("code")
        at = index_in_sorted(codes, known["code"])
        return np.where(at < 0, -1, known["index"].to_numpy().astype(np.int64)[at])

    @property
    def timed_values(self) -> pl.Series:
        """For each code, whether training has a value that is not known to be static."""
        n_static = self.table.get_column("n_static_values", default=None)
        return self.table["n_values"] > (0 if n_static is None else n_static.fill_null(0))

    @property
    def timed_rows(self) -> pl.Series:
        """For each code, whether training has a row that is not known to be static."""
        n_static = self.table.get_column("n_static", default=None)
        return self.table["count"] > (0 if n_static is None else n_static.fill_null(0))

    def column(self, source: SourceColumn) -> FittedColumn:
        fitted = [SourceColumn(*each) for each in self.settings.get("columns", ())]
        if source not in fitted:
            raise SettingError(
                f"fitted_from was fitted without Column{tuple(source)}. Its columns, each with "
                f"min_subjects, are {list(map(tuple, fitted))}. Leave the field out, or learn it "
                "from this data with extend_fit=True."
            )
        number = fitted.index(source)
        return FittedColumn(source, number, self.known[number].to_series())

    @property
    def n_trainers(self) -> int:
        return self.origin["split"]["n_subjects"][TRAIN]

    @property
    def drops_unknown(self) -> bool:
        return self.settings["unknown_codes"] == "drop"

    def pipeline(self, transforms: Sequence[Transform]) -> Pipeline:
        return Pipeline(tuple(map(FittedTransform, transforms, self.summaries)), self.drops_unknown)

    def match(self, given: Sequence[Transform]) -> tuple[Transform, ...]:
        """The fit's transforms. `given` is all of them, or just those that are the user's own."""
        saved = self.settings["transforms"]
        own = [recipe for recipe in saved if recipe["class_path"] not in DECLARED]
        if own and not given:
            raise SettingError(
                f"fitted_from needs transforms of your own: {own}. A class that a file names is "
                "never imported, so pass them in transforms again."
            )
        if _same(given, saved):
            return tuple(given)
        if not _same(given, own):
            remedy = f"Pass just your own, as they were: {own}." if own else "Leave transforms out."
            raise SettingError(
                f"transforms={list(given)!r} differs from those of fitted_from: {saved}. {remedy}"
            )
        supplied = iter(given)
        return tuple(_revive(r) if r["class_path"] in DECLARED else next(supplied) for r in saved)

    @cached_property
    def signature(self) -> Signature:
        return sign(self.settings, self.table, (*self.summaries, *self.known))

    def to_bytes(self) -> bytes:
        kind = EXTENDED_FORMAT if self.extends else FORMAT
        header = {"format": kind, "version": VERSION, **self.settings, "origin": self.origin}
        if self.extends:
            header["extends"] = self.extends
        if self.other_trainers:
            header["other_origins"] = [each.origin for each in self.other_trainers]
        frames = {f"summary_{n}": frame for n, frame in enumerate(self.summaries)}
        frames |= {f"column_{n}": frame for n, frame in enumerate(self.known)}
        frames = {"vocabulary": self.table, _TRAINERS: self.trainers, **frames}
        frames |= {f"{_TRAINERS}_{n}": each.roster for n, each in enumerate(self.other_trainers)}
        frames[_HABITS] = self.habits
        files = {FIT_HEADER: json.dumps(header, indent=1).encode()}
        for name, frame in frames.items():
            if frame is not None:
                content = io.BytesIO()
                frame.rechunk().write_parquet(content, row_group_size=len(frame) + 1)
                files[f"{name}.parquet"] = content.getvalue()
        return write_archive(files)

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "Fit":
        try:
            files = read_archive(content)
            header = json.loads(files.pop(FIT_HEADER))
            check_format(header, EXTENDED_FORMAT if "extends" in header else FORMAT, VERSION)
            frames = {}
            for name, data in files.items():
                frames[Path(name).stem] = pl.read_parquet(data).rechunk()
            return cls._from_parts(header, frames)
        except _DAMAGE as error:
            raise DataError(f"The fit in {path} is damaged ({error}). Save it again.") from error

    @classmethod
    def _from_parts(cls, header: dict[str, Any], frames: dict[str, pl.DataFrame]) -> "Fit":
        settings = {name: header[name] for name in ("transforms", "normalization", "unknown_codes")}
        settings |= {name: header[name] for name in ("columns", "code_modifiers") if name in header}
        n_transforms = len(header["transforms"])
        n_columns = len(header.get("columns", ()))
        others = []
        for number, origin in enumerate(header.get("other_origins", ())):
            others.append(Trainers(origin, frames[f"{_TRAINERS}_{number}"]))
        earlier = []
        for signature, n_ids in header.get("extends", ()):
            earlier.append(EarlierFit(Signature(*signature), n_ids))
        return cls(
            settings=settings,
            origin=header["origin"],
            summaries=tuple(frames.get(f"summary_{n}") for n in range(n_transforms)),
            table=frames["vocabulary"],
            trainers=frames.get(_TRAINERS),
            known=tuple(frames[f"column_{n}"] for n in range(n_columns)),
            habits=frames.get(_HABITS),
            other_trainers=tuple(others),
            extends=tuple(earlier),
        )


def load_summary(path: Path) -> pl.DataFrame:
    return _summary(path, FileStat.of(path)).clone()


def load_fit(path: Path) -> Fit:
    """With frames of its own, since a user's transform may change its summary in place."""
    fit = _fit(path, FileStat.of(path))
    summaries = tuple(None if summary is None else summary.clone() for summary in fit.summaries)
    return replace(fit, summaries=summaries, table=fit.table.clone())


def forget_loaded() -> None:
    _summary.cache_clear()
    _fit.cache_clear()


@lru_cache(maxsize=16)
def _summary(path: Path, _: FileStat) -> pl.DataFrame:
    return read_frame(path).rechunk()


@lru_cache(maxsize=1)
def _fit(path: Path, _: FileStat) -> Fit:
    return Fit.from_bytes(path.read_bytes(), path)
