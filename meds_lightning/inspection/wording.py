"""The frames as titled tables of text, the same on the terminal and in the page."""

import math
from dataclasses import dataclass
from typing import Any

import polars as pl

from meds_lightning.events.draws import ByLength
from meds_lightning.events.front_end import EventFrontEnd

_HIDDEN = "hidden"
_HEADINGS = {
    "unknown_share": "rows with unknown code",
    "samples_cut_share": "samples cut",
    "history_cut_share": "history cut",
    "shown_share": "share shown",
    "padding_share": "padding",
    "saved_share": "positions saved",
    "subject_share": "subjects",
    "label_share": "with that label",
    "split_share": "in this split",
    "fit_share": "share in the fit",
}


def escaped(text: str) -> str:
    """With escapes for the characters that would steer a terminal or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cell(column: str, value: Any) -> str:
    if value is None:
        return "" if column == "description" else _HIDDEN
    if isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, str) or column in ("id", "static_id"):
        return escaped(str(value))
    if column.endswith("share"):
        return "<0.1%" if 0 < value < 0.001 else f"{value:z.1%}"
    return f"{value:z,.6g}" if isinstance(value, float) else f"{value:,}"


@dataclass(frozen=True)
class TextTable:
    title: str
    note: str
    frame: pl.DataFrame

    @property
    def headings(self) -> list[str]:
        return [
            escaped(_HEADINGS.get(n, n.removesuffix("_share"))).replace("_", " ")
            for n in self.frame.columns
        ]

    @property
    def is_numeric(self) -> list[bool]:
        return [kind.is_numeric() for kind in self.frame.dtypes]

    @property
    def rows(self) -> list[list[str]]:
        return [[cell(*item) for item in row.items()] for row in self.frame.iter_rows(named=True)]


@dataclass(frozen=True)
class Report:
    front_end: EventFrontEnd
    frames: dict[str, pl.DataFrame]
    min_count: int

    @property
    def max_seq_len(self) -> int:
        return self.front_end.serving.train_windows.max_seq_len

    @property
    def unit(self) -> str:
        """What a length counts."""
        return self.front_end.serving.layout.mode.unit

    @property
    def main(self) -> str:
        return escaped(next(iter(self.frames["lengths"]["split"]), ""))

    @property
    def settings(self) -> dict[str, str]:
        data, serving = self.front_end, self.front_end.serving
        mode = serving.layout.mode.name
        n_ids = len(data.prepared.events.vocabulary)
        settings = {
            "data": data.storage.data_dir,
            "labels": data.labels or "none",
            "windows": f"{serving.train_windows.strategy}, up to {self.max_seq_len:,} {self.unit}",
            "batches": f"{mode}, {data.options.batch_size:,} rows, {n_ids:,} ids",
        }
        return {name: escaped(str(value)) for name, value in settings.items()}

    @property
    def warnings(self) -> list[tuple[str, str]]:
        """The kind and the message of each."""
        return [(kind, escaped(text)) for kind, _, text in self.frames["warnings"].rows()]

    @property
    def footnote(self) -> str:
        return (
            f'"{_HIDDEN}" marks a figure that rests on fewer than {self.min_count} subjects, or '
            "would give such a figure away. Set --min_count to change that."
        )

    @property
    def tables(self) -> dict[str, TextTable]:
        """Those that have rows."""
        main = self.main
        steps = self.front_end.serving.train_windows.strategy == "step_through"
        steps |= isinstance(self.front_end.draws, ByLength)
        kept = "several windows" if steps else "one window"
        wording = {
            "leaks": ("Codes that give the label away", f"In the windows of {main}."),
            "history_leaks": ("Histories that give the label away", f"In {main}."),
            "duplicates": ("Identical records in two splits", ""),
            "flow": (
                "From the source to the samples",
                "A sample is a label row or, without labels, a subject. Losses are negative.",
            ),
            "splits": ("Splits", "Of the subjects that have samples."),
            "labels": ("Label balance", ""),
            "label_values": ("Label values", ""),
            "left_out": ("Left out or changed", ""),
            "lengths": (
                "History lengths",
                f"In {self.unit}. A history longer than {self.max_seq_len:,} is cut to {kept}.",
            ),
            "epoch": (
                "What an epoch shows",
                "The timed tokens in the first epoch's windows, against all that training has.",
            ),
            "padding": (
                "Padding",
                f"One epoch of {main} on one rank. Grouped is group_by_length=True, and packed is "
                "batch_mode='packed'.",
            ),
            "codes": ("Commonest codes", f"Among the rows that the samples of {main} can show."),
            "values": ("Values of the commonest codes", "In the source's units."),
            "fit_shift": (
                "Codes against fitted_from",
                "Shares are of subjects. The distance is that of the median here from the fit's "
                "mean, in its deviations.",
            ),
            "shifts": (
                "Codes that differ most between splits",
                f"The share of subjects with the code, against that in {main}.",
            ),
        }
        frames = {name: _for_display(self.frames[name], main) for name in wording}
        return {
            name: TextTable(*wording[name], frame) for name, frame in frames.items() if len(frame)
        }


def _for_display(frame: pl.DataFrame, main: str) -> pl.DataFrame:
    if "description" in frame.columns and frame["description"].is_null().all():
        frame = frame.drop("description")
    return frame.rename({"main_share": f"in {main}_share"}, strict=False)
