"""The name and the version that each stored format starts with."""

from collections.abc import Mapping
from typing import Any

from meds_lightning.errors import MismatchError


def check_format(state: Mapping[str, Any], name: str, version: int) -> None:
    """Refuse another format, or a later version of this one."""
    if state.get("format") != name:
        raise MismatchError(f"This is not a {name} state. Pass what state_dict() returned.")
    if state["version"] > version:
        raise MismatchError(
            f"This {name} state has format version {state['version']}, and this release reads up "
            f"to {version}. Upgrade meds_lightning."
        )
