"""`meds-lightning synthesize`: a made-up hospital cohort, for demos and tests.

Each admission has a hidden severity. It moves the vitals and labs, prompts the treatments, and
decides who dies and how long the others stay, so a model can learn the labels from the first day.
"""

import json
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import meds
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import SECOND, path, whole
from meds_lightning.splits import PatientSplit

_MEASURED = {  # Description, healthy mean, deviation, shift for each unit of severity, hours apart.
    "VITAL//HEART_RATE": ("Heart rate (bpm)", 82, 9, 9, 4),
    "VITAL//MEAN_ARTERIAL_PRESSURE": ("Mean arterial pressure (mmHg)", 84, 8, -7, 4),
    "VITAL//RESPIRATORY_RATE": ("Respiratory rate (per minute)", 18, 3, 2, 4),
    "VITAL//TEMPERATURE": ("Body temperature (Celsius)", 37.1, 0.5, 0.3, 8),
    "LAB//LACTATE": ("Lactate (mmol/L)", 2.2, 0.5, 0.6, 12),
    "LAB//CREATININE": ("Creatinine (mg/dL)", 1.3, 0.3, 0.25, 24),
    "LAB//SODIUM": ("Sodium (mmol/L)", 139, 3, 0, 24),
}
_TREATED = {  # Description, usual dose, and the severity at which half of the rounds give it.
    "TREATMENT//FLUID": ("Intravenous fluid (mL)", 500, 0.7),
    "TREATMENT//ANTIBIOTIC": ("Antibiotic (g)", 2, 1.2),
    "TREATMENT//NOREPINEPHRINE": ("Norepinephrine (mcg/kg/min)", 0.1, 2.0),
}
_DIAGNOSES = ["CELLULITIS", "FRACTURE", "PNEUMONIA", "HEART_FAILURE", "SEPSIS"]  # Mildest first.
_YEAR = 8_766.0  # All times here are hours since 1970.
_PREDICT_AFTER = 24
_SHARD_SUBJECTS = 1_000

_Row = tuple[float | None, str, float | None]


def _admission(
    rng: np.random.Generator, start: float, age: float
) -> tuple[list[_Row], float, bool]:
    """Its rows, its end, and whether it ends in death. Everyone lives through the first day."""
    severity = rng.normal() + (age - 60) / 50
    died = severity + rng.logistic(scale=0.4) > 1.7
    end = start + _PREDICT_AFTER + 1 + rng.lognormal(3.4 + 0.4 * severity, 0.4)
    diagnosis = _DIAGNOSES[int(np.clip(2.5 + severity + rng.normal(), 0, len(_DIAGNOSES) - 1))]
    rows: list[_Row] = [
        (start, "HOSPITAL_ADMISSION", None),
        (start, f"DIAGNOSIS//{diagnosis}", None),
    ]
    for hour in range(0, int(end - start), 4):
        time = start + hour + 0.5
        state = severity + (1.5 if died else -severity - 0.5) * hour / (end - start)
        for code, (_, mean, deviation, shift, every) in _MEASURED.items():
            if hour % every == 0 and rng.random() < 0.9:
                rows.append(
                    (time, code, round(max(rng.normal(mean + shift * state, deviation), 0.1), 1))
                )
        for code, (_, dose, threshold) in _TREATED.items():
            if state + rng.logistic(scale=0.5) > threshold:
                rows.append((time + 0.25, code, dose * rng.choice([0.5, 1, 2])))
    rows.append((end, f"HOSPITAL_DISCHARGE//{'DIED' if died else 'HOME'}", None))
    return rows + [(end, meds.death_code, None)] * bool(died), end, bool(died)


