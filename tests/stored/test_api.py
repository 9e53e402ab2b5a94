"""A program that was written against the last release still finds all that it calls."""

import pytest

from tests.stored.api import RELEASED, stub

griffe = pytest.importorskip("griffe")


def breaks(old, new):
    with griffe.temporary_visited_module(old) as old, griffe.temporary_visited_module(new) as new:
        return [each.explain() for each in griffe.find_breaking_changes(old, new)]


def test_no_released_name_or_signature_is_broken():
    found = breaks(RELEASED.read_text(), stub())
    # Only a DataModule can make a MEDSDataset: its constructor never took public objects.
    found = [each for each in found if "MEDSDataset.__init__" not in each]
    # The changelog names these. The reference listed them, and no page of the manual did.
    removed = ("keeps_events", "learns_from_events", "has_matched", "on_fit_start")
    found = [each for each in found if not any(f"{name}:" in each for name in removed)]
    # Only the package calls these, with objects of its own.
    internal = (".filler(", ".states_at(", ".doses_at(", ".courses(")
    found = [each for each in found if not any(name in each for name in internal)]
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
