"""A column of labels, from one file or several, as the kind of task that its type stands for."""

from collections.abc import Callable, Sequence

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.labels.kinds import MEDS_COLUMNS, Kind
from meds_lightning.source.columns import Columns
from meds_lightning.source.files import is_csv

_WHOLE, _PADDED = r"^[-+]?\d+$", r"^0\d"
_LIKE_A_NUMBER = r"^[-+\u2212(]?[$€£]?\s?[.,]?\d[\d.,'\s\uff0e]*([eE][-+]?\d+)?\s?[%$€£)]?$"
_LIKE_A_LIST = r"^(\[.*\]|\{.*\})$"


def column_of(file: Columns, name: str) -> Columns:
    """One column alone, under the name that was asked for, and null wherever it has no value."""
    spelled = file.find(name)
    values = file.present(spelled)
    if values.dtype == pl.String:  # Stata and SAS have no other missing text.
        values = values.set(values.str.strip_chars().eq_missing(""), None)
    elif values.dtype.is_float():
        values = values.fill_nan(None)
    else:
        return file.alone(name, file.table[spelled])
    return file.alone(name, values.to_arrow(compat_level=pl.CompatLevel.oldest()))


def read_values(files: Sequence[Columns], name: str | None) -> list[pl.Series]:
    """Each file's labels, all of one kind. Without a name, they are in a MEDS column of values."""
    if name is None:
        name = _meds_column(files)
    own = [column_of(file, name) for file in files]
    filled = [file for file in own if _has_values(file, name)]
    if not filled:
        raise DataError(
            f"Column {name!r} of {files[0].path} holds no value at all. Name the column that has "
            "the labels."
        )
    by_name = [kind for kind, column in MEDS_COLUMNS.items() if column == name]
    kind = max(by_name or _kinds_in(filled, name), key=list(_READERS).index)
    return [_READERS[kind](file, name) for file in own]


def _meds_column(files: Sequence[Columns]) -> str:
    """The one MEDS column that has values."""
    filled = {name: file.path for file in files for name in filled_meds_columns(file)}
    if len(filled) == 1:
        return next(iter(filled))
    if filled:
        found = " and ".join(f"{path} has {name}" for name, path in filled.items())
        raise DataError(f"{found}. A task has one kind of label: name it in Labels(path, column).")
    raise DataError(
        f"{files[0].path} has no values in {', '.join(MEDS_COLUMNS.values())}. It has "
        f"{files[0].table.column_names}. Name the labels' column in Labels(path, column) or, for "
        "prediction times alone, pass the file as task_labels_dir."
    )


def filled_meds_columns(file: Columns) -> list[str]:
    """The MEDS columns in which a file has any value. MEDS 0.3.3 writes all four, and fills one."""
    present = [name for name in MEDS_COLUMNS.values() if name in file.table.column_names]
    return [name for name in present if _has_values(column_of(file, name), name)]


def _has_values(file: Columns, name: str) -> bool:
    return file.table[name].null_count < len(file.table)


def _kinds_in(files: Sequence[Columns], name: str) -> list[Kind]:
    kinds = [_kind_of_type(file, name) for file in files if not is_csv(file.path)]
    texts = [file for file in files if is_csv(file.path)]
    return [*kinds, _kind_of_text(texts, name)] if texts else kinds


def _kind_of_type(file: Columns, name: str) -> Kind:
    values = file.anything(name)
    if values.dtype in (pl.List, pl.Array):
        return "multilabel"
    if values.dtype.is_numeric():
        return "integer" if values.dtype.is_integer() else "float"
    if values.dtype not in (pl.Boolean, pl.String):
        raise DataError(
            f"Column {name!r} of {file.path} holds values of type {values.dtype}. Write labels as "
            "booleans, numbers, text or lists of text. For the time of an event, use Survival."
        )
    return "boolean" if values.dtype == pl.Boolean else "categorical"


def _kind_of_text(files: Sequence[Columns], name: str) -> Kind:
    """CSV has no types, so the cells must agree on one, however they are shared among files."""
    cells = pl.concat([file.anything(name).drop_nulls() for file in files])
    is_truth = cells.str.to_lowercase().is_in(["true", "false"])
    if is_truth.all():
        return "boolean"
    if cells.str.contains(_LIKE_A_LIST).all():
        raise DataError(
            f"Column {name!r} of {files[0].path} holds lists as text. Save the table as parquet, "
            "with real lists."
        )
    is_like_a_number = cells.str.contains(_LIKE_A_NUMBER)
    plain = cells
    has_marks = (is_like_a_number & ~cells.str.contains(_WHOLE)).any()  # Classes seldom have any.
    seem_numbers = 2 * is_like_a_number.sum() + has_marks > len(cells)
    if seem_numbers:
        plain = pl.concat([file.number_text(name).drop_nulls() for file in files])
    is_number = plain.cast(pl.Float64, strict=False).is_not_null() & ~cells.str.contains(_PADDED)
    if is_number.all():
        are_whole = plain.str.replace(r"\.0+$", "").str.contains(_WHOLE).all()
        return "integer" if are_whole and plain.str.contains(_WHOLE).any() else "float"
    for usual, seem_so, fits in (
        ("numbers", seem_numbers, is_number),
        ("true and false", 2 * is_truth.sum() > len(cells), is_truth),
    ):
        if seem_so or (is_truth | is_number).all():
            odd = cells.filter(~fits)[0]
            path = next(file.path for file in files if (file.anything(name) == odd).any())
            raise DataError(
                f"Column {name!r} of {path} seems to hold {usual}, but it has {odd!r}. Leave a "
                "missing label empty, and write plain numbers, with no % or unit. If the labels "
                "are classes, call the column categorical_value, or save it as parquet."
            )
    return "categorical"


def _truths(file: Columns, name: str) -> pl.Series:
    truths = file.booleans(name)
    if file.table[name].null_count == 0:
        return truths
    return truths.set(file.anything(name).is_null(), None)


def _floats(file: Columns, name: str) -> pl.Series:
    values = file.floats(name)
    if values.is_infinite().any():
        raise DataError(
            f"Column {name!r} of {file.path} holds a number that is infinite, or too large for "
            "float32. Leave such a label empty, or rescale it."
        )
    return values.fill_nan(None)


def _sets(file: Columns, name: str) -> pl.Series:
    """Each list sorted and without repeats, so that equal sets are equal."""
    values = file.anything(name) if _has_values(file, name) else None
    if values is None:
        return pl.Series(name, dtype=pl.List(pl.String)).extend_constant(None, len(file.table))
    if getattr(values.dtype, "inner", None) not in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        raise DataError(
            f"Column {name!r} of {file.path} holds values of type {values.dtype}. Write each label "
            "as a list of strings: the names of the classes that apply."
        )
    return values.cast(pl.List(pl.String)).list.drop_nulls().list.unique().list.sort()


_READERS: dict[Kind, Callable[[Columns, str], pl.Series]] = {
    "boolean": _truths,
    "integer": Columns.integers,
    "float": _floats,
    "categorical": Columns.text,
    "multilabel": _sets,
}
"""Where files differ, the later kind reads them all, or refuses the one that it cannot read."""
