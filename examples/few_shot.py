"""A few-shot curve: the AUROC of a linear probe on embeddings, by the labels that it may use.

    python examples/few_shot.py configs/time_to_event_embed.yaml embeddings.parquet

The config is the one that `meds-lightning embed` ran with, on boolean labels and the split "all".
It needs scikit-learn.
"""

import argparse

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from meds_lightning import MEDSDataModule

SHOTS, N_SUBSETS = (4, 16, 64, 256), 5


def score(train: pl.DataFrame, test: pl.DataFrame) -> float:
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    probe.fit(train["embedding"].to_list(), train["boolean_value"])
    risk = probe.predict_proba(test["embedding"].to_list())[:, 1]
    return roc_auc_score(test["boolean_value"], risk)


def main(args=None):
    parser = argparse.ArgumentParser(description="A few-shot curve from embeddings.")
    parser.add_argument("config")
    parser.add_argument("embeddings")
    parser.add_argument("--split", default="held_out", help="Use tuning while you make choices.")
    given = parser.parse_args(args)
    settings = MEDSDataModule.from_config(given.config).hparams
    table = pl.read_parquet(given.embeddings)
    train, test = table.filter(split="train"), table.filter(split=given.split)

    curve = {}
    for shots in SHOTS:
        scores = []
        for seed in range(N_SUBSETS):
            data = MEDSDataModule(**{**settings, "shots": shots, "subset_seed": seed})
            chosen = data.train_dataset.labels_df
            few = train.join(chosen, on=["subject_id", "prediction_time"], how="semi")
            scores.append(score(few, test))
        curve[shots] = np.mean(scores)
        print(
            f"{shots:>4} of each class: {curve[shots]:.3f} ({min(scores):.3f} to {max(scores):.3f})"
        )
    curve["all"] = score(train, test)
    print(f"All {len(train):,} labels: {curve['all']:.3f}")
    return curve


if __name__ == "__main__":
    main()
