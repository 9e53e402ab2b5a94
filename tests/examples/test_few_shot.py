import pytest

from meds_lightning import MEDSCLI
from meds_lightning.cli.embed import EmbedCLI
from tests.conftest import REPOSITORY


@pytest.mark.slow
@pytest.mark.usefixtures("data_folder")
def test_three_commands_give_a_few_shot_curve():
    pytest.importorskip("sklearn")
    from examples.few_shot import main

    pretrain, embed = (f"{REPOSITORY}/configs/time_to_event{end}.yaml" for end in ("", "_embed"))
    short = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=20", "--data.max_seq_len=64"]
    MEDSCLI(args=["fit", "-c", pretrain, *short])
    EmbedCLI(args=["embed", "-c", embed])
    curve = main([embed, "runs/time_to_event/embeddings.parquet"])
    assert curve["all"] > max(curve[4], 0.6)

    finetune = f"{REPOSITORY}/configs/time_to_event_finetune.yaml"
    trained = MEDSCLI(args=["fit", "-c", finetune, *short[:2]])
    assert trained.trainer.callback_metrics["val/auroc"] > 0.5
