"""One Hamiltonian chain: its memory, and the order of its warm-up and draws."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from ppl.infer.density.target import Evaluator, padded_size
from ppl.infer.mcmc.adaptation import FIRST_WINDOW, estimate_metric, metric_windows, starting_metric
from ppl.infer.mcmc.native.metric import Metric
from ppl.infer.mcmc.native.state import LANES, Part, Stat, State
from ppl.infer.mcmc.native.step_size import cautious_share, restart_averaging
from ppl.infer.mcmc.native.trajectory import SPAN_VECTORS, native_sampler

_MAX_SEARCH_STEPS = 60
_RIVAL_STARTS, _START_RADIUS, _HOPELESS_GAP = 20, 2.0, 100.0
_CAREFUL_TARGET = 0.95
# Shorter trajectories than this leave a search for correlations little to gain.
_LONG_TRAJECTORY = 12


@dataclass(frozen=True)
class Tuning:
    """A kernel's settings, as a chain needs them. A ``max_depth`` of 0 stands for plain HMC."""

    step_size: float
    adapt_step_size: bool
    adapt_metric: bool
    target: float
    min_step: float = 1e-10
    max_step: float = 1e10
    blocks: Sequence[np.ndarray] = ()
    finds_correlations: bool = False
    max_depth: int = 0
    slices: bool = False
    redraws_start: bool = False
    trajectory_length: float = 0.0
    max_steps: int = 1
    jitters: bool = False
    metric: Metric | None = None  # The first one; by default, the identity.
    first_window: int = FIRST_WINDOW  # A good first metric should not give way to a few draws.
    cautious_share: float = 0.0  # Of draws that take smaller steps, unless warm-up estimates it.


