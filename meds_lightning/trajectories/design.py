"""The settings that shape trajectories, checked."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meds_lightning.cache import Fingerprint
from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import flag, pattern
from meds_lightning.settings.recipes import Recipe, identify, plain, revive
from meds_lightning.trajectories.actions import Action, ActionColumn
from meds_lightning.trajectories.derived import Derived
from meds_lightning.trajectories.episodes import Boundaries
from meds_lightning.trajectories.features import Age, Feature, Indicator, StateColumns, Total
from meds_lightning.trajectories.infusions import Infusion
from meds_lightning.trajectories.rates import InfusionRate


@dataclass(frozen=True)
class Design:
    boundaries: Boundaries
    features: dict[str, StateColumns]
    actions: dict[str, ActionColumn]
    normalize: bool

    @classmethod
    def checked(
        cls, boundaries: Boundaries, features: object, actions: object, normalize: object
    ) -> "Design":
        features = _named(
            "features", features, Feature, Indicator, Age, Total, InfusionRate, Derived
        )
        actions = _named("actions", actions, Action, Infusion)
        names = Counter(
            column for name, each in features.items() for column in each.column_names(name)
        )
        twice = [name for name, n in names.items() if n > 1]
        if twice:
            raise SettingError(f"features: {twice[0]!r} is also the name of a mask. Rename it.")
        earlier = {name: each for name, each in features.items() if not isinstance(each, Derived)}
        for name, each in features.items():
            if isinstance(each, Derived):
                each.check(f"features[{name!r}]", earlier, boundaries.step)
                earlier[name] = each
        return cls(boundaries, features, actions, flag("normalize", normalize))

    @cached_property
    def columns(self) -> dict[str, bool]:
        """The name of each column of a state, and whether it is imputed and scaled."""
        named = (each.column_names(name) for name, each in self.features.items())
        return {name: scaled and self.normalize for own in named for name, scaled in own.items()}

    @cached_property
    def action_sizes(self) -> list[int | None]:
        return [action.n_choices for action in self.actions.values()]

    @cached_property
    def quantile_bins(self) -> dict[str, int]:
        """The actions whose edges are fitted, with their numbers of bins."""
        return {name: a.bins for name, a in self.actions.items() if isinstance(a.bins, int)}

    @property
    def extra_columns(self) -> list[str]:
        return sorted({name for each in self._recipes for name in each.extra_columns})

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """What a state and an action are. Which episodes are served is no part of it."""
        settings = self.describe()
        meaning = {name: settings[name] for name in ("step", "features", "actions", "normalize")}
        return meaning | {"versions": [plain(each.version) for each in self._recipes]}

    @property
    def _recipes(self) -> list[StateColumns | ActionColumn]:
        return [*self.features.values(), *self.actions.values()]

    def describe(self) -> dict[str, Any]:
        """In built-in types. Cache keys hold this, so a new setting joins only when it is used."""
        bounds = self.boundaries
        return plain(
            {
                "episode_start": bounds.episode_start,
                "episode_end": bounds.episode_end,
                "death_codes": bounds.death_codes,
                "step": f"{bounds.step / 1e6:.15g}s",
                "max_steps": bounds.max_steps,
                "features": self.features,
                "actions": self.actions,
                "normalize": self.normalize,
            }
        )

    def cache_settings(self) -> dict[str, Any]:
        """`describe`, and for a user's subclasses also their versions and their files' contents."""
        columns = self._recipes
        identities = [identify(each, lambda path: Fingerprint.of(path).digest) for each in columns]
        is_described = identities == [plain(each) | {"version": 1} for each in columns]
        return self.describe() | ({} if is_described else {"identities": identities})


def _named(argument: str, given: object, *kinds: type[Any]) -> dict[str, Any]:
    """An object of one of these kinds for each name. A bare string makes one of the first."""
    if not (isinstance(given, Mapping) and given and all(isinstance(key, str) for key in given)):
        raise SettingError(
            f"{argument}={given!r} is not valid: use a mapping from one or more names to regular "
            "expressions or objects, such as {'name': '^LAB//220045//'}."
        )
    named = {}
    for name, value in given.items():
        setting = f"{argument}[{name!r}]"
        if isinstance(value, str):
            value = kinds[0](pattern(setting, value))
        elif isinstance(value, Mapping) and "class_path" in value:
            value = revive(Recipe, setting, value)
        if not isinstance(value, kinds):
            raise SettingError(
                f"{setting}={value!r} is not valid: use a regular expression, or an object of one "
                f"of the classes {', '.join(kind.__name__ for kind in kinds)}."
            )
        named[name] = value
    return named
