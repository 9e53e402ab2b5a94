"""Columns of a state that are computed from its other columns."""

from abc import abstractmethod
from collections.abc import Collection, Mapping

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.findings import Tally
from meds_lightning.trajectories.features import StateColumns


class Derived(StateColumns):
    """A feature that is computed at each step from others. Subclass it and write `compute`.

    Its values are cached, and computed again when its fields or its code change.
    """

    @abstractmethod
    def compute(self, features: Mapping[str, Array]) -> Array:
        """A value for each step, or NaN where it is unknown.

        `features` has every measured column, and the derived ones that are listed earlier. Each is
        float32 in its source's units, with NaN where it is unknown. The arrays hold the steps of
        many episodes, so each value must follow from its own step alone.
        """

    def check(self, setting: str, features: Mapping[str, StateColumns], step: int) -> None:
        """Refuse, before any data is read, features that it cannot be computed from."""

    def expected_ranges(self) -> dict[str, tuple[float, float]]:
        """For some inputs, where most values other than 0 lie if they are in the right unit."""
        return {}


def derive(feature: Derived, columns: Mapping[str, Array], size: int, tally: Tally) -> Array:
    """The feature at each point, once it is seen to use no other step, and so no later one."""
    setting = tally.setting

    def at(points: Array) -> Array:
        if not len(points):
            return np.zeros(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = np.asarray(feature.compute(_Inputs(setting, columns, points)), np.float64)
        if values.shape != points.shape:
            raise SettingError(
                f"{setting}: {type(feature).__name__}.compute returned the shape {values.shape} "
                f"for {len(points):,} steps. Return one number for each step."
            )
        return values

    values = at(np.arange(size))
    some = np.arange(size)[::-2]
    if not np.allclose(at(some), values[some], atol=1e-6, equal_nan=True):
        raise SettingError(
            f"{setting}: what {type(feature).__name__}.compute gives for a step depends on other "
            "steps, which may be later ones or another subject's. Use elementwise operations, "
            "and no sum, mean, shift or random number."
        )
    for name, (low, high) in feature.expected_ranges().items():
        given = columns[name][np.abs(columns[name]) > 0]
        tally.doubt_if_most(
            (given < low) | (given > high),
            f"state(s) whose {name!r} is outside {low:g} to {high:g}, which is most of them. If it "
            f"is in another unit than {type(feature).__name__} takes, convert it with a code_map",
        )
    tally.doubt(np.isinf(values), "infinite value(s), left out")
    return np.where(np.isinf(values), np.nan, values)


def require_input(setting: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise SettingError(
            f"{setting} needs the feature {name!r}, which is not among {list(known)}. Add it to "
            "features, and if it is derived too, list it first."
        )


class _Inputs(dict[str, Array]):
    """Copies of the columns at some points, which a `compute` may write to without harm."""

    def __init__(self, setting: str, columns: Mapping[str, Array], points: Array) -> None:
        super().__init__({name: values[points] for name, values in columns.items()})
        self._setting = setting

    def __getitem__(self, name: str) -> Array:
        require_input(self._setting, name, self)
        return super().__getitem__(name)
