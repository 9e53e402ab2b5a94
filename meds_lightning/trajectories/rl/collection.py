"""A list of episodes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, SupportsIndex, overload

from numpy.typing import ArrayLike

from meds_lightning.errors import SettingError
from meds_lightning.trajectories.rl.export import to_d3rlpy
from meds_lightning.trajectories.trajectory import PatientTrajectory


class EHRDataset(Sequence[PatientTrajectory]):
    """Trajectories in memory: from `TrajectoryDataModule.episodes`, or from your own arrays."""

    def __init__(self, trajectories: Iterable[PatientTrajectory] = ()) -> None:
        self.trajectories = list(trajectories)
        for each in self.trajectories:
            if not isinstance(each, PatientTrajectory):
                raise SettingError(
                    f"trajectories holds a {type(each).__name__}: use PatientTrajectory objects."
                )

    def __len__(self) -> int:
        return len(self.trajectories)

    def __iter__(self) -> Iterator[PatientTrajectory]:
        return iter(self.trajectories)

    @overload
    def __getitem__(self, index: SupportsIndex) -> PatientTrajectory: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice) -> PatientTrajectory | Self:
        if isinstance(index, slice):
            return self.copy_with(self.trajectories[index])
        return self.trajectories[index]

    def __repr__(self) -> str:
        return f"EHRDataset({len(self):,} episodes, {sum(map(len, self)):,} steps)"

    def copy_with(self, trajectories: Iterable[PatientTrajectory] | None = None) -> Self:
        """A new dataset of these trajectories, or of copies of its own."""
        return type(self)((t.copy_with() for t in self) if trajectories is None else trajectories)

    def with_rewards(self, rewards: Sequence[ArrayLike]) -> Self:
        """A copy with these rewards: an array of shape (T,) for each trajectory."""
        if len(rewards) != len(self):
            raise SettingError(
                f"rewards has {len(rewards)} entries: use one array for each of the {len(self)} "
                "trajectories."
            )
        return self.copy_with(map(PatientTrajectory.with_rewards, self, rewards))

    def to_d3rlpy(self, provenance_path: str | Path | None = None) -> Any:
        """These trajectories as a `d3rlpy.dataset.MDPDataset`. See the function of this name."""
        return to_d3rlpy(self, provenance_path)
