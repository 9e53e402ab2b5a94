"""The report as one HTML page that needs nothing else."""

from pathlib import Path

import polars as pl

from meds_lightning.inspection import plots
from meds_lightning.inspection.html import HtmlPage, plain_style
from meds_lightning.inspection.summary.findings import GRAVE
from meds_lightning.inspection.wording import Report

PAGE = HtmlPage("inspect", "meds_lightning.inspection", "an earlier report")


def write_page(report: Report, path: Path) -> None:
    frames = report.frames
    has_curve = ((pl.col("samples") > 0) & (pl.col("longest") > 0)).any().over("split")
    lengths = frames["length_bins"].filter(has_curve).partition_by("split", as_dict=True)
    values = frames["value_bins"].partition_by("code", as_dict=True)
    with plain_style():
        lengths_plot = plots.lengths_plot(list(lengths.values()), report.max_seq_len, report.unit)
        value_plots = {code: plots.values_plot(bins) for (code,), bins in values.items()}
    PAGE.write(
        path,
        report.front_end.access_in(path.parent),
        report=report,
        grave=GRAVE,
        lengths_plot=lengths_plot,
        plotted_splits=[split for (split,) in lengths],
        value_plots=value_plots,
        descriptions=dict(frames["codes"].select("code", "description").rows()),
    )
