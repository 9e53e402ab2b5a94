"""TrajectoryDataModule: the trajectory front end under a Lightning Trainer."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from meds_lightning.trainer.datamodule import DataModule
from meds_lightning.trainer.hyperparameters import arguments_of
from meds_lightning.trajectories.dataset import TrajectoryDataset
from meds_lightning.trajectories.front_end import TrajectoryFrontEnd
from meds_lightning.trajectories.rl.collection import EHRDataset


class TrajectoryDataModule(DataModule[TrajectoryDataset]):
    """Serves trajectories for offline reinforcement learning to any Lightning model."""

    front_end: TrajectoryFrontEnd

    @arguments_of(TrajectoryFrontEnd)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(TrajectoryFrontEnd, *args, **kwargs)

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of a state, masks included."""
        return list(self.front_end.design.columns)

    @property
    def state_dim(self) -> int:
        """The number of columns in a state."""
        return len(self.front_end.design.columns)

    @property
    def action_names(self) -> list[str]:
        """The name of each column of an action."""
        return list(self.front_end.design.actions)

    @property
    def action_sizes(self) -> list[int | None]:
        """The number of bins of each action, or None for a continuous one."""
        return list(self.front_end.design.action_sizes)

    @property
    def action_edges(self) -> dict[str, list[float]]:
        """For each binned action, the highest dose in every bin but the last."""
        return deepcopy(self.front_end.prepared.fit.edges)

    def episodes(self, split: str) -> EHRDataset:
        """The episodes of any split, or of "all", by subject and start. Each call reads anew."""
        return self.front_end.episodes(split)

    def save_fit(self, path: str | Path) -> None:
        """Write the scaling and the bins to exactly this path, for `fitted_from`.

        The file holds statistics of the training subjects and hashes of their ids, so protect it
        as you do the data.
        """
        self._save_fit(path)
