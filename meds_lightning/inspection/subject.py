"""One subject's samples, decoded from the very batches that the model gets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.inputs import as_typed
from meds_lightning.inspection.terminal import brief, columns
from meds_lightning.inspection.wording import cell, escaped
from meds_lightning.loading.plan import Step
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import TIME


def subject_lines(front_end: EventFrontEnd, subject_id: int) -> Iterator[str]:
    """Random windows are those of the first epoch."""
    events = front_end.prepared.events
    subjects, vocabulary = events.subjects, events.vocabulary
    row = subjects.filter(subjects["subject_id"].to_numpy() == subject_id)
    if row.is_empty():
        raise SettingError(
            f"There is no subject {subject_id} in {front_end.storage.data_dir}. "
            "Give --subject a subject_id from its shards."
        )
    split = row["split"].item() or ALL
    reader = front_end.dataset(split).reader.unshared()
    names = vocabulary.to_frame().select("code", "description")
    own = np.flatnonzero(reader.records.subject_id[reader.samples.record] == subject_id)
    place = f"no split, so only {ALL!r} serves it" if split == ALL else escaped(split)
    yield f"Subject {subject_id} is in {place}, with {len(own):,} sample(s)."
    if not len(own):
        yield "It has no usable label, or train_fraction or min_seq_len leaves it out."

    # Times help the reader, whether or not the model gets them.
    timed = replace(reader, layout=replace(reader.layout, include_time=True))
    unscaled = replace(reader, store=events.store_in_source_units, fillers={})
    for index, facts in zip(own.tolist(), reader.identify(own).rows(named=True), strict=True):
        step = Step(np.array([index]))
        batch = timed.read(step)
        yield from ("", f"Sample {index:,}: {_window(reader, index)}")
        del facts["subject_id"]
        if batch.age_years is not None:
            facts["age_years"] = round(batch.age_years.item(), 1)
        yield from (f"  {name}: {escaped(str(value))}" for name, value in facts.items())
        for frame in _decoded(batch, unscaled.read(step), names):
            if len(frame):
                yield from ("", *_lines(brief(frame)))


def _window(reader: SampleReader, index: int) -> str:
    history = reader.samples.length[index]
    if not history:
        return "no visible history"
    [first], [length] = reader.windows.cut(reader.samples, np.array([index]), reader.seed, 0)
    return f"{reader.layout.mode.unit} {first + 1:,} to {first + length:,} of {history:,}"


def _decoded(batch: MEDSBatch, unscaled: MEDSBatch, names: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The statics, if they have fields of their own, and then the window."""
    fields = {name: value.numpy()[0] for name, value in batch.items() if name != "max_seqlen"}

    def measurements(prefix: str, real: Array) -> pl.DataFrame:
        code = fields[f"{prefix}code"][real]
        frame = names[code].select(pl.Series(f"{prefix}id", code), pl.all())
        if f"{prefix}numeric_value" not in fields:
            return frame
        value, mask = (fields[f"{prefix}numeric_value{end}"][real] for end in ("", "_mask"))
        where_given = pl.when(pl.Series(mask)).then
        return frame.with_columns(
            value=where_given(
                pl.Series(as_typed(unscaled[f"{prefix}numeric_value"].numpy()[0][real]))
            ),
            numeric_value=where_given(pl.Series(value)),
        )

    if batch.static_code is not None:
        yield measurements("static_", fields["static_code"] != batch.PAD_INDEX)
    position = np.nonzero(fields["mask"])[0]  # In SEM, that of the measurement's event.
    time = pl.Series("time", fields["time"][position]).cast(TIME).cast(pl.String)
    time = time.str.strip_suffix(".000000")
    if batch.static_mask is not None:
        time = time.set(pl.Series(fields["static_mask"][position]), "static")
    frame = measurements("", fields["mask"]).insert_column(0, time)
    if batch.time_delta_days is not None:
        frame = frame.with_columns(time_delta_days=fields["time_delta_days"][position])
    for name, values in batch.field_tensors.items():
        if values.shape == batch.code.shape:
            frame = frame.with_columns(pl.Series(name, fields[name][fields["mask"]]))
        elif values.ndim == 2:  # In SEM, one for each event.
            frame = frame.with_columns(pl.Series(name, fields[name][position]))
    yield frame


def _lines(frame: pl.DataFrame) -> Iterator[str]:
    rows = [
        ["" if value is None else cell(column, value) for column, value in row.items()]
        for row in frame.iter_rows(named=True)
    ]
    return columns(frame.columns, rows, [kind.is_numeric() for kind in frame.dtypes])
