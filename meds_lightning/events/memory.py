"""Large arrays of zeros, in memory that earlier batches have finished with.

A `SEM` batch takes tens of megabytes. The allocator hands that much back to the system after each
step, and faulting it in again costs more than filling it.
"""

import math
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from meds_lightning.arrays import Array

_SIZES = range(1 << 19, 1 << 26)  # In bytes. Smaller ones are cheap, and larger ones rare.
_spare: dict[np.dtype[Any], deque[Array]] = defaultdict(lambda: deque(maxlen=4))


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `np.zeros`. Its memory is used again only once no array or tensor refers to it."""
    kind = np.dtype(dtype)
    size = math.prod(shape) * kind.itemsize
    spare = _spare[kind]
    if size not in _SIZES:
        return np.zeros(shape, kind)
    try:
        memory = spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    if len(memory) < size:
        memory = np.empty(size + size // 4, np.uint8)
    memory[:size] = 0
    # Through a memoryview, so that views of the result keep it alive and not just `memory`.
    lease = np.frombuffer(memory.data, kind, math.prod(shape))
    weakref.finalize(lease, spare.append, memory).atexit = False
    return lease.reshape(shape)
