"""What a model gets."""

from dataclasses import dataclass

from torch import Tensor

from meds_lightning.loading.batch import TensorBatch, keeps_precision


@keeps_precision("actions", "rewards", "returns_to_go")
@dataclass(repr=False, eq=False)
class TrajectoryBatch(TensorBatch):
    """B windows of W steps. Padding is on the right, and is 0 and False in every field."""

    states: Tensor
    """float32 [B, W, D]. An unknown value is 0."""
    actions: Tensor
    """[B, W, A]: int64 if every action is binned, and otherwise float32."""
    rewards: Tensor
    """float32 [B, W]."""
    next_states: Tensor
    """float32 [B, W, D]. After an episode's last step, its final observation."""
    terminals: Tensor
    """bool [B, W]: the last step of a finished episode. Do not bootstrap from it."""
    truncations: Tensor
    """bool [B, W]: the last step of an episode that was cut short."""
    returns_to_go: Tensor
    """float32 [B, W]: the discounted rewards from this step to the end of the episode."""
    mask: Tensor
    """bool [B, W]: True on real steps."""
    state_known: Tensor
    """bool [B, W, D]: False where a value is unknown."""
    next_state_known: Tensor
    """bool [B, W, D]: the same for `next_states`."""
    timesteps: Tensor
    """int64 [B, W]: each step's number in its episode."""
    subject_id: Tensor
    """int64 [B]."""
    episode_index: Tensor
    """int64 [B]: the place of the window's episode in `episodes(split)`."""
    window_start: Tensor
    """int64 [B]: the number of the window's first step in its episode."""
    sample_index: Tensor
    """int64 [B]: the window's number in its split's dataset."""
    is_filler: Tensor
    """bool [B]: a repeat, which only keeps the ranks in step. Leave it out of every metric."""

    @property
    def batch_size(self) -> int:
        return len(self.mask)
