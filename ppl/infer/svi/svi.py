"""The ``SVI`` class and the results of its runs."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from ppl import settings
from ppl.common.interrupts import DeferInterrupt
from ppl.common.messages import check_count
from ppl.compiler import Report
from ppl.compiler.run.function import Args, Kwargs
from ppl.compiler.run.policy import ASKED, COST, STRICT, Request
from ppl.compiler.state.origins import Trust
from ppl.compiler.state.walk import Opaque
from ppl.infer import ranks
from ppl.infer.elbo import ELBO
from ppl.infer.posterior.engines import from_guide
from ppl.infer.posterior.result import Posterior
from ppl.infer.svi import checkpoint, epochs
from ppl.infer.svi.distributed.parallel_step import ParallelStep
from ppl.infer.svi.outside import OutsideTensors
from ppl.infer.svi.run import RunOptions, Training
from ppl.infer.svi.step import Step
from ppl.infer.svi.stepper import Stepper, as_tensor
from ppl.optim import PyroOptim
from ppl.params import get_param_store

_PLAIN, _RUN = Request(Trust.NONE), Request(Trust.VERIFIED)


@dataclass(frozen=True, kw_only=True)
class SVIResult(Report):
    """What :meth:`SVI.run` did: the losses, and the compiler's report at the last step."""

    losses: Tensor
    """One for each step, from before its update."""


@dataclass(frozen=True, kw_only=True)
class EpochsResult(SVIResult):
    """What :meth:`SVI.run_epochs` did."""

    epoch_losses: Tensor
    """The mean of ``losses`` over each epoch that took a step."""


