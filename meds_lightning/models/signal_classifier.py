"""A small network that predicts the tasks of signal windows."""

from typing import Any

from torch import Tensor, nn

from meds_lightning.errors import SettingError
from meds_lightning.models.signal_encoder import correlations
from meds_lightning.models.supervised import SupervisedModel
from meds_lightning.settings.arguments import whole
from meds_lightning.signals.batch import SignalBatch


class SignalClassifier(SupervisedModel):
    """Learns a few components, and predicts every task from their correlations within a window.

    Its losses, metrics and predictions are those of `MEDSClassifier`.

    Args:
        n_patches: The number of signals at each time point: `data.n_patches`.
        task_info: Each task's kind and classes: `data.task_info`.
        width: The number of components, each a learnt weighted sum of the patches.
        dropout: On the patches, and on the correlations.
        learning_rate: For AdamW.
        weight_decay: For AdamW.
    """

    def __init__(
        self,
        n_patches: int,
        task_info: dict[str, Any],
        width: int = 16,
        dropout: float = 0.2,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.05,
    ) -> None:
        if not task_info:
            raise SettingError(
                "SignalClassifier has no tasks to learn. Give the SignalDataModule tasks, and pass "
                "its task_info. Without labels, use SignalEncoder."
            )
        super().__init__(None, task_info)
        self.save_hyperparameters()
        n_pairs = whole("width", width, 2) * (width - 1) // 2
        self.encode = nn.Sequential(nn.Dropout(dropout), nn.Linear(n_patches, width, bias=False))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(n_pairs, self.n_outputs))

    def forward(self, batch: SignalBatch) -> Tensor:
        """[B, n_outputs]: the logits or the estimate of each task in turn."""
        return self.head(correlations(self.encode(batch.tokens)))
