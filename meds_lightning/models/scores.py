"""Metrics that are NaN where there is too little to score, and not 0 or an error.

A task may have no label, or just one class, in a split or in Lightning's sanity check. A score is
NaN too if one of the model's outputs is, which would otherwise be ranked like any number.
"""

import math

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from torchmetrics.utilities import dim_zero_cat


class _Score(Metric):
    """Keeps a row for each label, the outputs and then the target, and scores all ranks' rows."""

    higher_is_better, full_state_update = True, False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, output: Tensor, target: Tensor) -> None:
        self.rows.append(torch.column_stack([output, target]))

    def compute(self) -> Tensor:
        rows = dim_zero_cat(self.rows)
        score = self._of(rows) if len(rows) and not rows.isnan().any() else math.nan
        return torch.tensor(score, dtype=torch.float32, device=self.device)

    def _of(self, rows: Tensor) -> float:
        raise NotImplementedError


class AUROC(_Score):
    """For two classes it takes the second one's probability, and otherwise those of all.

    It is then the mean over the classes that occur, each against the rest. The mean of torchmetrics
    counts an absent class as 0.
    """

    def _of(self, rows: Tensor) -> float:
        scores = rows[:, :-1]
        label = rows[:, -1].long()
        present = label.unique().tolist()
        if len(present) < 2:
            return math.nan
        if scores.shape[1] == 1:
            return binary_auroc(scores[:, 0], label).item()
        each = (binary_auroc(scores[:, n], (label == n).long()).item() for n in present)
        return sum(each) / len(present)


class AUPRC(_Score):
    """The average precision, from the second of two classes' probabilities."""

    def _of(self, rows: Tensor) -> float:
        label = rows[:, 1].long()
        if len(label.unique()) < 2:
            return math.nan
        return binary_average_precision(rows[:, 0], label).item()


class Accuracy(_Score):
    """It takes what `AUROC` takes."""

    def update(self, output: Tensor, target: Tensor) -> None:
        guess = output > 0.5 if output.ndim == 1 else output.argmax(1)
        is_nan = output.isnan() if output.ndim == 1 else output.isnan().any(1)
        super().update(guess.float().masked_fill(is_nan, math.nan), target)

    def _of(self, rows: Tensor) -> float:
        return int((rows[:, 0] == rows[:, 1]).sum()) / len(rows)


class R2(_Score):
    """The running sums of torchmetrics lose the variance of labels far from 0, such as a pH."""

    def _of(self, rows: Tensor) -> float:
        estimate, label = rows.cpu().double().unbind(1)
        if (label == label[0]).all():
            return math.nan
        return 1 - ((estimate - label).square().mean() / label.var(correction=0)).item()


class Concordance(_Score):
    """Its target has two columns: the days, and 1 for an event."""

    def _of(self, rows: Tensor) -> float:
        risk, days, event = rows.unbind(1)
        return concordance(risk, days, event > 0).item()


def concordance(risk: Tensor, days: Tensor, event: Tensor) -> Tensor:
    """Of the pairs in which one had the event first, the share where its risk is the higher.

    Equal risks count half, and someone censored at the time of an event outlived it. Pairs are
    counted a bit of the risk's rank at a time, which takes n log² n steps and not n².
    """
    n = len(risk)
    rank = risk.unique(return_inverse=True)[1]
    # Equal for two events at one time, and otherwise greater for whoever lasted longer.
    end = 2 * days.unique(return_inverse=True)[1] + ~event

    def n_later(groups: Tensor, wanted: Tensor, chosen: Tensor) -> Tensor:
        """The pairs of a chosen sample and one that outlived it in the group that it wants."""
        keys = (groups * 2 * n + end).sort().values
        base = wanted[chosen] * 2 * n
        first = torch.searchsorted(keys, base + end[chosen], right=True)
        return (torch.searchsorted(keys, base + 2 * n) - first).sum()

    right = n_later(rank, rank, event).double() / 2
    for bit in range(n.bit_length()):
        high = rank >> bit
        right += n_later(high, high - 1, event & (high % 2 == 1))
    return (right / n_later(0 * rank, 0 * rank, event)).float()
