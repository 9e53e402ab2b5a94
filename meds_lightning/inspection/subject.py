"""One subject's samples, decoded from the very batches that the model gets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.batches import MEDSBatch
from meds_lightning.data import MEDSData
from meds_lightning.errors import SettingError
from meds_lightning.inspection.scope import in_source_units
from meds_lightning.inspection.terminal import brief, columns
from meds_lightning.inspection.wording import cell, printable
from meds_lightning.loading.plan import Step
from meds_lightning.source.columns import TIME
from meds_lightning.split_names import ALL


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
    unit = "events" if source.layout.batch_mode == "SEM" else "measurements"
    for index, facts in zip(
        own.tolist(),
        dataset._identify(own).drop("subject_id").rows(named=True) or [{}] * len(own),
        strict=True,
    ):
        batch = gather(Step(np.array([index])))
        [first], [length] = source.windows.cut(source.samples, np.array([index]), source.seed, 0)
        history = source.samples.length[index]
        window = f"{unit} {first + 1:,} to {first + length:,} of {history:,}"
        yield from ("", f"Sample {index:,}: {window if history else 'no visible history'}")
        if batch.age_years is not None:
            facts = facts | {"age_years": round(batch.age_years.item(), 1)}
        yield from (f"  {name}: {printable(str(value))}" for name, value in facts.items())
        for frame in _decoded(data, batch, names):
            rows = [[_cell(*item) for item in row.items()] for row in frame.rows(named=True)]
            if rows:
                yield ""
                yield from columns(
                    frame.columns, rows, [kind.is_numeric() for kind in frame.dtypes]
                )


def _decoded(data: MEDSData, batch: MEDSBatch, names: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The statics, if they have fields of their own, and then the window."""
    fields = {name: value.numpy()[0] for name, value in batch.items() if name != "max_seqlen"}

    def measurements(prefix: str, real: Array) -> pl.DataFrame:
        code = fields[f"{prefix}code"][real]
        frame = names[code].select(pl.Series(f"{prefix}id", code), pl.all())
        if f"{prefix}numeric_value" in fields:
            value, mask = (fields[f"{prefix}numeric_value{end}"][real] for end in ("", "_mask"))
            values = {
                "value": in_source_units(data.vocabulary, code, value),
                "numeric_value": value,
            }
            frame = frame.with_columns(
                pl.when(pl.Series(mask)).then(pl.Series(array)).alias(name)
                for name, array in values.items()
            )
        return frame

    if batch.static_code is not None:
        yield brief(measurements("static_", fields["static_code"] != batch.PAD_INDEX))
    position = np.nonzero(fields["mask"])[0]  # In SEM, that of the measurement's event.
    is_timed = ~fields["static_mask"][position] if "static_mask" in fields else position >= 0
    time = pl.when(pl.Series(is_timed)).then(pl.Series(fields["time"][position]).cast(TIME))
    frame = measurements("", fields["mask"]).select(
        time.cast(pl.String).str.strip_suffix(".000000").fill_null("static").alias("time"), pl.all()
    )
    if "time_delta_days" in fields:
        frame = frame.with_columns(time_delta_days=fields["time_delta_days"][position])
    yield brief(frame)


def _cell(column: str, value: object) -> str:
    return "" if value is None else cell(column, value)
