"""Stochastic variational inference."""

import numbers
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from ppl.compiler import Report
from ppl.infer import svi_checkpoint
from ppl.infer.compiled_step import CompiledStep
from ppl.infer.elbo import ELBO
from ppl.infer.progress import Progress
from ppl.infer.stepper import Args, Kwargs, Stepper, as_tensor
from ppl.optim import PyroOptim
from ppl.optim.interrupts import DeferInterrupt
from ppl.params import get_param_store

__all__ = ["SVI", "SVIResult"]

# Compiling costs about as much as this many eager steps. The choice is not made by the clock,
# because the two paths draw different numbers from one seed.
_STEPS_WORTH_COMPILING = 200


@dataclass(frozen=True, kw_only=True)
class SVIResult(Report):
    """What :meth:`SVI.run` did: the losses, and the compiler's report at the last step."""

    losses: Tensor
    """One for each step, from before its update."""


class SVI(Stepper):
    """Fits the parameters of ``model`` and ``guide`` by gradient steps on ``loss``.

    :param optim: an optimizer or scheduler from :mod:`ppl.optim`.
    :param loss: an ELBO, or a function ``loss(model, guide, *args, **kwargs)`` that returns a
        differentiable scalar.
    :param loss_and_grads: a function like ``loss`` that also calls ``backward``, for steps to use.
    :param num_samples: deprecated in Pyro, like ``num_steps``; use ``Predictive`` and ``run``.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: PyroOptim,
        loss: ELBO | Callable[..., Any],
        loss_and_grads: Callable[..., Any] | None = None,
        num_samples: int = 0,
        num_steps: int = 0,
    ) -> None:
        _check_arguments(model, guide, optim, loss_and_grads if loss is None else loss)
        if num_samples or num_steps:
            warnings.warn(
                "SVI's num_samples and num_steps have no effect. Pass the number of steps to "
                "svi.run(), and draw samples with Predictive.",
                FutureWarning,
                stacklevel=2,
            )
        super().__init__(model, guide, optim, loss, loss_and_grads)
        self._loaded: svi_checkpoint.Loaded | None = None
        self._is_jit = isinstance(loss, ELBO) and loss.jit

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Takes one gradient step, and returns the loss before it. Arguments go to model and guide.

        If the loss or a gradient is not finite, this warns and leaves the parameters alone. With
        a ``Jit`` ELBO the step is compiled where it can be; see :attr:`compile_report`.
        """
        return _as_number(self._step(args, kwargs, self._is_jit, strict=False))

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
        _check_run(num_steps, compile, checkpoint, checkpoint_every)
        reason = self._reason_to_stay_eager(num_steps, compile)
        with Progress(num_steps, progress_bar) as progress:
            while progress.done < num_steps:
                stop = num_steps
                if checkpoint_every is not None:
                    stop = min(progress.done + checkpoint_every, stop)
                while progress.done < stop:
                    limit = min(progress.stride, stop - progress.done)
                    losses = None if reason else self._native_steps(limit, args, kwargs)
                    if losses is not None:
                        progress.add(losses)
                    if losses is None or len(losses) < limit:
                        progress.add(self._step(args, kwargs, not reason, compile is True)[None])
                if checkpoint is not None:
                    self.save(checkpoint)
        report = Report(reason=reason) if reason else self.compile_report
        return SVIResult(losses=progress.losses, **asdict(report))

    @property
    def compile_report(self) -> Report:
        """Whether the latest step that tried to compile did, and what compiling has cost."""
        return self._compiled.report

    def evaluate_loss(self, /, *args: Any, **kwargs: Any) -> float:
        """Returns an estimate of the loss, without gradients. Arguments go to model and guide."""
        self._finish_loading(args, kwargs)
        with torch.no_grad():
            loss = as_tensor(self.loss(self.model, self.guide, *args, **kwargs))
        self._has_run = True
        return _as_number(loss)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes parameters, module buffers, optimizer, step count and random state to one file."""
        progress = svi_checkpoint.Progress(self.step_count, self._has_run)
        svi_checkpoint.save_fit(path, self._fit(), progress, self._loaded)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> None:
        """Restores what :meth:`save` wrote, before or after the first call of the guide.

        A file that cannot be read, or that does not fit, raises ``ValueError`` and changes nothing.

        :param strict: requires the file and the program to have the same parameters by name.
        """
        # Clearing the store makes a program set itself up again.
        has_run = self._has_run and bool(len(get_param_store()) or self._fit().local_tensors())
        progress, loaded, install = svi_checkpoint.stage_fit(path, self._fit(), has_run, strict)
        with DeferInterrupt():
            install()
            self.step_count, self._has_run, self._loaded = progress.steps, has_run, loaded
        if self._elbo is not None:
            self._elbo.set_step(max(self.step_count - 1, 0))

    def __getstate__(self) -> dict[str, Any]:
        # A copy compiles its own code, for its own parameters.
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> CompiledStep:
        return CompiledStep(self)

    def _reason_to_stay_eager(self, num_steps: int, compile: bool | str) -> str | None:
        if compile is False:
            return "compile=False"
        if num_steps == 0:
            return "there were no steps to take"
        is_cheap = compile is True or self._is_jit or self.compile_report.compilations
        if num_steps < _STEPS_WORTH_COMPILING and not is_cheap:
            return f"compiling does not pay for fewer than {_STEPS_WORTH_COMPILING} steps"
        return None

    def _step(self, args: Args, kwargs: Kwargs, compiled: bool, strict: bool) -> Tensor:
        self._begin_step(args, kwargs)
        if compiled:
            return self._compiled.step(args, kwargs, strict)
        return self._complete(self._evaluate(args, kwargs), args, kwargs)

    def _native_steps(self, limit: int, args: Args, kwargs: Kwargs) -> Tensor | None:
        self._begin_step(args, kwargs)
        losses = self._compiled.steps(limit, args, kwargs)
        if losses is not None and len(losses) and self._elbo is not None:
            self._elbo.set_step(self.step_count - 1)
        return losses

    def _finish_loading(self, args: Args, kwargs: Kwargs) -> None:
        if self._loaded is not None:
            evaluate = partial(self._objective(), self.model, self.guide, *args, **kwargs)
            svi_checkpoint.rehearse(self._fit(), self._loaded, evaluate)
            self._loaded, self._has_run = None, True

    def _begin_step(self, args: Args, kwargs: Kwargs) -> None:
        self._finish_loading(args, kwargs)
        if self._elbo is not None:
            self._elbo.set_step(self.step_count)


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


def _check_run(num_steps: int, compile: object, checkpoint: object, every: int | None) -> None:
    for name, count, least in (("num_steps", num_steps, 0), ("checkpoint_every", every, 1)):
        if count is None and least:
            continue
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"{name} must be an integer, but got {count!r}.")
        if count < least:
            raise ValueError(f"{name} must be at least {least}, but got {count}.")
    if not (isinstance(compile, bool) or compile == "auto"):
        raise ValueError(f"compile must be True, False or 'auto', but got {compile!r}.")
    if every is not None and checkpoint is None:
        raise ValueError("checkpoint_every needs a file to save to: pass checkpoint=path too.")


def _as_number(loss: Tensor) -> Any:
    return tuple(loss.tolist()) if loss.dim() else loss.item()
