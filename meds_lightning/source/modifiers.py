"""The standard's `code_modifier_columns`, whose values are part of what a code means."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError
from meds_lightning.source.columns import Columns
from meds_lightning.source.rows import factorize

SETTING = "code_modifiers"
"""Their name in cache keys and fits, which have it only if there are any."""

FOLDED = "folded_code_modifier_columns"
"""In the `dataset.json` of a pool: the columns that are part of its codes already."""

_DECLARED = "code_modifier_columns"


def declared_modifiers(path: Path | None, key: str = _DECLARED) -> tuple[str, ...]:
    """The columns that a `dataset.json` names under this key. Nothing else in it is looked at."""
    if path is None:
        return ()
    try:
        content = path.read_bytes()
        names = json.loads(content).get(key) or [] if key.encode() in content else []
    except (OSError, ValueError, AttributeError) as error:
        raise DataError(f"{path} cannot be read ({error}). Correct it, or remove it.") from error
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DataError(f"{key} in {path} is {names!r}. Write a list of columns' names.")
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Modifiers:
    """The columns that are part of one dataset's codes, as it is read."""

    to_fold: tuple[str, ...] = ()
    folded: tuple[str, ...] = ()
    """Those that the files' codes have already. A `code_map` may have changed them since."""

    @classmethod
    def of(cls, about_file: Path | None, has_column: Callable[[str], bool]) -> "Modifiers":
        folded = declared_modifiers(about_file, FOLDED)
        if folded:
            return cls(folded=folded)
        return cls(tuple(filter(has_column, declared_modifiers(about_file))))

    @property
    def names(self) -> tuple[str, ...]:
        return self.to_fold or self.folded

    def following(self, theirs: Sequence[str], has_column: Callable[[str], bool]) -> "Modifiers":
        """To go with codes that have `theirs`: none if those are none, or else ours come first."""
        if self.folded or (theirs and self.to_fold):
            return self
        return Modifiers(tuple(theirs) if any(map(has_column, theirs)) else ())


def modified_codes(columns: Columns, modifiers: Sequence[str]) -> tuple[pl.Series, Array]:
    """As `Columns.dictionary` of the codes, with each modifier appended after `//`.

    A missing one is left off at the end, and is `UNK` before another. A code that ends in its
    modifiers already stays as it is.
    """
    codes, code = columns.dictionary("code")
    if not modifiers:
        return codes, code
    values = {str(n): _as_text(columns, name) for n, name in enumerate(modifiers)}
    rows = pl.DataFrame({"code": code, **values})
    distinct = rows.unique(maintain_order=True)

    suffix = pl.lit(None, pl.String)
    for name in reversed(values):
        last = "//" + pl.col(name)
        suffix = pl.coalesce("//" + pl.col(name).fill_null("UNK") + suffix, last)
    text = pl.lit(codes.gather(distinct["code"]))
    suffix = suffix.fill_null("")
    folded = pl.when(text.str.ends_with(suffix)).then(text).otherwise(text + suffix)
    words, number = factorize(distinct.select(folded).to_series())
    numbered = distinct.with_columns(number=number)
    found = rows.join(numbered, rows.columns, "left", nulls_equal=True, maintain_order="left")
    return words, found["number"].to_numpy()


def _as_text(columns: Columns, name: str) -> pl.Series:
    if name not in columns.table.column_names:
        return pl.Series(dtype=pl.String).extend_constant(None, len(columns.table))
    return columns.text(name).replace("", None)
