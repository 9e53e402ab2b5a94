"""A small reference policy, to train at once and to copy from."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meds_lightning.models.reference import ReferenceModel, at_cells, true_cells
from meds_lightning.trajectories.batch import TrajectoryBatch


class BehaviorCloning(ReferenceModel):
    """Predicts the clinicians' action from the state, with one head for each action.

    It logs `loss` under `val/` and `test/`, and `accuracy`, the share of the steps at which it has
    every binned action right. A continuous dose is regressed on its inverse hyperbolic sine.

    Args:
        state_dim: The number of columns in a state: `data.state_dim`.
        action_sizes: Each action's number of bins, or None for a dose: `data.action_sizes`.
        width: The size of each of the two hidden layers.
        learning_rate: The learning rate of AdamW.
    """

    def __init__(
        self,
        state_dim: int,
        action_sizes: list[int | None],
        width: int = 64,
        learning_rate: float = 3e-3,
    ) -> None:
        super().__init__(("loss", "accuracy"))
        self.save_hyperparameters()
        self.action_sizes = list(action_sizes)
        self.body = nn.Sequential(
            nn.Linear(state_dim, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        )
        self.heads = nn.ModuleList(nn.Linear(width, size or 1) for size in action_sizes)

    def forward(self, states: Tensor) -> list[Tensor]:
        """For each action, [..., bins] logits or a [..., 1] estimate."""
        hidden = self.body(states)
        return [head(hidden).float() for head in self.heads]

    def act(self, states: Tensor) -> Tensor:
        """[..., A]: the likeliest bin of each action, or its dose."""
        pairs = zip(self(states), self.action_sizes, strict=True)
        return torch.stack([out.argmax(-1) if n else out[..., 0].sinh() for out, n in pairs], -1)

    def predict_step(
        self, batch: TrajectoryBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        return {"predicted_actions": self.act(batch.states), "mask": batch.mask}

    def _losses(self, batch: TrajectoryBatch) -> Tensor:
        states, actions = _real_steps(batch)
        losses = [
            functional.cross_entropy(output, taken.long(), reduction="none")
            if size
            else (output[:, 0] - taken.float().asinh()) ** 2
            for output, taken, size in zip(self(states), actions.T, self.action_sizes, strict=True)
        ]
        return torch.stack(losses).sum(0)

    def _evaluate(self, batch: TrajectoryBatch, stage: str) -> None:
        states, actions = _real_steps(batch)
        scores = {"loss": self._losses(batch)}
        binned = [column for column, size in enumerate(self.action_sizes) if size]
        if binned:
            hits = (self.act(states) == actions)[:, binned].all(1).float()
            scores["accuracy"] = hits.masked_fill(scores["loss"].isnan(), torch.nan)
        self._log_means(stage, **scores)


def _real_steps(batch: TrajectoryBatch) -> tuple[Tensor, Tensor]:
    cells = true_cells(batch.mask & ~batch.is_filler[:, None])
    return at_cells(batch.states, cells), at_cells(batch.actions, cells)
