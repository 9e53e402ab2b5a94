from math import inf, nan

import numpy as np
import polars as pl
import pytest
import torch

from meds_lightning import QuantileBins
from meds_lightning.errors import SettingError
from tests.cohorts import Cohort, rows, write
from tests.transforms.reading import histories, meaning, report, values, whole_batch

TWO = {1: "train", 2: "train", 3: "held_out"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """In training, `b` has the values 1, 2, 3, 4 and 10, one of them static."""
    training = (1, None, "b", 1), (1, 0, "b", 2), (1, 0, "é"), (1, 1, "<unk>"), (2, 0, "Z", 5)
    more = (2, 1, "b", 3), (2, 2, "b", 4), (2, 3, "b", 10), (2, 4, "b", inf), (2, 5, "b", nan)
    held_out = (3, 0, "b", 7), (3, 0, "Z", 8), (3, 0, "é", 9), (3, 0, "new", 9), (3, 0, "b")
    cohort = Cohort(rows(*training, *more, *held_out), TWO).write(tmp_path_factory.mktemp("small"))
    described = pl.DataFrame({"code": ["b", "absent"], "description": ["Bilirubin", "?"]})
    write(described, cohort.root / "metadata" / "codes.parquet")
    return cohort


def test_ids(small):
    data = small.data()
    vocabulary = data.vocabulary
    assert [vocabulary[code] for code in ("<unk>", "Z", "b", "é")] == [1, 2, 3, 4]
    assert (vocabulary.unknown_index, data.vocab_size) == (5, 6)
    assert "new" not in vocabulary
    assert whole_batch(data, "held_out").code.tolist() == [[3, 2, 4, 5, 3]]
    dropping = small.data(unknown_codes="drop")
    assert (dropping.vocabulary.unknown_index, dropping.vocab_size) == (None, 5)
    assert histories(dropping, "held_out") == [["b", "Z", "é", "b"]]
    assert dropping.vocabulary.to_frame()["code"].to_list() == ["<pad>", "<unk>", "Z", "b", "é"]


def test_decode_keeps_the_nesting(small):
    vocabulary = small.data().vocabulary
    assert vocabulary.decode(3) == vocabulary.decode(torch.tensor(3)) == "b"
    assert vocabulary.decode(torch.tensor([[2, 0], [5, 3]])) == [["Z", "<pad>"], ["<unk>", "b"]]
    assert vocabulary.decode([]) == []
    for wrong in (-100, [6], [1.5]):
        with pytest.raises(SettingError, match="from 0 to 5"):
            vocabulary.decode(wrong)


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [("zscore", [(7 - 4) / 10**0.5, 8 - 5]), ("robust", [(7 - 3) / 2, 8 - 5]), ("none", [7, 8])],
)
def test_values_are_normalised_and_can_be_turned_back(small, normalization, expected):
    data = small.data(normalization=normalization)
    assert values(data, "held_out") == pytest.approx([*expected, None, None, None])
    batch = whole_batch(data, "held_out")
    restored = data.vocabulary.denormalize(batch.code, batch.numeric_value)
    torch.testing.assert_close(restored[batch.numeric_value_mask], torch.tensor([7.0, 8.0]))
    np.testing.assert_allclose(data.vocabulary.denormalize([3, 2, 0], [*expected, 0]), [7, 8, 0])
    assert data.vocabulary.to_frame().columns == small.data().vocabulary.to_frame().columns


def test_the_frame(small):
    data = small.data()
    assert data.vocabulary.to_frame()["index"].to_list() == list(range(6))
    found = meaning(data, "count", "n_subjects", "n_values", "mean", "std", "description")
    assert found["b"] == (7, 2, 5, pytest.approx(4), pytest.approx(10**0.5), "Bilirubin")
    assert found["Z"] == (1, 1, 1, 5, 0, None)
    assert found["é"] == (1, 1, 0, None, None, None)
    binned = small.data(transforms=[QuantileBins()])
    assert meaning(binned, "description")["b//BIN_0"] == ("Bilirubin",)


def test_what_is_masked_is_counted(small):
    text = report(small.data())
    assert "2 values masked, as they are not finite" in text
    assert "2 values masked, as their code has none in training" in text
    assert "1 rows stored with the unknown code" in text


@pytest.mark.parametrize("n_shards", [1, 3])
@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([10_000, 10_001, 10_002], [-1.2247, 0, 1.2247]),
        ([16_000_000, 16_000_001, 16_000_002], [-1.2247, 0, 1.2247]),
        ([-3e38, 0, 3e38], [-1.2247, 0, 1.2247]),
        ([0.1, 0.1, 0.1], [0, 0, 0]),
    ],
)
def test_moments_are_stable(tmp_path, n_shards, numbers, expected):
    cohort = Cohort(rows(*((s, 0, "A", n) for s, n in enumerate(numbers))))
    assert values(cohort.write(tmp_path, n_shards).data()) == pytest.approx(expected, abs=1e-4)


def test_an_extreme_value_stays_finite(tmp_path):
    cohort = Cohort(rows((1, 0, "A", 0), (2, 0, "A", 1e-30), (3, 0, "A", 1e30)), TWO)
    assert values(cohort.write(tmp_path).data(), "held_out") == [np.finfo(np.float32).max]


def test_a_missing_value_is_denormalized_to_nan(cohort):
    data = cohort.data()
    batch = next(iter(data.train_dataloader()))
    code, value, mask = batch.code, batch.numeric_value, batch.numeric_value_mask
    restored = data.vocabulary.denormalize(code, value, mask)
    assert restored.isnan().equal(~mask)
    assert restored[mask].equal(data.vocabulary.denormalize(code, value)[mask])
    as_arrays = data.vocabulary.denormalize(code.numpy(), value.numpy(), mask.numpy())
    np.testing.assert_allclose(as_arrays, restored, rtol=1e-5, atol=1e-5)
