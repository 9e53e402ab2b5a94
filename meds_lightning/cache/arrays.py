"""Named arrays in a safetensors file, which is written and mapped without a copy.

The safetensors library copies each array twice to write it. It maps a file writable, which counts
in full under strict overcommit. So the format's short header is written and read here.
"""

import ctypes
import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from meds_lightning.cache.files import Content, map_bytes
from meds_lightning.errors import CacheError

_NAMES = [f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)] + ["F16", "F32", "F64"]
_DTYPES = {name: np.dtype(f"<{name[0].lower()}{int(name[1:]) // 8}") for name in _NAMES}
_DTYPES["BOOL"] = np.dtype(bool)
_NAME_OF = {dtype: name for name, dtype in _DTYPES.items()}


def array_content(arrays: Mapping[str, NDArray[Any]], facts: object = None) -> Content:
    """A file of these arrays, and of `facts` as JSON, as `ArrayFile` maps it."""
    return safetensors_content(arrays, {"facts": json.dumps(facts, sort_keys=True)})


def safetensors_content(
    arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str], align: int = 8
) -> Content:
    """The data starts at a multiple of `align` bytes. The widest come first, to align them all."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    pieces, start = [], 0
    for name, array in sorted(arrays.items(), key=lambda it: (-it[1].itemsize, it[0])):
        place = [start, start + array.nbytes]
        header[name] = {"dtype": _NAME_OF[array.dtype], "shape": array.shape, "data_offsets": place}
        pieces.append(array.ravel().view(np.uint8).data)
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % align)
    return [len(text).to_bytes(8, "little"), text, *pieces]


@dataclass(frozen=True)
class ArrayFile:
    arrays: dict[str, NDArray[Any]]
    """Read-only. They keep the file mapped, and hold no file descriptor."""
    facts: Any
    content: memoryview

    @classmethod
    def map(cls, path: Path) -> Self:
        try:
            content = np.frombuffer(map_bytes(path), np.uint8)
            start = 8 + int.from_bytes(content[:8].tobytes(), "little")
            header = json.loads(content[8:start].tobytes())
            data = content[start:]
            facts = json.loads(header.pop("__metadata__", {}).get("facts", "null"))
            arrays = {
                name: data[slice(*it["data_offsets"])]
                .view(_DTYPES[it["dtype"]])
                .reshape(it["shape"])
                for name, it in header.items()
            }
        except CacheError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CacheError(
                f"The cache file {path} cannot be opened ({error}). Run again to rebuild it."
            ) from error
        return cls(arrays, facts, content.data)


def advise(memory: memoryview, advice: Literal["MADV_RANDOM", "MADV_WILLNEED"]) -> None:
    """Say how mapped memory will be read. It is a hint, which Windows does without."""
    if hasattr(mmap, advice):
        start = np.frombuffer(memory, np.uint8).ctypes.data
        before = start % mmap.PAGESIZE
        place = ctypes.c_void_p(start - before), ctypes.c_size_t(before + memory.nbytes)
        _libc().madvise(*place, getattr(mmap, advice))


@cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap.madvise` needs a map that holds a file descriptor."""
    return ctypes.CDLL(None)
