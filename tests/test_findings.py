"""What the shared mechanisms give alike, whichever way they are reached."""

import polars as pl
import pytest
import torch
from lightning.pytorch import Trainer

from meds_lightning import (
    MEDSClassifier,
    MEDSDataModule,
    MEDSEncoder,
    MEDSPredictionWriter,
    NextCodeModel,
)
from meds_lightning.errors import DataError, DataWarning, SettingWarning
from meds_lightning.evaluation import evaluate
from meds_lightning.findings import ALL, COUNT, Finding, Tally, from_json, report_lines, to_json
from meds_lightning.models import PretrainedWeights
from tests.hospitals import write_site

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"), seed=0) / "meds"


def trained(data, path, learning_rate=1e-3, **settings):
    model = NextCodeModel(data.vocab_size, learning_rate=learning_rate)
    trainer = Trainer(max_steps=1, limit_val_batches=0, **QUIET, **settings)
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    return model


def test_a_finding_hides_a_small_count_and_survives_the_cache():
    finding = Finding("late", ALL, 1_200, f"{COUNT} labels are late.", n_subjects=3)
    assert finding.show() == "1,200 labels are late."
    assert finding.show(min_count=4) == "some labels are late."
    assert from_json(to_json([finding])) == [finding]


def test_the_tallies_of_shards_add_up_to_findings():
    first, second = Tally(), Tally()
    first.note(2, "rows cut")
    second.note(3, "rows cut")
    second.note(0, "rows added")
    second.about("step").doubt(1, "odd one")
    total = Tally.of(first.to_list(), second.to_list())
    assert report_lines(total.findings()) == ["  step: 1 odd one", "  5 rows cut"]


def test_one_file_has_the_same_classes_with_a_name_and_without(site, tmp_path):
    lines = [f"{n},2030-01-01T00:00:00,{['low', 'high', 'NA'][n % 3]}" for n in range(40)]
    path = tmp_path / "labels.csv"
    path.write_text("\n".join(["subject_id,prediction_time,categorical_value", *lines]))
    served = []
    for labels in ({"task_labels_dir": path}, {"tasks": {"level": path}}):
        data = MEDSDataModule(site, **labels, batch_size=40)
        with pytest.warns(DataWarning, match="NA or the like|missing"):
            [batch] = data.test_dataloader()
        assert data.classes == ["high", "low"]
        served.append(batch.categorical_value.tolist())
    assert served == [[[1, 0, -100][n % 3] for n in range(4, 40, 5)]] * 2


def test_the_encoder_warns_of_a_code_map_that_misses_by_case(site, tmp_path):
    MEDSDataModule(site).save_fit(tmp_path / "fit")
    (tmp_path / "map.csv").write_text("code,to,factor\ntemp,TEMP,0.5\n")
    encoder = MEDSEncoder(tmp_path / "fit", code_map=tmp_path / "map.csv")
    rows = pl.read_parquet(next((site / "data").rglob("*.parquet")))
    with pytest.warns(SettingWarning, match="'temp' for 'Temp'"):
        encoder.encode(rows.with_columns(pl.col("code").replace("TEMP", "Temp")))


def test_the_encoder_gives_none_for_the_label_of_a_batch_transform(site, tmp_path):
    MEDSDataModule(site).save_fit(tmp_path / "fit")
    rows = pl.read_parquet(next((site / "data").rglob("*.parquet")))
    code, label = MEDSEncoder(tmp_path / "fit", batch_transform=["code", "label"]).encode(rows)
    assert label is None
    assert code.equal(MEDSEncoder(tmp_path / "fit").encode(rows).code)


def test_of_two_pretrained_weights_the_later_one_wins(site, tmp_path):
    data, paths = MEDSDataModule(site), [tmp_path / "first.ckpt", tmp_path / "second.ckpt"]
    _, second = (trained(data, path) for path in paths)
    callbacks = [PretrainedWeights(path) for path in paths]
    model = trained(data, tmp_path / "tuned.ckpt", learning_rate=0.0, callbacks=callbacks)
    torch.testing.assert_close(model.embed.state_dict(), second.embed.state_dict())


def test_evaluate_takes_the_classes_from_the_file_and_never_guesses_them(site, tmp_path):
    """Training has a, b and c. The held-out subjects have b, c and d."""
    labels = pl.DataFrame({"subject_id": range(40)}).with_columns(
        prediction_time=pl.datetime(2030, 1, 1),
        categorical_value=pl.Series(["abcd"[n % 3 + (n % 5 == 4)] for n in range(40)]),
    )
    labels.write_parquet(tmp_path / "labels.parquet")
    data = MEDSDataModule(site, task_labels_dir=tmp_path / "labels.parquet")
    path = tmp_path / "out.parquet"
    trainer = Trainer(max_steps=1, callbacks=[MEDSPredictionWriter(path)], **QUIET)
    model = MEDSClassifier(data.vocab_size, num_classes=3)
    trainer.fit(model, data)
    trainer.predict(model, data)
    told = evaluate(
        pl.read_parquet(path), n_resamples=5, classes={"categorical_value": list("abc")}
    )
    assert evaluate(path, n_resamples=5).equals(told)
    with pytest.raises(DataError, match="Pass classes="):
        evaluate(pl.read_parquet(path), n_resamples=5)
