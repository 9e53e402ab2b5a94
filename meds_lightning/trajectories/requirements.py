"""What a setting must find in at least one shard, and its refusal if none has it."""

import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from functools import cache
from heapq import nlargest

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.findings import Tally

_REQUIREMENT, _PATTERN = "requirement", "pattern"


def require(tally: Tally, n: Array | int, complaint: str) -> None:
    """`check_requirements` raises the complaint if no shard counts any."""
    tally.add(_REQUIREMENT, complaint, n)


def require_match(tally: Tally, n: Array | int, pattern: str) -> None:
    tally.add(_PATTERN, pattern, n)


def check_requirements(
    tally: Tally, all_codes: Callable[[], Iterable[str]], spares_columns: bool
) -> list[str]:
    """Refuse the first requirement that no shard met.

    With `spares_columns`, those of features and actions are returned instead, one for each.
    """
    all_codes = cache(all_codes)
    spared = dict[str, str]()
    for (kind, setting, text), n in tally.counts.items():
        is_unmet = kind in (_PATTERN, _REQUIREMENT) and n == 0
        if not is_unmet or setting in spared:
            continue
        if kind == _PATTERN:
            near = ", ".join(map(repr, _nearest(text, all_codes())))
            remedy = "" if spares_columns else " Correct it, or leave it out."
            text = (
                f"the regular expression {text!r} matches no code.{remedy} The nearest codes "
                f"are {near}."
            )
        is_column = setting.startswith(("features[", "actions["))
        if not (spares_columns and is_column):
            raise SettingError(f"{setting}: {text}")
        spared[setting] = f"{setting}: {text}"
    return list(spared.values())


def _nearest(pattern: str, codes: Iterable[str]) -> list[str]:
    """The codes that hold most of the pattern's text, and of those the ones with least besides."""
    text = re.sub(r"[\^$\\*+?]", "", pattern).lower()
    matcher = SequenceMatcher(b=text, autojunk=False)

    def likeness(code: str) -> tuple[int, int]:
        matcher.set_seq1(code.lower())
        runs = (block.size for block in matcher.get_matching_blocks())
        return sum(size for size in runs if size > 1), -len(code)

    return nlargest(3, sorted(codes), key=likeness)
