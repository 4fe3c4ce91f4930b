"""Runs SVI in windows of steps, sets the rate between them, and decides when to stop."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ppl import settings
from ppl.common.progress import Bar
from ppl.compiler import CompileError
from ppl.compiler.run.policy import COST
from ppl.distributions.validation import is_out_of_bounds
from ppl.infer import SVI
from ppl.infer.svi.svi import verifying_once
from ppl.nn import PyroModule
from ppl.optim import Adam, PyroLRScheduler, PyroOptim, ReduceLROnPlateau
from ppl.params import get_param_store
from ppl.params.names import normalize_param_name
from ppl.workflow.guide import WhitenedNormal
from ppl.workflow.problem import Problem

_CHUNKS = 20  # A window is judged, and averaged, by the ends of this many equal parts.
_FIRST_WINDOW = 400
_LONGEST_WINDOW = 25_600
_MAX_STEPS, _MAX_SLOW_STEPS = 150_000, 12_000
_MANY_PARAMETERS = 100_000
_MAX_FAILURES = 50
UNDEFINED = "the loss or its gradient was undefined at too many draws"
_RISEN = "the loss had risen, which a lower rate may prevent"
_TOLERANCE = 0.1  # In posterior standard deviations.


def network_params() -> dict[str, nn.Module]:
    """The parameters that belong to layers: modules with a ``forward`` of plain torch's kind."""
    return {
        name: owner
        for name, owner in get_param_store().owners().items()
        if any(
            "forward" in vars(kind) and kind is not nn.Module and not issubclass(kind, PyroModule)
            for kind in type(owner).__mro__
        )
    }


def default_optimizer(
    settled: frozenset[str] = frozenset(), limit: float | None = None, rate: float = 0.03
) -> PyroOptim:
    """Adam, with small steps for networks and for the parameters that are ``settled`` already.

    The gradients of the others are clipped at ``limit``.
    """

    def options(name: str) -> dict[str, float]:
        if name in settled:
            return {"lr": 1e-4}
        return {"lr": 0.003 if name in map(normalize_param_name, network_params()) else rate}

    def clipping(name: str) -> dict[str, float]:
        return {} if limit is None or name in settled else {"clip_value": limit}

    return Adam(options, clip_args=clipping)


@dataclass
class Schedule:
    """Where training stands. It is plain data, so that a checkpoint can hold it."""

    window: int = _FIRST_WINDOW
    rate: float = 1.0  # As a multiple of the first.
    max_rate: float = 8.0
    calm_needed: int = 4  # How many windows without progress must precede convergence.
    calm: int = 0  # How many there have been.
    was_calm: bool = False
    heeds_drift: bool = True
    level: float = math.inf  # The typical loss of the latest window.
    ceiling: float = math.inf  # A later level above this means that training has gone astray.
    failures: int = 0  # Draws at which the model was undefined.
    converged: bool = False
    reason: str = "it took too few steps to tell"


