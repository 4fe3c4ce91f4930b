"""One eager step of SVI: evaluate, check, update."""

import contextlib
import numbers
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.common.messages import listing
from ppl.compiler.run.function import Args, Kwargs
from ppl.compiler.state.snapshot import Opaque
from ppl.infer.elbo import ELBO
from ppl.infer.svi import checkpoint, step_diagnosis
from ppl.infer.svi.step_diagnosis import is_finite
from ppl.infer.tracing.capture import Capture
from ppl.optim import PyroOptim
from ppl.params.declarations import watch_declarations
from ppl.util import user_stacklevel

Gradients = tuple[Tensor, list[Tensor], list[Tensor]]  # A loss, leaves and their gradients.


class Evaluation(NamedTuple):
    """A loss, the leaves that have a gradient, and those gradients."""

    loss: Tensor
    params: list[Tensor]
    grads: list[Tensor]
    capture: Capture
    rng_state: Tensor | None  # From before the draws; None if the autograd graph was kept instead.

    def is_finite(self) -> bool:
        return is_finite(self.loss) and all(map(is_finite, self.grads))


class Stepper(Opaque):
    """The parts of a step, which ``Step`` puts together, and the state that they share."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: PyroOptim,
        loss: ELBO | Callable[..., Any],
        loss_and_grads: Callable[..., Any] | None,
    ) -> None:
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
        self._loaded: checkpoint.Loaded | None = None
        # Learnt by surveys: the leaves that get gradients but are not ours to update,
        # and whether the user may want those gradients.
        self._outside_leaves: list[weakref.ref[Tensor]] = []
        self._next_survey = 0
        self._leaves_gradients = False
        self._reported: set[str] = set()

    def _fit(self) -> checkpoint.Fit:
        return checkpoint.Fit(self.model, self.guide, self.optim)

    def _finish_loading(self, args: Args, kwargs: Kwargs) -> None:
        if self._loaded is not None:
            evaluate = partial(self._objective(), self.model, self.guide, *args, **kwargs)
            checkpoint.rehearse(self._fit(), self._loaded, evaluate)
            self._loaded, self._has_run = None, True

    def _begin_step(self, args: Args, kwargs: Kwargs) -> None:
        self._finish_loading(args, kwargs)
        if self._elbo is not None:
            self._elbo.set_step(self.step_count)

    def _objective(self) -> Callable[..., Any]:
        return self.loss_and_grads if self._has_custom_backward() else self._differentiable_loss

    def _has_custom_backward(self) -> bool:
        """Whether the user's own code, rather than the differentiable loss, gives the gradients."""
        method: Any = self.loss_and_grads
        if getattr(method, "__func__", None) is ELBO.loss_and_grads:
            return method.__self__ is not self._elbo
        return not isinstance(method, _Backward)

    def _gradients(self, args: Args, kwargs: Kwargs, recorded: bool = False) -> Evaluation:
        """Changes no Python state, and leaves no ``grad`` on a parameter, whatever is raised."""
        capture, compute = Capture(clear_grads=True), self._objective()
        rng_state = None if recorded else torch.get_rng_state()
        try:
            with torch.enable_grad():
                loss = as_tensor(capture(compute)(self.model, self.guide, *args, **kwargs))
            leaves = list(capture.names)
            if compute is self.loss_and_grads or not loss.requires_grad:
                grads = [leaf.grad for leaf in leaves]
            elif recorded:
                grads = (
                    [*torch.autograd.grad(loss, leaves, None, True, allow_unused=True)]
                    if leaves
                    else []
                )
            else:  # Unlike autograd.grad, this also serves tensors that the user trains.
                loss.backward(retain_graph=None if self._elbo is None else self._elbo.retain_graph)
                grads = [leaf.grad for leaf in leaves]
        finally:
            for leaf in capture.names:
                leaf.grad = None
        params = [leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]
        return Evaluation(loss, params, [g for g in grads if g is not None], capture, rng_state)

    def _evaluate(self, args: Args, kwargs: Kwargs, survey: bool = False) -> Evaluation:
        """Like :meth:`_gradients`, but now and then also looks for tensors that a step leaves out.

        A program may take up a network late, so surveys go on, at ever longer intervals.
        """
        if self.step_count < self._next_survey and not survey:
            return self._gradients(args, kwargs)
        with watch_declarations() as declared:
            evaluation = self._gradients(args, kwargs)
        capture = evaluation.capture
        leaves = step_diagnosis.outside_leaves(evaluation.loss, capture.sites, capture.names)
        self._next_survey = 2 * self.step_count + 1
        self._outside_leaves = [weakref.ref(leaf) for leaf in leaves]
        self._leaves_gradients, forgotten = step_diagnosis.survey_leaves(leaves, declared)
        forgotten = [label for label in forgotten if label not in self._reported]
        self._reported.update(forgotten)
        if forgotten:
            warnings.warn(
                f"The loss depends on trainable tensors that no optimizer holds, so they will not "
                f"be trained: {listing(forgotten)}. Register a network with ppl.module(name, net) "
                "inside the model or guide, declare a tensor with ppl.param, or freeze it with "
                ".requires_grad_(False).",
                stacklevel=user_stacklevel(),
            )
        return evaluation

    def _complete(self, evaluation: Evaluation, args: Args, kwargs: Kwargs) -> Tensor:
        """Applies the update, or warns if it is not finite; counts the step and gives its loss."""
        healthy = evaluation.is_finite()
        with DeferInterrupt():
            if healthy:
                again = partial(self._again, args, kwargs)
                self._update(evaluation.params, evaluation.grads, again)
            self._count(1)
        if not healthy:
            self._warn_of_skip(self._explain_skip(evaluation, args, kwargs))
        return evaluation.loss.detach()

    def _count(self, steps: int) -> None:
        self.step_count += steps
        self._has_run = True

    def _again(self, args: Args, kwargs: Kwargs) -> Gradients:
        return self._gradients(args, kwargs)[:3]

    def _update(
        self, params: list[Tensor], grads: list[Tensor], again: Callable[[], Gradients]
    ) -> None:
        if type(self.optim).__call__ is PyroOptim.__call__ and not self.optim._needs_closure:
            self.optim.update(params, grads)
            return

        def closure() -> Tensor:
            loss, leaves, slopes = again()
            for leaf, slope in zip(leaves, slopes, strict=True):
                leaf.grad = slope
            return loss.detach()

        try:  # Pyro's protocol, which subclasses override.
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            self.optim(params, *([closure] if self.optim._needs_closure else []))
        finally:
            for param in params:
                param.grad = None

    def _warn_of_skip(self, explanation: str) -> None:
        self._skipped += 1
        for ref in self._outside_leaves:  # The user's own optimizer must skip as well.
            if (leaf := ref()) is not None and leaf.grad is not None and not is_finite(leaf.grad):
                leaf.grad = None
        # Python shows a text once, so the count appears only in powers of ten.
        tally = 10 ** (len(str(self._skipped)) - 1)
        lead = "SVI skipped an update." if tally == 1 else f"SVI has skipped {tally}+ updates."
        warnings.warn(f"{lead} {explanation}", RuntimeWarning, stacklevel=user_stacklevel())

    def _explain_skip(self, evaluation: Evaluation, args: Args, kwargs: Kwargs) -> str:
        loss, params, grads, capture, rng_state = evaluation
        bad = [param for param, grad in zip(params, grads, strict=True) if not is_finite(grad)]
        report = []
        if not is_finite(loss):
            report += [f"The loss is {loss.tolist()}.", step_diagnosis.blame_density(capture.sites)]
        if bad:
            names = listing(repr(capture.names[param]) for param in bad)
            report.append(f"The gradient is not finite for parameter {names}.")
        if is_finite(loss) and rng_state is None:
            with contextlib.suppress(RuntimeError):  # A custom backward has freed the graph.
                report.append(step_diagnosis.blame_gradient(capture.sites, bad))
        elif is_finite(loss) and rng_state is not None:
            report.append(self._retrace_gradient(bad, rng_state, args, kwargs))
        return " ".join(filter(None, report))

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


def as_tensor(loss: object) -> Tensor:
    """A loss as a scalar or, for the tuple that a ``loss_and_grads`` may return, a vector."""
    if isinstance(loss, tuple):
        return torch.stack([as_tensor(part).detach().cpu().double() for part in loss])
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) if loss.dim() else loss
    if isinstance(loss, numbers.Real):
        return torch.tensor(float(loss), dtype=torch.float64, device="cpu")
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    raise ValueError(f"The loss must be one number, but got {found}. Return its sum or mean.")
