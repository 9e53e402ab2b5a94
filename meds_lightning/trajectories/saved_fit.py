"""A fit as `save_fit` writes it and as checkpoints hold it: JSON, so loading it runs no code."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.cache import frame_bytes
from meds_lightning.errors import DataError, SettingError
from meds_lightning.loading.identity import differences
from meds_lightning.loading.stamp import TRAJECTORY_FIT_FORMAT
from meds_lightning.settings.versions import check_format
from meds_lightning.trajectories.design import Design

FORMAT, VERSION = TRAJECTORY_FIT_FORMAT, 1
USUAL = pl.Schema(
    {"code": pl.String}
    | dict.fromkeys(("count", "n_subjects", "n_values"), pl.Int64)
    | dict.fromkeys(("mean", "std"), pl.Float64)
)
_DAMAGE = KeyError, TypeError, UnicodeDecodeError, json.JSONDecodeError


@dataclass(frozen=True)
class StoredFit:
    meaning: dict[str, Any]
    """The design's settings that say what a state and an action are."""
    scaling: dict[str, list[float] | None]
    edges: dict[str, list[float]]
    usual: list[dict[str, Any]]
    """Each column in training, to compare other data with: rows of `USUAL`."""
    n_trainers: int
    trainers: str
    """The hashes by which the training subjects are recognised, as an Arrow file in base64."""

    @staticmethod
    def pack(trainers: pl.DataFrame) -> str:
        return base64.b64encode(frame_bytes(trainers, compressed=False)).decode()

    def unpack_trainers(self) -> pl.DataFrame:
        return pl.read_ipc(base64.b64decode(self.trainers))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, path: Path) -> "StoredFit":
        try:
            content = json.loads(text)
            check_format(content, FORMAT, VERSION)
            return cls(**{name: content[name] for name in content.keys() - {"format", "version"}})
        except _DAMAGE as error:
            raise DataError(f"The fit in {path} is damaged ({error}). Save it again.") from error

    def check(self, design: Design) -> None:
        """Refuse a design whose states or actions mean something else than the fit's."""
        then = _comparable(self.meaning)
        now = _comparable(design.meaning)
        found = differences(then, now, "in the fit", "here")
        if found:
            raise SettingError(
                f"These settings differ from those of fitted_from:\n{found}\n"
                "Pass the fit's own. If this data has other codes or units, pass a code_map too."
            )


def _comparable(meaning: Mapping[str, Any]) -> dict[str, Any]:
    """An entry for each setting and column. An infusion's `link` is each site's own."""
    entries = {name: meaning[name] for name in ("step", "normalize")}
    for argument in ("features", "actions"):
        entries[argument] = list(meaning[argument])
        for name, recipe in meaning[argument].items():
            arguments = {key: value for key, value in recipe["init_args"].items() if key != "link"}
            entries[f"{argument}[{name!r}]"] = json.dumps([recipe["class_path"], arguments])
    return entries | {"versions": meaning["versions"]}
