"""What Lightning has no hook or attribute for, mostly read from the call stack.

A loader that was passed to `fit`, or wrapped, is never told of its Trainer. And a hook iterates the
very object that the training loop does. Only the callers differ.
"""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import lightning.pytorch
import pytorch_lightning

from meds_lightning.trainer.privates import unsupported

_TRAINERS = lightning.pytorch.Trainer, pytorch_lightning.Trainer
_TRAINER_MODULES = {trainer.__module__ for trainer in _TRAINERS}


def _calls(function: str) -> Iterator[dict[str, Any]]:
    """The local variables of each enclosing call of a function of this name, innermost first."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return (frame.f_locals for frame in frames if frame.f_code.co_name == function)


def _calls_of_trainers() -> Iterator[dict[str, Any]]:
    """Those of each enclosing method of a running Trainer, whatever that method is called."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") not in _TRAINER_MODULES:
            continue
        trainer = frame.f_locals.get("self")
        state = getattr(trainer, "state", None)  # It has none early in `__init__`.
        if isinstance(trainer, _TRAINERS) and state and state.status == "running":
            yield frame.f_locals


def running_trainer() -> Any:
    """The Trainer that this thread is running inside, or None."""
    return next((call["self"] for call in _calls_of_trainers()), None)


def path_being_loaded() -> Path | None:
    """The path that the enclosing `load_from_checkpoint` was given, unless it got an open file."""
    given = next(_calls("_load_from_checkpoint"), {}).get("checkpoint_path")
    return Path(given) if isinstance(given, str | os.PathLike) else None


def fitting_trainer() -> Any:
    """The Trainer whose `fit` this thread is inside, or None."""
    trainers = (call["self"] for call in _calls_of_trainers())
    return next((trainer for trainer in trainers if trainer.state.fn == "fit"), None)


def is_fetching(trainer: Any) -> bool:
    """Whether the training loop itself is asking for a batch."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and any(call.get("self") is fetcher for call in _calls("__next__"))


def will_resume(trainer: Any) -> bool:
    """`trainer.ckpt_path` tells too, but sharded strategies set it only after their own setup."""
    calls = [call for call in _calls_of_trainers() if call["self"] is trainer]
    for call in calls:
        if "ckpt_path" in call:
            return bool(call["ckpt_path"])
    if calls:
        raise unsupported("an argument ckpt_path in the methods that run a Trainer")
    return bool(trainer.ckpt_path)


def before_wrapping(trainer: Any, action: Callable[[], None]) -> None:
    """Do this once the model is whole, and before the strategy takes it. No hook runs then.

    Several actions run in the order in which they were given.
    """
    strategy = trainer.strategy
    if not isinstance(strategy.setup, _ActThenWrap):
        strategy.setup = _ActThenWrap(strategy, strategy.setup, [])
    strategy.setup.actions.append(action)


class _ActThenWrap(NamedTuple):
    """Stands in for a strategy's `setup`, once."""

    strategy: Any
    wrap: Callable[[Any], None]
    actions: list[Callable[[], None]]

    def __call__(self, trainer: Any) -> None:
        del self.strategy.setup
        for action in self.actions:
            action()
        self.wrap(trainer)
