"""Generation as a LightningModule, for `Trainer.predict`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from meds_lightning.arrays import digest
from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.datamodule import MEDSDataModule
from meds_lightning.generation.folder import Folder
from meds_lightning.generation.job import Job
from meds_lightning.generation.predictor import Model
from meds_lightning.generation.prompts import Prompts, check_reads_no_values, predict_dataset
from meds_lightning.generation.report import Progress, warn_of_unknown_model
from meds_lightning.generation.rules import Estimator, Rules
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree
from meds_lightning.settings import arguments
from meds_lightning.trainer.holder import HoldingModule
from meds_lightning.trainer.kernels import without_cudnn_attention
from meds_lightning.trainer.predictions.output import check_apart
from meds_lightning.trainer.predictions.writer import processes, refuse_fork


class Futures(HoldingModule):
    """Continues each labelled sample's history many times with a next-token model.

    It writes those futures as MEDS rows and, given an `outcome`, each sample's probability of it.
    Run it with `trainer.predict(futures, datamodule=data)`, on a `MEDSDataModule` that has
    prediction times and `TimeGapTokens`.
    """

    def __init__(
        self,
        model: Any,
        output_dir: str | Path,
        *,
        max_new_tokens: int,
        n_futures: int = 20,
        horizon: str | None = None,
        stop_codes: str | None = None,
        outcome: str | None = None,
        estimator: Estimator = "count",
        temperature: float = 1.0,
        seed: int = 0,
        max_rows: int = 256,
        max_unresolved: float = 0.05,
    ) -> None:
        """Checks the settings. Nothing is read or written before `predict`.

        Args:
            model: A trained model, such as `NextCodeModel` or `CausalLM`. Its `next_logits(batch)`
                gives [rows, vocab_size], for the token after each row's last real one.
            output_dir: A folder that all ranks share. A job that was killed continues from it.
            max_new_tokens: The most tokens in one future, gaps included. If any future runs out of
                them, the probabilities are lower bounds.
            n_futures: How many futures to draw for each sample.
            horizon: How far past the prediction time a future goes, such as 30d. None is no limit.
            stop_codes: A regular expression over the source's codes, or over fused bins. A future
                ends once an event with such a code is complete.
            outcome: Likewise, the codes whose probability is predicted. A future ends at the first.
            estimator: "count" is the share of futures with the outcome. "reach" never draws the
                outcome, and combines its probabilities at each step. It needs far fewer futures
                for a rare outcome, and writes no trajectories.
            temperature: Divides the logits. Any value but 1 biases the probabilities.
            seed: With the sample, the future and the position, it decides every draw.
            max_rows: The most futures that a rank runs at a time, which bounds its memory.
            max_unresolved: The share of futures that may run out of `max_new_tokens`. With more,
                the probabilities would be far too low: they are not written, and the job fails.
        """
        super().__init__()
        if not callable(getattr(model, "next_logits", None)):
            raise SettingError(
                f"{type(model).__name__} has no next_logits(batch), which gives the logits of each "
                "row's next token. Add that method, or use NextCodeModel or CausalLM."
            )
        self.model = model
        self.output_dir = arguments.path("output_dir", output_dir)
        self._rules = Rules.checked(
            max_new_tokens, n_futures, horizon, stop_codes, outcome, estimator, temperature, seed
        )
        self._max_rows = arguments.whole("max_rows", max_rows, 1)
        self._max_unresolved = arguments.share("max_unresolved", max_unresolved)
        self._predicts_a_score = outcome is not None
        self._job: Job | None = None

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise SettingError(
                f"{type(strategy).__name__} keeps the ranks in step, and each generates at its own "
                "pace. Use the ddp strategy, however the model was trained."
            )
        refuse_fork(self.trainer, "Futures")

    def on_predict_start(self) -> None:
        ranks = processes(self.trainer)
        agree(ranks, self._make_job)
        assert self._job is not None
        self._job.open()
        n_kept = self._job.n_done
        if n_kept and ranks.rank == 0 and not _weights(self.model):
            warn_of_unknown_model(self.output_dir, n_kept, type(self.model).__name__)
        self._progress = Progress(self._job.n_missing // ranks.size, self._show)
        loader: Any = self.trainer.predict_dataloaders
        steps = loader.batch_sampler.sampler.plan.steps(Ranks(), 0, 0)
        self._global_batches = [step.samples for step in steps]

    def predict_step(self, batch: MEDSBatch, batch_idx: int) -> int:
        """Returns the number of futures that it drew."""
        assert self._job is not None
        parts = self._job.parts_of(self._global_batches[batch_idx].tolist())
        with without_cudnn_attention():  # Each token makes a new shape, in a user's model too.
            for part in parts:
                self._job.draw(part, self._progress.add)
        return sum(map(len, parts))

    def on_predict_end(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        job.close()

    def _show(self, line: str) -> None:
        if self.trainer.progress_bar_callback:
            self.print(line)  # Under tqdm's bar it takes no `flush`.
            sys.stdout.flush()

    def _make_job(self) -> dict[str, Any]:
        """Finds every fault that it can before the model runs. Returns what ranks must share."""
        trainer = self.trainer
        data = getattr(self.trainer, "datamodule", None)
        served = getattr(trainer.predict_dataloaders, "dataset", None)
        if not isinstance(data, MEDSDataModule) or served is not predict_dataset(data):
            raise SettingError(
                "Futures needs the vocabulary and the samples of a MEDSDataModule, and its own "
                "loader. Call trainer.predict(futures, datamodule=data)."
            )
        check_apart("output_dir", self.output_dir.resolve(), data.hparams)
        model = Model(
            self.model.next_logits,
            getattr(self.model, "new_cache", None),
            data.vocab_size,
            self.device,
            trainer.precision_plugin.convert_input,
            self._max_rows,
        )
        prompts = Prompts(data)
        rules = self._rules
        check_reads_no_values(model, prompts, type(self.model).__name__)
        settings = vars(rules) | prompts.identity() | _identify(self.model)
        settings["precision"] = trainer.precision
        folder = Folder(
            self.output_dir,
            settings,
            len(prompts) * rules.n_futures,
            data.front_end.access_in(self.output_dir.parent),
            prompts.upgrade_manifest,
        )
        self._job = Job(rules, model, prompts, folder, processes(trainer), self._max_unresolved)
        return settings | {"max_rows": self._max_rows}


def _weights(model: Any) -> list[torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        return []
    return [each for each in model.state_dict().values() if isinstance(each, torch.Tensor)]


def _identify(model: Any) -> dict[str, str]:
    """Hashes of the weights, and of the settings that say how they are used."""
    tensors = (each.flatten().contiguous() for each in _weights(model))
    hashes = [digest(each.view(torch.uint8).numpy(force=True)) for each in tensors]
    settings = {n: v for n, v in getattr(model, "hparams", {}).items() if not n.startswith("_")}
    return {
        name: digest(np.array(json.dumps(value, sort_keys=True, default=_kind)))
        for name, value in {"weights": hashes, "hyperparameters": settings}.items()
    }


def _kind(value: object) -> str:
    """In place of an object, whose `repr` may hold its address."""
    return type(value).__name__
