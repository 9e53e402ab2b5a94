"""The standard names of splits, and the other ways that people spell them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from meds_lightning.errors import SettingError
from meds_lightning.findings import ALL as ALL
from meds_lightning.findings import Finding
from meds_lightning.settings.spelling import misspelled

# As in the `meds` package, whose import takes a quarter of a warm `prepare`.
TRAIN, TUNING, HELD_OUT = "train", "tuning", "held_out"

_ALIASES = {
    "training": TRAIN,
    "tune": TUNING,
    "val": TUNING,
    "valid": TUNING,
    "validation": TUNING,
    "test": HELD_OUT,
    "testing": HELD_OUT,
    "holdout": HELD_OUT,
    "heldout": HELD_OUT,
    "held out": HELD_OUT,
    "held-out": HELD_OUT,
}


def is_standard(name: str) -> bool:
    return name.strip().lower() in {TRAIN, TUNING, HELD_OUT, *_ALIASES}


def standardize(names: Iterable[str]) -> dict[str, str]:
    """Each name in lower case, and an alias as its standard name unless that would merge splits."""
    lowered = {name: name.strip().lower() for name in names}
    claims = Counter(_ALIASES.get(name, name) for name in set(lowered.values()))
    safe = {alias: meaning for alias, meaning in _ALIASES.items() if claims[meaning] == 1}
    return {name: safe.get(lower, lower) for name, lower in lowered.items()}


def misspelled_splits(names: Iterable[str]) -> Iterator[Finding]:
    """For each name that is nearly a usual one. One with a number, as `test2`, is meant to be."""
    for name in names:
        if is_standard(name) or name[-1:].isdigit():
            continue
        usual = misspelled(name, (TRAIN, TUNING, HELD_OUT, *_ALIASES))
        if usual:
            meant = _ALIASES.get(usual, usual)
            text = (
                f"{name!r} is read as a split of its own, so its subjects are not in {meant!r}. "
                "If it is a typing error, correct it in the split file or the folder's name."
            )
            yield Finding("misspelled_split", name, None, text)


def resolve_split(name: str, existing: Collection[str]) -> str:
    """The existing split, or `ALL`, that a user means by `name`."""
    lower = name.strip().lower()
    for candidate in (name, lower, _ALIASES.get(lower, lower)):
        if candidate == ALL or candidate in existing:
            return candidate
    found = (
        f"The splits are {', '.join(sorted(existing))}" if existing else "The data has no splits"
    )
    raise SettingError(
        f"There is no {name!r} split. {found}. Ask for one that exists, or for {ALL!r} (as in "
        f"test_split={ALL!r}), or pass a split that makes it, such as split=PatientSplit()."
    )
