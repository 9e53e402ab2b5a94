"""A Hugging Face causal language model, trained on packed timelines, then sampled from.

    pip install transformers
    meds-lightning synthesize cohort
    python examples/causal_lm.py cohort

The model is built from a config, so nothing is downloaded.
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from transformers import AutoModelForCausalLM, LlamaConfig

from meds_lightning import MEDSBatch, MEDSDataModule, QuantileBins, TimeGapTokens, TimelineTokens


def as_inputs(batch):
    """A row holds several subjects, who must neither attend to nor predict each other."""
    return {
        "input_ids": batch.code,
        "position_ids": batch.position_ids,
        # As numbers to add to the scores, which eager and sdpa attention both read correctly.
        "attention_mask": torch.where(batch.causal_mask(), 0.0, -torch.inf),
        # The model shifts these itself. Position 0 is a window's first token, or padding.
        "labels": batch.code.masked_fill(batch.position_ids == 0, -100),
    }


class TimelineModel(LightningModule):
    def __init__(self, vocab_size, width=64, n_layers=2):
        super().__init__()
        self.save_hyperparameters()
        config = LlamaConfig(
            vocab_size=vocab_size,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=n_layers,
            num_attention_heads=2,
            pad_token_id=MEDSBatch.PAD_INDEX,
        )
        self.model = AutoModelForCausalLM.from_config(config)

    def forward(self, batch):
        return self.model(**as_inputs(batch), use_cache=False)

    def training_step(self, batch):
        loss = self(batch).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def sample(self, vocabulary, max_tokens):
        """The codes of a new timeline."""
        ids = self.model.eval().generate(
            torch.tensor([[vocabulary["TIMELINE//START"]]], device=self.device),
            do_sample=True,
            max_new_tokens=max_tokens,
            eos_token_id=vocabulary["TIMELINE//END"],
            suppress_tokens=[MEDSBatch.PAD_INDEX],
        )
        return vocabulary.decode(ids[0])


def timelines(data_dir, cache_dir=None, max_seq_len=256):
    """Values and times become tokens, and each record is served whole, window after window."""
    return MEDSDataModule(
        data_dir,
        cache_dir=cache_dir,
        transforms=[QuantileBins(n_bins=5), TimeGapTokens(), TimelineTokens()],
        batch_mode="packed",
        max_seq_len=max_seq_len,
        seq_sampling_strategy="step_through",
        step_through_overlap=1,
        static_inclusion_mode="omit",
        include_numeric_value=False,
        include_time_delta=False,
        batch_size=8,
    )


def main(args=None):
    parser = argparse.ArgumentParser(description="Train on timelines, then print a new one.")
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir")
    parser.add_argument("--max_seq_len", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args(args)

    seed_everything(0)
    data = timelines(given.data_dir, given.cache_dir, given.max_seq_len)
    model = TimelineModel(data.vocab_size)
    Trainer(max_steps=given.steps, limit_val_batches=0).fit(model, datamodule=data)
    if model.global_rank == 0:
        print(*model.sample(data.vocabulary, max_tokens=60), sep="\n")
    return model


if __name__ == "__main__":
    main()
