"""Offline reinforcement learning trajectories from MEDS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meds_lightning.trajectories.actions import Action
from meds_lightning.trajectories.batch import TrajectoryBatch
from meds_lightning.trajectories.datamodule import TrajectoryDataModule
from meds_lightning.trajectories.derived import Derived
from meds_lightning.trajectories.features import Age, Feature, Indicator, Total
from meds_lightning.trajectories.infusions import Infusion
from meds_lightning.trajectories.rates import InfusionRate
from meds_lightning.trajectories.rl.behavior import BehaviorPolicy
from meds_lightning.trajectories.rl.collection import EHRDataset
from meds_lightning.trajectories.rl.export import to_d3rlpy
from meds_lightning.trajectories.rl.rewards import (
    CompositeReward,
    MortalityReward,
    ReadmissionReward,
    Reward,
    SofaReward,
)
from meds_lightning.trajectories.sofa import Sofa
from meds_lightning.trajectories.trajectory import PatientTrajectory

if TYPE_CHECKING:
    from meds_lightning.models.behavior_cloning import BehaviorCloning

__all__ = [
    "Action",
    "Age",
    "BehaviorCloning",
    "BehaviorPolicy",
    "CompositeReward",
    "Derived",
    "EHRDataset",
    "Feature",
    "Indicator",
    "Infusion",
    "InfusionRate",
    "MortalityReward",
    "PatientTrajectory",
    "ReadmissionReward",
    "Reward",
    "Sofa",
    "SofaReward",
    "Total",
    "TrajectoryBatch",
    "TrajectoryDataModule",
    "to_d3rlpy",
]


def __getattr__(name: str) -> Any:
    """The reference model builds on this package, so it is imported on first use."""
    if name == "BehaviorCloning":
        return import_module("meds_lightning.models.behavior_cloning").BehaviorCloning
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
