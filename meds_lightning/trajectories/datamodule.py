"""TrajectoryDataModule: the trajectory front end under a Lightning Trainer."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import deepcopy
from pathlib import Path

from meds_lightning.cache import Entry
from meds_lightning.loading.batch import BatchTransform
from meds_lightning.loading.datamodule import ExactDataModule
from meds_lightning.splits import Split
from meds_lightning.trajectories.actions import Action
from meds_lightning.trajectories.building import prepare
from meds_lightning.trajectories.collection import EHRDataset
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.episodes import DEATH_CODES
from meds_lightning.trajectories.features import Age, Feature, Indicator
from meds_lightning.trajectories.infusions import Infusion
from meds_lightning.trajectories.prepared import Trajectories
from meds_lightning.trajectories.rewards import MortalityReward, Reward
from meds_lightning.trajectories.windows import TrajectoryBatch, TrajectoryDataset, Windows


class TrajectoryDataModule(ExactDataModule[Trajectories, TrajectoryDataset]):
    def __init__(
        self,
        data_dir: str | Path,
        *,
        features: dict[str, str | Feature | Indicator | Age],
        actions: dict[str, str | Action | Infusion],
        reward: Reward | None = None,
        episode_start: str = "^HOSPITAL_ADMISSION",
        episode_end: str | None = "^HOSPITAL_DISCHARGE",
        death_codes: str = DEATH_CODES,
        step: str = "4h",
        max_steps: int | None = None,
        normalize: bool = False,
        window: int = 32,
        stride: int | None = None,
        discount: float = 1.0,
        cache_dir: str | Path | None = None,
        split: Split | None = None,
        batch_size: int = 32,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        test_split: str = "held_out",
        predict_split: str = "held_out",
        batch_transform: BatchTransform | None = None,
        executor: str | Executor | None = None,
    ) -> None:
        """Serves the episodes of a MEDS dataset as states, actions and rewards.

        Step k is at t_k = start + k * step. State k sees rows at or before t_k, action k covers
        (t_k, t_k+1], and reward k is what follows action k.

        Args:
            data_dir: The root of a MEDS dataset, a folder of shards, or one parquet file.
            features: The columns of a state, by name. A regular expression on the code means its
                last value, carried forward within the episode.
            actions: The columns of an action, by name. A regular expression means the step's sum.
            reward: By default MortalityReward.
            episode_start: A regular expression. Each row that it matches starts an episode.
            episode_end: An episode ends at the first such row strictly after its start.
            death_codes: An episode has ended in death if these match within it, its end included.
            step: The time between states.
            max_steps: Longer episodes are truncated.
            normalize: Imputes and scales states, with the means and deviations of training.
            window: The steps in a row of a batch.
            stride: How far apart an episode's windows start. By default they do not overlap.
            discount: For the returns-to-go.
            cache_dir: Where the prepared data goes. By default `.meds_lightning` with the data.
            split: Who trains and who is held out. By default the dataset's own split.
            batch_size: Windows for each rank.
            drop_last: Leaves out the training windows that do not fill a global batch.
            seed: For the order. By default Lightning's global seed, or else 0.
            num_workers: As in DataLoader. Loading is quick enough without any.
            pin_memory: As in DataLoader. By default on when training on CUDA.
            persistent_workers: As in DataLoader.
            prefetch_factor: As in DataLoader.
            test_split: A split's name, or all.
            predict_split: A split's name, or all.
            batch_transform: A function of the batch, a mapping from keys to fields for a dict, or a
                list of fields for a tuple.
            executor: Runs the preparation. An Executor, or the address of a Dask scheduler.
        """
        given = dict(locals())
        super().__init__(given, TrajectoryBatch)
        self._design = Design.checked(given)
        self._reward = MortalityReward() if reward is None else Reward._revive("reward", reward)
        self._windows = Windows.checked(window, stride, discount)
        self._split = None if split is None else Split._revive("split", split)

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of a state, masks included."""
        return list(self._design.columns)

    @property
    def state_dim(self) -> int:
        return len(self._design.columns)

    @property
    def action_names(self) -> list[str]:
        return list(self._design.actions)

    @property
    def action_sizes(self) -> list[int | None]:
        """The number of bins of each action, or None for a continuous one."""
        return list(self._design.action_sizes)

    @property
    def action_edges(self) -> dict[str, list[float]]:
        """For each binned action, the highest dose in every bin but the last."""
        return deepcopy(self._data.fit.edges)

    def episodes(self, split: str) -> EHRDataset:
        """The episodes of any split, or of "all", by subject and start. Each call reads anew."""
        return EHRDataset(self._data.trajectories(self._resolve(split), self._reward))

    def _prepare(self) -> Trajectories:
        return prepare(self._data_dir, self._split, self._design, self._cache(), self._executor)

    def _entries(self, data: Trajectories) -> Sequence[Entry]:
        return [data.entry]

    def _adopt(self, data: Trajectories) -> None:
        if doubts := data.entry.result["doubts"]:
            warnings.warn("\n  ".join(["Check these trajectories:", *doubts]), stacklevel=2)
        super()._adopt(data)

    def _make_dataset(self, split: str, training: bool) -> TrajectoryDataset:
        data = self._data
        data.points.store.map()
        rewards = (trajectory.rewards for trajectory in data.trajectories(split, self._reward))
        return TrajectoryDataset(data.points, data.episodes(split), rewards, self._windows)

    def _account(self, data: Trajectories) -> str:
        return data.report()
