"""From a patient's rows to a model's input, with no dataset and no cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.errors import DataError, SettingError, ShiftWarning, warn_user
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.fields.base import (
    Field,
    FieldContext,
    clocks_of,
    fillers_of,
    source_columns_of,
    without_targets,
)
from meds_lightning.events.fields.clock_columns import ClockColumns
from meds_lightning.events.fields.window import Chance
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.events.layout import RESERVED
from meds_lightning.events.reach import check_reach
from meds_lightning.events.reader import SampleReader
from meds_lightning.events.serving import Serving
from meds_lightning.findings import (
    Tally,
    warn,
)
from meds_lightning.fit.encoding import encode
from meds_lightning.fit.pipeline import extra_columns
from meds_lightning.fit.recipe import FitRecipe
from meds_lightning.fit.saved import SavedFit
from meds_lightning.fit.vocabulary import Vocabulary
from meds_lightning.labels.files import LabelRows
from meds_lightning.labels.kinds import MEDS_COLUMNS
from meds_lightning.labels.specs import Survival
from meds_lightning.labels.targets import Targets
from meds_lightning.labels.task import Task
from meds_lightning.loading.batch import Picker, as_function
from meds_lightning.loading.front_end import signature_of
from meds_lightning.loading.inputs import input_settings, settle_inputs
from meds_lightning.loading.names import tensor_names
from meds_lightning.loading.plan import Step
from meds_lightning.settings import arguments
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import TIME, CodedRows, life
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.columns import Columns, id_column, require
from meds_lightning.source.cuts import Cuts
from meds_lightning.source.rows import time_series
from meds_lightning.source.shards import checked_rows, columns_to_read, times_are_zoned
from meds_lightning.store import Store
from meds_lightning.store.columns import EVENT_TIME

_OF_DATASETS = {"data_dir", "task_labels_dir", "tasks", "split", "draws", "shots"}
_ROWS, _INDEX = Path("rows"), Path("index")
"""What messages call the two frames, where they would name a file."""


class MEDSEncoder:
    """Turns MEDS rows into the batch that evaluation would serve.

    Args:
        fitted_from: A checkpoint, which also brings its window, layout and fields, or a saved fit.
        settings: Arguments of `MEDSDataModule`, which replace the checkpoint's: for the window and
            the layout, this site's `code_map`, and any `transforms` of your own.
    """

    def __init__(self, fitted_from: str | Path, **settings: Any) -> None:
        _check_names(settings)
        saved = SavedFit.read(arguments.path("fitted_from", fitted_from))
        given = without_targets(_with_saved(saved, settings))
        self._serving = Serving.checked(settle_inputs(given, {}), labelled=True)
        fields, self._fit = self._serving.fields, saved.of_events

        recipe = FitRecipe.checked(
            given["transforms"], given["normalization"], given["unknown_codes"]
        )
        self._transforms = recipe.following(self._fit).transforms
        self._columns = source_columns_of(fields)
        self._clocks = clocks_of(fields)
        chance = Chance(arguments.optional(arguments.whole, "seed", given["seed"]) or 0)
        reach = self._serving.selection.max_history
        context = FieldContext(self._fit, self._transforms, reach, chance=chance)
        self._fillers = fillers_of(fields, context)
        map_path = arguments.optional_path("code_map", given["code_map"])
        self._code_map = CodeMap.read(map_path) if map_path else None

        facts = saved.stamp.facts if saved.stamp else {}
        self.vocabulary = Vocabulary(self._fit.table, not self._fit.drops_unknown)
        self.field_info = {name: filler.info for name, filler in self._fillers.items()}
        self.task_info = facts.get("task_info", {})
        """For a checkpoint with `tasks`, the kind and the classes of each."""
        self.classes = facts.get("classes")
        """For a checkpoint of a categorical task, the class behind each of its model's outputs."""
        self._batch_transform = _without_labels(given["batch_transform"], fields, self.task_info)

    def encode(self, rows: pl.DataFrame, index: pl.DataFrame | None = None) -> Any:
        """One `MEDSBatch`, or what `batch_transform` makes of it. This touches no file.

        Args:
            rows: MEDS rows. Those of one time keep their order, unless the fit has `SortEvents`.
                Give each subject's whole record, since the window is cut after the transforms.
            index: `subject_id` and `prediction_time`. Each row makes a sample, in this order, which
                sees the events at or before its time. Without it, each subject's latest window
                is a sample, by ascending id, and `max_history` counts back from its last event.
        """
        tally = Tally()
        subjects, store = self._store(self._read(rows, tally))
        has_dates = index is not None and rows.schema["time"] == pl.Date
        subjects = subjects.with_columns(is_dated=pl.col("at_midnight") & has_dates)
        if index is None:
            times = LabelRows(_latest(subjects, store), bool(times_are_zoned(tally)))
        else:
            times = _read_index(index, subjects)
        task = Task.match(times, subjects, times_are_zoned(tally), _INDEX)
        serving = self._serving
        records, samples, _ = serving.selection.select(subjects, store, task, ALL, training=False)
        no_targets = Targets(pl.DataFrame(), {})
        reader = SampleReader(
            store,
            records,
            samples,
            no_targets,
            serving.eval_windows,
            serving.layout,
            0,
            self._fillers,
        )
        reader = reader.sharing(keep_order=True)
        if index is not None and serving.selection.max_history:
            warn(check_reach(reader, "encoded"))
        batch = reader.read(Step(np.arange(len(reader.samples))))
        if index is None:
            batch.prediction_time = batch.age_years = None
        return self._batch_transform(batch) if self._batch_transform else batch

    def _read(self, frame: pl.DataFrame, tally: Tally) -> CodedRows:
        _check_frame(_ROWS, frame)
        extra = extra_columns(self._transforms, self._columns)
        require(_ROWS, frame.columns, *extra)
        modifiers = self._fit.settings.get("code_modifiers", ())
        require(_ROWS, frame.columns, *modifiers)
        names = columns_to_read(_ROWS, frame.columns, [*extra, *modifiers])
        columns = _columns(_ROWS, frame.select(names))
        rows = CodedRows.merge([checked_rows(columns, extra, tally, modifiers)])
        if self._code_map is None:
            return rows
        warn(self._code_map.findings(rows.codes.drop_nulls(), is_whole_source=False))
        return self._code_map.apply(rows)

    def _store(self, rows: CodedRows) -> tuple[pl.DataFrame, Store]:
        """The rows as a cache of one shard would hold them, and its table of subjects."""
        ids = rows.timeline.subject_id
        members = pl.DataFrame({"subject_id": ids}).with_columns(split=pl.lit(ALL))
        shard = encode(self._fit, self._transforms, members, rows, Cuts(ids), columns=self._columns)
        subjects = shard.subjects().with_columns(
            split=pl.lit(ALL),
            shard=0,
            birth=time_series(life.time_of_first(rows, life.BIRTH)),
            labels_until=pl.lit(None, TIME),
        )
        if len(rows) and subjects["n_unknown"].sum() >= len(rows):
            warn_user(
                "No row has a code that fitted_from knows, so a model will see nothing of these "
                "records. Pass a code_map onto the codes that vocabulary.to_frame() lists.",
                ShiftWarning,
            )
        store = Store([[shard.columns]])
        by_event = self._serving.layout.mode.is_nested
        if self._clocks:
            clocks = ClockColumns(self._clocks, by_event, store, subjects, lambda: [rows])
            store = clocks.in_memory()
        return subjects, store


