"""The warning for a model that reads codes alone, on data that has values."""

import warnings

from lightning.pytorch import LightningModule

from meds_lightning.errors import SettingWarning
from meds_lightning.events.datamodule import MEDSDataModule


def warn_of_unread_values(model: LightningModule) -> None:
    """For a model that starts to train. A subclass with a `forward` of its own may read them."""
    data = getattr(model.trainer, "datamodule", None)
    is_ours = type(model).forward.__module__.startswith("meds_lightning.")
    if not (is_ours and isinstance(data, MEDSDataModule)):
        return
    are_served = data.front_end.serving.layout.include_numeric_value
    if are_served and data.front_end.prepared.events.fit.timed_values.any():
        warnings.warn(
            f"{type(model).__name__} reads codes alone, so it ignores every numeric value of this "
            "data. Make tokens of them with QuantileBins or, if you mean to leave them out, pass "
            "include_numeric_value=False.",
            SettingWarning,
            stacklevel=2,
        )
