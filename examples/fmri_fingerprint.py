"""Train a small encoder on two ranks, then match each subject's second session to the first.

    python examples/fmri_fingerprint.py path/to/fmri

The folder holds ses-1/ts_sub-001_ses-1.txt and so on, with a row for each region. The encoder
never sees who a window belongs to, but it does see both sessions of the training subjects. Only
the held-out subjects show how it does on new people, so the two groups are reported apart.
"""

import argparse
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor
from torch.nn import functional

from meds_lightning import PatientSplit
from meds_lightning.signals import SignalBatch, SignalDataModule, SignalEncoder

Embed = Callable[[SignalBatch], Tensor]


def connectivity(batch: SignalBatch) -> Tensor:
    """The usual fingerprint, which needs no training: the correlations between regions."""
    rows, columns = torch.triu_indices(batch.tokens.shape[2], batch.tokens.shape[2], 1)
    return torch.stack([torch.corrcoef(window.T)[rows, columns] for window in batch.tokens])


@torch.no_grad()
def fingerprints(data: SignalDataModule, embed: Embed) -> list[dict[int, Tensor]]:
    """For each session, the sum of the embeddings of each subject's windows."""
    sessions: list[dict[int, Tensor]] = [{} for _ in data.run_names]
    for batch in data.dataset("all").get_dataloader(batch_size=32):
        owners = zip(batch.run_index.tolist(), batch.subject_index.tolist(), strict=True)
        for (run, subject), embedding in zip(owners, embed(batch), strict=True):
            sessions[run][subject] = sessions[run].get(subject, 0) + embedding
    return sessions


def matches(data: SignalDataModule, embed: Embed) -> tuple[dict[int, bool], int]:
    """Whether each second session is nearest to its own first, and how many firsts there are."""
    first, second = fingerprints(data, embed)[:2]
    candidates, gallery = list(first), torch.stack(list(first.values()))
    gallery = gallery - gallery.mean(1, keepdim=True)

    def nearest(probe: Tensor) -> int:
        return candidates[int(functional.cosine_similarity(gallery, probe - probe.mean()).argmax())]

    return {s: nearest(probe) == s for s, probe in second.items() if s in first}, len(first)


def report(data: SignalDataModule, methods: dict[str, Embed]) -> None:
    split_of = data.subjects["split"]
    groups = {"train": "Trained on", "held_out": "Held out"}
    for split, title in groups.items():
        members = data.subjects.filter(split=split)["subject_id"]
        print(f"{title}: subjects {', '.join(members)}")
    print("Second sessions that are nearest to the same subject's first:")
    for name, embed in methods.items():
        found, n_candidates = matches(data, embed)
        scores = []
        for split, title in groups.items():
            hits = [hit for subject, hit in found.items() if split_of[subject] == split]
            scores.append(f"{sum(hits)} of {len(hits)} {title.lower()}")
        print(f"  {name}: {', '.join(scores)} (chance: 1 in {n_candidates})")


def main() -> None:
    parser = argparse.ArgumentParser(description="Match fMRI sessions to their subjects.")
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir", default=".cache/fmri")
    parser.add_argument("--epochs", type=int, default=30)
    given = parser.parse_args()

    seed_everything(0)
    data = SignalDataModule(
        given.data_dir,
        cache_dir=given.cache_dir,
        pattern="ses-{run}/ts_sub-{subject}_ses-{run}.txt",
        time_axis=1,
        window=64,
        stride=32,
        split=PatientSplit((0.5, 0.5)),
        batch_size=4,
    )
    untrained, model = SignalEncoder(data.n_patches), SignalEncoder(data.n_patches)
    untrained.load_state_dict(model.state_dict())
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=given.epochs,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, datamodule=data)
    if trainer.is_global_zero:
        print(f"Took {trainer.global_step} steps on {trainer.world_size} ranks.")
        encoders = {"trained encoder": model.eval(), "untrained encoder": untrained.eval()}
        report(data, {**encoders, "correlations between regions": connectivity})


if __name__ == "__main__":
    main()
