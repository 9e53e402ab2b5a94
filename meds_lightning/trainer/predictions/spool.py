"""One rank's outputs, kept on disk until the ranks merge them."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from meds_lightning.arrays import Array, Ints, offsets, ranges
from meds_lightning.errors import SettingError

_DEFAULT_COLUMN = "prediction"


class _SpooledColumn:
    """Rows of one type and one number of axes, but of any shape, end to end in a file."""

    def __init__(self, file: IO[bytes], kind: tuple[str, int]) -> None:
        self.file, self.kind = file, kind
        self._shapes: list[Ints] = []

    def append(self, block: Array) -> None:
        self.file.write(block.tobytes())
        self._shapes.append(np.tile(np.array(block.shape[1:], np.int64), (len(block), 1)))

    def take(self, rows: Ints) -> pa.Array:
        """These rows, with a level of lists for each axis. Nothing can be appended afterwards."""
        values, shapes, bounds = self._contents
        array = pa.array(values[ranges(bounds[rows], bounds[rows + 1] - bounds[rows])])
        shapes = shapes[rows]
        for axis in reversed(range(shapes.shape[1])):
            sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            array = pa.LargeListArray.from_arrays(offsets(sizes), array)
        return array

    @cached_property
    def _contents(self) -> tuple[Array, Ints, Ints]:
        self.file.flush()
        dtype = self.kind[0]
        shapes = np.concatenate(self._shapes)
        values = np.memmap(self.file, dtype, "r") if self.file.tell() else np.empty(0, dtype)
        return values, shapes, offsets(shapes.prod(axis=1))


class Spool:
    """Its files have no names, so none is left behind, however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._columns: dict[str, _SpooledColumn] = {}
        self._samples: list[Ints] = []

    @property
    def kinds(self) -> dict[str, tuple[str, int]]:
        """Each column's type, and its number of axes with that of the samples."""
        return {name: column.kind for name, column in self._columns.items()}

    @property
    def n_bytes(self) -> int:
        return sum(column.file.tell() for column in self._columns.values())

    def append(self, samples: Ints, outputs: object) -> None:
        """Keep what `predict_step` returned for these samples."""
        named = outputs if isinstance(outputs, Mapping) else {_DEFAULT_COLUMN: _tensor(outputs)}
        blocks = {str(name): _blocks(name, value, len(samples)) for name, value in named.items()}
        if not self._samples:  # The first batch says which columns there are.
            for name in blocks:
                file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._columns[name] = _SpooledColumn(file, _kind(blocks[name][0]))
        if blocks.keys() != self._columns.keys():
            raise inconsistent(list(self._columns), list(blocks))
        for name, column in self._columns.items():
            for block in blocks[name]:
                if _kind(block) != column.kind:
                    raise inconsistent({name: column.kind}, {name: _kind(block)})
                column.append(block)
        self._samples.append(samples)

    def read(self, start: int, stop: int) -> tuple[Ints, pa.Table] | None:
        """The samples from `start` up to `stop` that are here, if any, and their outputs."""
        if not self._samples:
            return None
        samples, rows = self._sorted
        found = slice(*np.searchsorted(samples, [start, stop]))
        columns = {name: column.take(rows[found]) for name, column in self._columns.items()}
        return (samples[found], pa.table(columns)) if len(rows[found]) else None

    def close(self) -> None:
        for column in self._columns.values():
            column.file.close()

    @cached_property
    def _sorted(self) -> tuple[Ints, Ints]:
        return np.unique(np.concatenate(self._samples), return_index=True)


def inconsistent(first: object, second: object) -> SettingError:
    return SettingError(
        f"predict_step returned {first} for one batch and {second} for another. Return the same "
        "keys each time, each with one dtype and one number of axes."
    )


def _kind(block: Array) -> tuple[str, int]:
    return block.dtype.name, block.ndim


def _tensor(value: object, where: str = "") -> Tensor:
    tensor = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(tensor, Tensor):
        raise SettingError(
            f"predict_step returned a {type(value).__name__}{where}. MEDSPredictionWriter takes a "
            "tensor, or a dict of tensors, with one row for each sample."
        )
    return tensor


def _blocks(name: str, value: object, n_samples: int) -> list[Array]:
    """The rows of one output, in blocks of equal shape. A list has a tensor for each sample."""
    where = f" for {name!r}"
    if isinstance(value, Sequence):
        tensors = [_tensor(row, f" in the list{where}")[None] for row in value]
    else:
        tensors = [_tensor(value, where)]
    n_rows = sum(len(tensor) if tensor.ndim else 0 for tensor in tensors)
    if n_rows != n_samples:
        raise SettingError(
            f"predict_step returned {n_rows} row(s){where}, and the batch has {n_samples} "
            "sample(s). Return one row for each: do not squeeze a batch of one, when packed, "
            "return one for each window, and when labels share windows, one for each label."
        )
    # NumPy has no bfloat16, and few parquet readers have float16. Widening loses nothing.
    widened = (t.float() if t.is_floating_point() and t.itemsize < 4 else t for t in tensors)
    return [tensor.numpy(force=True) for tensor in widened]
