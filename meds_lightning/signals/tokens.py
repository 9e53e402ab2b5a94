"""A run as tokens: each channel standardised over the run, and then averaged into its patch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import numpy as np
import safetensors

from meds_lightning.arrays import Array, Ints
from meds_lightning.cache import Content
from meds_lightning.cache.arrays import safetensors_content
from meds_lightning.errors import CacheError, DataError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.signals.recordings import Recording

FORMAT, VERSION = "meds_lightning.signals", 1
_EPSILON = 1e-8
METHOD = "(x - mean) / (population deviation + 1e-8) for each channel, then the mean of each patch"
"""The method's stored name. Checkpoints hold its hash, so never reword it."""
_FAINT = 100 * _EPSILON  # Below this deviation, _EPSILON shrinks a channel by over a hundredth.
_RESOLUTION = float(np.finfo(np.float32).eps)
"""A deviation of up to this share of a channel's mean is rounding, which must not be amplified."""
_HEADER_SIZE = 4096  # Bytes, or a multiple. The tokens then start on a page.


def tokenize(recording: Recording, patches: Ints | None, tokens: Array, path: Path) -> Tally:
    """Fill `tokens`, [time, patches], and count the `constant` and the `faint` channels.

    Those that are constant but for rounding also count as `flattened`.
    """
    sums = None if patches is None else np.zeros(tokens.shape[::-1])
    tally = Tally()
    first = 0
    for block in recording.blocks():
        channels = np.arange(first, first + len(block))
        first += len(block)
        if patches is not None and (patches[channels] < 0).any():
            kept = patches[channels] >= 0
            block, channels = block[kept], channels[kept]
        if not np.isfinite(block).all():
            _refuse(block, channels, path)
        deviation, is_constant = _standardize(block)
        if not np.isfinite(deviation).all():
            raise DataError(f"{path} has values too large to square. Check it, or scale it down.")
        tally.count(is_constant, "constant")
        tally.count(is_constant & (deviation > 0), "flattened")
        tally.count(~is_constant & (deviation < _FAINT), "faint")
        if patches is None or sums is None:
            tokens[:, channels[0] : first] = block.T
            continue
        for patch, channel in zip(patches[channels].tolist(), block, strict=True):
            sums[patch] += channel
    if patches is not None and sums is not None:
        np.divide(sums.T, np.bincount(patches[patches >= 0]), out=tokens, casting="same_kind")
    return tally


def _standardize(block: Array) -> tuple[Array, Array]:
    """In place. Returns each channel's deviation, and whether it is constant."""
    with np.errstate(over="ignore", invalid="ignore"):
        # A constant channel's mean may be off by rounding. That of zeros is not.
        start = block[:, :1].copy()
        block -= start
        shift = block.mean(1, keepdims=True)
        block -= shift
        deviation = np.sqrt(np.square(block).mean(1))
        block /= deviation[:, None] + _EPSILON
        is_constant = deviation <= _RESOLUTION * np.abs(start + shift)[:, 0]
    block[is_constant] = 0
    return deviation, is_constant


def _refuse(block: Array, channels: Ints, path: Path) -> NoReturn:
    row, time = np.argwhere(~np.isfinite(block))[0]
    raise DataError(
        f"{path} has a missing or non-finite value ({block[row, time]}) in channel "
        f"{channels[row]} at time point {time}, both counted from 0. Fill in such values, give "
        "that channel the patch -1, or move the run away."
    )


def file_content(tokens: Array, metadata: Mapping[str, str]) -> Content:
    """A run's cache file."""
    header = {"format": FORMAT, "version": str(VERSION), **metadata}
    return safetensors_content({"tokens": tokens}, header, align=_HEADER_SIZE)


def map_file(path: Path) -> tuple[Array, dict[str, str]]:
    """A file's tokens and its metadata. The map holds no file descriptor."""
    try:
        with safetensors.safe_open(path, "pt") as file:  # "np" would copy.
            metadata = file.metadata() or {}
            if (metadata.get("format"), metadata.get("version")) == (FORMAT, str(VERSION)):
                return file.get_tensor("tokens").numpy(), metadata
        problem = f"it is not a prepared run of version {VERSION}"
    except (OSError, safetensors.SafetensorError) as error:
        problem = str(error)
    raise CacheError(
        f"The cache file {path} cannot be opened ({problem}). "
        "Run SignalDataModule's prepare_data to build it."
    )