class _Part:
    """An attribute of ``SVI`` that its stepper holds."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, svi: "SVI | None", owner: type | None = None) -> Any:
        return self if svi is None else getattr(svi._stepper, self._name)

    def __set__(self, svi: "SVI", value: object) -> None:
        setattr(svi._stepper, self._name, value)


class SVI(Opaque):
    """Fits the parameters of ``model`` and ``guide`` by gradient steps on ``loss``.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ...     ppl.sample("y", dist.Normal(level, 1.0), obs=y)
    >>> guide = ppl.infer.autoguide.AutoNormal(model)
    >>> svi = ppl.infer.SVI(model, guide, ppl.optim.Adam(lr=0.01), ppl.infer.Trace_ELBO())
    >>> for step in range(300):
    ...     loss = svi.step(torch.tensor(4.0))
    >>> round(guide.median()["level"].item())
    2

    :param optim: an optimizer or scheduler from :mod:`ppl.optim`.
    :param loss: an ELBO, or a function ``loss(model, guide, *args, **kwargs)`` that returns a
        differentiable scalar.
    :param loss_and_grads: a function like ``loss`` that also calls ``backward``, for steps to use.
    :param num_samples: deprecated in Pyro, like ``num_steps``; use ``Predictive`` and ``run``.
    :param distributed: averages each step's gradient over the ranks of ``torch.distributed``, each
        of which estimates the whole loss from its own shard. All ranks must then make the same
        calls of ``step``, ``run``, ``run_epochs`` and ``load``.
    :param compile: ``"auto"`` follows the setting of that name, which by default turns a step that
        repeats into native code where that is safe. ``True`` compiles at once, and raises
        :class:`~ppl.compiler.CompileError` if it cannot. ``False`` keeps the steps eager.
    """

    is_public = True
    _compile: bool | str = "auto"
    _verifies = True
    model, guide, optim, loss, loss_and_grads = (_Part() for _ in range(5))
    step_count = _Part()
    """The number of steps taken, including any whose update was skipped."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: PyroOptim,
        loss: ELBO | Callable[..., Any],
        loss_and_grads: Callable[..., Any] | None = None,
        num_samples: int = 0,
        num_steps: int = 0,
        *,
        distributed: bool = False,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        settings.check_compile(compile)
        _check_arguments(model, guide, optim, loss_and_grads if loss is None else loss)
        if num_samples or num_steps:
            warnings.warn(
                "SVI's num_samples and num_steps have no effect. Pass the number of steps to "
                "svi.run(), and draw samples with Predictive.",
                FutureWarning,
                stacklevel=2,
            )
        self._stepper = Stepper(model, guide, optim, loss, loss_and_grads)
        self._is_jit = isinstance(loss, ELBO) and loss.jit
        self._is_distributed, self._compile = distributed, compile
        if distributed:
            ranks.join()

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Takes one gradient step, and returns the loss before it. Arguments go to model and guide.

        If the loss or a gradient is not finite, this warns and leaves the parameters alone. A step
        that has come 200 times is compiled where that is safe; see :attr:`compile_report`.
        """
        return _as_number(self._step.take(args, kwargs, self._request("auto", _PLAIN)))

    def run(
        self,
        /,
        num_steps: int,
        *args: Any,
        compile: bool | Literal["auto"] = "auto",
        progress_bar: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        **kwargs: Any,
    ) -> SVIResult:
        """Takes ``num_steps`` more steps. Other arguments go to model and guide.

        :param compile: ``"auto"`` runs native code where that is safe and pays, and otherwise
            says why not in the result's ``reason``. ``True`` raises
            :class:`~ppl.compiler.CompileError` where it cannot compile. ``False`` runs eagerly.
        :param progress_bar: shows the steps done and the mean of the latest losses.
        :param checkpoint: a file to :meth:`save` to after the last step.
        :param checkpoint_every: saves to ``checkpoint`` after each so many steps too.
        """
        with self._step.failing_together():
            options = RunOptions(compile, progress_bar, checkpoint, checkpoint_every)
            check_count("num_steps", num_steps, 0)
            with self._running(options, num_steps, _RUN, f"{num_steps} steps") as run:
                while (limit := run.next_stride()) > 0:
                    run.add(self._step.take_some(limit, args, kwargs, run.request()))
        return SVIResult(losses=run.losses, **asdict(self._report(run)))

    def run_epochs(
        self,
        /,
        num_epochs: int,
        batches: Iterable[Any],
        *args: Any,
        compile: bool | Literal["auto"] = "auto",
        progress_bar: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        skip_steps: int = 0,
        **kwargs: Any,
    ) -> EpochsResult:
        """Takes a step for each of ``batches``, ``num_epochs`` times, with options as for ``run``.

        Model and guide get the batch and then the other arguments. A tuple or list is spread as
        positional arguments and a dict as keywords, and NumPy arrays arrive as tensors.

        :param batches: any iterable, such as a ``DataLoader``. No batch is kept.
        :param skip_steps: passes over so many batches first; ``svi.step_count`` resumes a fit.
        """
        with self._step.failing_together():
            options = RunOptions(compile, progress_bar, checkpoint, checkpoint_every)
            check_count("num_epochs", num_epochs, 0)
            check_count("skip_steps", skip_steps, 0)
            epochs.check_batches(batches, num_epochs)
            lengths = self._step.share("counting batches", epochs.length_of(batches))
            length = None if None in lengths else max(n or 0 for n in lengths)
            total = None if length is None else max(num_epochs * length - skip_steps, 0)
            plan = epochs.epochs(batches, num_epochs, skip_steps, length, self._longest)
            task, means = f"{num_epochs} epochs less {skip_steps} steps", []
            request = _RUN._replace(foreseen=COST, is_certain=False)
            with self._running(options, total, request, task) as run:
                for epoch in plan:
                    run.label, start = f"epoch {epoch.number}/{num_epochs}", run.done
                    self._epoch(epoch, args, kwargs, run)
                    if run.done > start:
                        means.append(run.losses[start:].mean(0).tolist())
                    elif epoch.is_whole:
                        raise ValueError(
                            f"Epoch {epoch.number} had no batches. Check that there are data, and "
                            "that each iter(batches) starts afresh."
                        )
        report, losses = asdict(self._report(run)), run.losses
        return EpochsResult(losses=losses, epoch_losses=losses.new_tensor(means), **report)

    @property
    def compile_report(self) -> Report:
        """Whether the latest step was compiled and if not why, and what compiling has cost."""
        return self._step.report

    def evaluate_loss(self, /, *args: Any, **kwargs: Any) -> float:
        """Returns an estimate of the loss, without gradients. Arguments go to model and guide."""
        self._stepper.finish_loading(args, kwargs)
        with torch.no_grad():
            loss = as_tensor(self.loss(self.model, self.guide, *args, **kwargs))
        self._stepper.has_run = True
        return _as_number(loss)

    def posterior(self, /, *args: Any, **kwargs: Any) -> Posterior:
        """The guide's draws as it is now, to summarise, predict from, plot and save.

        Pass the training data, which go to model and guide. Further steps do not change the result.
        """
        self._stepper.finish_loading(args, kwargs)
        return from_guide(self.model, self.guide, args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes parameters, module buffers, optimizer, step count and random state to one file.

        In a distributed fit only rank 0 writes, and no rank waits.
        """
        if self._step.rank:
            return
        progress = checkpoint.Position(
            self.step_count, self._stepper.has_run, self._step.get_counts()
        )
        checkpoint.save_fit(path, self._stepper.fit(), progress, self._stepper.loaded)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> None:
        """Restores what :meth:`save` wrote, before or after the first call of the guide.

        A file that cannot be read, or that does not fit, raises ``ValueError`` and changes nothing.
        In a distributed fit, every rank gets the file that rank 0 finds at ``path``.

        :param strict: requires the file and the program to have the same parameters by name.
        """
        # Clearing the store makes a program set itself up again.
        has_run = self._stepper.has_run and bool(
            len(get_param_store()) or self._stepper.fit().local_tensors()
        )
        stage = partial(
            checkpoint.stage_fit, fit=self._stepper.fit(), has_run=has_run, strict=strict
        )
        with self._step.failing_together():
            progress, loaded, install = self._step.read(path, stage)
        with DeferInterrupt():
            install()
            self.step_count = progress.steps
            self._stepper.has_run, self._stepper.loaded = has_run, loaded
            if progress.counts is not None:
                self._step.set_counts(progress.counts)
        if self._stepper.elbo is not None:
            self._stepper.elbo.set_step(max(self.step_count - 1, 0))

    def __getstate__(self) -> dict[str, Any]:
        # A copy compiles its own code, for its own parameters.
        return {k: value for k, value in vars(self).items() if k != "_step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stepper" not in state:  # Release 0.1 kept the stepper's fields here.
            state["_stepper"] = stepper = Stepper.__new__(Stepper)
            vars(stepper).update(
                {k.lstrip("_"): x for k, x in state.items()}, outside=OutsideTensors()
            )
            state = {k: state[k] for k in ("_stepper", "_is_jit", "_is_distributed")}
        vars(self).update(state)

    def recorded_parts(self) -> Iterable[object]:
        return [self._stepper]

    @property
    def skipped_steps(self) -> int:
        """How many updates were left out, because the loss or a gradient was not finite."""
        return self._stepper.skipped

    @cached_property
    def _step(self) -> Step:
        return (ParallelStep if self._is_distributed else Step)(self._stepper)

    def _longest(self, count: int) -> int:
        return max(self._step.share("skipping batches", count))

    def _request(self, choice: bool | str, automatic: Request) -> Request | None:
        """The call's own ``choice`` comes first, then this object's, and then the setting."""
        choice = self._compile if choice == "auto" else choice
        choice = settings.compile_choice() if choice == "auto" else choice
        if choice == "auto":
            return ASKED if self._is_jit else automatic
        return STRICT if choice else None

    @contextmanager
    def _running(
        self, options: RunOptions, total: int | None, automatic: Request, task: str
    ) -> Iterator[Training]:
        """A run of ``total`` steps."""
        own = self._request(options.compile, automatic)
        requests = self._step.share(f"starting a run of {task}", own)
        request = own or next(filter(None, requests), None)  # All ranks must update alike.
        request = request and automatic._replace(trust=request.trust, strict=request.strict)
        if self._verifies:
            self._step.verify_next()
        save = None if self._step.rank else self.save
        with Training(options, total, request, save) as run:
            yield run
            run.save()
        self._step.finish_run()

    def _report(self, run: Training) -> Report:
        return self.compile_report if run.done else Report(reason="there were no steps to take")

    def _epoch(self, epoch: epochs.Epoch, args: Args, kwargs: Kwargs, run: Training) -> None:
        spread = partial(epochs.arguments, args=args, kwargs=kwargs)
        calls, earlier = map(spread, epoch.batches), next(map(spread, epoch.last_skipped), None)
        for loss in self._step.take_each(calls, earlier, run.request):
            run.add(loss[None])


@contextmanager
def verifying_once(svi: SVI) -> Iterator[None]:
    """For a block of many runs between which none of the user's Python state changes."""
    svi._step.verify_next()
    try:
        svi._verifies = False
        yield
    finally:
        del svi._verifies


def _check_arguments(model: object, guide: object, optim: object, loss: object) -> None:
    for name, value in (("model", model), ("guide", guide), ("loss", loss)):
        if isinstance(value, type):
            raise TypeError(f"SVI got the class {value.__name__} as its {name}. Pass an instance.")
        if not callable(value):
            raise TypeError(f"SVI's {name} must be callable, but got {value!r}.")
    if not isinstance(optim, PyroOptim):
        raise ValueError(
            f"SVI needs an optimizer from ppl.optim, such as ppl.optim.Adam(lr=0.01), but got "
            f"{optim!r}. Wrap a torch class with ppl.optim.PyroOptim(cls, options)."
        )


def _as_number(loss: Tensor) -> Any:
    value = loss.tolist()
    return tuple(value) if type(value) is list else value
