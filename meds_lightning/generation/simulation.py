"""The loop that draws futures. One that ends leaves the batch, and a waiting one takes its row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meds_lightning.arrays import Array, Ints, offsets, run_starts
from meds_lightning.generation.chance import draw, keys_of, pick, refuse_undefined, uniforms
from meds_lightning.generation.parts import Part
from meds_lightning.generation.predictor import Predictor
from meds_lightning.generation.rules import RUNNING, Reason, Rules
from meds_lightning.generation.tokens import NOTHING, Tokens
from meds_lightning.settings.arguments import YEAR

_FOREVER = 100_000 * YEAR
"""The longest horizon that can be given. It keeps every clock within int64."""


class Starts(NamedTuple):
    """An entry for each future of a part. Times are in microseconds."""

    prompt: Ints
    """Its sample's row among the part's prompts."""
    number: Ints
    """Among its sample's futures."""
    subject_id: Ints
    prediction_time: Ints
    last_event: Ints
    """The time of the prompt's last event or, if it has none, the prediction time."""


class Simulation:
    """The futures of one part, with at most `n_rows` of them running at a time."""

    def __init__(
        self, rules: Rules, tokens: Tokens, starts: Starts, predictor: Predictor, n_rows: int
    ) -> None:
        self._rules, self._tokens, self._starts = rules, tokens, starts
        self._predictor, self._n_rows = predictor, n_rows
        size = len(starts.prompt)
        self._key = keys_of(rules.seed, starts.subject_id, starts.prediction_time, starts.number)
        self._clock = starts.last_event.copy()
        self._deadline = starts.prediction_time + (rules.horizon or _FOREVER)
        self._n_tokens = np.zeros(size, np.int64)
        self._survival = np.ones(size)
        self._reason = np.full(size, RUNNING, np.int8)
        self._is_stopping = np.zeros(size, bool)
        """A stop code was drawn, and its event may not be complete yet."""
        self._barred = None if rules.estimator == "count" else torch.from_numpy(tokens.outcomes)
        self._steps: list[tuple[Array, Array, Ints]] = []
        """The futures that were running, their tokens, and their times."""

    def run(self, on_ended: Callable[[int], object]) -> Part:
        n_futures = self._rules.n_futures
        size = len(self._reason)
        n_started = 0
        # A sample's futures start together if they can, so that its prompt is read only once.
        wave = n_futures if n_futures <= self._n_rows else -(-self._n_rows // 2)
        running = code = gap = np.zeros(0, np.int64)
        while len(running) or n_started < size:
            if len(running):
                logits = self._predictor.advance(code, gap, self._clock[running])
                code, gap = self._next_tokens(running, logits)
            n_free = (self._n_rows - len(running)) // wave * wave
            n_new = min(n_free, size - n_started)
            if n_new:
                new = np.arange(n_started, n_started + n_new)
                n_started += n_new
                first = self._first_tokens(new, self._start(new, len(running)))
                running, code, gap = np.hstack([(running, code, gap), (new, *first)])
            has_ended = self._take(running, code, gap)
            if has_ended.any():
                kept = self._close_up(has_ended)
                on_ended(len(running) - len(kept))
                running, code, gap = running[kept], code[kept], gap[kept]
        return self._result()

    def _start(self, futures: Ints, first_row: int) -> Array:
        """Give them rows. Returns each one's logits of the tokens that can complete an event."""
        prompt = self._starts.prompt[futures]
        rows = first_row + np.arange(len(futures))
        leads = run_starts(prompt)
        leader = np.cumsum(leads) - 1
        logits = self._predictor.start(prompt[leads], rows[leads])
        self._predictor.copy(rows[leads][leader[~leads]], rows[~leads])
        return logits[:, self._tokens.closers].float().numpy(force=True)[leader]

    def _first_tokens(self, futures: Ints, logits: Array) -> tuple[Ints, Ints]:
        """The end of the timeline, or a gap that passes the prediction time, with its length."""
        refuse_undefined(logits)
        tokens = self._tokens
        chance = uniforms(self._key[futures], self._n_tokens[futures])
        waited = self._starts.prediction_time[futures] - self._clock[futures]
        too_short = [lengths.searchsorted(waited, "right") for lengths in tokens.lengths[:-1]]
        n_short = np.column_stack([*too_short, 0 * waited])[:, : len(tokens.closers)]
        share = 1 - n_short / tokens.lengths.shape[1]
        scores = np.where(share > 0, logits.astype(np.float64) / self._rules.temperature, -np.inf)
        best = scores.max(1, keepdims=True, initial=np.finfo(np.float64).min)
        weights = np.exp(scores - best) * share
        chosen = pick(weights, chance[0])
        can_go_on = weights.any(1)
        code = np.where(can_go_on, tokens.closers[chosen], NOTHING)
        skipped = n_short[np.arange(len(futures)), chosen] * can_go_on
        return code, self._lengths(code, chance[2], skipped)

    def _next_tokens(self, futures: Ints, logits: Tensor) -> tuple[Ints, Ints]:
        chance = uniforms(self._key[futures], self._n_tokens[futures])
        if self._barred is not None:
            self._barred = self._barred.to(logits.device)
        code, risk = draw(logits, self._rules.temperature, chance, self._barred)
        if self._barred is not None:
            self._survival[futures] *= 1 - risk
            code[risk == 1] = self._tokens.outcomes[0]  # There was nothing else to draw.
        return code, self._lengths(code, chance[2])

    def _lengths(self, code: Ints, uniform: Array, skipped: Ints | int = 0) -> Ints:
        """The time that each token takes: for a gap, one of its quantiles after the `skipped`."""
        lengths = self._tokens.lengths
        quantile = skipped + (uniform * (lengths.shape[1] - skipped)).astype(np.int64)
        return lengths[self._tokens.gap[code], quantile]

    def _take(self, futures: Ints, code: Ints, gap: Ints) -> Array:
        """Add a token to each future, and tell which have ended. A reason set later here wins."""
        tokens, deadline = self._tokens, self._deadline[futures]
        stops = self._is_stopping[futures] & tokens.closes[code]
        clock = self._clock[futures] + gap * ~stops
        reason = tokens.reason[code]
        self._n_tokens[futures] = n_tokens = self._n_tokens[futures] + 1
        reason[(reason == RUNNING) & (n_tokens == self._rules.max_new_tokens)] = Reason.budget
        reason[clock > deadline] = Reason.horizon
        reason[stops] = Reason.stop_code
        self._clock[futures], self._reason[futures] = np.minimum(clock, deadline), reason
        self._is_stopping[futures] |= tokens.stops[code]
        if self._rules.has_trajectories:
            self._steps.append((futures.astype(np.int32), code.astype(np.int32), clock))
        return reason != RUNNING

    def _close_up(self, has_ended: Array) -> Ints:
        """Move the last running futures to the rows that are free. Returns each one's old row."""
        kept = np.arange(np.count_nonzero(~has_ended))
        free = np.flatnonzero(has_ended[: len(kept)])
        kept[free] = len(kept) + np.flatnonzero(~has_ended[len(kept) :])
        self._predictor.copy(kept[free], free)
        return kept

    def _result(self) -> Part:
        size = len(self._reason)
        ends = self._tokens.size + self._reason.astype(np.int32)
        # A future that ends before its first event still has its last row after the prediction.
        times = np.maximum(self._clock, self._starts.prediction_time + 1)
        last = np.arange(size, dtype=np.int32), ends, times
        future, code, time = map(np.concatenate, zip(*self._steps, last, strict=True))
        order = np.argsort(future, kind="stable")
        is_written, value = self._tokens.decode(code[order])
        rows = order[is_written]
        risk = np.where(self._reason == Reason.outcome, 1, 1 - self._survival)
        bounds = offsets(np.bincount(future[rows]))
        return Part(self._reason, risk, self._n_tokens, bounds, code[rows], time[rows], value)
