"""The writer in one process. tests/distributed has it on several."""

from pathlib import Path

import lightning.pytorch
import polars as pl
import pyarrow.parquet as pq
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from polars.testing import assert_frame_equal

from meds_lightning import MEDSClassifier, MEDSPredictionWriter
from meds_lightning.errors import SettingError
from meds_lightning.trainer.predictions import writer
from tests.cohorts import Cohort, labels, rows
from tests.trainer.probes import LAYOUTS, Probe, Probing, trainer

OUT = Path("out/predictions.parquet")


def returning(function):
    model = Probe()
    model.predict_step = lambda batch, batch_idx: function(batch)
    return model


def predict(model, data, path=OUT, **settings):
    trainer(callbacks=MEDSPredictionWriter(path), **settings).predict(model, data)
    return pl.read_parquet(path, glob=False)


def held_out_labels(cohort):
    return cohort.labels.filter(pl.col("subject_id").is_in(cohort.members("held_out")))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning], ids=["new", "old"])
def test_each_label_row_gets_its_own_output(cohort, layout, namespace, monkeypatch):
    class Model(Probing, namespace.LightningModule):
        pass

    monkeypatch.setattr(writer, "_GROUP_BYTES", 64)
    data = cohort.data(labelled=True, batch_size=3, **LAYOUTS[layout])
    expected = held_out_labels(cohort).with_columns(number=pl.int_range(14), subject="subject_id")
    assert_frame_equal(predict(Model(), data, namespace=namespace), expected)
    assert pq.read_metadata(OUT).num_row_groups == 4
    assert list(OUT.parent.iterdir()) == [OUT]


@pytest.mark.parametrize(
    ("transform", "pick"),
    [
        (["subject_id"], lambda batch: batch[0]),
        ({"who": "subject_id"}, lambda batch: batch["who"]),
        (lambda batch: batch.subject_id.numpy(), lambda batch: batch),
    ],
    ids=["tuple", "dict", "function"],
)
def test_any_batch_transform_and_no_labels(cohort, transform, pick):
    data = cohort.data(batch_size=3, group_by_length=True, batch_transform=transform, num_workers=1)
    members = cohort.members("held_out")
    found = predict(returning(pick), data)
    assert found.to_dict(as_series=False) == {"subject_id": members, "prediction": members}


def test_further_axes_become_lists_of_any_width(cohort):
    def outputs(batch):
        numbers = batch.sample_index
        width = int(numbers[0]) // 3
        return {
            "tokens": numbers[:, None] + torch.arange(width),
            "grid": (numbers[:, None] + torch.arange(2 * width)).view(len(numbers), 2, width),
            "ragged": [torch.arange(number) for number in numbers],
            "nothing": torch.zeros(len(numbers), 0),
        }

    found = predict(returning(outputs), cohort.data(batch_size=3))  # Batches of 3, 2 and 2.
    assert found["tokens"].to_list() == [[], [], [], [3], [4], [5], [6]]
    assert found["grid"].to_list() == [[[], []]] * 3 + [[[n], [n + 1]] for n in range(3, 7)]
    assert found["ragged"].to_list() == [list(range(n)) for n in range(7)]
    assert found["nothing"].to_list() == [[]] * 7


def test_types_are_kept_and_half_precision_is_widened(cohort):
    kinds = {
        torch.bool: pl.Boolean,
        torch.int16: pl.Int16,
        torch.bfloat16: pl.Float32,
        torch.float16: pl.Float32,
        torch.float64: pl.Float64,
    }
    model = returning(lambda batch: {str(k): (batch.sample_index % 2).to(k) for k in kinds})
    found = predict(model, cohort.data(), precision="bf16-true")[:, 1:]
    assert found.dtypes == list(kinds.values())
    assert found.rows() == [(number % 2,) * 5 for number in range(7)]


def test_classes_are_written_by_name(tmp_path):
    named = labels((1, 1, "b"), (2, 1, "new"), (2, 2, "a"), (1, 2, "a"), kind="categorical_value")
    cohort = Cohort(rows((1, 0, "A"), (2, 0, "A")), {1: "train", 2: "held_out"}, named)
    data = cohort.write(tmp_path / "meds").data(labelled=True, predict_split="all")
    with pytest.warns(UserWarning, match="training lacks"):
        found = predict(returning(lambda batch: batch.label), data)
    split = pl.Series(["train", "held_out", "held_out", "train"])
    expected = named.with_columns(split=split, prediction=pl.Series([1, -100, 0, 0]))
    assert_frame_equal(found, expected)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_classifier_gives_the_schema_of_meds_evaluation(cohort, precision):
    data = cohort.data(labelled=True)
    assert predict(MEDSClassifier(data.vocab_size), data, precision=precision).schema == {
        "subject_id": pl.Int64,
        "prediction_time": pl.Datetime("us"),
        "boolean_value": pl.Boolean,
        "predicted_boolean_value": pl.Boolean,
        "predicted_boolean_probability": pl.Float32,
    }