class Trainer:
    """With ``tunes``, the optimizer is ours: its rate is set, and its iterates are averaged."""

    def __init__(self, svi: SVI, problem: Problem, schedule: Schedule, tunes: bool) -> None:
        if taken := sorted(problem.kwargs.keys() & {"compile", "checkpoint", "checkpoint_every"}):
            raise TypeError(
                f"The model's keyword {taken[0]!r} is also one of SVI.run's. Pass it by position, "
                "or bind it with functools.partial."
            )
        self.svi, self.schedule, self.tunes = svi, schedule, tunes
        self._args, self._kwargs = problem.args, problem.kwargs
        self.losses: list[Tensor] = []
        self.not_compiled: str | None = None
        #: Whether the latest run was free to converge, and did not.
        self.gave_up = False
        self._guide = svi.guide if isinstance(svi.guide, WhitenedNormal) else None

    def run(self, steps: int | None, progress_bar: bool, most: int | None = None) -> None:
        """Takes exactly ``steps`` steps or, given None, what convergence needs, up to ``most``."""
        is_short = steps is not None and steps < COST
        self.not_compiled = "there were too few steps for compiling to pay" if is_short else None
        if settings.compile_choice() is False:
            self.not_compiled = "the setting compile is False"
        schedule, done = self.schedule, 0
        with Bar(steps, progress_bar) as bar, verifying_once(self.svi), warnings.catch_warnings():
            # These are counted instead, and the verdict tells of them.
            warnings.filterwarnings("ignore", "SVI (has )?skipped|Encountered .* in the loss")
            while done < (
                limit := min(self._limit(), most or _MAX_STEPS) if steps is None else steps
            ):
                left = limit - done
                # A short last window would give a noisy average.
                length = left if left < 2 * schedule.window else schedule.window
                taken = self._window(length, bar, done)
                done += taken
                if not taken or (steps is None and schedule.converged):
                    break
        self.gave_up = steps is None and not schedule.converged

    @contextmanager
    def aside(self) -> Iterator[Schedule]:
        """Trains on a schedule of its own, and leaves no losses or momentum behind."""
        schedule, losses, steps = self.schedule, self.losses, self.svi.step_count
        self.schedule, self.losses = replace(schedule), []
        try:
            yield self.schedule
        finally:
            self.schedule, self.losses, self.svi.step_count = schedule, losses, steps
            self.svi.optim.set_state({})

    def start_afresh(self) -> None:
        """Forgets the progress made, as it was on other data."""
        earlier = self.schedule
        self.schedule = Schedule(calm_needed=max(earlier.calm_needed, 3))
        self.svi.optim.set_state({})

    def _leaves(self) -> list[Tensor]:
        return list(self.svi.optim.optim_objs)

    def _limit(self) -> int:
        is_large = sum(leaf.numel() for leaf in self._leaves()) > _MANY_PARAMETERS
        return _MAX_SLOW_STEPS if self.not_compiled or is_large else _MAX_STEPS

    def _window(self, steps: int, bar: Bar, done: int) -> int:
        """Returns the number of steps taken, which is 0 if there is no point in going on."""
        schedule, chunks, path = self.schedule, [], []
        was_converged, schedule.converged = schedule.converged, False
        before, first_step = self._moments(), self.svi.step_count
        earlier = [leaf.detach().clone() for leaf in self._leaves()]
        for size in filter(None, (len(range(i, steps, _CHUNKS)) for i in range(_CHUNKS))):
            losses = self._steps(size)
            if losses is None:
                schedule.reason = UNDEFINED
                return 0
            self.losses.append(losses)
            chunks.append(losses[losses.isfinite()].double().mean())
            path.append([leaf.detach().clone() for leaf in self._leaves()])
            done += size
            bar.show(done, details=f"loss {chunks[-1]:.6g}")
        if steps < _FIRST_WINDOW / 2:
            schedule.converged = was_converged
            return steps
        paths = [
            torch.stack([ends[index] for ends in path if index < len(ends)])
            for index in range(len(path[-1]))
        ]
        if anneals := self._anneals(first_step):
            schedule.ceiling = math.inf
        if not torch.stack(chunks).nanmedian() < schedule.ceiling:
            self._go_back(earlier)
            return steps
        improving, drifting = self._improves(torch.stack(chunks)), _drifts(paths)
        if schedule.was_calm and schedule.calm_needed <= 2 and self.tunes and self._guide:
            improving = False  # A lower rate alone lowers the loss; the answer is the better test.
        progress = improving or (drifting and schedule.heeds_drift) or anneals
        if self.tunes:
            for leaf, values in zip(self._leaves(), paths, strict=True):
                leaf.detach().copy_(values[-_CHUNKS // 4 if progress else 0 :].mean(0))
            if self._guide is not None:
                self._guide.rewhiten()
        elif all((values == values[0]).all() for values in paths):
            schedule.reason = "the optimizer moves no parameter"
            return steps
        if progress:
            self._press_on(improving, drifting)
        else:
            self._settle(before)
        return steps

    def _steps(self, count: int) -> Tensor | None:
        svi, schedule = self.svi, self.schedule
        for attempt in range(_MAX_FAILURES):
            start, skipped = svi.step_count, svi.skipped_steps
            try:
                losses = svi.run(
                    count,
                    *self._args,
                    compile=not self.not_compiled,
                    progress_bar=False,
                    **self._kwargs,
                ).losses
            except CompileError as error:
                self.not_compiled = str(error).removeprefix("Cannot compile, because ").rstrip(".")
            except (ValueError, RuntimeError) as error:
                if not is_out_of_bounds(error) or (svi.step_count == 0 and attempt >= 10):
                    raise  # It is the program's fault, and no draw's.
                schedule.failures += 1
                if schedule.failures > _MAX_FAILURES + start // 100:
                    return None
            else:
                schedule.failures += svi.skipped_steps - skipped
                self._advance_scheduler(losses)
                is_stuck = (
                    svi.skipped_steps - skipped == count and schedule.failures > _MAX_FAILURES
                )
                return None if is_stuck else losses
        return None

    def _advance_scheduler(self, losses: Tensor) -> None:
        optim = self.svi.optim
        if isinstance(optim, ReduceLROnPlateau):
            optim.step(losses.nanmean().item())
        elif isinstance(optim, PyroLRScheduler):
            for _ in losses:
                optim.step()

    def _anneals(self, first_step: int) -> bool:
        weight = getattr(getattr(self.svi.loss, "__self__", None), "kl_schedule", None)
        return weight is not None and weight(first_step) != weight(self.svi.step_count)

    def _improves(self, chunks: Tensor) -> bool:
        """Whether the loss is clearly below the previous window's. Medians resist rare spikes."""
        level = chunks.nanmedian()
        error = 2.6 * (chunks - level).abs().nanmedian().item() / math.sqrt(len(chunks))
        previous, self.schedule.level = self.schedule.level, level.item()
        size, entries = abs(level.item()), sum(leaf.numel() for leaf in self._leaves())
        negligible = 0.05 + min(0.001 * entries, 1e-4 * size)
        resolution = 4 * torch.finfo(self.losses[-1].dtype).eps * size
        ceiling = level.item() + 3 + 10 * (error + resolution) + 0.01 * entries
        self.schedule.ceiling = min(self.schedule.ceiling, ceiling)
        return max(2.5 * error, negligible, resolution) < previous - level.item() < math.inf

    def _go_back(self, earlier: list[Tensor]) -> None:
        """Undoes a window that has made the loss clearly worse, and keeps the rate lower."""
        schedule = self.schedule
        if self.tunes and schedule.reason == _RISEN:  # The harm was done before that window.
            schedule.ceiling = schedule.level = math.inf
            return
        schedule.was_calm, schedule.reason = False, _RISEN
        if self.tunes:
            for leaf, value in zip(self._leaves(), earlier, strict=False):
                leaf.detach().copy_(value)
            self._scale_rate(1 / 3)
            schedule.max_rate = schedule.rate

    def _press_on(self, improving: bool, drifting: bool) -> None:
        schedule = self.schedule
        schedule.was_calm = False
        schedule.reason = "the loss was still falling" if improving else "it was still drifting"
        schedule.window = min(schedule.window * 5 // 4, _LONGEST_WINDOW)
        if drifting and self.tunes:
            if schedule.rate < schedule.max_rate:
                self._scale_rate(2.0)
            elif not improving:  # A parameter heads for a bound, and the loss no longer cares.
                schedule.heeds_drift = False

    def _settle(self, before: tuple[Tensor, Tensor] | None) -> None:
        """Converges once a window at a lower rate has changed neither the loss nor the answer."""
        schedule, after = self.schedule, self._moments()
        schedule.calm += 1
        is_done = schedule.was_calm and schedule.calm >= schedule.calm_needed
        schedule.was_calm, schedule.reason = True, "it took too few steps to tell"
        if self.tunes and before is not None and after is not None:
            shifts, stretches = (after[0] - before[0]) / after[1], (after[1] / before[1]).log()
            changes = shifts.abs().maximum(stretches.abs())
            # Of many noisy changes the largest is large by chance, but it may also be the one
            # global latent that has yet to settle.
            typical = changes.kthvalue(len(changes) - len(changes) // 100).values
            change = typical.maximum(changes.max() / 1.5)
            if is_done and not change <= _TOLERANCE:
                is_done, schedule.reason = False, f"its answer still moved by {change:.2f} sd"
        schedule.converged = is_done
        if not is_done or schedule.window < _LONGEST_WINDOW / 8:
            schedule.window = min(2 * schedule.window, _LONGEST_WINDOW)
            if self.tunes:
                self._scale_rate(0.5 if self._guide is not None else 1 / 3)

    def _scale_rate(self, factor: float) -> None:
        self.schedule.rate *= factor
        for state in self.svi.optim.optim_objs.values():
            state.param_groups[0]["lr"] *= factor

    @torch.no_grad()
    def _moments(self) -> tuple[Tensor, Tensor] | None:
        return None if self._guide is None else self._guide._loc_scale()


def _drifts(paths: list[Tensor]) -> bool:
    """Whether some parameters keep to one direction, as they do not around an optimum.

    This notices a rate so small, or a loss so noisy, that the loss looks flat.
    """
    straight = total = 0
    for path in paths:
        net, length = (path[-1] - path[0]).abs(), path.diff(dim=0).abs().sum(0)
        straight += int(((net > 0.9 * length) & (net > 1e-6 * (1 + path[-1].abs()))).sum())
        total += net.numel()
    return straight > total // 500