def _subject(
    rng: np.random.Generator, stays: list[tuple[Any, ...]], subject: int
) -> Iterator[_Row]:
    start = round(rng.uniform(45, 53) * _YEAR)
    birth = (start - np.clip(rng.normal(62, 16), 18, 95) * _YEAR) // 24 * 24
    yield None, f"GENDER//{rng.choice(['F', 'M'])}", None
    yield None, "HEIGHT", round(rng.normal(170, 10))
    yield birth, meds.birth_code, None
    while True:
        rows, end, died = _admission(rng, start, (start - birth) / _YEAR)
        yield from rows
        stays.append((subject, start + _PREDICT_AFTER, died, (end - start) / 24))
        if died or rng.random() > 0.3:
            return
        start = round(end + 24 + rng.exponential(_YEAR / 4))


def _timestamps(name: str) -> pl.Expr:
    return ((pl.col(name) * 60).round().cast(pl.Int64) * 60 * SECOND).cast(pl.Datetime("us"))


def write_cohort(out: Path, n_subjects: int, seed: int) -> int:
    """Make `out` a MEDS root with two tasks, and return its number of rows."""
    ids = 100_000 + np.arange(whole("--subjects", n_subjects, 10))
    rng = np.random.default_rng(whole("--seed", seed))
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SettingError(
            f"{out} exists and is not empty. Name a new folder: nothing is overwritten."
        )

    def write(frame: pl.DataFrame, name: str) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        table = frame.to_arrow()  # MEDS asks for `string`, and polars writes `large_string`.
        text = {column: pa.string() for column in frame.select(pl.col(pl.String)).columns}
        kinds = [(each.name, text.get(each.name, each.type)) for each in table.schema]
        pq.write_table(table.cast(pa.schema(kinds)), out / name, compression="zstd")

    splits = PatientSplit((0.7, 0.15, 0.15), seed).assign(pl.DataFrame({"subject_id": ids}))
    schema = {
        "subject_id": pl.Int64,
        "time": pl.Float64,
        "code": pl.String,
        "numeric_value": pl.Float32,
    }
    stays: list[tuple[Any, ...]] = []
    codes = set()
    n_rows = 0
    for (split,), members in splits.sort("subject_id").group_by("split", maintain_order=True):
        for number, shard in enumerate(members.iter_slices(_SHARD_SUBJECTS)):
            rows = [(s, *row) for s in shard["subject_id"] for row in _subject(rng, stays, s)]
            frame = pl.DataFrame(rows, schema, orient="row").with_columns(_timestamps("time"))
            write(frame, f"{meds.data_subdirectory}/{split}/{number}.parquet")
            codes |= set(frame["code"])
            n_rows += len(frame)

    names = ["subject_id", "prediction_time", "boolean_value", "float_value"]
    labels = pl.DataFrame(stays, names, orient="row").sort(names[:2])
    labels = labels.with_columns(
        _timestamps("prediction_time"), pl.col("float_value").cast(pl.Float32)
    )
    write(labels.drop("float_value"), "labels/mortality/0.parquet")
    write(labels.drop("boolean_value"), "labels/stay_days/0.parquet")
    write(splits.sort("subject_id"), meds.subject_splits_filepath)
    described = {code: facts[0] for code, facts in [*_MEASURED.items(), *_TREATED.items()]}
    table = [(code, described.get(code)) for code in sorted(codes)]
    write(pl.DataFrame(table, ["code", "description"], orient="row"), meds.code_metadata_filepath)
    about = {"dataset_name": "meds_lightning synthetic cohort", "meds_version": meds.__version__}
    (out / meds.dataset_metadata_filepath).write_text(json.dumps(about))
    return n_rows


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"meds-lightning {command}", description="Write a synthetic cohort.")
    parser.add_argument("out", help="A new or empty folder, which becomes a MEDS root.")
    parser.add_argument("--subjects", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(args)
    out = path("out", given.out)
    n_rows = write_cohort(out, given.subjects, given.seed)
    tasks = ", ".join(sorted(f"labels/{task.name}" for task in (out / "labels").iterdir()))
    print(f"Wrote {n_rows:,} rows of {given.subjects:,} made-up subjects to {out}, with {tasks}.")
