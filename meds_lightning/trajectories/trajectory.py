"""One episode, as NumPy arrays."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError

_GIVEN = "given as an array"
T = TypeVar("T", bound="PatientTrajectory")


@dataclass(eq=False, repr=False)
class PatientTrajectory:
    """T steps of one episode. Action k is taken in state k, and reward k is what follows it.

    Construction copies the arrays, and the top level of `metadata`.

    Args:
        timestamps: (T,), the time of each state in Unix seconds.
        states: (T, D), what was observed before each action.
        actions: (T, A), or (T,) for one column.
        rewards: (T,), what followed each action.
        terminals: (T,). True on the last step of a finished episode, and nowhere else.
        subject_id: Whose episode it is.
        admission_id: The id of the stay.
        metadata: What rewards and exports read, such as `died` and `action_sizes`.
        final_state: (D,), the observation after the last action.
    """

    timestamps: Array
    states: Array
    actions: Array
    rewards: Array
    terminals: Array
    subject_id: int | str | None = None
    admission_id: int | str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    final_state: Array | None = None

    def __post_init__(self) -> None:
        timestamps = np.asarray(self.timestamps)
        if timestamps.dtype.kind == "M":
            timestamps = (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        self.timestamps = _array("timestamps", timestamps, ("T",))
        n = len(self.timestamps)
        if not n:
            raise SettingError("timestamps is empty: a trajectory needs at least one step.")
        actions = np.asarray(self.actions)
        self.actions = _array(
            "actions", actions[:, None] if actions.ndim == 1 else actions, (n, "A")
        )
        self.states = _floats(_array("states", self.states, (n, "D")))
        self.rewards = _floats(_array("rewards", self.rewards, (n,)))
        terminals = _array("terminals", self.terminals, (n,))
        if not np.isin(terminals, (0, 1)).all():
            raise SettingError("terminals holds values other than True and False, or 1 and 0.")
        self.terminals = terminals.astype(bool)
        if self.terminals[:-1].any():
            raise SettingError(
                f"terminals is True at step {self.terminals.argmax()} of {n}, and only the last "
                "step can be terminal. Make one trajectory for each episode."
            )
        if self.final_state is not None:
            shape = self.states.shape[1:]
            self.final_state = _floats(_array("final_state", self.final_state, shape))
        self.metadata = dict(self.metadata)

    @property
    def n_steps(self) -> int:
        return len(self.timestamps)

    @property
    def truncated(self) -> bool:
        """Whether the episode was cut short, so that its last step is not terminal."""
        return not self.terminals[-1]

    def copy_with(self, **changes: Any) -> Self:
        """A copy with these fields replaced. Metadata that described them is reset."""
        copy = replace(self, **changes)
        old = self.metadata
        kept = {key for key, value in copy.metadata.items() if value is old.get(key)}
        if "raw_states" in kept and {"states", "final_state"} & set(changes):
            copy.metadata["raw_states"] = None
        if "provenance" in kept and old["provenance"] and "rewards" in changes:
            copy.metadata["provenance"] = {**old["provenance"], "reward": _GIVEN}
        return copy

    def with_rewards(self, rewards: ArrayLike) -> Self:
        """A copy with these rewards, of shape (T,)."""
        return rewarded(self, rewards, _GIVEN)

    def __len__(self) -> int:
        return self.n_steps

    def __repr__(self) -> str:
        return (
            f"PatientTrajectory(subject_id={self.subject_id!r}, admission_id={self.admission_id!r}"
            f", {self.n_steps} steps, {'truncated' if self.truncated else 'finished'})"
        )


def rewarded(trajectory: T, rewards: ArrayLike, origin: object) -> T:
    """A copy with these rewards. Its provenance names their origin, for exports."""
    copy = trajectory.copy_with(rewards=rewards)
    provenance = trajectory.metadata.get("provenance")
    copy.metadata["provenance"] = {**(provenance or {}), "reward": origin}
    return copy


def _array(name: str, value: ArrayLike, shape: tuple[int | str, ...]) -> Array:
    """A numeric copy of `value`. A letter in `shape` stands for any size."""
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise SettingError(f"{name} holds values of type {array.dtype}: use numbers.")
    sizes = zip(shape, array.shape, strict=True)
    if array.ndim != len(shape) or any(isinstance(n, int) and n != found for n, found in sizes):
        wanted = str(shape).replace("'", "")
        raise SettingError(f"{name} has the shape {array.shape}, and must have {wanted}.")
    return array


def _floats(array: Array) -> Array:
    return array if array.dtype.kind == "f" else array.astype(np.float64)
