"""Drawing tokens. Chance is a hash of the seed, the sample, the future and the position."""

import math

import numpy as np
import torch
from torch import Tensor

from meds_lightning.arrays import Array, Ints, noise
from meds_lightning.errors import SettingError

_STREAMS = np.arange(3, dtype=np.uint64)


def keys_of(seed: int, subject_id: Ints, prediction_time: Ints, future: Ints) -> Array:
    """A key for each future. It does not depend on what other samples there are."""
    key = noise(subject_id, "future", seed)
    for part in (prediction_time, future):
        key = noise(key + part.astype(np.uint64), "future")
    return key


def uniforms(keys: Array, position: Ints) -> Array:
    """[3, futures], in [0, 1): two numbers that choose a token, and one for a gap's length."""
    items = keys + position.astype(np.uint64) * np.uint64(len(_STREAMS)) + _STREAMS[:, None]
    return (noise(items, "token") >> np.uint64(16)) / 2.0**48


def pick(weights: Array, uniform: Array) -> Ints:
    """A column for each row, in proportion to its weight. A row of zeros gets its last."""
    total = weights.cumsum(1, dtype=np.float64)
    return (total[:, :-1] <= (uniform * total[:, -1])[:, None]).sum(1)


def draw(
    logits: Tensor, temperature: float, chance: Array, barred: Tensor | None
) -> tuple[Ints, Array]:
    """A token for each row, never padding or one of `barred`, and the probability of those.

    The ids are laid out as a square, of which a line is drawn and then a cell. So little has to
    leave the device, and the rounding of the logits has few edges at which to change a draw.
    """
    n_rows, size = logits.shape
    side = math.isqrt(size - 1) + 1
    scores = logits.new_full((n_rows, side * side), -math.inf, dtype=torch.float32)
    scores[:, 1:size] = logits[:, 1:]
    weights = scores.div_(temperature).softmax(1)
    lost = np.zeros(n_rows)
    if barred is not None:
        lost += weights[:, barred].sum(1).numpy(force=True)
        weights.index_fill_(1, barred, 0)
    lines = weights.view(n_rows, side, side).sum(2).numpy(force=True)
    total = lost + lines.sum(1, dtype=np.float64)
    refuse_undefined(total)
    line = pick(lines, chance[0])
    at = torch.from_numpy(np.arange(n_rows) * side + line).to(weights.device)
    cells = weights.view(-1, side).index_select(0, at).numpy(force=True)
    return line * side + pick(cells, chance[1]), lost / total


def refuse_undefined(numbers: Array) -> None:
    if not (numbers < np.inf).all():
        raise SettingError(
            "The model's logits give no probabilities: they hold NaN or inf, or are -inf for "
            "every token but padding. Check its weights, and try a higher precision."
        )
