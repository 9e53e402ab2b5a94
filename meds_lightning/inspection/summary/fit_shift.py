"""The data against the fit of `fitted_from`, with small counts hidden."""

import math

import polars as pl

from meds_lightning.inspection.summary.inputs import SummaryInputs, table


def fit_shift(inputs: SummaryInputs) -> pl.DataFrame:
    """For each split, the codes that enough subjects have on either side, flagged ones first."""
    rows, events, disclosure = [], inputs.prepared.events, inputs.disclosure
    shown = pl.max_horizontal("n_trainers", "n_subjects") >= disclosure.min_count
    compared = events.shift.filter(shown).rows(named=True) if events.fitted_from else []
    for row in compared:
        size = events.sizes[row["split"]]
        if row["split"] not in inputs.datasets and not row["flagged"]:
            continue
        # Beside the splits' own counts, one for all subjects could give a hidden one away.
        is_told = row["split"] not in inputs.datasets and row["n_subjects"] > 0
        hidden = {
            "fit_share": disclosure.part(row["n_trainers"], events.fit.n_trainers) is None,
            "share": is_told or disclosure.part(row["n_subjects"], size) is None,
            "fit_mean": disclosure.is_few(row["n_trainers"]),
            # A median needs enough subjects on each side.
            **dict.fromkeys(["median", "distance"], row["n_valued"] < 2 * disclosure.min_count - 1),
        }
        hidden["distance"] |= hidden["fit_mean"]
        figures = (_figure(row[name], hide) for name, hide in hidden.items())
        rows.append((row["split"], row["code"], *figures, row["reason"] or ""))
    columns = dict.fromkeys(["fit_share", "share", "fit_mean", "median", "distance"], float)
    return table(rows, split=str, code=str, **columns, flag=str)


def _figure(value: float | None, is_hidden: bool) -> float | None:
    """Null means hidden, so a figure that does not exist, as of a code without values, is NaN."""
    if value is None:
        return math.nan
    return None if is_hidden else value
