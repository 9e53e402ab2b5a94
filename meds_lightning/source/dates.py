"""Data that has dates and no times of day. A row at midnight then stands for its whole day."""

import numpy as np

from meds_lightning.arrays import Ints
from meds_lightning.errors import DataError
from meds_lightning.settings.arguments import DAY, SECOND

MIN_DATED_EVENTS = 100
"""So many timestamps are not all at midnight by chance."""

_LAST_MINUTE = DAY - 60 * SECOND


def check_by_days(times: Ints, what: str, remedy: str = "") -> None:
    """Refuse times within a day, at which one would see the dated rows of the rest of that day."""
    time_of_day = times % DAY
    if np.all(time_of_day == 0) or np.all(time_of_day >= _LAST_MINUTE):
        return
    remedy = remedy or (
        "Move each to 23:59:59 of the day before, or put the rows at the end of their day, in the "
        "source or with a transform."
    )
    raise DataError(
        f"The data has dates and no times of day, and {what} lie within a day, so they would see "
        f"all that happens later that day. They must all be at midnight, or all from 23:59. "
        f"{remedy}"
    )
