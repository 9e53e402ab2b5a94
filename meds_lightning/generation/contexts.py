"""What the model sees of each running future: its prompt, and then the tokens drawn so far."""

import numpy as np

from meds_lightning.arrays import Array, Ints
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.padding import Padding
from meds_lightning.settings.arguments import DAY

_OF_TOKENS = (
    *("code", "mask", "numeric_value", "numeric_value_mask"),
    *("time_delta_days", "time", "static_mask"),
)
_OF_SAMPLES = (
    *("subject_id", "sample_index", "window_start", "n_subject_windows", "is_filler"),
    *("static_code", "static_numeric_value", "static_numeric_value_mask"),
    *("prediction_time", "age_years"),
)
"""Labels are in neither list, so a model cannot read one."""


class Contexts:
    """`n_rows` rows of up to `width` tokens. The prompts wait in further rows, after those."""

    def __init__(self, prompts: MEDSBatch, n_rows: int, width: int, padding: Padding) -> None:
        self._n_rows, self._width, self._padding = n_rows, width, padding
        given = dict(prompts.items())
        real = prompts.mask.numpy()

        def after_rows(array: Array) -> Array:
            return np.concatenate([np.zeros((n_rows, *array.shape[1:]), array.dtype), array])

        self.lengths = after_rows(real.sum(1))
        self._samples = {n: after_rows(given[n].numpy()) for n in _OF_SAMPLES if n in given}
        filled = np.arange(width) < self.lengths[:, None]
        self._tokens = {
            name: _spread(given[name].numpy()[real], filled) for name in _OF_TOKENS if name in given
        }

    def load(self, prompts: Ints, rows: Ints) -> None:
        self.copy(self._n_rows + prompts, rows)

    def copy(self, source: Ints, target: Ints) -> None:
        for array in (self.lengths, *self._samples.values(), *self._tokens.values()):
            array[target] = array[source]

    def slide(self, rows: Ints) -> Ints:
        """Returns the full rows. Each keeps its statics, and loses a quarter of the rest.

        A cache must be filled anew after a slide, so sliding by one token would make it useless.
        """
        full = rows[self.lengths[rows] == self._width]
        statics = self._tokens.get("static_mask")
        for row in full:
            first = 0 if statics is None else statics[row].sum()
            n_lost = max((self._width - first) // 4, 1)
            for array in self._tokens.values():
                array[row, first:-n_lost] = array[row, first + n_lost :]
            self.lengths[row] -= n_lost
            self._samples["window_start"][row] += n_lost
        return full

    def append(self, code: Ints, gap: Ints, time: Ints) -> dict[str, Array]:
        """Give each of the first rows a token, with no value. Returns a batch of just those."""
        n_rows = len(code)
        rows = np.arange(n_rows)
        position = self.lengths[:n_rows].copy()
        new = {"code": code, "mask": True, "time_delta_days": gap / DAY, "time": time}
        latest = {name: array[:n_rows] for name, array in self._samples.items()}
        for name, array in self._tokens.items():
            latest[name] = column = np.empty((n_rows, 1), array.dtype)
            array[rows, position] = column[:, 0] = new.get(name, 0)
        self.lengths[:n_rows] += 1
        return latest | {"position_ids": position[:, None]}

    def whole(self, rows: Ints) -> dict[str, Array]:
        """An `SM` batch of these rows, padded as the data's are."""
        lengths = self.lengths[rows]
        real = np.arange(self._padding.width(lengths)) < lengths[:, None]
        filled = real[:, : self._width]
        real = real[:, ::-1] if self._padding.left else real
        batch = {name: array[rows] for name, array in self._samples.items()}
        for name, array in self._tokens.items():
            batch[name] = _spread(array[rows, : filled.shape[1]][filled], real)
        return batch


def _spread(values: Array, cells: Array) -> Array:
    result = np.zeros(cells.shape, values.dtype)
    result[cells] = values
    return result
