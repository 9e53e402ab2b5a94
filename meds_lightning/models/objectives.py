"""For each kind of task: how many outputs it takes, its loss, its metrics and its predictions."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanAbsoluteError, Metric

from meds_lightning.errors import SettingError
from meds_lightning.models.scores import AUPRC, AUROC, R2, Accuracy, Concordance


class Objective(nn.Module):
    """Its methods get float32 outputs, [labels, size], and the labels that are not masked."""

    size = 1

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        """A loss for each label."""
        raise NotImplementedError

    def metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def scored(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """What its metrics take."""
        return output[:, 0], label

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError


class Classes(Objective):
    def __init__(self, n_classes: int, is_boolean: bool = False) -> None:
        super().__init__()
        if n_classes < 2:
            raise SettingError(
                f"num_classes={n_classes}: the training labels need two classes or more."
            )
        self.size, self.is_boolean = n_classes, is_boolean

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(output, label.long(), reduction="none")

    def metrics(self) -> dict[str, Metric]:
        if self.size == 2:
            return {"auroc": AUROC(), "auprc": AUPRC(), "accuracy": Accuracy()}
        return {"auroc": AUROC(), "accuracy": Accuracy()}

    def scored(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        scores = output.softmax(1)
        return scores[:, 1] if self.size == 2 else scores, label.long()

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        scores = output.softmax(1)
        if self.is_boolean:
            return {"boolean_value": scores[:, 1] > 0.5, "boolean_probability": scores[:, 1]}
        return {"class": output.argmax(1), "probabilities": scores}


class Number(Objective):
    """The squared error."""

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        return functional.mse_loss(output[:, 0], label.float(), reduction="none")

    def metrics(self) -> dict[str, Metric]:
        return {"mae": MeanAbsoluteError(), "r2": R2()}

    def scored(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return self.predictions(output)["value"], label.float()

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        return {"value": output[:, 0]}


class CompressedNumber(Number):
    """The squared error of asinh(label), so that a task in large units does not drown the rest."""

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        return super().forward(output, label.float().asinh())

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        return {"value": output[:, 0].sinh()}


class Sets(Objective):
    """A logit for each class. The AUROC is over all pairs of a sample and a class."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.size = n_classes

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits(output, label.float(), reduction="none")
        return each.sum(1) / self.size

    def metrics(self) -> dict[str, Metric]:
        return {"auroc": AUROC(), "auprc": AUPRC()}

    def scored(self, output: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        return output.sigmoid().flatten(), label.long().flatten()

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        return {"probabilities": output.sigmoid()}


class Hazard(Objective):
    """Proportional hazards: the output is a log hazard ratio. A label is [days, event].

    The baseline is constant within intervals that double in length, from an hour up to 60 years.
    """

    N_INTERVALS = 20

    def __init__(self) -> None:
        super().__init__()
        self.baseline = nn.Parameter(torch.full((self.N_INTERVALS,), -3.0))
        """The log of the hazard that each whole interval adds."""

    def forward(self, output: Tensor, label: Tensor) -> Tensor:
        days, event = label.unbind(1)
        width = 2.0 ** torch.arange(self.N_INTERVALS, device=days.device).float() / 24
        passed = (days[:, None] - (width - width[0])) / width
        last = (passed > 0).sum(1, keepdim=True) - 1
        log_hazard = output + self.baseline.float()
        cumulative = (log_hazard.exp() * passed.clamp(0, 1)).sum(1)
        return cumulative - event * log_hazard.gather(1, last)[:, 0]

    def metrics(self) -> dict[str, Metric]:
        return {"concordance": Concordance()}

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        """`event_probabilities[k]` is the chance of the event within 2 ** (k + 1) - 1 hours."""
        cumulative = (output + self.baseline.detach().to(output)).exp().cumsum(1)
        return {"risk": output[:, 0], "event_probabilities": -(-cumulative).expm1()}


def objective_for(name: str, kind: str, classes: list[str] | None) -> Objective:
    """From an entry of `task_info`."""
    n_classes = len(classes or ())
    if n_classes < {"categorical": 2, "multilabel": 1}.get(kind, 0):
        raise SettingError(
            f"The {kind} task {name!r} has {n_classes} class(es) in training, so there is nothing "
            "to learn. Check that its labels cover the training subjects, or leave it out."
        )
    match kind:
        case "boolean":
            return Classes(2, is_boolean=True)
        case "categorical":
            return Classes(n_classes)
        case "multilabel":
            return Sets(n_classes)
    return Hazard() if kind == "survival" else CompressedNumber()
