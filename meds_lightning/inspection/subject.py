"""One subject's samples, decoded from the very batches that the model gets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.batches import Gather, MEDSBatch
from meds_lightning.data import MEDSData
from meds_lightning.errors import SettingError
from meds_lightning.inspection.scope import in_source_units
from meds_lightning.inspection.terminal import brief, columns
from meds_lightning.inspection.wording import cell, printable
from meds_lightning.loading.plan import Step
from meds_lightning.source.columns import TIME
from meds_lightning.split_names import ALL
from meds_lightning.transforms import Vocabulary


def subject_lines(data: MEDSData, subject_id: int) -> Iterator[str]:
    """Random windows are those of the first epoch."""
    subjects = data._data.events.subjects
    row = subjects.filter(subjects["subject_id"].to_numpy() == subject_id)
    if row.is_empty():
        raise SettingError(
            f"There is no subject {subject_id} in {data._preparation.data_dir}. "
            "Give --subject a subject_id from its shards."
        )
    split = row["split"].item() or ALL
    dataset = data.dataset(split)
    source, names = dataset._source, data.vocabulary.to_frame().select("code", "description")
    own = np.flatnonzero(source.records.subject_id[source.samples.record] == subject_id)
    place = f"no split, so only {ALL!r} serves it" if split == ALL else printable(split)
    yield f"Subject {subject_id} is in {place}, with {len(own):,} sample(s)."
    if not len(own):
        yield "It has no usable label, or train_fraction or min_seq_len leaves it out."

    # Times help the reader, whether or not the model gets them.
    gather = replace(source, layout=replace(source.layout, include_time=True))
    for index, facts in zip(own.tolist(), dataset._identify(own).rows(named=True), strict=True):
        batch = gather(Step(np.array([index])))
        yield from ("", f"Sample {index:,}: {_window(source, index)}")
        del facts["subject_id"]
        if batch.age_years is not None:
            facts["age_years"] = round(batch.age_years.item(), 1)
        yield from (f"  {name}: {printable(str(value))}" for name, value in facts.items())
        for frame in _decoded(batch, data.vocabulary, names):
            if len(frame):
                yield from ("", *_lines(brief(frame)))


def _window(source: Gather, index: int) -> str:
    if not (history := source.samples.length[index]):
        return "no visible history"
    [first], [length] = source.windows.cut(source.samples, np.array([index]), source.seed, 0)
    unit = "events" if source.layout.batch_mode == "SEM" else "measurements"
    return f"{unit} {first + 1:,} to {first + length:,} of {history:,}"


def _decoded(
    batch: MEDSBatch, vocabulary: Vocabulary, names: pl.DataFrame
) -> Iterator[pl.DataFrame]:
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
            value=where_given(pl.Series(in_source_units(vocabulary, code, value))),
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
    yield frame


def _lines(frame: pl.DataFrame) -> Iterator[str]:
    rows = [
        ["" if value is None else cell(column, value) for column, value in row.items()]
        for row in frame.iter_rows(named=True)
    ]
    return columns(frame.columns, rows, [kind.is_numeric() for kind in frame.dtypes])
