"""What each token does to a future, and the row that it becomes."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import SettingError, SettingWarning, warn_user
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.generation.patterns import matching_tokens
from meds_lightning.generation.rules import RUNNING, Reason, Rules
from meds_lightning.transforms.time_tokens import END

NOTHING = MEDSBatch.PAD_INDEX
"""Stands for the first token when no gap is long enough and the timeline has no token to end on."""
_IS_MADE = pl.col("source_code").is_null()


class Tokens:
    """Tables by id. After the vocabulary's ids comes one for each reason's `FUTURE_END` row."""

    def __init__(self, vocabulary: pl.DataFrame, lengths: Mapping[str, Ints], rules: Rules) -> None:
        """Takes `Vocabulary.to_frame()`, and what `TimeGapTokens.lengths` gives."""
        self.size = len(vocabulary)
        made = dict(vocabulary.filter(_IS_MADE).select("code", "index").iter_rows())
        gaps = [name for name in lengths if name in made]
        if not gaps:
            raise SettingError(
                "No token of TimeGapTokens is left in the vocabulary, so a future could not tell "
                "the time. Put it after FilterRareCodes."
            )
        lost = [name for name in lengths if name not in made]
        if lost:
            warn_user(
                f"FilterRareCodes removed {', '.join(lost)}, so no future has a gap of that "
                "length. Pretrain with TimeGapTokens listed after it.",
                SettingWarning,
            )
        ends = [made[END]] if END in made else []
        self.closers = np.array([*(made[name] for name in gaps), *ends])
        """The ids that complete an event: each gap, then the end of the timeline."""
        self.closes = np.isin(np.arange(self.size), self.closers)
        self.lengths = np.stack([*(lengths[name] for name in gaps), 0 * lengths[gaps[0]]])
        """[gaps + 1, quantiles], in microseconds. The last row is for every other token."""
        self.gap = np.full(self.size, len(gaps))
        """Each id's row in `lengths`."""
        self.gap[self.closers[: len(gaps)]] = np.arange(len(gaps))

        source = vocabulary["source_code"]
        self.stops = matching_tokens("stop_codes", rules.stop_codes, vocabulary)
        self.outcomes = np.flatnonzero(matching_tokens("outcome", rules.outcome, vocabulary))
        self.reason = np.full(self.size, RUNNING, np.int8)
        """For each id, the reason for which it ends a future at once, or `RUNNING`."""
        self.reason[self.outcomes], self.reason[[NOTHING, *ends]] = Reason.outcome, Reason.end

        self.codes = pl.concat([source, pl.Series([f"FUTURE_END//{r.name}" for r in Reason])])
        """What each id is written as, or null."""
        self._is_written = self.codes.is_not_null().to_numpy()
        self._column, self._values = _value_table(vocabulary, len(self.codes))

    def decode(self, ids: Array) -> tuple[Array, Array]:
        """For whole futures end to end: which tokens become rows, and those rows' values or NaN."""
        is_written = self._is_written[ids]
        following = np.roll(ids, -1)
        return is_written, self._values[ids[is_written], self._column[following[is_written]]]


def _value_table(vocabulary: pl.DataFrame, n_ids: int) -> tuple[Ints, Array]:
    """A token's value is `values[its id, column[the next token's id]]`.

    A fused bin has one median, whatever follows. A code has one for each shared bin that may.
    """

    def having(name: str) -> pl.DataFrame:
        blank = vocabulary.clear().with_columns(pl.lit(0.0).alias(name))
        return vocabulary.drop_nulls(name) if name in vocabulary.columns else blank

    shared = having("bin").filter(_IS_MADE)
    fused = having("typical_value")
    column = np.zeros(n_ids, np.int64)
    column[shared["index"].to_numpy()] = shared["bin"].to_numpy() + 1
    values = np.full((n_ids, column.max() + 1), np.nan, np.float32)
    values[fused["index"].to_numpy()] = fused["typical_value"].to_numpy()[:, None]
    for index, medians in having("bin_values").select("index", "bin_values").iter_rows():
        values[index, 1 : len(medians) + 1] = medians[: column.max()]
    return column, values
