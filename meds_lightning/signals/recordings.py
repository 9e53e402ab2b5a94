"""A run's file, in any of the formats, as channels by time."""

import errno
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints, digest
from meds_lightning.errors import DataError, Refusal, SettingError
from meds_lightning.settings.arguments import import_extra
from meds_lightning.signals.headers import number
from meds_lightning.signals.tables import TableReader
from meds_lightning.source.files import PARQUET

NPY, CIFTI, TEXT = (".npy",), (".dtseries.nii",), (".txt", ".csv", ".tsv", ".1d")
_HEMISPHERES = {"CIFTI_STRUCTURE_CORTEX_LEFT": "L", "CIFTI_STRUCTURE_CORTEX_RIGHT": "R"}
_CIFTI_CODE = 32  # Among the extensions of a NIfTI header.
_BLOCK = 1 << 17  # Values. In float64, a block stays in the processor's cache.

_ONE_HEADER_AT_A_TIME = threading.Lock()
"""NumPy parses a header with `ast`, which Python 3.11 cannot run in two threads at once."""


class Cortex(NamedTuple):
    """The part of one hemisphere's surface that has channels: all but the medial wall."""

    hemisphere: str
    channels: range
    """Its place in the file, among all of the file's channels."""
    vertices: Ints
    n_surface_vertices: int


@dataclass(frozen=True)
class Recording:
    values: Any
    """[time, channels]: an array, or anything that is sliced like one and reads only the slice."""
    cortices: tuple[Cortex, ...] = ()
    """In CIFTI, the channels that count."""
    channel_key: str | None = None
    """A hash of the channels' names or vertices, if the file gives them."""
    left_out: tuple[str, ...] = ()
    repetition_time: float | None = None
    """Seconds between time points, if the file says."""

    @property
    def n_times(self) -> int:
        return int(self.values.shape[0])

    @property
    def n_channels(self) -> int:
        return sum(map(len, self._spans))

    def blocks(self) -> Iterator[Array]:
        """A few channels at a time, in order, as [channels, time] float64 of the caller's own."""
        size = max(_BLOCK // self.n_times, 1)
        for span in self._spans:
            for start in span[::size]:
                block = self.values[:, start : min(start + size, span.stop)]
                yield np.array(block.T, np.float64, order="C")

    @property
    def _spans(self) -> list[range]:
        return [cortex.channels for cortex in self.cortices] or [range(self.values.shape[1])]


def has_suffix(name: object, suffixes: tuple[str, ...]) -> bool:
    return str(name).lower().endswith(suffixes)


def check_suffix(argument: str, name: object, suffixes: tuple[str, ...]) -> None:
    if not has_suffix(name, suffixes):
        raise SettingError(
            f"{argument}={str(name)!r} is not valid: use a name that ends in {', '.join(suffixes)}."
        )


def open_recording(path: Path, reader: TableReader) -> Recording:
    if has_suffix(path, CIFTI):
        recording = _open_cifti(path)
    elif has_suffix(path, NPY):
        recording = _open_npy(path, reader.time_axis)
    else:
        table = reader.parquet(path) if has_suffix(path, PARQUET) else reader.text(path)
        found = {"a header": table.header, "an index column": table.index}
        recording = Recording(
            table.values.T if reader.time_axis else table.values,
            channel_key=_key_of_names(table.index if reader.time_axis else table.header),
            left_out=tuple(what for what, labels in found.items() if labels) + table.left_out,
        )
    if not (recording.n_times and recording.n_channels):
        raise DataError(f"{path} holds no values. Write it again, or move it away.")
    return recording


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """NumPy and nibabel meet a damaged file with errors of a dozen unrelated types."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        raise DataError(
            f"{path} is not a readable {kind} file ({error}). "
            "If it is truncated, copy or write it again."
        ) from error


def _open_npy(path: Path, time_axis: int) -> Recording:
    with reading(path, ".npy"), _ONE_HEADER_AT_A_TIME:
        values = _map_or_load(path)
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf":
        raise DataError(
            f"{path} holds {values.dtype} in the shape {values.shape}. Save real numbers, with one "
            "axis for time and one for channels."
        )
    if values.ndim == 1:
        return Recording(values[:, None])
    return Recording(values.T if time_axis else values)


def _map_or_load(path: Path) -> Array:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        if error.errno != errno.ENODEV:  # As on a mount that cannot map files.
            raise
        return np.asarray(np.load(path))


def _open_cifti(path: Path) -> Recording:
    nibabel = import_extra("nibabel", "neuro")
    with reading(path, "CIFTI-2"), path.open("rb") as file:
        # Not `nibabel.load`, whose copy of the header takes as long as reading all the values.
        header = nibabel.Nifti2Header.from_fileobj(file, check=False)
        found = [each for each in header.extensions if each.get_code() == _CIFTI_CODE]
        if not found:
            raise DataError(f"{path} has no CIFTI-2 header. Convert it with wb_command.")
        matrix = found[0].get_content().matrix
        kinds = [matrix.get_index_map(axis).indices_map_to_data_type for axis in (0, 1)]
        if kinds != ["CIFTI_INDEX_TYPE_SERIES", "CIFTI_INDEX_TYPE_BRAIN_MODELS"]:
            raise DataError(f"{path} has the axes {kinds}. Use a dense time series.")
        repetition_time = _seconds(matrix.get_index_map(0))
        values = nibabel.arrayproxy.ArrayProxy(str(path), header, mmap=False)
        values = values.reshape(header.get_data_shape()[4:])
        values[-1, -1]  # A truncated file fails here, even if it has all of the cortex.
        cortices = tuple(
            Cortex(
                _HEMISPHERES[model.brain_structure],
                range(model.index_offset, model.index_offset + model.index_count),
                np.fromiter(model.vertex_indices, np.int64, model.index_count),
                model.surface_number_of_vertices,
            )
            for model in matrix.get_index_map(1).brain_models
            if model.brain_structure in _HEMISPHERES and model.vertex_indices
        )
    if not cortices:
        raise DataError(
            f"{path} has no left or right cortex on a surface, and nothing else is read. "
            "For other structures, save the channels as .npy."
        )
    key = "+".join(f"{cortex.hemisphere}{digest(cortex.vertices)}" for cortex in cortices)
    others = sum(len(cortex.channels) for cortex in cortices) < values.shape[1]
    left_out = ("channels outside the cortex",) * others
    return Recording(values, cortices, key, left_out, repetition_time)


def _seconds(series: Any) -> float | None:
    """To four digits, since one tool writes 0.72 where another writes 0.7200000286."""
    if series.series_unit != "SECOND" or not series.series_step:
        return None
    return float(f"{series.series_step * 10.0 ** (series.series_exponent or 0):.4g}")


def _key_of_names(labels: Iterable[str] | None) -> str | None:
    names = [label.strip().casefold() for label in labels or ()]
    positions = [number(name) for name in names]
    if positions in ([*range(len(names))], [*range(1, len(names) + 1)]):
        return None  # These say no more than the order does.
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
