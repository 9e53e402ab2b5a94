"""A transform of your own, which turns common `text_value`s into codes.

    meds-lightning prepare --data.data_dir path/to/meds \
        --data.transforms+=examples.text_transform.TextCodes --data.transforms.min_count 50
"""

from dataclasses import dataclass

import polars as pl

from meds_lightning import Transform

JOINED = pl.col("code") + "//" + pl.col("text_value").str.strip_chars().str.to_uppercase()


@dataclass(frozen=True)
class TextCodes(Transform):
    """`CULTURE` with the text "positive" becomes `CULTURE//POSITIVE`, if training has it often."""

    min_count: int = 10
    columns = ("text_value",)

    def summarize(self, rows):
        return rows.group_by(source_code="code", code=JOINED).len().drop_nulls()

    def merge(self, summaries):
        totals = pl.concat(summaries).group_by("source_code", "code").sum()
        return totals.filter(pl.col("len") >= self.min_count).drop("len")

    def apply(self, rows, summary):
        common = JOINED.is_in(summary["code"].implode())
        return rows.with_columns(code=pl.when(common).then(JOINED).otherwise("code"))

    def tokens(self, summary):
        return summary