def test_a_limit_on_the_batches_is_announced(cohort):
    with pytest.warns(UserWarning, match="only 4 of 7 samples"):
        found = predict(Probe(), cohort.data(batch_size=2), limit_predict_batches=2)
    assert found["number"].to_list() == [0, 1, 2, 3]


def test_one_writer_serves_again_and_takes_an_evaluation_loader(cohort):
    path = Path("a [b]*é.parquet")
    running = trainer(callbacks=MEDSPredictionWriter(path))
    running.predict(Probe(), cohort.data())
    running.predict(Probe(), [cohort.data().val_dataloader()])
    assert pl.read_parquet(path, glob=False)["subject"].to_list() == cohort.members("tuning")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda batch: None, "returned a NoneType"),
        (lambda batch: (batch.code, batch.mask), "returned a tuple"),
        (lambda batch: {}, "empty dict"),
        (lambda batch: {"loss": torch.tensor(1.0)}, r"0 row\(s\) for 'loss', and the batch has 3"),
        (lambda batch: {"text": ["a"] * batch.batch_size}, "a str in the list for 'text'"),
        (lambda batch: batch.code[:1], r"1 row\(s\)"),
        (lambda batch: {"subject_id": batch.subject_id}, "adds itself"),
        (
            lambda batch: {f"k{batch.batch_size}": batch.code},
            r"\['k3'\] for one batch and \['k2'\]",
        ),
        (lambda batch: batch.code if batch.batch_size == 3 else batch.mask, "int64.* and .*bool"),
    ],
)
def test_unusable_outputs_are_refused_and_the_old_file_stays(cohort, outputs, message):
    before = predict(Probe(), cohort.data())
    with pytest.raises(SettingError, match=message):
        predict(returning(outputs), cohort.data(batch_size=3))
    assert list(OUT.parent.iterdir()) == [OUT]
    assert_frame_equal(pl.read_parquet(OUT), before)


def test_a_full_disk_leaves_no_partial_file(cohort, monkeypatch):
    def write_then_fail(self, table):
        write(self, table)
        raise OSError(28, "No space left on device")

    write = pq.ParquetWriter.write_table
    monkeypatch.setattr(pq.ParquetWriter, "write_table", write_then_fail)
    with pytest.raises(OSError, match="No space"):
        predict(Probe(), cohort.data())
    assert not list(OUT.parent.iterdir())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("meds/data/0.parquet", "within data_dir"),
        ("meds/data/new/out.parquet", "within data_dir"),
        ("link/out.parquet", "within data_dir"),
        ("meds/labels/out.parquet", "within task_labels_dir"),
        ("meds/metadata/subject_splits.parquet", "so it is left alone"),
        ("folder.parquet", "so it is left alone"),
        ("notes/out.parquet", "cannot be written"),
    ],
)
def test_a_path_that_would_do_harm_is_refused_before_the_model_runs(cohort, path, message):
    data = cohort.write(Path("meds")).data(labelled=True, cache_dir=cohort.root / ".meds_lightning")
    Path("link").symlink_to("meds/data")
    Path("folder.parquet").mkdir()
    Path("notes").touch()
    before = {file: file.is_file() and file.read_bytes() for file in Path("meds").rglob("*")}
    with pytest.raises(SettingError, match=message):
        predict(returning(lambda batch: pytest.fail("The model ran.")), data, path)
    assert before == {
        file: file.is_file() and file.read_bytes() for file in Path("meds").rglob("*")
    }


def test_only_parquet_files_and_our_own_loaders_are_taken(cohort):
    with pytest.raises(SettingError, match=r"output_path='out\.csv' is not valid"):
        MEDSPredictionWriter("out.csv")
    data = cohort.data()
    for loaders in (data.val_dataset.get_dataloader(), [data.val_dataloader()] * 2):
        model = Probe()
        model.predict_step = lambda batch, batch_idx, dataloader_idx=0: batch.code
        with pytest.raises(SettingError, match="cannot tell which samples"):
            predict(model, loaders)


def test_meds_evaluation_accepts_the_classifiers_file(cohort):
    schema = pytest.importorskip("meds_evaluation.schema").PredictionSchema
    data = cohort.data(labelled=True)
    table = predict(MEDSClassifier(data.vocab_size), data).to_arrow()
    schema.validate(table)
    assert len(table) == len(data.predict_dataset)


def test_a_stock_writer_can_save_and_load_its_batch_indices(cohort):
    class Saving(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
            torch.save(batch_indices, "batch.pt")

        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            torch.save(batch_indices, "epoch.pt")

    found = trainer(callbacks=[Saving("batch_and_epoch")]).predict(
        Probe(), cohort.data(batch_size=2)
    )
    served = [batch["number"].tolist() for batch in found]
    assert torch.load("epoch.pt", weights_only=True) == [served]
    assert torch.load("batch.pt", weights_only=True) == served[-1]
