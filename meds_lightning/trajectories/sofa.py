"""The Sequential Organ Failure Assessment (SOFA) score.

The score is that of Vincent et al., Intensive Care Medicine 22:707 (1996). The thresholds are
taken from its reprint as Table 1 of Singer et al., JAMA 315:801 (2016). That table leaves three
values in no class. Here bilirubin of 12 and creatinine of 5 score 4, and dopamine of 5 scores 2.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import chain

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import DAY, duration, is_list
from meds_lightning.settings.recipes import stored_as
from meds_lightning.trajectories.derived import Derived, require_input
from meds_lightning.trajectories.features import Feature, StateColumns, Total

_USUAL = {
    "pao2": (25, 800),  # Not kPa.
    "platelets": (1, 2_000),  # Not cells.
    "bilirubin": (0, 60),  # Not micromoles, though only their high values show that.
    "creatinine": (0, 25),
    "dopamine": (0, 50),  # Not mcg/min.
    "epinephrine": (0, 2),
    "norepinephrine": (0, 2),
}


@stored_as(
    "meds_lightning.trajectories.Sofa",
    "pao2 fio2 respiratory_support platelets bilirubin mean_arterial_pressure dopamine dobutamine "
    "epinephrine norepinephrine gcs creatinine urine",
)
@dataclass(frozen=True, kw_only=True)
class Sofa(Derived):
    """The sum of six organs' scores, from 0 to 24. Each argument is the name of another feature.

    An input that is left out, or unknown at a step, counts as normal: it adds no points.

    Args:
        pao2: The arterial oxygen pressure, in mmHg.
        fio2: The inspired oxygen, as a fraction or, above 1, a percentage.
        respiratory_support: Above 0 during ventilation. Without it, respiration scores at most 2.
        platelets: In thousands per microlitre.
        bilirubin: In mg/dL.
        mean_arterial_pressure: In mmHg.
        dopamine: The current rate in mcg/kg/min, as an InfusionRate gives it.
        dobutamine: The current rate. Any rate above 0 counts.
        epinephrine: The current rate in mcg/kg/min.
        norepinephrine: The current rate in mcg/kg/min.
        gcs: The Glasgow Coma Scale, or a list of its three parts.
        creatinine: In mg/dL.
        urine: In mL over the last 24 hours, as a Total gives it.
    """

    pao2: str | None = None
    fio2: str | None = None
    respiratory_support: str | None = None
    platelets: str | None = None
    bilirubin: str | None = None
    mean_arterial_pressure: str | None = None
    dopamine: str | None = None
    dobutamine: str | None = None
    epinephrine: str | None = None
    norepinephrine: str | None = None
    gcs: str | list[str] | None = None
    creatinine: str | None = None
    urine: str | None = None

    def __post_init__(self) -> None:
        if is_list(self.gcs) and len(self.gcs) == 3 and all(isinstance(n, str) for n in self.gcs):
            object.__setattr__(self, "gcs", list(self.gcs))
        elif not isinstance(self.gcs, str | None):
            raise SettingError(
                f"gcs={self.gcs!r} is not valid: use the name of a feature, or those of three."
            )
        for argument, names in self._inputs.items():
            if not all(isinstance(name, str) for name in names):
                raise SettingError(
                    f"{argument}={names[0]!r} is not valid: use the name of another feature."
                )
        if not self._inputs:
            raise SettingError("Sofa has no inputs. Name some, as in Sofa(platelets='platelets').")
        if (self.pao2 is None) != (self.fio2 is None):
            raise SettingError("Sofa scores the ratio of pao2 to fio2. Name both, or neither.")

    def check(self, setting: str, features: Mapping[str, StateColumns], step: int) -> None:
        columns = [column for name, each in features.items() for column in each.column_names(name)]
        for name in chain.from_iterable(self._inputs.values()):
            require_input(setting, name, columns)
        match features.get(self.urine or ""):
            case Feature(aggregate="sum"):
                is_daily = step == DAY
            case Total(window=window):
                is_daily = duration("window", window) == DAY
            case _:
                return
        if not is_daily:
            raise SettingError(
                f"{setting} scores the urine of 24 hours, and {self.urine!r} sums another span. "
                "Make that feature a Total with window='24h'."
            )

    def expected_ranges(self) -> dict[str, tuple[float, float]]:
        inputs = self._inputs.items()
        return {names[0]: _USUAL[argument] for argument, names in inputs if argument in _USUAL}

    def compute(self, features: Mapping[str, Array]) -> Array:
        given: dict[str, Array] = {
            argument: np.array([features[name] for name in names], np.float32).sum(axis=0)
            for argument, names in self._inputs.items()
        }
        unknown = np.full_like(next(iter(given.values())), np.nan)
        values = dict.fromkeys((field.name for field in fields(Sofa)), unknown) | given
        return np.sum(list(_organs(values).values()), axis=0)

    @property
    def _inputs(self) -> dict[str, list[str]]:
        """The features that each given argument names."""
        given = {field.name: getattr(self, field.name) for field in fields(Sofa)}
        return {
            argument: value if argument == "gcs" and isinstance(value, list) else [value]
            for argument, value in given.items()
            if value is not None
        }


def _organs(x: Mapping[str, Array]) -> dict[str, Array]:
    """Values stay in float32, so that a rate of 0.1 is not above the threshold 0.1."""
    fraction = np.where(x["fio2"] > 1, x["fio2"] / 100, x["fio2"])
    ratio = np.round(x["pao2"] / fraction, 2)  # Or 120 / 0.4 might be below 300.
    supported = x["respiratory_support"] > 0
    strongest = np.fmax(x["epinephrine"], x["norepinephrine"])
    return {
        "respiration": _points(
            ratio < 400, ratio < 300, (ratio < 200) & supported, (ratio < 100) & supported
        ),
        "coagulation": _points(*(x["platelets"] < limit for limit in (150, 100, 50, 20))),
        "liver": _points(*(x["bilirubin"] >= limit for limit in (1.2, 2, 6, 12))),
        "cardiovascular": _points(
            x["mean_arterial_pressure"] < 70,
            (x["dopamine"] > 0) | (x["dobutamine"] > 0),
            (x["dopamine"] > 5) | (strongest > 0),
            (x["dopamine"] > 15) | (strongest > 0.1),
        ),
        "nervous system": _points(*(x["gcs"] < limit for limit in (15, 13, 10, 6))),
        "renal": _points(
            x["creatinine"] >= 1.2,
            x["creatinine"] >= 2,
            (x["creatinine"] >= 3.5) | (x["urine"] < 500),
            (x["creatinine"] >= 5) | (x["urine"] < 200),
        ),
    }


def _points(*criteria: Array) -> Array:
    """The number of the last criterion that holds, counting from 1, or else 0."""
    return np.max([points * holds for points, holds in enumerate(criteria, 1)], axis=0)
