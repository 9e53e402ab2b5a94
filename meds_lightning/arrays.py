"""Vectorised helpers for ragged data held as flat arrays and offsets."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]

_BLOCK = 1 << 15


def blocks(size: int) -> Iterator[slice]:
    """Stretches whose temporaries stay in the CPU's cache, which is several times faster."""
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def offsets(sizes: Array | list[int]) -> Ints:
    """Where each of the consecutive segments starts, then where the last one ends."""
    result = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=result[1:])
    return result


def ranges(starts: Array | int, sizes: Array) -> Ints:
    """`arange(start, start + size)` for each segment, end to end."""
    bounds = offsets(sizes)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], sizes)


def run_starts(*keys: Array) -> NDArray[np.bool_]:
    """True on the first element and wherever any key differs from the element before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def renumber(numbers: Array, size: int) -> tuple[Ints, Ints]:
    """The distinct ones of numbers below `size`, in order, and each one's position among them."""
    is_used = np.zeros(size, bool)
    position = np.empty(size, np.int64)
    is_used[numbers] = True
    used = np.flatnonzero(is_used)
    position[used] = np.arange(len(used))
    return used, position.take(numbers)


def bisect_right(values: Array, low: Array, high: Array, targets: Array) -> Ints:
    """For each target, the first index in its sorted range `[low, high)` with a greater value."""
    found = low.astype(np.int64)
    for block in blocks(len(found)):
        at, stop, target = found[block], high[block], targets[block]
        for power in reversed(range(int((stop - at).max()).bit_length())):
            step = np.minimum(stop - at, 1 << power)
            step *= values.take(at + step - 1) <= target
            at += step
    return found


def noise(items: Array, *key: object) -> NDArray[np.uint64]:
    """64 random bits for each integer item: a pure function of the item and the key.

    This is SplitMix64, not a NumPy generator, whose streams may change between versions. The key
    is hashed as a whole, so seed 1 at epoch 0 has nothing in common with seed 0 at epoch 1.
    """
    salt = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    bits = items.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(int.from_bytes(salt, "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def digest(*arrays: Array) -> str:
    """A short hash of numeric arrays."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(np.ascontiguousarray(array).view(np.uint8).data)
    return state.hexdigest()[:16]
