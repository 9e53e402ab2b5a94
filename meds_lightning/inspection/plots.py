"""The page's plots, as SVG images in data URLs.

No text of the user's goes into one: the page says beside each plot what it shows.
"""

import base64
import io
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl

from meds_lightning.settings.arguments import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLORS = ("#2563a8", "#d9822b", "#2e9470", "#a8508f", "#7a7f87", "#b5a021")
_INK, _GRID = "#4a515c", "#e4e7eb"


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def lengths_plot(bins: list[pl.DataFrame], max_seq_len: int, unit: str) -> str:
    """For each split, the share of its samples that a window of each length would hold whole."""
    axes = new_axes(5.2, 2.9)
    for number, frame in enumerate(bins):
        fits = frame.select("longest", pl.col("samples").cum_sum() / pl.col("samples").sum())
        fits = fits.drop_nulls().filter(pl.col("longest") > 0)
        axes.plot(*fits.to_numpy().T, color=color(number), marker="o", markersize=3.5)
    axes.axvline(max_seq_len, color=_INK, linestyle="--", linewidth=1)
    axes.text(max_seq_len, 1.06, "max_seq_len", color=_INK, fontsize=9, ha="center")
    axes.set_xscale("log", base=2)
    axes.set(xlabel=f"Window, in {unit}", ylabel="Histories that fit", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(color=_GRID)
    return as_url(axes)


def values_plot(bins: pl.DataFrame) -> str:
    lower, upper, share = bins.select("lower", "upper", "share").to_numpy().T
    axes = new_axes(2.6, 1.25)
    axes.stairs(share / (upper - lower), np.append(lower, upper[-1]), fill=True, color=_COLORS[0])
    axes.spines["left"].set_visible(False)
    axes.set_yticks([])
    axes.locator_params(axis="x", nbins=4)
    return as_url(axes)


def new_axes(width: float, height: float) -> "Axes":
    # Not pyplot, which would choose a backend and keep every figure.
    figure = import_extra("matplotlib.figure", "report").Figure((width, height), layout="tight")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(_INK)
    axes.tick_params(colors=_INK, labelsize=9)
    return axes


def as_url(axes: "Axes") -> str:
    image = io.BytesIO()
    cast("Figure", axes.figure).savefig(
        image, format="svg", transparent=True, metadata={"Date": None}
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
