"""Stored identity is declared: neither a move nor a new field changes a key."""

from dataclasses import dataclass

import pytest

import meds_lightning
from meds_lightning import PatientSplit, signals, trajectories
from meds_lightning.settings import recipes
from meds_lightning.settings.recipes import Recipe, identify, plain, revive, stored_as
from meds_lightning.splits import RawSplit

RELEASED = {"class_path": "meds_lightning.Example", "init_args": {"seed": 1}}


@pytest.fixture
def extended(monkeypatch):
    """A class as a later release might have it: moved, renamed, and with one more field."""
    monkeypatch.setattr(recipes, "DECLARED", {})

    @stored_as("meds_lightning.Example", "seed")
    @dataclass(frozen=True)
    class Renamed(Recipe):
        seed: int = 0
        groups: tuple[str, ...] = ()

    return Renamed


def test_a_new_field_is_stored_only_when_it_is_used(extended):
    assert identify(extended(1), str) == RELEASED | {"version": 1}
    assert plain(extended(0))["init_args"] == {"seed": 0}
    assert plain(extended(1, ("a",)))["init_args"] == {"seed": 1, "groups": ["a"]}
    assert revive(Recipe, "split", RELEASED) == extended(1)


def test_a_users_subclass_keeps_its_key_too(extended):
    @dataclass(frozen=True)
    class Own(extended):
        note: str = ""

    @dataclass(frozen=True)
    class OtherDefault(extended):
        groups: tuple[str, ...] = ("a",)

    assert plain(Own(1))["init_args"] == {"seed": 1, "note": ""}
    assert plain(Own(1))["class_path"].startswith(__name__)
    assert plain(OtherDefault(1))["init_args"] == {"seed": 1, "groups": ["a"]}


def test_every_recipe_of_ours_is_declared_under_its_public_name():
    public = {
        f"{module.__name__}.{name}": value
        for module in (meds_lightning, signals, trajectories)
        for name in module.__all__
        if Recipe in getattr(value := getattr(module, name), "__mro__", ())
        and not getattr(value, "__abstractmethods__", ())
        and name not in ("Field", "Target")  # Bases, for classes of users' own.
    }
    assert public | {"meds_lightning.RawSplit": RawSplit} == recipes.DECLARED


def test_the_first_fields_are_stored_even_at_their_defaults():
    assert plain(PatientSplit())["init_args"] == {"ratios": [0.8, 0.1, 0.1], "seed": 0}
