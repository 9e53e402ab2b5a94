"""Run the fit and the encoding over the shards, on an executor."""

from meds_lightning.prepare.cohort import Cohort, Member, Source, enrol
from meds_lightning.prepare.events import Events, Preparation

__all__ = ["Cohort", "Events", "Member", "Preparation", "Source", "enrol"]
