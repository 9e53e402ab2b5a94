"""The reference models' metrics, against values worked out by hand."""

import math

import pytest
import torch

from meds_lightning.models.objectives import Hazard
from meds_lightning.models.scores import AUPRC, AUROC, R2, Accuracy, Concordance

NAN = math.nan
THREE_CLASSES = [[0.8, 0.1, 0.1], [0.5, 0.4, 0.1], [0.4, 0.3, 0.3]]


@pytest.mark.parametrize(
    ("kind", "output", "target", "expected"),
    [
        (AUROC, [0.1, 0.4, 0.3, 0.9], [0, 0, 1, 1], 3 / 4),
        (AUROC, THREE_CLASSES, [1, 0, 2], (1 / 2 + 0 + 1) / 3),
        (AUROC, THREE_CLASSES, [0, 1, 0], (1 / 2 + 1) / 2),  # The absent class does not count.
        (AUROC, THREE_CLASSES, [1, 1, 1], NAN),
        (AUROC, [0.1, 0.2], [0, 0], NAN),
        (AUROC, [0.1, NAN, 0.3], [0, 1, 1], NAN),
        (Accuracy, [0.1, 0.6, 0.3], [0, 1, 1], 2 / 3),
        (Accuracy, THREE_CLASSES, [0, 1, 2], 1 / 3),
        (Accuracy, [NAN, 0.6], [0, 1], NAN),
        (Accuracy, [[NAN, NAN, NAN]], [0], NAN),
        (R2, [1.0, 2.0, 4.0], [1.0, 2.0, 3.0], 1 / 2),
        (R2, [10_001.0, 10_002.0, 10_004.0], [10_001.0, 10_002.0, 10_003.0], 1 / 2),
        (R2, [1.0, 2.0], [3.0, 3.0], NAN),
        (Concordance, [3.0, 1.0, 2.0], [[1.0, 1], [2.0, 1], [3.0, 0]], 2 / 3),
        (Concordance, [NAN, 1.0], [[1.0, 1], [2.0, 0]], NAN),
        (Concordance, [2.0, 1.0], [[1.0, 0], [2.0, 0]], NAN),
    ],
)
def test_a_score_over_several_batches(kind, output, target, expected):
    metric, output, target = kind(), torch.tensor(output), torch.tensor(target)
    for batch in (slice(1), slice(0), slice(1, None)):
        metric.update(output[batch], target[batch])
    assert metric.compute().item() == pytest.approx(expected, nan_ok=True)


def test_the_average_precision():
    score = AUPRC()
    score.update(torch.tensor([0.9, 0.8, 0.7, 0.1]), torch.tensor([1, 0, 1, 0]))
    assert score.compute().item() == pytest.approx((1 + 2 / 3) / 2)


def test_the_chance_of_an_event_agrees_with_the_loss_of_a_censored_label():
    hazard, output = Hazard(), torch.tensor([[-1.0], [0.5]])
    chances = hazard.predictions(output)["event_probabilities"]
    for interval in (0, 4, 19):
        censored = torch.tensor([[(2 ** (interval + 1) - 1) / 24, 0]] * 2)
        torch.testing.assert_close(chances[:, interval], 1 - (-hazard(output, censored)).exp())
