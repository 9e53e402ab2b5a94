"""Telling whether two runs, or two ranks, have the same data and settings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from meds_lightning.errors import MismatchError


class Signature(NamedTuple):
    """Identifies a fit without holding anything of a patient.

    Resharding a source changes fitted numbers by rounding, so they cannot be hashed. They are
    projected onto one number instead, which is compared with a tolerance.
    """

    digest: str
    projection: float = 0.0

    def matches(self, other: "Signature") -> bool:
        close = math.isclose(self.projection, other.projection, rel_tol=0, abs_tol=1e-7)
        return self.digest == other.digest and close

    def __str__(self) -> str:
        return f"{self.digest}/{self.projection:.7f}"


def differences(first: Mapping[str, Any], second: Mapping[str, Any], here: str, there: str) -> str:
    """A line for each name whose values differ, showing both."""
    return "\n".join(
        f"  {name}: {first.get(name)!r} {here}, {second.get(name)!r} {there}"
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    )


def check_fit(saved: Signature, current: Signature, remedy: str) -> None:
    if not saved.matches(current):
        raise MismatchError(
            "The checkpoint was made with another fit of the preprocessing, so the model would "
            f"misread its input (fit: {saved} in the checkpoint, {current} now). {remedy}"
        )


def check_run(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    # Only what the checkpoint names is compared, so that a later release may name more.
    named = {name: current.get(name) for name in saved}
    found = differences(saved, named, "in the checkpoint", "now")
    if found:
        raise MismatchError(
            f"Training cannot resume exactly:\n{found}\n"
            "Restore the checkpoint's values (the global batch is batch_size times the number of "
            "ranks), or load only the weights, with load_from_checkpoint, and start a new run."
        )
