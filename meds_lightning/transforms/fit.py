"""A fit: all that was learned from the training subjects, and its saved form.

The saved form is a zip archive of JSON and parquet. Loading it runs no code and imports no class.
"""

import base64
import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from meds_lightning.arrays import noise
from meds_lightning.cache import Fingerprint
from meds_lightning.cache.recipes import identify
from meds_lightning.errors import DataError, MissingPathError, SettingError
from meds_lightning.loading.identity import Signature, check_format
from meds_lightning.transforms.base import Transform
from meds_lightning.transforms.pipeline import Fitted, Pipeline

FORMAT, VERSION = "meds_lightning.fit", 1
_HEADER = "fit.json"

Normalization = Literal["zscore", "robust", "none"]
UnknownCodes = Literal["unk", "drop"]


def identify_all(transforms: Sequence[Transform]) -> list[dict[str, Any]]:
    return [identify(t, lambda path: Fingerprint.of(path).sha256) for t in transforms]


@dataclass(frozen=True)
class Fit:
    settings: dict[str, Any]
    """`transforms`, as `identify` gives them, `normalization` and `unknown_codes`."""
    origin: dict[str, Any]
    """`split`, described for users, and digests of the `subjects` and of their `assignment`."""
    summaries: tuple[pl.DataFrame | None, ...]
    table: pl.DataFrame
    """The vocabulary's."""

    @property
    def drops_unknown(self) -> bool:
        return self.settings["unknown_codes"] == "drop"

    def pipeline(self, transforms: Sequence[Transform]) -> Pipeline:
        return Pipeline(tuple(map(Fitted, transforms, self.summaries)), self.drops_unknown)

    def match(self, given: Sequence[Transform]) -> tuple[Transform, ...]:
        """The fit's transforms. `given` is all of them, or just those that are the user's own."""
        saved, ours = self.settings["transforms"], Transform._ours()
        if len(given) == len(saved):
            transforms = tuple(given)
        else:
            own = list(given)
            transforms = tuple(
                Transform._revive("transforms", own.pop(0) if own and foreign else recipe)
                for recipe in saved
                for foreign in [recipe["class_path"] not in ours]
            ) + tuple(own)
        if json.dumps(identify_all(transforms), sort_keys=True) != json.dumps(
            saved, sort_keys=True
        ):
            raise SettingError(
                f"transforms={list(given)!r} differs from those of fitted_from: {saved}. "
                "Leave transforms out, or pass your own ones exactly as they were."
            )
        return transforms

    @cached_property
    def signature(self) -> Signature:
        """Of what the ids and the values mean. A user's summaries may list rows in any order."""
        exact = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        exact.update(json.dumps(self.table["code"].to_list()).encode())
        frames = [self.table.select("center", "scale"), *self.summaries]
        projection = 0.0
        for number, frame in enumerate(frames):
            for column in [] if frame is None else frame.iter_columns():
                if column.dtype.is_numeric():
                    values = (column.sort() if number else column).cast(pl.Float64).to_numpy()
                    values = np.arcsinh(np.nan_to_num(values, nan=0.5, posinf=1, neginf=-1))
                    weights = noise(np.arange(len(values)), number, column.name) / 2**64 - 0.5
                    projection += float((values * weights).sum())
                elif column.dtype == pl.String:
                    exact.update(json.dumps(column.sort().to_list()).encode())
        return Signature(exact.hexdigest()[:16], projection)

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "version": VERSION, **self.settings, "origin": self.origin}
        frames = {f"summary_{n}": frame for n, frame in enumerate(self.summaries)}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:  # A ZipInfo of our own carries no date.
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, indent=1))
            for name, frame in {"vocabulary": self.table, **frames}.items():
                if frame is not None:
                    content = io.BytesIO()
                    frame.rechunk().write_parquet(content, row_group_size=len(frame) + 1)
                    archive.writestr(zipfile.ZipInfo(f"{name}.parquet"), content.getvalue())
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "Fit":
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            header = json.loads(files.pop(_HEADER))
            check_format(header, FORMAT, VERSION)
            frames = {Path(name).stem: pl.read_parquet(data) for name, data in files.items()}
            settings = {
                key: header[key] for key in ("transforms", "normalization", "unknown_codes")
            }
            summaries = tuple(frames.get(f"summary_{n}") for n in range(len(header["transforms"])))
            return cls(settings, header["origin"], summaries, frames["vocabulary"])
        except (
            zipfile.BadZipFile,
            KeyError,
            json.JSONDecodeError,
            pl.exceptions.PolarsError,
        ) as error:
            raise DataError(f"The fit in {path} is damaged ({error}). Save it again.") from error


@dataclass(frozen=True)
class Donor:
    """What `fitted_from` gives: a saved fit and, from a checkpoint, its task's classes."""

    path: Path
    content: bytes
    classes: list[str] | None = None

    @cached_property
    def fit(self) -> Fit:
        return Fit.from_bytes(self.content, self.path)

    @classmethod
    def read(cls, path: Path) -> "Donor":
        if not path.is_file():
            raise MissingPathError(
                f"fitted_from is {path}, which is not a file. Pass a checkpoint or a saved fit."
            )
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if _HEADER in archive.namelist():
                return cls(path, path.read_bytes())
        # Only here, since it imports torch, which the workers of a preparation do without.
        from meds_lightning.loading.checkpoints import read_state

        state = read_state(path) or {}
        if "saved_fit" not in state:
            raise DataError(
                f"fitted_from is {path}, which holds no fit: it was trained without "
                "MEDSDataModule, or with fit_in_checkpoint=False. Pass what save_fit wrote."
            )
        return cls(path, base64.b64decode(state["saved_fit"]), state["classes"])
