"""The guard: it compares a model's stamp with the data, and refuses a result that would be wrong.

A front end only says what its fit, its inputs and its subjects are. What is known to be wrong is
refused, and what cannot be known gets a warning. Nothing here calls polars.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from meds_lightning.arrays import Ints
from meds_lightning.errors import (
    LeakageWarning,
    MEDSWarning,
    MismatchError,
    SettingWarning,
    ShiftWarning,
    warn_user,
)
from meds_lightning.findings import ALL
from meds_lightning.loading.identity import differences
from meds_lightning.loading.stamp import FitFile, Stamp
from meds_lightning.loading.subjects import Subjects
from meds_lightning.settings.split_names import TRAIN

Accept = Literal["fit", "leakage", "shift"]
Use = Literal["score", "predict", "fit"]
"""What a model is run for. `validate`, `test` and a risk from `Futures` are scores."""


class Objection(NamedTuple):
    text: str
    category: type[MEDSWarning]
    refuses: bool = False
    waiver: Accept | None = None
    """What `accept` needs in order to make a warning of the refusal."""


@dataclass(frozen=True)
class Guard:
    """All that the guard knows of some prepared data."""

    stamp: Stamp
    """The data's fit and inputs, and who trained that fit."""
    subjects: Subjects
    is_fit_borrowed: bool
    stand_in: Stamp | None
    """That of `fitted_from`, if it is a checkpoint."""
    given: frozenset[str]
    """The input settings that the user gave."""
    comparable: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Picks the input settings that apply to this data, each in one spelling."""
    flaws: tuple[Objection, ...]
    """What is wrong with the data for any model of this fit, such as other units."""
    accept: frozenset[str]
    fit_remedy: Callable[[Stamp], str]
    """What to tell a user whose model has this stamp, with another fit."""
    source_paths: Sequence[Path]
    """What is written of this data must be no more readable than these files."""
    fit_path: Path | None
    """Where the cache has the fit."""

    def __getstate__(self) -> dict[str, Any]:
        """Each worker gets a dataset's guard. The fit, which may be large, stays in the cache."""
        without_fit = FitFile(rosters=self.stamp.private.rosters)
        return vars(self) | {"stamp": replace(self.stamp, private=without_fit)}

    def judge_model(
        self, stamps: Sequence[Stamp], use: Use, resumes: bool = False
    ) -> Iterator[Objection]:
        """What stands against running a model with these stamps on this data."""
        for stamp in stamps if use == "fit" else self._or_stand_in(stamps):
            # The model that is trained on an extended fit is not the one in `fitted_from`.
            if not (stamp is self.stand_in and self.stamp.ids_shared_with(stamp)):
                yield from self.judge_fit(stamp)
            if stamp.fit.matches(self.stamp.fit):
                yield from self.judge_inputs(stamp, warns=use != "fit" or resumes)
            if use == "score" and stamp is not self.stand_in:
                yield from self._judge_classes(stamp)
        for flaw in self.flaws:
            spoils_predictions = flaw.waiver != "leakage"
            refuses = use == "score" or (use == "predict" and spoils_predictions)
            yield flaw._replace(refuses=refuses)

    def judge_unstamped(self, use: Use) -> Iterator[Objection]:
        """For a model that a Trainer evaluates, and that says nothing of its training."""
        if self.stand_in and use == "score":
            yield from self._judge_classes(self.stand_in)
        if not self.is_fit_borrowed:
            text = (
                "Nothing tells what this model was trained on, so nothing checks its fit, its "
                "input settings or who trained it. Pass its checkpoint as ckpt_path, or load it "
                "with load_from_checkpoint."
            )
            yield Objection(text, SettingWarning)

    def judge_fit(self, stamp: Stamp) -> Iterator[Objection]:
        if not stamp.knows(self.stamp.fit):
            text = (
                "The model was trained with another fit of the preprocessing, so it would misread "
                f"its input (fit: {stamp.fit} in the checkpoint, {self.stamp.fit} now). "
                f"{self.fit_remedy(stamp)}"
            )
            if self.stamp.ids_shared_with(stamp):
                text = (
                    "The model was trained before extend_fit added to its fit, so it lacks the new "
                    "ids or columns. Build a new model with this data's sizes, and start it from "
                    "the old one with PretrainedWeights. Or leave extend_fit out."
                )
            yield Objection(text, ShiftWarning, refuses=True, waiver="fit")

    def judge_inputs(self, stamp: Stamp, warns: bool) -> Iterator[Objection]:
        then = self.comparable(stamp.inputs)
        now = self.comparable(self.stamp.inputs)
        changed = {name for name in then.keys() & now.keys() if then[name] != now[name]}
        by_default = changed - self.given
        if by_default:
            text = (
                f"{self._show_inputs(stamp, by_default)}\nThese were left to their defaults. Give "
                "the values of training or, if you mean to test others, give those."
            )
            yield Objection(text, SettingWarning, refuses=True)
        elif changed and warns:
            text = (
                f"{self._show_inputs(stamp, changed)}\n"
                "Unless you mean to test that, use the values of training."
            )
            yield Objection(text, SettingWarning)

    def judge_subjects(
        self, stamps: Sequence[Stamp], use: Use, split: str, evaluated: Ints
    ) -> Iterator[Objection]:
        """What stands against evaluating a model with these stamps on these subjects."""
        if not (stamps or self.is_fit_borrowed or split in (TRAIN, ALL)):
            return  # Only this data's own training split has trained anything.
        trainers, is_complete = self.find_trainers(stamps)
        n_seen = np.count_nonzero(np.isin(evaluated, trainers))
        if n_seen:
            text = describe_leak(split, f"{n_seen:,} subject(s)")
            refuses = use == "score" and split != TRAIN
            yield Objection(text, LeakageWarning, refuses, waiver="leakage")
        elif not is_complete:
            lost = [stamp.lost_file for stamp in stamps if stamp.lost_file]
            remedy = f"Restore {lost[0]}" if lost else "Make sure of that yourself"
            text = (
                f"It cannot be told whether subjects of {split!r} trained the model or its fit: "
                f"there is no list of who did, and this is not the source that they came from, or "
                f"their split cannot be made again. A score on them would be too good. {remedy}."
            )
            yield Objection(text, LeakageWarning)

    def find_trainers(self, stamps: Sequence[Stamp]) -> tuple[Ints, bool]:
        """Who trained the model or the fit, by ids that may repeat, and whether that is all."""
        stamps = self._or_stand_in(stamps)
        known = self.stamp.also_trained_by(*stamps, *filter(None, [self.stand_in]))
        trainings = [training for stamp in stamps for training in stamp.trainings]
        # A fit that was made here, and only equals the model's own, has taught it nothing.
        is_models_own = bool(stamps) and all(stamp.knows(self.stamp.fit) for stamp in stamps)
        says_who = any(training.roster or training.source for training in trainings)
        if self.is_fit_borrowed or not (is_models_own and says_who):
            trainings += self.stamp.trainings

        trainers = [self.subjects.find(each, known.private.rosters) for each in trainings]
        found = [ids for ids in trainers if ids is not None]
        return np.concatenate([self.subjects.ids[:0], *found]), len(found) == len(trainers)

    def stamp_after_training(self, before: Sequence[Stamp], trainers: Ints) -> Stamp:
        """The stamp of a model that had these stamps, once these subjects have trained it."""
        training, roster = self.subjects.describe(trainers)
        made_fit_here = bool(self.stamp.trainings) and not self.is_fit_borrowed
        stamp = self.stamp
        if self.fit_path and not stamp.private.fit:
            stamp = replace(stamp, private=replace(stamp.private, fit=self.fit_path.read_bytes()))
        if not (made_fit_here and training.split):  # Otherwise the fit's own list covers them.
            private = FitFile(stamp.private.fit, {str(training.roster): roster})
            stamp = replace(stamp, trainings=(training,), private=private)
            for at_site in self.subjects.describe_at_sites(trainers):
                stamp = stamp.also_trained_by(Stamp.of_fit(stamp.fit, b"", training, at_site))
        return stamp.also_trained_by(*before, *filter(None, [self.stand_in]), self.stamp)

    def enforce(self, objections: Iterable[Objection], said: set[str] | None = None) -> None:
        """Raise the first refusal that is not accepted. Warn of the rest, unless already `said`."""
        objections = list(objections)
        self.refuse(objections)
        said = set() if said is None else said
        for objection in objections:
            if objection.text not in said:
                said.add(objection.text)
                warn_user(objection.text, objection.category)

    def refuse(self, objections: Iterable[Objection]) -> None:
        """As `enforce`, with no warnings."""
        for text, _, refuses, waiver in objections:
            if refuses and waiver not in self.accept:
                way_out = f" To go on regardless, pass accept=[{waiver!r}]." if waiver else ""
                raise MismatchError(text + way_out)

    def _or_stand_in(self, stamps: Sequence[Stamp]) -> Sequence[Stamp]:
        return [self.stand_in] if self.stand_in and not stamps else stamps

    def _judge_classes(self, stamp: Stamp) -> Iterator[Objection]:
        then = _classes(stamp)
        now = _classes(self.stamp)
        for task in sorted(then.keys() & now.keys(), reverse=True):
            is_another_task = stamp is self.stand_in and not set(then[task]) & set(now[task])
            if then[task] != now[task] and not is_another_task:
                text = (
                    f"The task{task} has other classes in the model than in the data, so their "
                    "indices would be misread. Pass the model's checkpoint as ckpt_path, which "
                    "brings its classes to the DataModule."
                )
                yield Objection(text, ShiftWarning, refuses=True)

    def _show_inputs(self, stamp: Stamp, names: set[str]) -> str:
        then = {name: stamp.inputs[name] for name in sorted(names)}
        now = {name: self.stamp.inputs[name] for name in sorted(names)}
        lines = differences(then, now, "in the checkpoint", "now")
        return f"The model would see its samples otherwise than it did in training:\n{lines}"


class Watched(NamedTuple):
    """A dataset's tie to its guard."""

    guard: Guard
    split: str


def describe_leak(split: str, subjects: str) -> str:
    return (
        f"{split!r} has {subjects} that trained the fit or the model. A score on them is too "
        "good. Evaluate on subjects that were held out, or on other data."
    )


def _classes(stamp: Stamp) -> dict[str, list[str]]:
    """The classes of each task that has some, by the words that name it in a message."""
    tasks = stamp.facts.get("task_info", {})
    classes = {f" {name!r}": info["classes"] for name, info in tasks.items()}
    classes[""] = stamp.facts.get("classes")
    return {task: names for task, names in classes.items() if names}
