"""Two fits match if they differ by rounding, and not otherwise."""

from dataclasses import dataclass, replace

import polars as pl
import pytest

from meds_lightning import ClipOutliers, QuantileBins, TimeGapTokens, Transform
from meds_lightning.fit.signature import sign
from tests.cohorts import random_cohort

VALUE = pl.col("numeric_value")


@dataclass(frozen=True)
class Relative(Transform):
    """Its sums are in float32, and its rows come in any order."""

    def summarize(self, rows):
        return rows.drop_nulls().group_by("code").agg(total=VALUE.abs().sum())

    def merge(self, summaries):
        return pl.concat(summaries).group_by("code").sum()

    def apply(self, rows, summary):
        total = pl.col("code").replace_strict(summary["code"], summary["total"], default=1)
        return rows.with_columns(VALUE / total)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"transforms": [ClipOutliers(), TimeGapTokens()], "normalization": "robust"},
        {"transforms": [QuantileBins()]},
        {"transforms": [Relative()]},
    ],
)
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_resharding_keeps_the_fit_and_other_values_do_not(tmp_path, settings, unit):
    cohort = random_cohort(seed=2)
    cohort = replace(cohort, rows=cohort.rows.with_columns(VALUE * unit))
    one_code = pl.when(code="C2").then(VALUE * 1.01).otherwise(VALUE)
    other = replace(cohort, rows=cohort.rows.with_columns(one_code))
    whole, resharded, changed = (
        each.write(tmp_path / str(n), n_shards).data(**settings).front_end.prepared.signature
        for n, (each, n_shards) in enumerate([(cohort, 1), (cohort, 5), (other, 1)])
    )
    assert whole.matches(resharded)
    assert not whole.matches(changed)


@pytest.mark.parametrize(
    "pair",
    [
        [1.0, 2.0],
        [1, 2],
        [True, False],
        ["x", "y"],
        pl.Series(["x", "y"], dtype=pl.Categorical),
        [[1.0, 2.0], [1.0, 3.0]],
        [["x"], []],
        [{"edges": [1.0]}, {"edges": [2.0]}],
        pl.Series([[1.0], [2.0]], dtype=pl.Array(pl.Float32, 1)),
    ],
)
def test_every_column_of_a_summary_counts_and_the_order_of_its_rows_does_not(pair):
    table = pl.DataFrame({"code": ["A"], "center": [0.0], "scale": [1.0]})
    summary = pl.DataFrame({"fact": pair, "code": ["A", "B"]})
    swapped = summary.with_columns(pl.col("fact").reverse())
    original = sign({}, table, [summary])
    assert original.matches(sign({}, table, [summary.reverse()]))
    assert not original.matches(sign({}, table, [swapped]))
