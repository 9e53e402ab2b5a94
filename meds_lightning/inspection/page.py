"""The report as one HTML page that needs nothing else."""

from functools import partial
from importlib.resources import files
from pathlib import Path

import polars as pl

from meds_lightning.cache import check_replaceable, opens_with, write_atomically
from meds_lightning.errors import SettingError
from meds_lightning.inspection import plots
from meds_lightning.inspection.summary.findings import GRAVE
from meds_lightning.inspection.wording import Report, cell, printable
from meds_lightning.settings.arguments import import_extra

_OPENING = "<!doctype html>\n<!-- meds-lightning inspect -->"


def check_target(path: Path) -> None:
    """Refuse now, before the slow part, whatever would keep the page from being written."""
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--html {path} is not valid: use a file name that ends in .html.")
    check_replaceable("--html", path, "an earlier report", partial(opens_with, _OPENING))


def write_page(report: Report, path: Path) -> None:
    content = _render(report).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, report.front_end.access_in(path.parent))
    except OSError as error:
        raise SettingError(
            f"--html {path} cannot be written ({error.strerror}). Choose another place."
        ) from error


def _render(report: Report) -> str:
    jinja2, frames = import_extra("jinja2", "report"), report.frames
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"cell": cell, "printable": printable, "color": plots.color}
    template = environment.from_string((files(__package__) / "page.html.jinja").read_text("utf-8"))

    has_curve = ((pl.col("samples") > 0) & (pl.col("longest") > 0)).any().over("split")
    lengths = frames["length_bins"].filter(has_curve).partition_by("split", as_dict=True)
    values = frames["value_bins"].partition_by("code", as_dict=True)
    # A user's matplotlibrc could ask for LaTeX, or for white text.
    with import_extra("matplotlib.style", "report").context(["default", {"svg.hashsalt": "0"}]):
        lengths_plot = plots.lengths_plot(list(lengths.values()), report.max_seq_len, report.unit)
        value_plots = {code: plots.values_plot(bins) for (code,), bins in values.items()}
    return template.render(
        report=report,
        grave=GRAVE,
        lengths_plot=lengths_plot,
        plotted_splits=[split for (split,) in lengths],
        value_plots=value_plots,
        descriptions=dict(frames["codes"].select("code", "description").rows()),
    )
