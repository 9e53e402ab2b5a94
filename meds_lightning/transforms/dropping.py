"""Removing codes that a model must not see."""

from dataclasses import dataclass
from typing import Any

from meds_lightning.settings.arguments import pattern
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import CodedRows
from meds_lightning.transforms.base import Traits
from meds_lightning.transforms.coded import MatchingTransform


@stored_as("meds_lightning.DropCodes", "codes")
@dataclass(frozen=True)
class DropCodes(MatchingTransform):
    """Removes the rows whose code matches, as when `inspect` has found a leak.

    Put it first. It is refused where an earlier transform leaves a trace of the rows, such as a
    token for their gap.

    Args:
        codes: A regular expression, such as "^DISCHARGE//". It may match anywhere in a code.
    """

    pipeline_traits = Traits(is_coded=True, selects_by_pattern=True, drops_rows=True)

    codes: str

    def __post_init__(self) -> None:
        pattern("codes", self.codes)

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        return rows.filter(~rows.have(rows.codes.str.contains(self.codes)))
