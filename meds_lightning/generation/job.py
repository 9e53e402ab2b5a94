"""One run of generation on one rank: what is missing, drawing it, and writing the files."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from meds_lightning.generation.contexts import Contexts
from meds_lightning.generation.folder import PREDICTIONS, TRAJECTORIES, UNRESOLVED, Folder
from meds_lightning.generation.predictor import Model, Predictor
from meds_lightning.generation.prompts import Prompts
from meds_lightning.generation.report import (
    judge_unresolved,
    report_finished,
    unresolved_share,
    warn_of_unfinished,
)
from meds_lightning.generation.rules import Rules
from meds_lightning.generation.simulation import Simulation
from meds_lightning.generation.tables import FutureTables
from meds_lightning.generation.tokens import Tokens
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree, patient_group

_TURNS = 8
"""A part holds up to this many futures for each row. As its last ones end, rows stand idle."""

_FEWEST_PARTS = 8
"""A small job is cut this finely, so that each GPU of a node has work."""
_FEWEST_SAMPLES = 8
"""But no finer than this, since a part that is smaller leaves a device idle."""


class Job:
    """Cuts the futures into parts. The ranks take those in turn, as their first samples come up.

    What a part holds does not depend on the loader's batches. So the model gets the same calls, and
    rounds the same way, on any number of ranks.
    """

    def __init__(
        self,
        rules: Rules,
        model: Model,
        prompts: Prompts,
        folder: Folder,
        ranks: Ranks,
        max_unresolved: float,
    ) -> None:
        self._rules, self._model, self._prompts = rules, model, prompts
        self._folder, self._ranks, self._max_unresolved = folder, ranks, max_unresolved
        self._tokens = Tokens(prompts.vocabulary, prompts.gap_lengths, rules)
        most = _TURNS * model.max_rows
        n_samples = min(prompts.batch_size, max(len(prompts) // _FEWEST_PARTS, _FEWEST_SAMPLES))
        self._part_size = min(most // rules.n_futures, n_samples) * rules.n_futures or most
        numbers = range(rules.n_futures if rules.has_trajectories else 0)
        self._trajectories = [f"{TRAJECTORIES}/{prompts.split}/{n}.parquet" for n in numbers]
        self._estimates = [] if rules.outcome is None else [PREDICTIONS, UNRESOLVED]
        self.n_missing = 0
        """The futures that all ranks together had yet to draw when they last looked."""
        self._missing: dict[int, list[range]] = {}
        """This rank's parts of those, by their first sample."""
        self._counts: dict[str, Any] | None = None
        """Known once the job is finished."""
        self._went_uncached = False
        self._group: Any = None

    @property
    def n_done(self) -> int:
        return self._folder.parts.n_futures - self.n_missing

    def open(self) -> None:
        """Find what is left to do. All ranks must call this."""
        self._group = patient_group(self._ranks)  # Ranks may finish hours apart.
        self._on_first_rank(self._folder.claim)
        self._agree(self._find_missing)

    def parts_of(self, samples: Iterable[int]) -> list[range]:
        return [part for sample in samples for part in self._missing.pop(sample, ())]

    def draw(self, futures: range, on_ended: Callable[[int], object]) -> None:
        batch, starts = self._prompts.of(futures, self._rules.n_futures)
        n_rows = min(self._model.max_rows, len(futures))
        width = min(self._prompts.max_seq_len, batch.code.shape[1] + self._rules.max_new_tokens)
        cache = self._model.new_cache(n_rows, width) if self._model.new_cache else None
        self._went_uncached = cache is None
        contexts = Contexts(batch, n_rows, width, self._prompts.padding)
        predictor = Predictor(self._model, contexts, cache)
        simulation = Simulation(self._rules, self._tokens, starts, predictor, n_rows)
        self._folder.parts.write(futures, simulation.run(on_ended))

    def close(self) -> None:
        """Write the files, if every part is there, and report. All ranks must call this."""
        self._agree(dict)  # Each waits here until all have drawn their parts.
        self._agree(self._find_missing)
        if not (self.n_missing or self._counts):
            self._agree(self._write_tables)
        self._on_first_rank(self._finish)
        self._on_first_rank(self._report)
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def _agree(self, work: Callable[[], dict[str, Any]]) -> None:
        agree(self._ranks, work, self._group)

    def _report(self) -> None:
        path, counts, rules = self._folder.path, self._counts, self._rules
        if counts is None:
            warn_of_unfinished(self._folder, self.n_missing)
            return
        report_finished(path, counts, rules, self._prompts, self._went_uncached)
        judge_unresolved(path, counts, rules, self._max_unresolved)

    @property
    def _withholds_predictions(self) -> bool:
        is_over = self._counts and unresolved_share(self._counts) > self._max_unresolved
        return bool(is_over and self._estimates)

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        """The others wait for it, and stop if it fails."""

        def attempt() -> dict[str, Any]:
            if self._ranks.rank == 0:
                work()
            return {}

        self._agree(attempt)

    def _find_missing(self) -> dict[str, Any]:
        folder = self._folder
        counts = self._folder.counts()
        is_whole = all((folder.path / n).exists() for n in self._trajectories + self._estimates)
        self._counts = counts if is_whole else None
        missing = [] if self._counts else folder.parts.missing(self._part_size)
        self._missing = defaultdict(list)
        self.n_missing = sum(map(len, missing))
        for part in missing[self._ranks.rank :: self._ranks.size]:
            self._missing[part.start // self._rules.n_futures].append(part)
        return {"futures missing from output_dir": self.n_missing}

    def _write_tables(self) -> dict[str, Any]:
        """The ranks share the trajectories between them."""
        folder, (rank, n_ranks) = self._folder, self._ranks
        tables = FutureTables(
            folder.parts, self._prompts, self._rules.n_futures, self._tokens.codes
        )
        for number in range(rank, len(self._trajectories), n_ranks):
            folder.write(self._trajectories[number], tables.trajectories(number))
        if rank == 0:
            *frames, self._counts = tables.estimates()
            for name, frame in zip(self._estimates, frames, strict=False):
                if not (name == PREDICTIONS and self._withholds_predictions):
                    folder.write(name, iter([frame.to_arrow()]))
        return {}

    def _finish(self) -> None:
        """A job that withholds its predictions keeps the parts that they are made from."""
        if self._counts and not self._withholds_predictions:
            self._folder.finish(self._counts)