def _check_names(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name in _OF_DATASETS:
            raise SettingError(
                f"MEDSEncoder takes no {name}. Give the rows, and any prediction times, to encode."
            )
        if name not in _defaults():
            raise TypeError(f"MEDSEncoder got an unexpected keyword argument {name!r}")


def _defaults() -> dict[str, Any]:
    """Those of the arguments of `MEDSDataModule`."""
    parameters = signature_of(EventFrontEnd).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def _with_saved(saved: SavedFit, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, on top of the window and layout that a checkpoint was trained with."""
    trained = saved.stamp.inputs if saved.stamp else {}
    not_given = {name for name, value in input_settings(settings).items() if value is None}
    merged = {**trained, **{name: settings[name] for name in settings.keys() - not_given}}
    if saved.stamp and "padding_side" not in trained and not settings.get("max_seq_len"):
        raise SettingError(
            f"{saved.path} does not say which window and layout its model was trained with. Pass "
            "max_seq_len, and any other setting of the window or the layout that it had."
        )
    return _defaults() | merged


def _without_labels(
    transform: object, fields: Mapping[str, Field], task_info: Mapping[str, Any]
) -> Callable[[Any], Any] | None:
    """The `batch_transform`, which gives None in the place of any label that it names."""
    if transform is None:
        return None
    of_tasks = [name + suffix for name in task_info for suffix in Survival.suffixes]
    function = as_function(transform, MEDSBatch, [*tensor_names(RESERVED, fields), *of_tasks])
    if isinstance(function, Picker):
        return replace(function, optional={"label", *MEDS_COLUMNS.values(), *of_tasks})
    return function


def _latest(subjects: pl.DataFrame, store: Store) -> pl.DataFrame:
    """The time of each subject's last event, other than the end of its timeline."""
    n_events = (pl.col("n_events") - pl.col("is_closed")).clip(lower_bound=0)
    last = subjects.select(pl.col("static_event") + n_events).to_series().to_numpy()
    time = store.take(EVENT_TIME, subjects["shard"].to_numpy(), last)
    return subjects.select("subject_id", prediction_time=time_series(time))


def _read_index(index: pl.DataFrame, subjects: pl.DataFrame) -> LabelRows:
    _check_frame(_INDEX, index)
    names = id_column(index.columns), "prediction_time"
    require(_INDEX, index.columns, *names)
    columns = _columns(_INDEX, index.select(names))
    ids = columns.subject_ids()
    times = columns.complete(columns.times("prediction_time"))
    absent = ids.filter(~ids.is_in(subjects["subject_id"].implode()))
    if len(absent):
        raise DataError(
            f"index has subject {absent[0]}, and rows has no row of it. Add its rows, or leave it "
            "out of index."
        )
    frame = pl.DataFrame({"subject_id": ids, "prediction_time": times})
    return LabelRows(frame, bool(columns.is_zoned("prediction_time")))


def _check_frame(name: Path, frame: object) -> None:
    if not isinstance(frame, pl.DataFrame):
        raise SettingError(
            f"{name} is a {type(frame).__name__}. Pass a polars DataFrame, as pl.from_pandas, "
            "pl.from_arrow or collect gives one."
        )
    if frame.is_empty():
        raise DataError(f"{name} is empty, so there is nothing to encode. Check what selected it.")


def _columns(name: Path, frame: pl.DataFrame) -> Columns:
    return Columns(name, frame.to_arrow(compat_level=pl.CompatLevel.oldest()))
