"""A program that was written against the last release still finds all that it calls."""

from importlib import import_module

import pytest

import meds_lightning
from tests.stored.api import RELEASED, stub

griffe = pytest.importorskip("griffe")


def breaks(old, new):
    with griffe.temporary_visited_module(old) as old, griffe.temporary_visited_module(new) as new:
        return [each.explain() for each in griffe.find_breaking_changes(old, new)]


def test_no_released_name_or_signature_is_broken():
    found = breaks(RELEASED.read_text(), stub())
    # Only a DataModule can make a MEDSDataset: its constructor never took public objects.
    found = [each for each in found if "MEDSDataset.__init__" not in each]
    # The input settings and fit_in_checkpoint are None when they are not given.
    assert [each for each in found if not each.endswith("-> None")] == []


@pytest.mark.parametrize(
    ("released", "changed"),
    [
        ("batch_size=32", "batch_size=16"),
        ("subset_seed=0", "subset=0"),
        ("def save_fit(self, path)", "def save_fit(self, path, force)"),
        ("vocab_size: object", "n_ids: object"),
        ("class QuantileBins", "class Bins"),
        ("is_a_ValueError", "is_a_TypeError"),
    ],
)
def test_a_break_is_noticed(released, changed):
    assert breaks(stub(), stub().replace(released, changed))


@pytest.mark.parametrize(
    "path",
    [
        "batches.MEDSBatch",
        "cli.training.MEDSCLI",
        "datamodule.MEDSDataModule",
        "dataset.MEDSDataset",
        "predictions.MEDSPredictionWriter",
        "splits.PatientSplit",
        "transforms.Transform",
    ],
)
def test_a_class_is_still_in_the_module_that_first_had_it(path):
    module, _, name = path.rpartition(".")
    assert getattr(import_module(f"meds_lightning.{module}"), name) is getattr(meds_lightning, name)
