"""Stochastic variational inference."""

import contextlib
import numbers
import os
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.compiler import is_recording
from ppl.infer import step_diagnosis, svi_checkpoint
from ppl.infer.capture import Capture, watch_declarations
from ppl.infer.elbo import ELBO
from ppl.infer.step_diagnosis import is_finite, listing
from ppl.optim import PyroOptim
from ppl.optim.interrupts import DeferInterrupt
from ppl.params import get_param_store

__all__ = ["SVI"]

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class SVI:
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
        self.model = model
        self.guide = guide
        self.optim = optim
        self._elbo = loss if isinstance(loss, ELBO) else None
        self.loss: Callable[..., Any] = loss.loss if isinstance(loss, ELBO) else loss
        self._differentiable_loss = loss.differentiable_loss if isinstance(loss, ELBO) else loss
        self.loss_and_grads: Callable[..., Any] = loss_and_grads or (
            loss.loss_and_grads if isinstance(loss, ELBO) else _Backward(loss)
        )
        #: The number of steps taken, including any whose update was skipped.
        self.step_count = 0
        self._skipped = 0
        self._has_run = False
        self._loaded: svi_checkpoint.Loaded | None = None
        # Learnt at the first step: the leaves that get gradients but are not ours to update,
        # and whether a torch optimizer waits for those gradients.
        self._outside_leaves: list[weakref.ref[Tensor]] | None = None
        self._feeds_other_optimizer = False

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Takes one gradient step, and returns the loss before it. Arguments go to model and guide.

        If the loss or a gradient is not finite, this warns and leaves the parameters alone.
        """
        self._begin_step(args, kwargs)
        rng_state, capture = torch.get_rng_state(), Capture(clear_grads=True)
        if self._outside_leaves is None:
            loss, params, grads = self._first_gradients(args, kwargs, capture)
        else:
            loss, params, grads = self._gradients(args, kwargs, capture)
        if not self._finish_step(loss, params, grads, args, kwargs):
            bad = [p for p, grad in zip(params, grads, strict=True) if not is_finite(grad)]
            self._report_skip(loss, bad, capture, rng_state, args, kwargs)
        return _as_number(loss)

    def evaluate_loss(self, /, *args: Any, **kwargs: Any) -> float:
        """Returns an estimate of the loss, without gradients. Arguments go to model and guide."""
        self._finish_loading(args, kwargs)
        with torch.no_grad():
            loss = _as_tensor(self.loss(self.model, self.guide, *args, **kwargs))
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

    def _fit(self) -> svi_checkpoint.Fit:
        return svi_checkpoint.Fit(self.model, self.guide, self.optim)

    def _objective(self) -> Callable[..., Any]:
        return self.loss_and_grads if self._has_custom_backward() else self._differentiable_loss

    def _finish_loading(self, args: Args, kwargs: Kwargs) -> None:
        if self._loaded is not None:
            evaluate = partial(self._objective(), self.model, self.guide, *args, **kwargs)
            svi_checkpoint.rehearse(self._fit(), self._loaded, evaluate)
            self._loaded, self._has_run = None, True

    def _begin_step(self, args: Args, kwargs: Kwargs) -> None:
        self._finish_loading(args, kwargs)
        if self._elbo is not None:
            self._elbo.set_step(self.step_count)

    def _has_custom_backward(self) -> bool:
        """Whether the user's own code, rather than the differentiable loss, gives the gradients."""
        method: Any = self.loss_and_grads
        if getattr(method, "__func__", None) is ELBO.loss_and_grads:
            return method.__self__ is not self._elbo
        return not isinstance(method, _Backward)

    def _gradients(
        self, args: Args, kwargs: Kwargs, capture: Capture | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns the loss, the leaves that have a gradient, and those gradients.

        It changes no Python state, and leaves no ``grad`` on a parameter, whatever is raised.
        """
        capture = capture or Capture(clear_grads=True)
        compute = self._objective()
        retain_graph = None if self._elbo is None else self._elbo.retain_graph
        try:
            with torch.enable_grad():
                loss = _as_tensor(capture(compute)(self.model, self.guide, *args, **kwargs))
            leaves = list(capture.names)
            if compute is self.loss_and_grads or not loss.requires_grad:
                grads = [leaf.grad for leaf in leaves]
            elif leaves and is_recording():
                grads = [*torch.autograd.grad(loss, leaves, None, retain_graph, allow_unused=True)]
            else:  # Unlike autograd.grad, this also serves tensors that the user trains.
                loss.backward(retain_graph=retain_graph)
                grads = [leaf.grad for leaf in leaves]
        finally:
            for leaf in capture.names:
                leaf.grad = None
        params = [leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]
        return loss, params, [grad for grad in grads if grad is not None]

    def _finish_step(
        self, loss: Tensor, params: list[Tensor], grads: list[Tensor], args: Args, kwargs: Kwargs
    ) -> bool:
        """Applies the update if everything is finite, counts the step, and says whether it was."""
        healthy = is_finite(loss) and all(map(is_finite, grads))
        with DeferInterrupt():
            if healthy:
                self._update(params, grads, args, kwargs)
            self.step_count += 1
            self._has_run = True
        return healthy

    def _update(
        self, params: list[Tensor], grads: list[Tensor], args: Args, kwargs: Kwargs
    ) -> None:
        if type(self.optim).__call__ is PyroOptim.__call__ and not self.optim._needs_closure:
            self.optim.update(params, grads)
            return

        def closure() -> Tensor:
            loss, *pairs = self._gradients(args, kwargs)
            for param, grad in zip(*pairs, strict=True):
                param.grad = grad
            return loss.detach()

        try:  # Pyro's protocol, which subclasses override.
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            self.optim(params, *([closure] if self.optim._needs_closure else []))
        finally:
            for param in params:
                param.grad = None

    def _first_gradients(
        self, args: Args, kwargs: Kwargs, capture: Capture
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Like :meth:`_gradients`, but also looks for trainable tensors that a step leaves out."""
        with watch_declarations() as declared:
            loss, params, grads = self._gradients(args, kwargs, capture)
        leaves = step_diagnosis.outside_leaves(loss, capture.sites, capture.names)
        self._feeds_other_optimizer, forgotten = step_diagnosis.survey_leaves(leaves, declared)
        self._outside_leaves = [weakref.ref(leaf) for leaf in leaves]
        if forgotten:
            warnings.warn(
                f"The loss depends on trainable tensors that no optimizer holds, so they will not "
                f"be trained: {listing(forgotten)}. Register a network with ppl.module(name, net) "
                "inside the model or guide, declare a tensor with ppl.param, or freeze it with "
                ".requires_grad_(False).",
                stacklevel=3,
            )
        return loss, params, grads

    def _report_skip(
        self,
        loss: Tensor,
        bad: list[Tensor],
        capture: Capture,
        rng_state: Tensor,
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        self._skipped += 1
        for ref in self._outside_leaves or ():  # The user's own optimizer must skip as well.
            if (leaf := ref()) is not None and leaf.grad is not None and not is_finite(leaf.grad):
                leaf.grad = None
        # Python shows a text once, so the count appears only in powers of ten.
        tally = 10 ** (len(str(self._skipped)) - 1)
        report = ["SVI skipped an update." if tally == 1 else f"SVI has skipped {tally}+ updates."]
        if not is_finite(loss):
            report += [f"The loss is {loss.tolist()}.", step_diagnosis.blame_density(capture.sites)]
        if bad:
            names = listing(repr(capture.names[param]) for param in bad)
            report.append(f"The gradient is not finite for parameter {names}.")
        if is_finite(loss):
            report.append(self._retrace_gradient(bad, rng_state, args, kwargs))
        warnings.warn(" ".join(filter(None, report)), RuntimeWarning, stacklevel=3)

    def _retrace_gradient(
        self, bad: list[Tensor], rng_state: Tensor, args: Args, kwargs: Kwargs
    ) -> str:
        """Repeats the step's draws, because its backward pass has freed the graph."""
        with contextlib.suppress(Exception), self._fit().preserved(), torch.enable_grad():
            torch.set_rng_state(rng_state)
            with Capture() as capture:
                self._differentiable_loss(self.model, self.guide, *args, **kwargs)
            return step_diagnosis.blame_gradient(capture.sites, bad)
        return ""  # The program cannot be run twice, and the report does without the site.


class _Backward:
    """The ``loss_and_grads`` of a loss that is a plain function."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        self.loss = loss

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loss = self.loss(*args, **kwargs)
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
        return loss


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


def _as_tensor(loss: object) -> Tensor:
    """A loss as a scalar or, for the tuple that a ``loss_and_grads`` may return, a vector."""
    if isinstance(loss, tuple):
        return torch.stack([_as_tensor(part).detach().cpu().double() for part in loss])
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) if loss.dim() else loss
    if isinstance(loss, numbers.Real):
        return torch.tensor(float(loss), dtype=torch.float64, device="cpu")
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    raise ValueError(f"The loss must be one number, but got {found}. Return its sum or mean.")


def _as_number(loss: Tensor) -> Any:
    return tuple(loss.tolist()) if loss.dim() else loss.item()
