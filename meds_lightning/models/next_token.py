"""What the models that predict each token from those before it have in common."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.embedding import sample_of_each
from meds_lightning.models.key_values import KeyValueCache
from meds_lightning.models.reference import ReferenceModel, at_cells


class NextTokenModel(ReferenceModel):
    """Trains on the tokens of `target_mask()`, and logs their `loss` and `accuracy`."""

    def __init__(self) -> None:
        super().__init__(("loss", "accuracy"))

    def logits(self, batch: MEDSBatch, at: Tensor) -> Tensor:
        """[N, vocab_size], for the token after each of the N cells marked in `at`, bool [B, L]."""
        raise NotImplementedError

    def hidden_states(self, batch: MEDSBatch) -> Tensor:
        """[B, L, width], for `Embeddings`."""
        return self(batch)

    def next_logits(self, batch: MEDSBatch) -> Tensor:
        """[B, vocab_size], for the token after each row's last real one."""
        return self.logits(batch, _last_cells(batch))

    def new_cache(self, n_rows: int, length: int) -> KeyValueCache | None:
        """A key-value cache for `Futures`: `n_rows` contexts of up to `length` tokens.

        It is None if a subclass replaces `forward`, `logits` or `next_logits`, which a cache would
        bypass, or if the architecture cannot use ours.
        """
        methods = self.forward, self.logits, self.next_logits
        are_ours = all(getattr(m, "__module__", "").startswith("meds_lightning.") for m in methods)
        head = self._plain_head() if are_ours else None
        if head is None:
            return None
        return KeyValueCache(
            lambda batch, attend: head(self(batch, attend)[_last_cells(batch)]), n_rows, length
        )

    def predict_step(
        self, batch: MEDSBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """For each window, the log-likelihood and the number of its tokens in `target_mask()`."""
        predicted = batch.target_mask()
        n_samples = len(batch.subject_id)
        losses, _, _ = self._score(batch, predicted)
        sample = sample_of_each(batch)[predicted[batch.mask]]
        return {
            "log_likelihood": losses.new_zeros(n_samples).index_add(0, sample, -losses),
            "n_predicted": sample.bincount(minlength=n_samples),
        }

    def _plain_head(self) -> nn.Module | None:
        """What makes logits of the output of `forward(batch, attend)`, if one module does."""
        return None

    def _losses(self, batch: MEDSBatch) -> Tensor:
        return self._score(batch, batch.target_mask())[0]

    def _evaluate(self, batch: MEDSBatch, stage: str) -> None:
        losses, logits, codes = self._score(batch, batch.target_mask())
        hits = (logits.argmax(1) == codes).float().masked_fill(losses.isnan(), torch.nan)
        self._log_means(stage, loss=losses, accuracy=hits)

    def _score(self, batch: MEDSBatch, scored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The losses, logits and codes. No row's first cell is scored, so nothing rolls round."""
        logits = self.logits(batch, scored.roll(-1, 1)).float()
        # The scored cells sort first, and their number is known by now, so the host need not wait.
        cells = (~scored).flatten().byte().argsort(stable=True)[: len(logits)]
        codes = at_cells(batch.code, cells)
        return functional.cross_entropy(logits, codes, reduction="none"), logits, codes


def _last_cells(batch: MEDSBatch) -> Tensor:
    """bool [B, L]: each row's last real cell or, in a row of padding, its first."""
    last = batch.mask.cumsum(1).argmax(1, keepdim=True)
    return torch.arange(batch.mask.shape[1], device=last.device) == last
