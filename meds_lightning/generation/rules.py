"""The settings that say how futures are drawn, and the reasons for which one ends."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, Self, get_args

from meds_lightning.errors import SettingError
from meds_lightning.settings import arguments
from meds_lightning.settings.arguments import number

Estimator = Literal["count", "reach"]


class Reason(IntEnum):
    """Unfinished jobs store the numbers, and trajectories the names."""

    outcome = 0
    stop_code = 1
    horizon = 2
    end = 3
    budget = 4


RUNNING = -1
"""In place of a reason."""


@dataclass(frozen=True)
class Rules:
    max_new_tokens: int
    n_futures: int
    horizon: int | None
    """In microseconds."""
    stop_codes: str | None
    outcome: str | None
    estimator: Estimator
    temperature: float
    seed: int

    @classmethod
    def checked(
        cls,
        max_new_tokens: object,
        n_futures: object,
        horizon: object,
        stop_codes: object,
        outcome: object,
        estimator: Estimator,
        temperature: object,
        seed: object,
    ) -> Self:
        temperature = number("temperature", temperature, above_zero=True)
        if estimator == "reach" and outcome is None:
            raise SettingError(
                "estimator='reach' writes only the probability of an outcome, and there is none. "
                "Give an outcome, or use 'count' for trajectories."
            )
        return cls(
            arguments.whole("max_new_tokens", max_new_tokens, 1),
            arguments.whole("n_futures", n_futures, 1),
            arguments.optional(arguments.duration, "horizon", horizon),
            arguments.optional(arguments.pattern, "stop_codes", stop_codes),
            arguments.optional(arguments.pattern, "outcome", outcome),
            arguments.one_of("estimator", estimator, get_args(Estimator)),
            float(temperature),
            arguments.whole("seed", seed),
        )

    @property
    def has_trajectories(self) -> bool:
        """Futures in which the outcome was never drawn are no sample of what may happen."""
        return self.estimator == "count"
