"""The samples whose histories are continued, and the checks that the data suits generation."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import polars as pl
import torch

from meds_lightning.arrays import Ints, digest
from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.datamodule import MEDSDataModule
from meds_lightning.events.dataset import MEDSDataset
from meds_lightning.generation.predictor import Model
from meds_lightning.generation.simulation import Starts
from meds_lightning.labels.kinds import MEDS_COLUMNS
from meds_lightning.loading.plan import Step
from meds_lightning.migrations.futures import upgrade_manifest
from meds_lightning.settings.split_names import resolve_split
from meds_lightning.source import times_of
from meds_lightning.transforms import TimeGapTokens


class Prompts:
    """The samples of a DataModule's `predict_split`."""

    def __init__(self, data: MEDSDataModule) -> None:
        _check_settings(data)
        self._front_end = data.front_end
        self._dataset = predict_dataset(data)
        self.split = resolve_split(data.predict_split, data.front_end.prepared.splits)
        self.vocabulary = data.vocabulary.to_frame()
        self.batch_size = data.batch_size
        self.padding = data.front_end.serving.layout.padding
        self.max_seq_len = data.front_end.serving.eval_windows.max_seq_len
        self.gap_lengths = _gap_lengths(data)
        has_timed_values = data.front_end.prepared.events.fit.timed_values.any()
        self.has_values = has_timed_values and data.front_end.serving.layout.include_numeric_value
        frame = self._dataset.schema_df
        self.labels = frame.select(pl.col("^(subject_id|prediction_time|boolean_value)$"))
        self.subject_id = frame["subject_id"].to_numpy()
        self.prediction_time = times_of(frame["prediction_time"])
        last_event = frame["window_last_observed"]
        self._last_event = times_of(last_event.fill_null(frame["prediction_time"]))
        self.n_empty = last_event.null_count()

    def __len__(self) -> int:
        return len(self.labels)

    def of(self, futures: range, n_futures: int) -> tuple[MEDSBatch, Starts]:
        """The windows of these futures' samples, and where each future starts."""
        sample, number = np.divmod(np.arange(futures.start, futures.stop), n_futures)
        facts = (each[sample] for each in (self.subject_id, self.prediction_time, self._last_event))
        batch = self._dataset.gather(Step(np.unique(sample)))
        return batch, Starts(sample - sample[0], number, *facts)

    def longest(self) -> MEDSBatch:
        """The window of the sample with the longest history, without its label."""
        longest = self._dataset.reader.samples.length.argmax()
        batch = self._dataset.gather(Step(np.array([longest])))
        for column in MEDS_COLUMNS.values():
            batch[column] = None
        return replace(batch, task_tensors={})

    def upgrade_manifest(self, manifest: dict[str, Any]) -> dict[str, Any]:
        prepared = self._front_end.prepared
        settings, sources = prepared.events.settings, prepared.events.source.hashes
        return upgrade_manifest(manifest, prepared.content_key, settings, sources)

    def identity(self) -> dict[str, Any]:
        """All of the data and its settings that a future depends on."""
        layout = self._front_end.serving.layout
        own = self._dataset.identity()
        included = ("include_numeric_value", "include_time_delta", "include_time")
        return {
            "data": self._front_end.prepared.content_key,
            "predict_split": self.split,
            "gap lengths": digest(*self.gap_lengths.values()),
            **{name: own[name] for name in ("samples", "max_seq_len", "static_inclusion_mode")},
            **{name: getattr(layout, name) for name in included},
        }


def predict_dataset(data: MEDSDataModule) -> MEDSDataset:
    return data.front_end.dataset(data.predict_split, training=False)


def _check_settings(data: MEDSDataModule) -> None:
    front_end = data.front_end
    if not predict_dataset(data).has_task_index:
        raise SettingError(
            "A future starts at a prediction time, and the data has none. Give it tasks, or a "
            "task_labels_dir, whose files need only subject_id and prediction_time."
        )
    for name, found, needed in (
        ("batch_mode", front_end.serving.layout.mode.name, "SM"),
        ("seq_sampling_strategy", front_end.serving.eval_windows.strategy, "to_end"),
    ):
        if found != needed:
            raise SettingError(
                f"{name}={found!r} does not go with generation, which gives each future a row that "
                f"ends at its prediction time. Use {needed!r}, however the model was trained."
            )
    if front_end.serving.fields:
        raise SettingError(
            f"fields={list(front_end.serving.fields)} does not go with generation, since a "
            "generated token has none. Use a model that was trained without them, and leave them "
            "out."
        )
    if front_end.options.transform is not None:
        raise SettingError(
            "batch_transform does not go with generation, which makes the model's batches itself. "
            "Leave it out, and reshape the MEDSBatch in next_logits."
        )


def _gap_lengths(data: MEDSDataModule) -> dict[str, Ints]:
    events = data.front_end.prepared.events
    fitted = zip(events.transforms, events.fit.summaries, strict=True)
    found = [
        cast(TimeGapTokens, transform).lengths(summary)
        for transform, summary in fitted
        if transform.pipeline_traits.marks_gaps and summary is not None
    ]
    if len(found) != 1:
        raise SettingError(
            "A future tells the time by one TimeGapTokens, and the data's transforms "
            f"have {len(found)}. Train the model with one, and pass its checkpoint as fitted_from."
        )
    return found[0]


def check_reads_no_values(model: Model, prompts: Prompts, name: str) -> None:
    """Refuse a model whose logits change with unbinned values, which no generated token has."""
    if not prompts.has_values:
        return
    batch = prompts.longest()
    is_timed = batch.mask if batch.static_mask is None else batch.mask & ~batch.static_mask

    def logits(has_value: torch.Tensor) -> torch.Tensor:
        valued = replace(batch, numeric_value=has_value.float(), numeric_value_mask=has_value)
        return model.next_logits(model.cast(valued.to(model.device)))

    without = logits(torch.zeros_like(is_timed))
    again = logits(torch.zeros_like(is_timed))
    is_repeatable = isinstance(without, torch.Tensor) and without.equal(again)
    if is_repeatable and not without.equal(logits(is_timed)):
        raise SettingError(
            f"{name} reads numeric values, and no generated token has one, so each future would be "
            "unlike all that it was trained on. Train it with QuantileBins among the transforms, "
            "which makes tokens of the values, or with include_numeric_value=False."
        )