def draw_key() -> int:
    """The key of a new random stream, from torch's generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _aligned(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES)
    return memory[-memory.ctypes.data % 64 // 8 :][:size].reshape(shape)


class Chain:
    """Takes ``warmup_steps`` transitions that tune it, and then fills ``draws`` and ``stats``.

    Its draws depend on ``key`` and the start alone, however its work is cut into calls.
    """

    def __init__(
        self, tuning: Tuning, key: int, start: np.ndarray, warmup_steps: int, num_samples: int
    ) -> None:
        self._tuning, self._size, self.warmup_steps = tuning, len(start), warmup_steps
        self._padded = padded = padded_size(len(start))
        self._points = _aligned(4, len(Part), padded)
        self._work = _aligned(1 + SPAN_VECTORS * (tuning.max_depth + 2), padded)
        self._sample = self._points[0]
        self._sample[Part.POSITION, : len(start)] = start
        self._draws = np.zeros((num_samples, padded))
        self.stats = np.zeros((warmup_steps + num_samples, len(Stat)))
        self._state = state = State(size=len(start), padded=padded, key=key)
        for name in (
            *("step_size", "target", "min_step", "max_step", "max_depth", "slices"),
            *("trajectory_length", "max_steps", "jitters"),
        ):
            setattr(state, name, getattr(tuning, name))
        addresses = [point.ctypes.data for point in self._points]
        state.sample, state.current, state.other_end, state.candidate = addresses
        state.scratch, state.spans = self._work[0].ctypes.data, self._work[1].ctypes.data
        self._set_metric(tuning.metric or Metric.diagonal(np.ones(len(start))))
        self._sampler, self._stride = native_sampler(), 1
        self._first_row: int | None = None  # Of the transitions in hand, unless they are trials.
        self._recorded = 0
        self._script = self._warm_up_and_draw()
        self._is_evaluated = False

    @property
    def done(self) -> int:
        """The number of transitions so far, warm-up included."""
        return self._recorded if self._first_row is None else self._first_row + self._state.done

    @property
    def draws(self) -> np.ndarray:
        return self._draws[: max(self.done - self.warmup_steps, 0), : self._size]

    @property
    def kept_stats(self) -> np.ndarray:
        return self.stats[self.warmup_steps : self.done]

    @property
    def recent_acceptance(self) -> float:
        rates = self.stats[max(self.done - 100, 0) : self.done, Stat.acceptance_rate]
        return float(rates.mean()) if len(rates) else 0.0

    @property
    def position(self) -> np.ndarray:
        return self._sample[Part.POSITION, : self._size]

    @property
    def step_size(self) -> float:
        return float(self._state.step_size)

    def move_to(self, position: np.ndarray) -> None:
        """Starts the next transition from ``position``, under the density as it then is."""
        self.position[:], self._is_evaluated = position, False

    def make_room(self) -> None:
        """Lets a full chain go on for as many draws again as it has made, and keep only stats."""
        if self.done == len(self.stats):
            self._recorded, count = self.done, self.done + 1
            self.stats = np.concatenate([self.stats, np.zeros((count, len(Stat)))])
            self._set_out(count)

    def advance(self, evaluator: Evaluator, seconds: float, until: int) -> None:
        """Works for about ``seconds``, or until that many transitions are done."""
        state, deadline = self._state, perf_counter() + seconds
        state.evaluate, state.handle = evaluator.address, evaluator.handle
        if not self._is_evaluated:
            evaluator.fill(state.sample, is_rejected=False)
            if self._tuning.redraws_start:
                self._replace_hopeless_start(evaluator)
            self._is_evaluated = True
        while self.done < until and (began := perf_counter()) < deadline:
            if self._first_row is None and state.done >= state.count:
                next(self._script)
            if self._first_row is not None:
                if self.done == self._last_row:
                    self._recorded, self._first_row = self.done, None
                    continue
                state.count = min(until, self._last_row) - self._first_row
            state.budget = self._stride
            while self._sampler(ctypes.addressof(state)):
                evaluator.fill(state.current, is_rejected=bool(state.evaluate))
                if perf_counter() > deadline:  # The stride may suit native gradients only.
                    state.budget = 0
            if state.budget <= 0:  # Aims at a tenth of the time for each call.
                is_quick = perf_counter() - began < min(seconds, 1.0) / 10
                self._stride = self._stride * 4 if is_quick else max(self._stride // 2, 1)

    def _replace_hopeless_start(self, evaluator: Evaluator) -> None:
        """Takes the first of some uniform starts that is not far worse than the best of them.

        Where a recursion explodes, say, the density is too steep for a chain to ever get away.
        """
        random, points = np.random.default_rng(self._state.key), [self._sample.copy()]
        for _ in range(_RIVAL_STARTS):
            self.position[:] = random.uniform(-_START_RADIUS, _START_RADIUS, self._size)
            evaluator.fill(self._state.sample, is_rejected=False)
            if np.isfinite(self._sample[: Part.MOMENTUM]).all():
                points.append(self._sample.copy())
        least = max(point[Part.SCALARS, 0] for point in points) - _HOPELESS_GAP
        self._sample[:] = next((p for p in points if p[Part.SCALARS, 0] >= least), points[0])

    def _warm_up_and_draw(self) -> Iterator[None]:
        """Yields each time that it has set out some transitions for the native sampler."""
        tuning, state = self._tuning, self._state
        windows = (
            metric_windows(self.warmup_steps, tuning.first_window) if tuning.adapt_metric else []
        )
        tunes_step = tuning.adapt_step_size and self.warmup_steps > 0
        if windows and tuning.metric is None:
            self._set_metric(starting_metric(self._sample[Part.GRADIENT, : self._size]))
        if tuning.adapt_step_size:
            yield from self._search_step_size()
        state.adapts, caution = tunes_step, tuning.cautious_share
        for length in windows:
            positions, gradients = np.zeros((2, length, self._padded))
            self._set_out(length, positions, gradients)
            yield
            steps = self.stats[self.done - length : self.done, Stat.n_steps].mean()
            is_hard = steps > _LONG_TRAJECTORY or len(self.metric.stretches) > 0
            window = positions[:, : self._size], gradients[:, : self._size]
            searches = tuning.finds_correlations and is_hard
            self._set_metric(estimate_metric(self.metric, *window, tuning.blocks, searches))
            caution = cautious_share(window[1])
            if searches and tuning.metric is None:
                # A stretch that suits the bulk makes a step too long where the curvature varies.
                is_risky = caution > 0 and len(self.metric.stretches) > 0
                state.target = max(tuning.target, _CAREFUL_TARGET * is_risky)
            if tunes_step:
                state.step_size = math.exp(state.mean_log_step)
                yield from self._search_step_size()
        if self.done < self.warmup_steps:
            self._set_out(self.warmup_steps - self.done)
            yield
        if tunes_step:
            state.adapts, state.step_size = False, math.exp(state.mean_log_step)
            state.cautious_share = caution
        self._set_out(len(self._draws), self._draws)
        yield

    def _set_out(self, count: int, *tables: np.ndarray) -> None:
        state = self._state
        state.positions, state.gradients, *_ = *(table.ctypes.data for table in tables), 0, 0
        state.stats = self.stats[self._recorded :].ctypes.data
        state.done, state.count = 0, count
        self._first_row, self._last_row = self._recorded, self._recorded + count

    def _search_step_size(self) -> Iterator[None]:
        """Doubles or halves the step size until one leapfrog step is only just accepted."""
        state, tuning = self._state, self._tuning
        sample, stats, adapts = self._sample.copy(), np.zeros(len(Stat)), state.adapts
        state.max_depth, state.max_steps, state.adapts = 0, 1, False
        state.positions, state.gradients, state.stats = 0, 0, stats.ctypes.data
        factor = None
        for _ in range(_MAX_SEARCH_STEPS):
            state.done, state.count = 0, 1
            yield
            self._sample[:] = sample
            is_small = stats[Stat.acceptance_rate] > tuning.target
            factor = factor or (2.0 if is_small else 0.5)
            if is_small and factor < 1:
                break
            step_size = state.step_size * (2.0 if is_small else 0.5)
            state.step_size = min(max(step_size, tuning.min_step), tuning.max_step)
            if not is_small and factor > 1:
                break
        state.max_depth, state.max_steps, state.adapts = tuning.max_depth, tuning.max_steps, adapts
        restart_averaging(state)

    def _set_metric(self, metric: Metric) -> None:
        self.metric, rank, state = metric, len(metric.stretches), self._state
        self._metric_rows = rows = _aligned(1 + rank, self._padded)
        rows[0, : self._size], rows[1:, : self._size] = metric.scale, metric.directions
        state.scale, state.directions = rows.ctypes.data, rows[1:].ctypes.data
        state.stretches, state.rank = metric.stretches.ctypes.data, rank
