"""The callback that writes predictions."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch
import numpy as np
import pyarrow as pa
import pytorch_lightning
from lightning.pytorch import Trainer

from meds_lightning.cache import Access
from meds_lightning.errors import SettingError, SettingWarning, warn_user
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree, collect, exchange
from meds_lightning.loading.sampler import StepSampler
from meds_lightning.settings import arguments
from meds_lightning.trainer.predictions.output import check_target, write_tables
from meds_lightning.trainer.predictions.spool import Spool, inconsistent

_GROUP_BYTES = 32 * 2**20  # About how much of the outputs rank 0 holds at a time,
_GROUP_SAMPLES = 2**18  # and at most how many samples.


class _Pass:
    """One run of `predict` on one rank."""

    def __init__(self, path: Path, loader: Any) -> None:
        self.spool = Spool(path.parent)
        self._path, self._dataset, self._sampler = path, loader.dataset, loader.batch_sampler
        self._identifiers = set(self._dataset.identify(np.arange(1)).columns)
        self._n_batches = self._n_samples = 0

    def add(self, outputs: object) -> None:
        # The sampler says which samples a batch held, whatever became of the batch itself.
        step = self._sampler.seen_batch_indices[self._n_batches].step
        self._n_batches += 1
        if step.is_filler:
            return
        rows = self._dataset.outputs_of(step.samples)
        self.spool.append(rows, outputs)
        self._n_samples += len(rows)
        taken = sorted(self._identifiers.intersection(self.spool.kinds))
        if taken:
            raise SettingError(
                f"predict_step returned {taken}, which MEDSPredictionWriter adds itself, from the "
                "data. Leave that out, or give it another name."
            )

    def finish(self, ranks: Ranks) -> None:
        """Rank 0 gets the outputs through the process group, so no folder need be shared."""
        shares = exchange(ranks, (self.spool.kinds, self.spool.n_bytes, self._n_samples))
        kinds, n_bytes, n_samples = zip(*shares, strict=True)
        if not kinds[0]:
            raise SettingError("predict_step returned an empty dict: there is nothing to write.")
        for other in kinds:
            if other and other != kinds[0]:
                raise inconsistent(kinds[0], other)
        size = _GROUP_BYTES * sum(n_samples) // max(sum(n_bytes), 1)
        size = min(max(size, 1), _GROUP_SAMPLES)
        guard = self._dataset.watched.guard
        access = Access.of(guard.source_paths, self._path.parent)
        tables = self._merge(ranks, list(kinds[0]), size)
        write_tables(self._path, tables, access, classes=_classes_by_column(guard.stamp.facts))
        if sum(n_samples) < self._dataset.n_outputs and ranks.rank == 0:
            warn_user(
                f"{self._path} holds only {sum(n_samples):,} of {self._dataset.n_outputs:,} "
                "samples, since the Trainer limits the number of batches.",
                SettingWarning,
            )

    def _merge(self, ranks: Ranks, columns: list[str], size: int) -> Iterator[pa.Table]:
        """The file's rows, `size` samples at a time. Other ranks than 0 only send theirs."""
        for start in range(0, self._dataset.n_outputs, size):
            shares = collect(ranks, self.spool.read(start, start + size))
            parts = [share for share in shares if share]
            if not parts:
                continue
            indices, tables = zip(*parts, strict=True)
            # Under model parallelism several ranks have each sample.
            samples, rows = np.unique(np.concatenate(indices), return_index=True)
            outputs = pa.concat_tables(table.select(columns) for table in tables).take(rows)
            table = self._dataset.identify(samples).to_arrow()
            for name in columns:
                table = table.append_column(name, outputs[name])
            yield table


class MEDSPredictionWriter(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Writes what `predict_step` returns to one parquet file: each sample once, in order."""

    def __init__(self, output_path: str | Path) -> None:
        """A row has what identifies its sample, such as `subject_id`, and then the outputs.

        `predict_step` returns a tensor, which becomes the column `prediction`, or a dict of them.
        Each has a row for each sample of the batch, in the batch's order. Further axes become
        lists, and may differ in size between batches.

        Args:
            output_path: A `.parquet` file. Rank 0 writes it, whole or not at all.
        """
        self.output_path = arguments.path("output_path", output_path)
        if self.output_path.suffix != ".parquet":
            raise SettingError(
                f"output_path={str(output_path)!r} is not valid: name a file that ends in .parquet."
            )
        self._job: _Pass | None = None

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        agree(processes(trainer), lambda: self._begin(trainer))

    def on_predict_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        assert self._job is not None
        self._job.add(outputs)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._job is not None
        self._job.finish(processes(trainer))
        self._close()
        trainer.strategy.barrier()  # The file exists by the time `predict` returns, on any rank.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _begin(self, trainer: Trainer) -> dict[str, Any]:
        """Find every fault that can be found before the model has run."""
        loader: Any = trainer.predict_dataloaders
        if type(loader) in (list, tuple) and len(loader) == 1:
            [loader] = loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(getattr(batch_sampler, "sampler", None), StepSampler):
            raise SettingError(
                "MEDSPredictionWriter cannot tell which samples these batches hold. Give `predict` "
                "a meds_lightning DataModule, or one of its loaders."
            )
        refuse_fork(trainer, "MEDSPredictionWriter")
        path = self.output_path
        try:
            check_target(path, getattr(trainer.datamodule, "hparams", {}))  # type: ignore[attr-defined]
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise SettingError(
                f"output_path={str(path)!r} cannot be written ({error.strerror}). Choose a folder "
                "that is writable on every node. It need not be shared between them."
            ) from error
        self._job = _Pass(path, loader)
        return loader.dataset.identity()

    def _close(self) -> None:
        if self._job is not None:
            self._job.spool.close()
        self._job = None


def _classes_by_column(facts: Mapping[str, Any]) -> dict[str, list[str]]:
    """What the probabilities of each task mean, which `evaluate` cannot tell from the labels."""
    classes = {name: info["classes"] for name, info in facts.get("task_info", {}).items()}
    classes["categorical_value"] = facts.get("classes")
    return {column: names for column, names in classes.items() if names}


def processes(trainer: Trainer) -> Ranks:
    """Not the process group's: each rank of a job may have a Trainer of its own."""
    return Ranks(trainer.global_rank, trainer.world_size)


def refuse_fork(trainer: Trainer, writer: str) -> None:
    if getattr(trainer.strategy.launcher, "_start_method", None) == "fork":
        raise SettingError(
            f"{writer} needs polars, which deadlocks under ddp_fork and ddp_notebook. Predict on "
            "one device, or with the ddp or ddp_spawn strategy."
        )
