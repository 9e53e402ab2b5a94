import json
import subprocess
from pathlib import Path

import polars as pl
import pytest
import torch
import torch.distributed.checkpoint
import yaml

from meds_lightning import MEDSCLI, NextCodeModel
from meds_lightning.cli.generate import GenerateCLI
from meds_lightning.cli.synthesize import write_cohort
from meds_lightning.errors import MismatchError, SettingError
from tests.cli.test_recipes import QUICK
from tests.conftest import REPOSITORY
from tests.distributed.ranks import BIN
from tests.generation.chains import files, generate, trajectories

pytestmark = pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter", "ignore::meds_lightning.errors.DataWarning"
)

CONFIGS = REPOSITORY / "configs"


def test_the_config_that_fit_saved_generates_as_python_does(ward, data):
    transforms = [{"class_path": "TimeGapTokens", "init_args": {"edges": ["1d", "2d"]}}]
    settings = {"transforms": [*transforms, "TimelineTokens"], "max_seq_len": 16}
    config = {
        "model": {"class_path": "NextCodeModel", "init_args": {"width": 16}},
        "data": {"class_path": "MEDSDataModule", "init_args": settings},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    MEDSCLI(args=["fit", "-c", "run.yaml", f"--data.data_dir={ward.root}", *QUICK])
    [saved], [checkpoint] = (Path().rglob(name) for name in ("config.yaml", "*.ckpt"))
    words = ["generate", f"--config={saved}", f"--data.task_labels_dir={ward.root}/labels"]
    words += ["--futures.max_new_tokens=6", "--futures.outcome=DEATH", "--futures.horizon=2d"]
    words.append("--futures.max_unresolved=1")
    GenerateCLI(args=[*words, "--futures.output_dir=shell", f"--ckpt_path={checkpoint}"])
    model = NextCodeModel.load_from_checkpoint(checkpoint)
    out = generate(model, data, max_new_tokens=6, outcome="DEATH", horizon="2d", max_unresolved=1)
    assert files(Path("shell")) == files(out)

    head = torch.load(checkpoint)  # As FSDP saves a checkpoint: a folder, with the weights apart.
    torch.distributed.checkpoint.save({"model": head.pop("state_dict")}, checkpoint_id="sharded")
    torch.save(head, "sharded/meta.pt")
    words.append("--ckpt_path=sharded")
    GenerateCLI(args=[*words, "--futures.output_dir=from_folder"])
    assert files(Path("from_folder")) == files(out)
    with pytest.raises(MismatchError, match="another fit"):
        GenerateCLI(args=[*words, "--futures.output_dir=other", "--data.normalization=none"])
    with pytest.raises(SettingError, match="`generate` has no checkpoint"):
        GenerateCLI(args=[*words[:-1], "--futures.output_dir=untrained"])


@pytest.mark.slow
def test_the_zero_shot_configs_predict_mortality(tmp_path):
    if not (BIN / "meds-evaluation-cli").exists():
        pytest.skip("meds-evaluation is not installed")
    write_cohort(tmp_path / "runs" / "demo" / "cohort", 600, seed=0)
    MEDSCLI(args=["fit", f"--config={CONFIGS}/zero_shot_pretrain.yaml", "--trainer.max_epochs=6"])
    GenerateCLI(args=["generate", f"--config={CONFIGS}/zero_shot.yaml", "--futures.n_futures=8"])
    paths = "predictions_path=runs/zero_shot/mortality/predictions.parquet", "output_file=out.json"
    subprocess.run([BIN / "meds-evaluation-cli", *paths], check=True)
    scores = json.loads(Path("out.json").read_text())["samples_equally_weighted"]
    assert scores["roc_auc_score"] > 0.7


@pytest.mark.slow
def test_a_language_model_generates_on_the_mimic_demo(data_folder):
    pytest.importorskip("transformers")
    words = [f"--config={CONFIGS}/pretrain.yaml", "--model=meds_lightning.models.CausalLM", *QUICK]
    MEDSCLI(args=["fit", *words])
    words += [
        "--ckpt_path=runs/pretrain/checkpoints/best.ckpt",
        "--data.task_labels_dir=data/mimic_iv_demo/labels/short_LOS",
        "--data.seq_sampling_strategy=to_end",
        "--data.eval_seq_sampling_strategy=null",
        "--data.step_through_overlap=null",
        "--data.draws=null",
        "--data.batch_mode=SM",
        "--futures={output_dir: out, max_new_tokens: 30, n_futures: 2, stop_codes: _DISCHARGE}",
    ]
    data = GenerateCLI(args=["generate", *words]).datamodule
    found = trajectories(Path("out"))
    assert (found["time"] > found["prediction_time"]).all()
    assert found["numeric_value"].is_not_null().any()
    ends = found.filter(pl.col("code").str.starts_with("FUTURE_END//"))
    assert len(ends) == 2 * len(data.predict_dataset)
