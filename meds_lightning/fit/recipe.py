"""The settings that say what a fit of events learns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, get_args

from meds_lightning.errors import SettingError
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.learnt import Fit, Normalization, UnknownCodes, identify_all
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import revive
from meds_lightning.transforms import Transform
from meds_lightning.transforms.sorting import sorting_before_tokens


@dataclass(frozen=True)
class FitRecipe:
    """None means the default, or that of `fitted_from`."""

    transforms: tuple[Transform, ...]
    normalization: Normalization | None
    unknown_codes: UnknownCodes | None
    columns: tuple[SourceColumn, ...] = ()
    """The source's columns that fields serve."""
    extends: bool = False
    """Whether a borrowed fit grows by the codes and columns that it lacks."""

    @classmethod
    def checked(
        cls,
        transforms: object,
        normalization: Normalization | None,
        unknown_codes: UnknownCodes | None,
        extend_fit: bool = False,
    ) -> "FitRecipe":
        if not (transforms is None or arguments.is_list(transforms)):
            raise SettingError(f"transforms={transforms!r} is not valid: use a list of Transforms.")
        revived = [revive(Transform, "transforms", each) for each in transforms or ()]
        return cls(
            sorting_before_tokens(revived),
            arguments.one_of("normalization", normalization, (*get_args(Normalization), None)),
            arguments.one_of("unknown_codes", unknown_codes, (*get_args(UnknownCodes), None)),
            extends=arguments.flag("extend_fit", extend_fit),
        )

    def with_columns(self, columns: Iterable[SourceColumn]) -> "FitRecipe":
        return replace(self, columns=tuple(sorted(set(columns))))

    def settings(self) -> dict[str, Any]:
        """As a new fit holds them."""
        settings: dict[str, Any] = {
            "transforms": identify_all(self.transforms),
            "normalization": self.normalization or "zscore",
            "unknown_codes": self.unknown_codes or "unk",
        }
        if self.columns:
            settings["columns"] = [list(column) for column in self.columns]
        return settings

    def following(self, fit: Fit) -> "FitRecipe":
        """With the transforms of a borrowed fit. Settings that contradict it are refused."""
        for name in ("normalization", "unknown_codes"):
            if getattr(self, name) not in (None, fit.settings[name]):
                raise SettingError(
                    f"{name}={getattr(self, name)!r} differs from the {fit.settings[name]!r} of "
                    f"fitted_from. Leave {name} out: the fit brings its own."
                )
        return replace(self, transforms=fit.match(self.transforms))
