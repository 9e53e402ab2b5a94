"""A site's codes and units in those of another: reading the table, and applying it to rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.errors import DataError, SettingWarning
from meds_lightning.findings import (
    ALL,
    Finding,
)
from meds_lightning.settings.spelling import folded, misspelled
from meds_lightning.source import cells
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.columns import Columns, require
from meds_lightning.source.files import is_csv, read_table
from meds_lightning.source.rows import factorize, index_in_sorted

VERSION = 1
"""Part of the cache key: raise it when the same table starts to give another result."""

_NEUTRAL = {"factor": 1.0, "offset": 0.0}
_MISNAMED = (*_NEUTRAL, "scale", "multiplier", "slope", "conversion_factor", "shift", "intercept")
_MEANT_FOR = {
    "factor": "factor|scal(e|ing)|mult|slope|conver|coef|ratio$|divi[sd]",
    "offset": "offset|shift|intercept|^add|^plus|subtract",
}
_CONVERTS = (pl.col("factor") != 1) | (pl.col("offset") != 0)


@dataclass(frozen=True, eq=False)
class CodeMap:
    table: pl.DataFrame
    """By sorted `code`: `to`, which is null for a code that is dropped, `factor` and `offset`."""

    @classmethod
    def read(cls, path: Path) -> "CodeMap":
        columns = Columns(path, read_table(path, ["code", "to"], list(_NEUTRAL)))
        names = columns.table.column_names
        require(path, names, "code", "to", *(name for name in _NEUTRAL if name in names))
        _refuse_ignored(columns)
        to = _targets(columns)
        table = pl.DataFrame(
            {
                "code": columns.complete(columns.text("code")),
                "to": to.set(to.str.strip_chars().eq_missing(""), None),
                **{name: _numbers(columns, name) for name in _NEUTRAL},
            }
        )
        faults = {
            "twice. Give each code one row": pl.col("code").is_duplicated(),
            "with a factor or an offset that is not finite. Correct it, or leave it empty": ~(
                pl.col("factor").is_finite() & pl.col("offset").is_finite()
            ),
            "with a factor of 0, which would give all its rows one value. Correct it, and check "
            "for a decimal comma": pl.col("factor") == 0,
            "with a factor or an offset, but its empty 'to' would drop it. To convert a code and "
            "keep its name, repeat that in 'to'": pl.col("to").is_null() & _CONVERTS,
        }
        for fault, where in faults.items():
            found = table.filter(where)
            if len(found):
                raise DataError(f"{path} lists the code {found['code'][0]!r} {fault}.")
        return cls(table.sort("code"))

    def apply(self, rows: CodedRows) -> CodedRows:
        """Each row is mapped once: A to B and B to C make B of A."""
        rules = self._rules(rows.codes)
        value = rows.value
        at = np.flatnonzero(rows.have(rules["converts"]))
        if len(at):
            factor, offset = (rules[name].to_numpy().take(rows.code[at]) for name in _NEUTRAL)
            value = value.copy()
            with np.errstate(over="ignore"):
                value[at] = value[at] * factor + offset
            value[np.isinf(value)] = np.nan
        codes, number = factorize(rules["to"])
        mapped = replace(rows, codes=codes, code=number.take(rows.code), value=value)
        return mapped.filter(~rows.have(rules["to"].is_null()))

    def count_changes(self, rows: CodedRows) -> dict[str, int]:
        """What `apply` does to these rows, as counts for the report."""
        rules = self._rules(rows.codes)
        has_value = ~np.isnan(rows.value)
        is_dropped = rows.have(rules["to"].is_null())
        n_overflowed = (has_value & ~is_dropped).sum() - (~np.isnan(self.apply(rows).value)).sum()
        counts = {
            "rows renamed": rows.have(rules["to"] != rows.codes).sum(),
            "rows removed": is_dropped.sum(),
            "values converted": (rows.have(rules["converts"]) & has_value).sum(),
            "values masked, as they are not finite": n_overflowed,
        }
        return {f"{what} (code_map)": int(n) for what, n in counts.items()}

    def findings(self, codes: pl.Series, is_whole_source: bool = True) -> Iterator[Finding]:
        """Signs that the table misses its codes, given the distinct codes of some rows.

        One table may serve several sites, so a code that the source lacks is no fault in itself.
        """
        twins = self._twins(codes)
        if twins:
            text = (
                f"code_map has {', '.join(twins[:5])}, so those rows stay as they are. Write each "
                "code exactly as the data has it."
            )
            yield Finding("code_map", ALL, None, text, SettingWarning)
        elif is_whole_source and not self.table["code"].is_in(codes.implode()).any():
            text = (
                "No row has any code that code_map lists, so it changes nothing. Its 'code' column "
                "takes this data's codes, and 'to' those of the fit."
            )
            yield Finding("code_map", ALL, None, text, SettingWarning)

    def _twins(self, codes: pl.Series) -> list[str]:
        """Each unused code of the table that differs from one of these by case or spaces alone."""
        listed = self.table["code"]
        unused = {folded(code): code for code in listed.filter(~listed.is_in(codes.implode()))}
        if not unused:
            return []
        named = pl.concat([listed, self.table["to"].drop_nulls()])
        others = codes.filter(~codes.is_in(named.implode())).sort()
        return [
            f"{unused[folded(code)]!r} for {code!r}" for code in others if folded(code) in unused
        ]

    def _rules(self, codes: pl.Series) -> pl.DataFrame:
        """`to`, `factor`, `offset` and whether it `converts`, for each of these codes."""
        at = pl.Series(index_in_sorted(codes, self.table["code"])).replace(-1, None)
        rules = self.table.select(pl.all().gather(at))
        to = pl.when(pl.col("code").is_null()).then(pl.lit(codes)).otherwise("to")
        return rules.with_columns(to=to, converts=_CONVERTS)


def _refuse_ignored(columns: Columns) -> None:
    """Refuse a column that seems meant to convert values."""
    names = columns.table.column_names
    odd = [name for name in names if misspelled(name, _MISNAMED)]
    for meant, pattern in _MEANT_FOR.items():
        if meant not in names:
            odd += [n for n in columns.resembling(pattern) if columns.has_digits(n, r"[-+.]?\d")]
    odd = [name for name in odd if name not in _NEUTRAL]
    if odd:
        raise DataError(
            f"{columns.path} has a column {odd[0]!r}, which would be ignored. Rename it to "
            "'factor' or 'offset', as in value * factor + offset, or remove it."
        )


def _targets(columns: Columns) -> pl.Series:
    """The column `to`. A word for a missing value there would merge codes, or drop them."""
    to = columns.text("to")
    is_doubtful = to.str.contains(cells.MISSING) | to.str.contains(cells.FORMULA_ERROR)
    doubtful = to.filter(is_doubtful & (to != columns.text("code")))
    if is_csv(columns.path) and len(doubtful):
        raise DataError(
            f"{columns.path} has {doubtful[0]!r} in 'to', which may mean that no code was found. "
            "Leave the cell empty to drop the code, or remove the row to keep it. If it is a code, "
            "save the table as parquet."
        )
    return to


def _numbers(columns: Columns, name: str) -> pl.Series:
    if name not in columns.table.column_names:
        return pl.Series(np.full(len(columns.table), _NEUTRAL[name]))
    if is_csv(columns.path) and columns.text(name).eq("#N/A").any():
        raise DataError(
            f"{columns.path} has '#N/A' in {name!r}, as after a look-up that failed. Fill it in, "
            "or leave it empty for no conversion."
        )
    # Pandas writes a missing number as NaN.
    return columns.floats(name, pl.Float64).fill_nan(None).fill_null(_NEUTRAL[name])
