"""One small classifier for each fold, all trained in one pass.

Network k never sees the actions of fold k, and stops early on the next fold. It grows in stages: a
multinomial regression, then soft thresholds on single inputs, as protocols have, and then a hidden
layer. Each stage is kept only as far as that next fold bears it out.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from meds_lightning.arrays import Array, Ints

_WIDTH, _BATCH, _BLOCK = 48, 256, 2_048
_LEARNING_RATE, _AVERAGING = 0.02, 0.05
_STEPS_PER_ROUND, _PATIENCE, _MOST_ROUNDS = 25, 5, 120
_MOST_CHECKED = 4_000
"""The most steps of a fold that early stopping looks at."""
_THRESHOLDS = (-1.0, 0.0, 1.0)
"""Where each input's thresholds start, in deviations."""

_Weights = dict[str, Tensor]
"""Each has the networks along its first axis."""


@dataclass(frozen=True)
class FoldNetworks:
    weights: _Weights

    @classmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(
        cls, inputs: Array, actions: Ints, fold: Ints, n_actions: int, seed: int
    ) -> "FoldNetworks":
        """From [N, D] inputs, and each step's action and fold. Every fold must have a step."""
        x, y, folds = map(torch.as_tensor, (inputs, actions, fold))
        training = _FoldTraining(x, y, folds, seed)
        weights: _Weights = {}
        for stage in training.stages(n_actions):
            weights = training.improve(weights | stage)
        return cls(weights)

    def predict(self, inputs: Array) -> Iterator[tuple[slice, Array]]:
        """Block by block, the probabilities as [networks, steps, actions]. None is 0."""
        for start in range(0, max(len(inputs), 1), _BLOCK):
            block = slice(start, start + _BLOCK)
            logits = _logits(self.weights, torch.from_numpy(inputs[block])).double()
            yield block, logits.softmax(-1).clamp(min=np.finfo(np.float64).tiny).numpy()


def _logits(weights: _Weights, x: Tensor) -> Tensor:
    logits = x @ weights["direct"] + weights["bias"]
    if "jump" in weights:
        distance = x.repeat_interleave(len(_THRESHOLDS), -1) - weights["threshold"]
        above = torch.tanh(distance * (3 * weights["sharpness"]).exp())
        logits = logits + above @ weights["jump"]
    if "output" in weights:
        hidden = functional.gelu(x @ weights["hidden"] + weights["shift"])
        logits = logits + hidden @ weights["output"]
    return logits


class _FoldTraining:
    def __init__(self, x: Tensor, y: Tensor, folds: Tensor, seed: int) -> None:
        self._x, self._y, self._seed = x, y, seed
        n = int(folds.max()) + 1
        order = torch.randperm(len(x), generator=self._generator())
        distance = [(folds[order] - network) % n for network in range(n)]
        self._trained = [order[each > 1] for each in distance]
        self._checked = [order[each == 1][:_MOST_CHECKED] for each in distance]

    def stages(self, n_actions: int) -> Iterator[_Weights]:
        """The weights that each stage adds. The first gives each action its frequency."""
        n = len(self._trained)
        width = self._x.shape[1]
        counts = torch.stack([self._y[own].bincount(minlength=n_actions) for own in self._trained])
        hidden = torch.randn(n, width + 1, _WIDTH, generator=self._generator(), dtype=torch.float32)
        zeros = hidden.new_zeros
        thresholds = hidden.new_tensor(_THRESHOLDS).repeat(n, 1, width)
        yield {"direct": zeros(n, width, n_actions), "bias": (counts.float() + 0.5).log()[:, None]}
        yield {
            "threshold": thresholds,
            "sharpness": torch.full_like(thresholds, 0.4),
            "jump": zeros(n, thresholds.shape[-1], n_actions),
        }
        yield {
            "hidden": hidden[:, 1:] / max(width, 1) ** 0.5,
            "shift": hidden[:, :1] / 2,
            "output": zeros(n, _WIDTH, n_actions),
        }

    def improve(self, start: _Weights) -> _Weights:
        """For each network, the best running average of its weights on the way from `start`."""
        weights = {name: each.clone().requires_grad_() for name, each in start.items()}
        average, best = ({name: each.clone() for name, each in start.items()} for _ in range(2))
        optimizer = torch.optim.Adam(weights.values(), _LEARNING_RATE)
        lowest = self._checked_losses(best)
        waited = torch.zeros_like(lowest)
        generator = self._generator()
        for _ in range(_MOST_ROUNDS):
            for steps in self._draw(generator):
                logits = _logits(weights, self._x[steps])
                optimizer.zero_grad()
                functional.cross_entropy(logits.mT, self._y[steps]).backward()
                optimizer.step()
                for name, each in weights.items():
                    average[name].lerp_(each.detach(), _AVERAGING)
            losses = self._checked_losses(average)
            # One that has stopped stays so. Or the others' data would decide how long it trains.
            improved = (losses < lowest - 1e-4) & (waited < _PATIENCE)
            lowest = losses.where(improved, lowest)
            waited = (waited + 1) * ~improved
            for name, each in best.items():
                each[improved] = average[name][improved]
            if (waited >= _PATIENCE).all():
                break
        return best

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    def _draw(self, generator: torch.Generator) -> Tensor:
        """A round of batches, as [steps, networks, batch]."""
        shape = _STEPS_PER_ROUND, _BATCH
        draws = (own[torch.randint(len(own), shape, generator=generator)] for own in self._trained)
        return torch.stack(list(draws), 1)

    def _checked_losses(self, weights: _Weights) -> Tensor:
        def loss(network: int, steps: Tensor) -> Tensor:
            own = {name: each[network] for name, each in weights.items()}
            return functional.cross_entropy(_logits(own, self._x[steps]), self._y[steps])

        return torch.stack([loss(*pair) for pair in enumerate(self._checked)])
