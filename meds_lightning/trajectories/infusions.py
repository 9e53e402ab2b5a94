"""Actions that run for a while, recorded as a start row and an end row."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, ranges
from meds_lightning.errors import SettingError
from meds_lightning.features.moments import NEVER, Measurements, Times
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.arguments import one_of, pattern
from meds_lightning.settings.recipes import stored_as
from meds_lightning.trajectories.actions import ActionColumn, sum_at, total
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.requirements import require

START_CODES, END_CODES = "^INFUSION_START//", "^INFUSION_END//"


@dataclass(frozen=True)
class Courses(Times):
    """Infusions, by subject and by the time of their start. Rates and amounts have their factor."""

    end: Ints
    """`NEVER` if the end row is missing."""
    rate: Array
    amount: Array

    @property
    def is_bolus(self) -> Array:
        return np.isnan(self.rate) | (self.end == self.time)


@stored_as("meds_lightning.trajectories.Infusion", "codes bins measure start end link")
@dataclass(frozen=True)
class Infusion(ActionColumn):
    """Drugs or fluids whose start row holds the rate, and whose end row holds the amount.

    The two rows have the same `link`, and the same code apart from what `start` and `end` match.

    Args:
        codes: A regular expression that matches both rows, such as "//221906$", or a dict from
            several to the factors that their values are multiplied by.
        bins: None keeps the dose. Edges such as [0, 100] give three bins: up to and including 0,
            up to and including 100, and above. A number such as 5 gives one bin for no dose, and
            four by the quantiles of the positive training doses.
        measure: "amount" shares each amount between the steps that it overlaps. A bolus, which has
            no rate or no duration, counts whole where it starts. "peak_rate" is the highest rate in
            the step, after drugs that run together are added up.
        start: A regular expression that matches the codes of start rows.
        end: A regular expression that matches the codes of end rows.
        link: The column with the id of an infusion's order, or None to pair rows by time alone.
    """

    codes: str | dict[str, float]
    bins: int | list[float] | None = None
    measure: Literal["amount", "peak_rate"] = "amount"
    start: str = START_CODES
    end: str = END_CODES
    link: str | None = "order_id"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("measure", self.measure, ("amount", "peak_rate"))
        pattern("start", self.start)
        pattern("end", self.end)
        if not isinstance(self.link, str | None):
            raise SettingError(f"link={self.link!r} is not valid: use a column's name, or None.")

    @property
    def extra_columns(self) -> list[str]:
        return [self.link] if self.link else []

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> Array:
        courses = self.courses(record, tally)
        return (_amounts if self.measure == "amount" else _peak_rates)(courses, grid, tally)

    def courses(self, record: Record, tally: Tally, for_states: bool = False) -> Courses:
        """Each start row with its end.

        With `for_states`, no row changes which infusions were running before its time.
        """
        rows, factor = self._find(record, tally)
        starts = record.matches(self.start)[rows.number]
        ends = record.matches(self.end)[rows.number]
        for codes in self._factors:
            own = record.matches(codes)[rows.number]
            for kind, found in (("start", starts), ("end", ends)):
                require(
                    tally,
                    own & found,
                    f"no code matches both {codes!r} and {kind}={getattr(self, kind)!r}. The codes "
                    "must match an infusion's start row and its end row, as '//221906$' does.",
                )
        tally.note(starts == ends, "row(s) that are neither a start nor an end, left out")
        order, is_repeat = self._orders(record, rows)
        tally.doubt(is_repeat & (starts != ends), "row(s) that repeat another, counted once")
        kept = (starts != ends) & ~is_repeat
        rows, is_start, order = rows[kept], starts[kept], order[kept]

        partner = _pair(order, rows.time, is_start, has_value=~np.isnan(rows.value))
        has_end = is_start & (partner >= 0)
        tally.doubt(np.sum(~is_start) - np.sum(has_end), "end row(s) with no start, left out")
        tally.doubt(
            _encloses(order, rows.time, partner),
            "infusion(s) paired by a guess, as another runs within them with no id to tell by",
        )
        is_negative = rows.value < 0  # It would cancel a real dose.
        tally.doubt(is_negative & ~is_start, "negative amount(s), left out")
        tally.doubt(is_negative & is_start, "negative rate(s), taken as 0")
        value = np.where(is_negative, 0, rows.value) * factor[kept]
        end = np.where(has_end, rows.time[partner], NEVER)
        amount = np.where(has_end, value[partner], np.nan)
        if for_states:
            is_drip = is_start & ~np.isnan(value)
            known_end = _without_hindsight(order, rows.time, is_start, is_drip, partner, end)
            tally.doubt(
                is_drip & (known_end == rows.time) & (end > rows.time),
                "infusion(s) taken to last no time, as they start beside an end row with no start",
            )
            end = known_end
        return Courses(rows.subject, rows.time, end, value, amount)[is_start]

    def _orders(self, record: Record, rows: Measurements) -> tuple[Ints, Array]:
        """A number that rows share if they may be a pair, and which rows are copies of another."""
        frame = record.frame(rows).select(
            "subject_id",
            "time",
            "code",
            "numeric_value",
            item=pl.col("code").str.replace(self.start, "").str.replace(self.end, ""),
            link=record.column(self.link, rows) if self.link else pl.lit(None, pl.Int64),
        )
        order = frame.with_row_index().select(
            pl.col("index").min().over("subject_id", "item", "link")
        )
        # Without an id, two equal rows may well be two bags.
        is_repeat = ~pl.struct(pl.all()).is_first_distinct() & pl.col("link").is_not_null()
        repeats = frame.select(is_repeat).to_series().to_numpy()
        return order.to_series().to_numpy().astype(np.int64), repeats


def _pair(order: Ints, time: Ints, is_start: Array, has_value: Array) -> Ints:
    """For each start row, the index of its end row. Otherwise -1.

    Rows nest as brackets do, so a missing row costs one infusion and shifts no later pair. At one
    time a bolus starts, then ends come, then drips start, as at a change of rate. What is left may
    be a drip that took no time.
    """
    partner = np.full(len(order), -1)
    left = np.ones(len(order), bool)
    for turn in (np.where(is_start, 2 * has_value, 1), ~is_start):
        row = np.lexsort((turn, time, order))
        row = row[left[row]]
        depth = np.cumsum(np.where(is_start[row], 1, -1)) + ~is_start[row]
        by_depth = np.lexsort((depth, order[row]))
        row, depth = row[by_depth], depth[by_depth]
        opening, closing = row[:-1], row[1:]
        alike = (order[opening] == order[closing]) & (depth[:-1] == depth[1:])
        paired = alike & is_start[opening] & ~is_start[closing]
        partner[opening[paired]] = closing[paired]
        left[opening[paired]] = left[closing[paired]] = False
    return partner


def _without_hindsight(
    order: Ints, time: Ints, is_start: Array, is_drip: Array, partner: Ints, end: Ints
) -> Ints:
    """Each start row's `end`, as a state may know it.

    A drip may start at the time of an end row that closes nothing earlier. It then took no time,
    or else an earlier start row is missing. `_pair` lets later rows decide which, and a state must
    not. So here each such end row stops one drip at once, whatever follows.
    """
    took_no_time = is_drip & (end == time)
    is_spare = took_no_time | (~is_start & ~np.isin(np.arange(len(time)), partner))
    rows = pl.DataFrame({"order": order, "time": time, "drip": is_drip, "spare": is_spare})
    is_among_first = (pl.col("drip").cum_sum() <= pl.col("spare").sum()).over("order", "time")
    stops = is_drip & rows.select(is_among_first).to_series().to_numpy()
    return np.select([stops, took_no_time], [time, NEVER], end)


def _encloses(order: Ints, time: Ints, partner: Ints) -> Array:
    """For each pair, whether the next of its order starts before it ends."""
    row = np.flatnonzero(partner >= 0)
    row = row[np.lexsort((time[partner[row]], time[row], order[row]))]
    return (order[row[1:]] == order[row[:-1]]) & (time[row[1:]] < time[partner[row[:-1]]])


def _amounts(courses: Courses, grid: StepGrid, tally: Tally) -> Array:
    has_end = courses.end != NEVER
    known = ~np.isnan(courses.amount)
    require(tally, known, "no start row pairs with an end row that has an amount. Check `link`.")
    tally.doubt(~has_end, "start row(s) with no end, left out")
    tally.doubt(has_end & ~known, "infusion(s) with no amount, left out")
    boluses = courses[known & courses.is_bolus]
    drips = courses[known & ~courses.is_bolus]
    # One that takes any time flows after its start, as a drip does.
    given = Times(boluses.subject, boluses.time + (boluses.end > boluses.time))
    in_order = np.lexsort((given.time, given.subject))
    at_once = total(grid, given[in_order], boluses.amount[in_order], tally)

    span, point, low, high = grid.overlaps(drips.subject, drips.time, drips.end)
    length = drips.end - drips.time
    tally.note(
        sum_at(span, high - low, len(drips)) < length,
        "infusion(s) that run partly or wholly outside every episode",
    )
    return at_once + sum_at(point, drips.amount[span] * ((high - low) / length[span]), len(grid))


def _peak_rates(courses: Courses, grid: StepGrid, tally: Tally) -> Array:
    open_from = Times(grid.subject, grid.start)[grid.is_open].first_time(courses.subject)
    has_end = courses.end != NEVER
    has_rate = ~courses.is_bolus
    runs_on = ~has_end & (courses.time >= open_from)
    require(tally, has_rate, "no start row has a rate. Use measure='amount'.")
    tally.doubt(~has_rate, "bolus(es), left out as they have no rate")
    tally.doubt(has_rate & ~has_end & ~runs_on, "start row(s) with no end, left out")
    tally.doubt(has_rate & runs_on, "infusion(s) taken to be running when their record ends")
    drips = courses[has_rate & (has_end | runs_on)]
    span, point, low, high = grid.overlaps(drips.subject, drips.time, drips.end)
    tally.note(np.bincount(span, minlength=len(drips)) == 0, "infusion(s) outside every episode")

    # The total can only rise where a piece begins. It is summed afresh at each such moment, since a
    # running total would leave rounding errors where the rate must be exactly zero.
    moments = Times(point, low)[np.lexsort((low, point))]
    first = moments.after(point, low - 1)
    n_moments = moments.after(point, high - 1) - first
    rates = sum_at(ranges(first, n_moments), np.repeat(drips.rate[span], n_moments), len(moments))
    peaks = np.zeros(len(grid))
    np.maximum.at(peaks, moments.subject, rates)
    return peaks
