"""The steps between a source's rows and its vocabulary."""

from meds_lightning.transforms.base import Transform
from meds_lightning.transforms.codes import DropCodes, FilterRareCodes
from meds_lightning.transforms.rollup import RollUpCodes
from meds_lightning.transforms.sorting import SortEvents
from meds_lightning.transforms.time_tokens import AgeTokens, TimeGapTokens, TimelineTokens
from meds_lightning.transforms.values import ClipOutliers, QuantileBins
