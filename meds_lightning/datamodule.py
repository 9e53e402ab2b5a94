"""MEDSDataModule: the MEDS front end under a Lightning Trainer."""

import base64
from typing import Any

from meds_lightning.data import MEDSData
from meds_lightning.dataset import MEDSDataset
from meds_lightning.loading.datamodule import ExactDataModule
from meds_lightning.study import Study


class MEDSDataModule(MEDSData, ExactDataModule[Study, MEDSDataset]):  # type: ignore[misc]
    """Serves a MEDS dataset to any Lightning model."""

    _fit_remedy = (
        "Pass fitted_from=<that checkpoint, or the fit saved with it> to use the model's own fit."
    )

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"classes": self.classes}
        if self._fit_in_checkpoint:
            state["saved_fit"] = base64.b64encode(self._data.events.saved_fit).decode()
        return state

    def _set_up(self, stage: str | None) -> dict[str, Any]:
        if stage == "fit" and self._checkpoint_classes:  # They were another model's.
            self._checkpoint_classes, self._datasets = None, {}
        return super()._set_up(stage)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        task, classes = self._data.task, state_dict["classes"]
        if task and task.kind == "categorical_value" and classes and classes != self.classes:
            # The model's outputs mean the checkpoint's classes.
            self._checkpoint_classes, self._datasets = classes, {}
