"""Clone the clinicians' policy with Lightning, then train d3rlpy's DiscreteCQL on the export.

    python examples/clone_policy.py path/to/mimic_iv_demo path/to/output

It needs the `rl` extra. A hundred patients show how the parts fit, and nothing about treatment.
"""

import argparse
from pathlib import Path

import lightning
import numpy as np

from meds_lightning.trajectories import (
    Age,
    BehaviorCloning,
    EHRDataset,
    Feature,
    Infusion,
    MortalityReward,
    TrajectoryDataModule,
)

NOREPINEPHRINE_EQUIVALENTS = {"//221906$": 1.0, "//221289$": 1.0, "//221749$": 0.1}


def main(data_dir, out, cache_dir=None, epochs=10, cql_steps=2000):
    lightning.seed_everything(0)
    data = TrajectoryDataModule(
        data_dir,
        cache_dir=cache_dir or out / "cache",
        step="4h",
        features={
            "age": Age(),
            "heart_rate": Feature("^LAB//220045//", "mean", carry_forward="8h", mask=True),
            "blood_pressure": Feature("^LAB//(220052|220181)//", "mean", carry_forward="8h"),
            "lactate": Feature("^LAB//50813//", carry_forward="24h", mask=True),
            "creatinine": "^LAB//50912//",
        },
        actions={
            "fluid": Infusion("//(225158|220949|225828)$", bins=5),
            "vasopressor": Infusion(NOREPINEPHRINE_EQUIVALENTS, bins=5, measure="peak_rate"),
        },
        reward=MortalityReward(),
        normalize=True,
        window=16,
    )

    trainer = lightning.Trainer(max_epochs=epochs, devices=1, default_root_dir=out)
    model = BehaviorCloning(data.state_dim, data.action_sizes)
    trainer.fit(model, data)
    [cloning] = trainer.test(model, data, verbose=False)

    import d3rlpy  # Only now, since importing it changes torch's global settings.

    train, held_out = data.episodes("train"), data.episodes("held_out")
    cql = d3rlpy.algos.DiscreteCQLConfig(learning_rate=1e-3, target_update_interval=200).create()
    cql.fit(
        train.to_d3rlpy(out / "provenance.json"),
        n_steps=cql_steps,
        n_steps_per_epoch=cql_steps,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )
    cql.save(out / "cql.d3")
    index = cql.predict(np.concatenate([episode.states for episode in held_out]))
    chosen = np.column_stack(np.unravel_index(index, data.action_sizes))

    return {
        "loss of the action frequencies": frequency_loss(train, held_out),
        "cloning loss": cloning["test/loss"],
        "cloning agreement": cloning["test/accuracy"],
        "CQL agreement": (chosen == actions_of(held_out)).all(axis=1).mean(),
        "agreement of never treating": (actions_of(held_out) == 0).all(axis=1).mean(),
    }


def actions_of(episodes: EHRDataset):
    return np.concatenate([episode.actions for episode in episodes])


def frequency_loss(train: EHRDataset, held_out: EHRDataset):
    """The loss to beat: that of a policy which ignores the state."""
    columns = zip(actions_of(train).T, actions_of(held_out).T, strict=True)
    return -sum(np.log(np.bincount(seen)[taken] / len(seen)).mean() for seen, taken in columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir", type=Path, help="The MIMIC-IV demo in MEDS.")
    parser.add_argument("out", type=Path, help="For the cache, the models and the provenance.")
    for name, score in main(**vars(parser.parse_args())).items():
        print(f"Held-out {name}: {score:.3f}")
