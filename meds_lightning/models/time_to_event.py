"""Pretraining on the time to each code's next occurrence, with piecewise-constant hazards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from meds_lightning.errors import MismatchError, SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.embedding import MeasurementEmbedding
from meds_lightning.models.reference import ReferenceModel, uncompiled
from meds_lightning.models.transformer import Blocks
from meds_lightning.settings import arguments
from meds_lightning.trainer.means import count_ranks

EDGES = ("1h", "6h", "1d", "1w", "30d", "1y")
_LAST_PIECE = 100
"""How many times as long as its start the last piece counts, until the data says more."""
_BASE_BATCHES = 32
"""One batch has too few subjects for base rates: a model would spend itself on their errors."""
_SECONDS_A_DAY = arguments.DAY // arguments.SECOND


class TimeToEventHead(nn.Module):
    """A piecewise-exponential loss for a `NextOccurrence`, on any causal model's hidden states.

    It learns how hazards differ from base rates, which it takes from its first 32 training
    batches, over all ranks. Once it has trained, it refuses other targets.

    Args:
        width: The size of the hidden states.
        n_targets: `data.field_info[name]["size"]`.
        edges: Ascending durations after a point, between which each hazard is constant.
    """

    log_base_rates: Tensor
    ids: Tensor
    totals: Tensor
    n_counted: Tensor

    def __init__(self, width: int, n_targets: int, edges: Sequence[str] = EDGES) -> None:
        super().__init__()
        self._starts = _starts_in_days(edges)
        shape = arguments.whole("n_targets", n_targets, 1), len(self._starts)
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, shape[0] * shape[1])
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.register_buffer("log_base_rates", torch.zeros(shape))
        self.register_buffer("ids", torch.zeros(n_targets, dtype=torch.int64))
        # The events and the seconds at risk, as integers, which half precision leaves alone.
        self.register_buffer("totals", torch.zeros(2, *shape, dtype=torch.int64))
        self.register_buffer("n_counted", torch.tensor(0))
        self._left_to_count: int | None = None
        """Known from the first training batch on, so that no later one waits for the device."""
        self.register_load_state_dict_post_hook(TimeToEventHead._forget)

    def forward(self, hidden: Tensor, batch: MEDSBatch, name: str) -> Tensor:
        """float32 [P]: each point's negative log-likelihood, as a mean over the targets.

        Args:
            hidden: [rows, L, width]. Each state must depend only on the tokens up to its own.
            batch: The batch that they were made from.
            name: That of the `NextOccurrence` in `fields`.
        """
        days = batch.next_occurrences(name)
        occurs = days.isfinite()
        at_risk = torch.where(occurs, days, batch[f"{name}_follow_up"][:, None])
        edges = torch.tensor([*self._starts, torch.inf], dtype=torch.float32)
        edges = edges.to(days.device, non_blocking=days.is_cuda)  # `new_tensor` would wait.
        starts = edges[:-1]
        lengths = edges.diff()
        exposure = (at_risk[..., None] - starts).clamp_(min=0).clamp_(max=lengths)
        piece = torch.bucketize(at_risk, starts[1:])
        if not self.training or self._left_to_count is None:  # This waits for the device.
            self._meet_targets(batch[f"{name}_ids"])
        if self.training and self._left_to_count:
            self._count(occurs, piece, exposure, edges)

        log_hazards = self.log_hazards(hidden[batch[f"{name}_row"], batch[f"{name}_position"]])
        expected = (log_hazards.exp() * exposure).sum(2)
        observed = log_hazards.gather(2, piece[..., None])[..., 0] * occurs
        return (expected - observed).mean(1)

    def log_hazards(self, states: Tensor) -> Tensor:
        """float32 [..., targets, pieces] for states of [..., width]: the log of each daily rate."""
        change = self.output(self.norm(states)).float().unflatten(-1, self.log_base_rates.shape)
        return change + self.log_base_rates.float()

    @uncompiled
    def _meet_targets(self, ids: Tensor) -> None:
        is_started = bool(self.ids.any())
        if len(ids) != len(self.ids) or (is_started and not ids.equal(self.ids)):
            raise MismatchError(
                f"The data's {len(ids):,} targets are not the {len(self.ids):,} that this "
                "TimeToEventHead predicts. Give NextOccurrence the codes and max_targets of "
                "training, or build a new head with this data's field_info."
            )
        if self.training:
            self.ids.copy_(ids)
            self._left_to_count = _BASE_BATCHES - int(self.n_counted)

    @uncompiled
    def _count(self, occurs: Tensor, piece: Tensor, exposure: Tensor, edges: Tensor) -> None:
        """Add a batch to the base rates."""
        assert self._left_to_count
        events = exposure.new_zeros(exposure.shape[1:]).scatter_add_(1, piece.T, occurs.T.float())
        found = torch.stack([events, exposure.sum(0) * _SECONDS_A_DAY]).long()
        if count_ranks() > 1:
            distributed.all_reduce(found)
        self.totals += found
        self.n_counted += 1
        self._left_to_count -= 1

        # Half an event in one more pass through each piece, so that none starts at 0 or far off.
        one_pass = edges.clamp(max=_LAST_PIECE * max(self._starts[-1], 1)).diff()
        days = self.totals[1] / _SECONDS_A_DAY + one_pass
        self.log_base_rates.copy_(((self.totals[0] + 0.5) / days).log())

    def _forget(self, _: object) -> None:
        """A loaded state has its own targets and count."""
        self._left_to_count = None


class TimeToEventModel(ReferenceModel):
    """Predicts when each target of a `NextOccurrence` occurs next, from `SM` or `packed` batches.

    It logs `loss` under `val/` and `test/`. Its `embed` and `blocks` are those of
    `CausalClassifier`, so `PretrainedWeights` can copy both.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        field_info: `data.field_info`.
        target: The name of the `NextOccurrence`, if `fields` has several entries.
        width: The size of the hidden vectors. A multiple of twice `n_heads`.
        n_layers: The number of transformer blocks.
        n_heads: The number of attention heads in each.
        edges: Ascending durations after a point, between which each hazard is constant.
        learning_rate: For AdamW.
    """

    def __init__(
        self,
        vocab_size: int,
        field_info: dict[str, Any],
        target: str | None = None,
        width: int = 64,
        n_layers: int = 2,
        n_heads: int = 2,
        edges: Sequence[str] = EDGES,
        learning_rate: float = 3e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        names = list(field_info)
        self.target = names[0] if target is None and len(names) == 1 else str(target)
        if self.target not in names:
            raise SettingError(
                f"TimeToEventModel(target={target!r}) finds no target among the fields {names}. "
                "Give the data a NextOccurrence in fields and, if it has several, name that one."
            )
        self.embed = MeasurementEmbedding(vocab_size, width)
        self.blocks = Blocks(width, n_layers, n_heads)
        self.head = TimeToEventHead(width, field_info[self.target]["size"], edges)

    def forward(self, batch: MEDSBatch) -> Tensor:
        """[rows, L, width] hidden vectors, with the statics, for `head.log_hazards`."""
        return self.blocks(self.embed, batch) + self.embed.statics(batch)[batch.token_windows()]

    def hidden_states(self, batch: MEDSBatch) -> Tensor:
        """As `forward`, for `Embeddings`."""
        return self(batch)

    def predict_step(
        self, batch: MEDSBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """For each window, the number of its points, and the sum of their losses."""
        losses = self._losses(batch)
        n_windows = len(batch.subject_id)
        cell = batch[f"{self.target}_row"], batch[f"{self.target}_position"]
        window = batch.token_windows()[cell]
        return {
            "loss": losses.new_zeros(n_windows).index_add(0, window, losses),
            "n_points": window.bincount(minlength=n_windows),
        }

    def _losses(self, batch: MEDSBatch) -> Tensor:
        return self.head(self(batch), batch, self.target)


def _starts_in_days(edges: Sequence[str]) -> tuple[float, ...]:
    """Where each piece starts. They are no buffer, which half precision would round."""
    if not arguments.is_list(edges):
        raise SettingError(f"edges={edges!r} is not valid: use a list like ['1d', '30d'].")
    starts = [0.0, *(arguments.duration("edges", edge) / arguments.DAY for edge in edges)]
    if starts != sorted(set(starts)):
        raise SettingError(f"edges={edges!r} is not valid: put them in ascending order.")
    return tuple(starts)
