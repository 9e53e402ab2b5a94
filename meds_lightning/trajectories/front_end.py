"""What `TrajectoryDataModule` serves."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from meds_lightning.errors import DataWarning, warn_user
from meds_lightning.fit.saved import SavedFit
from meds_lightning.loading.front_end import FrontEnd
from meds_lightning.loading.inputs import settle_inputs
from meds_lightning.loading.stamp import Stamp
from meds_lightning.migrations.checkpoints import explain_other_fit, explain_shorter_episodes
from meds_lightning.settings.arguments import duration, optional_path
from meds_lightning.settings.recipes import revive
from meds_lightning.settings.split_names import resolve_split
from meds_lightning.splits import Split
from meds_lightning.trajectories.actions import Action
from meds_lightning.trajectories.batch import TrajectoryBatch
from meds_lightning.trajectories.dataset import StepWindows, TrajectoryDataset
from meds_lightning.trajectories.derived import Derived
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.episodes import DEATH_CODES, Boundaries
from meds_lightning.trajectories.features import Age, Feature, Indicator, Total
from meds_lightning.trajectories.infusions import Infusion
from meds_lightning.trajectories.preparation import TrajectoryPreparation
from meds_lightning.trajectories.prepared import PreparedTrajectories
from meds_lightning.trajectories.rates import InfusionRate
from meds_lightning.trajectories.rl.collection import EHRDataset
from meds_lightning.trajectories.rl.rewards import MortalityReward, Reward

_FIT_REMEDY = (
    "Use the features, actions, step and normalize that it was trained with. On other data or "
    "episodes, also pass fitted_from=<its checkpoint, or the fit saved with it>."
)


class TrajectoryFrontEnd(FrontEnd[PreparedTrajectories, TrajectoryDataset]):
    batch_type = TrajectoryBatch

    def __init__(
        self,
        data_dir: str | Path,
        *,
        features: dict[str, str | Feature | Indicator | Age | Total | InfusionRate | Derived],
        actions: dict[str, str | Action | Infusion],
        reward: Reward | None = None,
        episode_start: str = "^HOSPITAL_ADMISSION",
        episode_end: str | None = "^HOSPITAL_DISCHARGE",
        death_codes: str = DEATH_CODES,
        step: str = "4h",
        max_steps: int | None = None,
        normalize: bool = False,
        window: int | None = None,
        stride: int | None = None,
        discount: float | None = None,
        split: Split | None = None,
        cohort: str | Path | None = None,
        fitted_from: str | Path | None = None,
        code_map: str | Path | None = None,
        **shared: Any,
    ) -> None:
        """Serves the episodes of a MEDS dataset as states, actions and rewards.

        Step k is at t_k = start + k * step. State k sees rows at or before t_k, action k covers
        (t_k, t_k+1], and reward k is what follows action k.

        Args:
            data_dir: The root of a MEDS dataset, a folder of shards, or one parquet file.
            features: The columns of a state, by name. A regular expression on the code means its
                last value, carried forward within the episode.
            actions: The columns of an action, by name. A regular expression means the step's sum.
            reward: What each step earns. By default MortalityReward().
            episode_start: A regular expression. Each row that it matches starts an episode.
            episode_end: A regular expression. An episode ends at the first matching row strictly
                after its start, or at an earlier death. None if the data has no such code.
            death_codes: A regular expression. A matching row ends its episode in death.
            step: The time between states, such as "4h".
            max_steps: The most steps in an episode. A longer one is truncated.
            normalize: Imputes and scales states, with the means and deviations of training.
            window: The steps in a row of a batch. By default 32.
            stride: How far apart an episode's windows start. By default they do not overlap.
            discount: The factor for each step in `returns_to_go`, from 0 to 1. By default 1.
            split: Who trains and who is held out. By default the dataset's own split.
            cohort: A table with an episode in each row, in place of episode_start: subject_id,
                start_time or prediction_time, and optionally end_time.
            fitted_from: A saved fit or a checkpoint, whose scaling and bins to use. A checkpoint
                also brings its window and discount, unless they are given.
            code_map: A table that renames this site's codes and converts its units.
        """
        super().__init__(data_dir, **shared)
        span = duration("step", step)
        boundaries = Boundaries(episode_start, episode_end, death_codes, span, max_steps)
        self.design = Design.checked(boundaries, features, actions, normalize)
        self.reward = MortalityReward() if reward is None else revive(Reward, "reward", reward)
        self.given = {"window": window, "stride": stride, "discount": discount}
        self._fit_path = optional_path("fitted_from", fitted_from)
        self._preparation = TrajectoryPreparation(
            self.design,
            None if split is None else revive(Split, "split", split),
            optional_path("cohort", cohort),
            optional_path("code_map", code_map),
        )
        if self._fit_path is None:  # Otherwise they wait for that file, which may be on its way.
            _ = self._windows

    @cached_property
    def fitted_from(self) -> SavedFit | None:
        """Read once, since training may overwrite the checkpoint that it started from."""
        return None if self._fit_path is None else SavedFit.read(self._fit_path)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return settle_inputs(self.given, self.stand_in.inputs if self.stand_in else {}, window=32)

    def episodes(self, split: str) -> EHRDataset:
        split = resolve_split(split, self.prepared.splits)
        self.warn_of_trainers(split)
        return EHRDataset(self.prepared.trajectories(split, self.reward))

    def compare(self, facts: Mapping[str, Any]) -> None:
        why = explain_shorter_episodes(facts, self.prepared.entry.result)
        if why:
            warn_user(why, DataWarning)

    @cached_property
    def _windows(self) -> StepWindows:
        return StepWindows.checked(**self.inputs)

    def _explain_other_fit(self) -> Callable[[Stamp], str]:
        found, split_file = self.prepared.entry.result, self.prepared.source.paths.split_file
        return partial(explain_other_fit, _FIT_REMEDY, found, split_file)

    def _prepare(self) -> PreparedTrajectories:
        return self._preparation.run(self.storage, self.fitted_from)

    def _make_dataset(self, split: str, training: bool) -> TrajectoryDataset:
        data = self.prepared
        data.points.store.map()
        rewards = (trajectory.rewards for trajectory in data.trajectories(split, self.reward))
        return TrajectoryDataset(data.points, data.episodes(split), rewards, self._windows)
