"""A text file as rows of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from meds_lightning.errors import DataError

_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # Not a spreadsheet's #N/A or #DIV/0!.
# A mark that cannot group thousands. The one in 1,234 or 1.234 can.
_DECIMAL = {
    mark: re.compile(rf"(?<!\d)(0|\d{{4,}}|)[{mark}]\d|[{mark}](\d{{1,2}}|\d{{4,}})(?!\d)|\d[eE]")
    for mark in ",."
}


class DelimitedText:
    """The separator is the one that the last line has: a tab, `;`, `|`, a comma, or else spaces."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = _read_lines(path)
        last = self._lines[-1][1]
        self._separator = separator = next((mark for mark in "\t;|," if mark in last), " ")
        if separator in last.strip(" "):  # In a single column, an empty line is a missing value.
            self._lines = [(n, line) for n, line in self._lines if line.strip(" ")]
        n_lines = len(self._lines)
        while len(self._lines) > 1 and not self._lines[-1][1].strip(f" {separator}"):
            self._lines.pop()
        body = [line for _, line in self._lines[1:] or self._lines]
        self._has_empty_column = all(line.rstrip(" ").endswith(separator) for line in body)
        self._has_decimal_commas = self._find_decimal_mark(body) == ","
        empty = {
            "empty rows at the end": len(self._lines) < n_lines,
            "an empty last column": self._has_empty_column,
        }
        self.left_out = tuple(what for what, found in empty.items() if found)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each line's number and cells."""
        for n, line in self._lines:
            line = line.strip(" ")
            if self._has_empty_column:
                line = line.removesuffix(self._separator)
            if self._has_decimal_commas:
                line = line.replace(",", ".")
            try:
                [cells] = csv.reader([line], delimiter=self._separator, skipinitialspace=True)
            except csv.Error as error:
                raise DataError(f"Line {n} of {self._path} cannot be read ({error}).") from error
            yield n, [cell.strip() for cell in cells] or [""]

    def _find_decimal_mark(self, body: list[str]) -> str:
        marks = [mark for mark in ",." if any(mark in line for line in body)]
        if self._separator in ", " or len(marks) != 1:
            return "."
        [mark] = marks
        # Spreadsheets that write semicolons are those that write a thousand as 1.000.
        in_doubt = mark == "," or self._separator == ";"
        if in_doubt and not any(map(_DECIMAL[mark].search, body)):
            raise DataError(
                f"In {self._path}, {mark!r} may mark decimals or thousands, as in 1{mark}234. Save "
                "it with commas between the cells, points before decimals, and no other marks."
            )
        return mark


def _read_lines(path: Path) -> list[tuple[int, str]]:
    """With their numbers, from the first that is neither empty nor a comment."""
    try:
        lines = enumerate(path.read_text("utf-8-sig").rstrip("\n ").split("\n"), 1)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    found = list(dropwhile(lambda at: not at[1].strip() or _COMMENT.match(at[1]), lines))
    if found:
        return found
    raise DataError(f"{path} holds no values. Write it again, or move it away.")
