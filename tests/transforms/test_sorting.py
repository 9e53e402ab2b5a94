"""`SortEvents`, and what a fit without it says of another order."""

from dataclasses import replace

import polars as pl
import pytest
import torch

from meds_lightning import Column, MEDSEncoder, QuantileBins, SortEvents, TimeGapTokens
from meds_lightning.errors import ShiftWarning
from tests.cohorts import Cohort, random_cohort, rows


def whole(data):
    dataset = data.dataset("all")
    return dataset.collate([dataset[n] for n in range(len(dataset))])


def test_rows_go_by_code_and_then_by_value():
    given = rows(
        *[(1, None, "Z"), (1, None, "Y")],
        *[(1, 0, "B", 2), (1, 0, "B"), (1, 0, "A", 7), (1, 0, "B", -1), (1, 1, "A", 0)],
    )
    assert SortEvents().apply(given, None).equals(given[[1, 0, 4, 5, 2, 3, 6]])


@pytest.mark.parametrize("before", [[], [QuantileBins(3, "shared"), TimeGapTokens()]])
def test_any_export_gives_the_same_batch_wherever_it_is_listed(tmp_path, before):
    first = random_cohort(1)
    first = replace(first, rows=first.rows.with_columns(unit=pl.int_range(pl.len()) % 3))
    second = replace(first, rows=first.rows.sample(fraction=1, shuffle=True, seed=0))
    fields = {"unit": Column("unit")}
    data = first.write(tmp_path / "a").data(transforms=[SortEvents(), *before], fields=fields)
    other = second.write(tmp_path / "b").data(transforms=[*before, SortEvents()], fields=fields)
    other.save_fit("fit.zip")
    live = MEDSEncoder("fit.zip", fields=fields).encode(second.rows)
    expected = whole(data)
    for batch in (whole(other), live):
        for name in ("code", "numeric_value", "static_code", "unit"):
            torch.testing.assert_close(batch[name], expected[name])


@pytest.mark.filterwarnings("error::meds_lightning.errors.ShiftWarning")
def test_only_a_fit_without_it_names_another_order(tmp_path):
    records = rows(*((n, day, code) for n in range(60) for day in range(3) for code in "BAC"))
    home = Cohort(records).write(tmp_path / "home")
    alike = Cohort(records.with_columns(pl.col("subject_id") + 100)).write(tmp_path / "alike")
    turned = Cohort(alike.rows.reverse()).write(tmp_path / "turned")
    home.data().save_fit("plain.zip")
    home.data(transforms=[SortEvents()]).save_fit("sorted.zip")
    alike.data(fitted_from="plain.zip").setup()
    turned.data(fitted_from="sorted.zip").setup()
    with pytest.warns(ShiftWarning, match=r"(?s)another order: C before B.*SortEvents"):
        turned.data(fitted_from="plain.zip").setup()
