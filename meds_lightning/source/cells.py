"""Numbers, times and missing values as people write them, rewritten in the one form we parse.

A whole column settles its form. One that can be read in two ways raises `UnclearCellsError`.
"""

import polars as pl

MISSING = r"^(NA|na|\.|(?i:#?n/a|<na>|nan|nat|null|\\N))$"
"""How R, BIDS, Excel, pandas, SAS and databases write a missing value. `Na` is sodium."""
FORMULA_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|#+)$"
ZONE = r"([T ]\d\d|\d:\d\d).*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"

_NUMBER = r"^[-+]?([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?$"
_WITH_POINT, _WITH_COMMA = (_NUMBER.format(groups=g, decimal=d) for g, d in (",.", ".,"))

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = (
    r"^(?<first>\d{4}|\d\d?|[A-Za-z]{3,9})[-/. ]+(?<second>\d\d?|[A-Za-z]{3,9})[-/., ]+"
    r"(?<third>\d{4}|\d\d?)"
    r"(?:[T, ]+(?<hour>\d\d?):(?<minute>\d\d)(?::(?<seconds>\d\d)(?:[.,](?<fraction>\d+))?)?"
    r"\s*(?<half>[AaPp][Mm])?\s*(?:(?<utc>Z|UTC|GMT)|(?<offset>[+-]\d\d(?::?\d\d)?))?)?$"
)
_ISO = "ISO times such as 2024-01-31 08:30"


class UnclearCellsError(ValueError):
    """Its arguments are what the column holds, and how to write it instead."""


def plain_numbers(cells: pl.Series, has_semicolons: bool) -> pl.Series:
    """With a point before the decimals, and no mark between thousands. Other text stays."""
    cells = cells.str.replace("\u2212", "-", literal=True)
    is_spaced = cells.str.contains(r"^[-+]?[1-9]\d{0,2}([\s']\d{3})+([.,]\d*)?$").fill_null(False)
    cells = cells.str.replace_all(r"[\s']", "").zip_with(is_spaced, cells)
    marked = cells.filter(cells.str.contains(r"^[-+]?[\d.,]*[.,][\d.,]*([eE][-+]?\d+)?$"))
    if marked.is_empty():
        return cells
    fits_point = marked.str.contains(_WITH_POINT).all()
    fits_comma = marked.str.contains(_WITH_COMMA).all()
    if fits_point and fits_comma:  # Every mark has three digits after it, as in 1,234.
        usual = "," if has_semicolons else "."
        odd = marked.filter(~marked.str.contains(usual, literal=True))
        if len(odd):
            found = f"{odd[0]!r}, whose mark may stand before decimals or between thousands"
            wanted = f"numbers with {usual!r} before any decimals, and no mark between thousands"
            raise UnclearCellsError(found, wanted)
        fits_point = not has_semicolons
    if fits_point:
        return cells.str.replace_all(",", "", literal=True)
    if fits_comma:
        return cells.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    return cells


def iso_times(cells: pl.Series) -> pl.Series:
    """From dates in any one order, with or without a time of day and a zone."""
    parts = cells.str.extract_groups(_TIME).struct.unnest()
    odd = cells.filter(cells.is_not_null() & parts["first"].is_null())
    if len(odd):
        is_serial = odd.head(1).cast(pl.Float64, strict=False).is_not_null().all()
        cause = "a number, as a spreadsheet keeps a date" if is_serial else "not a date or a time"
        raise UnclearCellsError(f"{odd[0]!r}, which is {cause}", _ISO)
    has_year = (parts["first"].str.contains(r"^\d{4}$")) | (parts["third"].str.len_chars() == 4)
    if not has_year.all():
        found = f"{cells.filter(~has_year)[0]!r}, whose year has no century"
        raise UnclearCellsError(found, _ISO)

    first = pl.col("first")
    second = pl.col("second")
    third = pl.col("third")
    readings = parts.select(
        year_first=_date(first, second, third),
        day_first=_date(third, second, first),
        month_first=_date(third, first, second),
    )
    fitting = [dates for dates in readings if dates.null_count() == cells.null_count()]
    if not fitting:
        best = min(readings, key=lambda dates: dates.null_count())
        odd = cells.filter(cells.is_not_null() & best.is_null())
        found = f"{odd[0]!r}, which is no date in the order of day, month and year that most have"
        raise UnclearCellsError(found, _ISO)
    one, other = fitting[0], fitting[-1]
    differs = one != other
    if differs.any():
        at = differs.arg_true()[0]
        found = (
            f"{cells[at]!r}, which may be {one[at]:%d %B %Y} or {other[at]:%d %B %Y}, as no row "
            "shows whether the day or the month comes first"
        )
        raise UnclearCellsError(found, _ISO)
    return one.cast(pl.String) + parts.select(_time_of_day()).to_series()


def _date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    """Null where these are not a date."""
    numbers = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
    month = month.str.to_lowercase().str.head(3).replace(numbers)
    text = pl.concat_str(year, month.str.zfill(2), day.str.zfill(2), separator="-")
    is_well_formed = text.str.contains(r"^\d{4}-\d\d-\d\d$")
    return pl.when(is_well_formed).then(text).str.to_date("%Y-%m-%d", strict=False)


def _time_of_day() -> pl.Expr:
    """What follows the date in an ISO time."""
    hour = pl.col("hour").cast(pl.Int64).fill_null(0)
    half = pl.col("half").str.to_lowercase()
    is_on_a_dial = half.is_not_null() & (hour <= 12)
    hour = pl.when(is_on_a_dial).then(hour % 12 + 12 * (half == "pm")).otherwise(hour)
    return pl.format(
        "T{}:{}:{}.{}{}",
        hour.cast(pl.String).str.zfill(2),
        pl.col("minute").fill_null("00"),
        pl.col("seconds").fill_null("00"),
        pl.col("fraction").fill_null("0").str.head(6),
        pl.when(pl.col("utc").is_not_null()).then(pl.lit("Z")).otherwise("offset").fill_null(""),
    )
