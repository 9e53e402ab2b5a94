"""What the reference classifiers share: a head, a masked loss and metrics for each task."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meds_lightning.errors import MismatchError, SettingError
from meds_lightning.labels.kinds import check_kinds
from meds_lightning.labels.targets import IGNORE_INDEX
from meds_lightning.models.objectives import Classes, Hazard, Number, Objective, objective_for
from meds_lightning.models.reference import ReferenceModel, true_cells, uncompiled

_LABEL = "label"
"""Stands for the task of a model without `task_info`. No task can have this name."""


class SupervisedModel(ReferenceModel):
    """`forward` gives [labels, n_outputs]: the outputs of each task in turn, by ascending name.

    The loss is the mean over all labels that are not masked. With several tasks, the names of
    metrics and predictions have the task's in them: `val/death/auroc`, `death/predicted_risk`.
    """

    def __init__(self, num_classes: int | None, task_info: Mapping[str, Any] | None) -> None:
        task_info = task_info or {}
        if [info["kind"] for info in task_info.values()] == ["integer"] and (num_classes or 0) > 2:
            raise SettingError(
                f"num_classes={num_classes} does not go with task_info, in which an integer task "
                "is a regression. For classes, write the labels as text, or as categorical_value."
            )
        tasks = {name: objective_for(name, **info) for name, info in sorted(task_info.items())}
        tasks = tasks or {_LABEL: Number() if num_classes is None else Classes(num_classes)}
        prefixes = {name: f"{name}/" * (len(tasks) > 1) for name in tasks}
        losses = ["loss", *(f"{prefix}loss" for prefix in prefixes.values() if prefix)]
        super().__init__(tuple(losses))
        self.num_classes, self._prefixes = num_classes, prefixes
        self.objectives = nn.ModuleList(tasks.values())
        self._tasks, self._task_info = tasks, task_info
        self.n_outputs = sum(objective.size for objective in tasks.values())
        self.scores = nn.ModuleDict(
            {
                f"{stage}/{prefixes[name]}{score}": metric
                for stage in ("val", "test")
                for name, objective in tasks.items()
                for score, metric in objective.metrics().items()
            }
        )
        self._score_names = {name: list(each.metrics()) for name, each in tasks.items()}

    def start_from(self, output: nn.Linear, class_counts: list[int] | None) -> None:
        """Have the last layer give the base rates of a lone task's classes."""
        if class_counts:
            output.bias.data.copy_(torch.tensor(class_counts).log1p().log_softmax(0))

    def on_train_start(self) -> None:
        """Refuse labels that it would misread. Without `ckpt_path`, the data cannot tell."""
        served = getattr(self.trainer.datamodule, "task_info", {})  # type: ignore[attr-defined]
        check_kinds({"task_info": self._task_info}, served)
        for name, info in self._task_info.items():
            if name in served and served[name]["classes"] != info["classes"]:
                raise MismatchError(
                    f"The task {name!r} has other classes in the model than in the data, so their "
                    "indices would be misread. Pass the model's checkpoint as ckpt_path, or build "
                    "a new model with this data's task_info."
                )

    on_validation_start = on_test_start = on_train_start

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """For a boolean task, or one with no values, the columns that meds-evaluation takes."""
        found: dict[str, Tensor] = {}
        for name, objective, output in self._split(self(batch).cpu().double()):
            if name == _LABEL and self.num_classes == 2:
                is_boolean = batch.categorical_value is None and batch.integer_value is None
                objective = Classes(2, is_boolean)
            for kind, column in objective.predictions(output).items():
                if kind in ("boolean_probability", "probabilities"):
                    column = column.float()  # The type that meds-evaluation's schema has.
                found[f"{self._prefixes[name]}predicted_{kind}"] = column
        return found

    def _losses(self, batch: Any) -> Tensor:
        return torch.cat([self._tasks[name](*pair) for name, pair in self._pairs(batch).items()])

    def _evaluate(self, batch: Any, stage: str) -> None:
        losses = {}
        for name, pair in self._pairs(batch).items():
            losses[f"{self._prefixes[name]}loss"] = self._tasks[name](*pair)
            self._log_scores(stage, name, *self._tasks[name].scored(*pair))
        self._log_means(stage, **losses | {"loss": torch.cat(list(losses.values()))})

    def _split(self, output: Tensor) -> Iterator[tuple[str, Objective, Tensor]]:
        parts = output.split([objective.size for objective in self._tasks.values()], dim=1)
        return zip(self._tasks, self._tasks.values(), parts, strict=True)

    def _pairs(self, batch: Any) -> dict[str, tuple[Tensor, Tensor]]:
        """For each task that the batch has, the outputs and the labels that count."""
        is_real = ~batch.is_filler
        window = getattr(batch, "label_window", None)
        if window is not None:
            is_real = is_real[window]
        pairs = {}
        for name, objective, output in self._split(self(batch).float()):
            if name == _LABEL:
                label, mask = self._lone_label(batch)
            elif name in batch.task_tensors:
                label, mask = batch[name], batch[f"{name}_mask"]
            else:
                continue
            if isinstance(objective, Hazard):
                label = torch.column_stack([label, batch[f"{name}_event"]])
            counted = true_cells(is_real & mask)
            pairs[name] = output[counted], label[counted]
        if not pairs:
            raise SettingError(
                f"{type(self).__name__} has the tasks {list(self._tasks)}, and the data has none "
                "of them. Give the data those names in tasks."
            )
        return pairs

    def _lone_label(self, batch: Any) -> tuple[Tensor, Tensor]:
        given = batch.label
        has_classes = self.num_classes is not None
        unsuited = (
            [batch.float_value] if has_classes else [batch.boolean_value, batch.categorical_value]
        )
        if given is None or any(given is each for each in unsuited):
            raise SettingError(
                f"{type(self).__name__}(num_classes={self.num_classes}) does not suit these "
                "labels, or there are none. Set task_labels_dir, and pass the DataModule's "
                "num_classes. With tasks, pass its task_info."
            )
        if batch.task_tensors:
            _, mask = batch.task_tensors.values()
        else:
            mask = ~(has_classes & (given == IGNORE_INDEX))
        if self.num_classes and given is batch.integer_value:
            self._check_classes(given, self.num_classes)
        return given, mask

    def _check_classes(self, labels: Tensor, num_classes: int) -> None:
        outside = labels[(labels < 0) | (labels >= num_classes)]
        if len(outside):
            raise SettingError(
                f"{type(self).__name__}(num_classes={num_classes}) does not suit the label "
                f"{outside[0]}: its classes are 0 to {num_classes - 1}. Raise num_classes, or pass "
                "None for a regression."
            )

    @uncompiled
    def _log_scores(self, stage: str, name: str, scores: Tensor, label: Tensor) -> None:
        for score in self._score_names[name]:
            key = f"{stage}/{self._prefixes[name]}{score}"
            # Even with no label: a rank needs a state to sync.
            self._log_metric(key, self.scores[key], scores, label)
