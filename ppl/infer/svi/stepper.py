"""One eager step of SVI: evaluate, check, update."""

import contextlib
import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.common.messages import listing
from ppl.compiler.run.function import Args, Kwargs
from ppl.compiler.state.walk import Opaque
from ppl.infer.elbo import ELBO
from ppl.infer.svi import checkpoint, step_diagnosis
from ppl.infer.svi.outside import OutsideTensors
from ppl.infer.svi.step_diagnosis import is_finite
from ppl.infer.tracing.capture import Capture
from ppl.optim import PyroOptim
from ppl.poutine.frames import naming_unconverted
from ppl.util import get_torch_rng_state, set_torch_rng_state, user_stacklevel

Gradients = tuple[Tensor, list[Tensor], list[Tensor]]  # A loss, leaves and their gradients.


class Evaluation(NamedTuple):
    """A loss, the leaves that have a gradient, and those gradients."""

    loss: Tensor
    params: list[Tensor]
    grads: list[Tensor]
    capture: Capture
    rng_state: dict[str, Any] | None  # From before the draws; None if the graph was kept instead.

    def is_finite(self) -> bool:
        return is_finite(self.loss) and all(map(is_finite, self.grads))

    def settled(self) -> tuple[Tensor, bool]:
        """The loss on the CPU and :meth:`is_finite`, for which a device is awaited just once."""
        loss = self.loss.detach()
        if loss.is_cpu:
            return loss, self.is_finite()
        sums = [grad.sum().to(loss) for grad in self.grads]
        numbers = torch.cat([loss.reshape(-1), *(x[None] for x in sums)]).cpu()
        return numbers[: loss.numel()].view(loss.shape), is_finite(numbers) or self.is_finite()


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
        self.elbo = loss if isinstance(loss, ELBO) else None
        self.loss: Callable[..., Any] = loss.loss if isinstance(loss, ELBO) else loss
        self.differentiable_loss = loss.differentiable_loss if isinstance(loss, ELBO) else loss
        self.loss_and_grads: Callable[..., Any] = loss_and_grads or (
            loss.loss_and_grads if isinstance(loss, ELBO) else _Backward(loss)
        )
        self.step_count = 0
        self.skipped = 0
        self.has_run = False
        self.loaded: checkpoint.Loaded | None = None
        self.outside = OutsideTensors()

    def fit(self) -> checkpoint.Fitting:
        return checkpoint.Fitting(self.model, self.guide, self.optim)

    def finish_loading(self, args: Args, kwargs: Kwargs) -> None:
        if self.loaded is not None:
            evaluate = partial(self._objective(), self.model, self.guide, *args, **kwargs)
            checkpoint.rehearse(self.fit(), self.loaded, evaluate)
            self.loaded, self.has_run = None, True

    def begin_step(self, args: Args, kwargs: Kwargs) -> None:
        self.finish_loading(args, kwargs)
        if self.elbo is not None:
            self.elbo.set_step(self.step_count)

    def _objective(self) -> Callable[..., Any]:
        return self.loss_and_grads if self._has_custom_backward() else self.differentiable_loss

    def _has_custom_backward(self) -> bool:
        """Whether the user's own code, rather than the differentiable loss, gives the gradients."""
        method: Any = self.loss_and_grads
        if getattr(method, "__func__", None) is ELBO.loss_and_grads:
            return method.__self__ is not self.elbo
        return not isinstance(method, _Backward)

    def gradients(self, args: Args, kwargs: Kwargs, recorded: bool = False) -> Evaluation:
        """Changes no Python state, and leaves no ``grad`` on a parameter, whatever is raised."""
        capture, compute = Capture(clear_grads=True), self._objective()
        rng_state = None if recorded else get_torch_rng_state()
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
                loss.backward(retain_graph=None if self.elbo is None else self.elbo.retain_graph)
                grads = [leaf.grad for leaf in leaves]
        finally:
            for leaf in capture.names:
                leaf.grad = None
        params = [leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]
        return Evaluation(loss, params, [g for g in grads if g is not None], capture, rng_state)

    def evaluate(self, args: Args, kwargs: Kwargs, survey: bool = False) -> Evaluation:
        """Like :meth:`gradients`, but now and then also surveys the tensors that it leaves out."""
        if self.step_count < self.outside.next_survey and not survey:
            return self.gradients(args, kwargs)
        with (
            self.outside.survey(self.step_count) as note,
            naming_unconverted(self.model, args, kwargs),
        ):
            evaluation = self.gradients(args, kwargs)
            capture = evaluation.capture
            note(step_diagnosis.outside_leaves(evaluation.loss, capture.sites, capture.names))
        return evaluation

    def complete(self, evaluation: Evaluation, args: Args, kwargs: Kwargs) -> Tensor:
        """Applies the update, or warns if it is not finite; counts the step and gives its loss."""
        loss, healthy = evaluation.settled()
        with DeferInterrupt():
            if healthy:
                again = partial(self.again, args, kwargs)
                self.update(evaluation.params, evaluation.grads, again)
            self.count(1)
        if not healthy:
            self.warn_of_skip(self.explain_skip(evaluation, args, kwargs))
        return loss

    def count(self, steps: int) -> None:
        self.step_count += steps
        self.has_run = True

    def again(self, args: Args, kwargs: Kwargs) -> Gradients:
        return self.gradients(args, kwargs)[:3]

    def update(
        self, params: list[Tensor], grads: list[Tensor], again: Callable[[], Gradients]
    ) -> None:
        if type(self.optim).__call__ is PyroOptim.__call__ and not self.optim.needs_closure:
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
            self.optim(params, *([closure] if self.optim.needs_closure else []))
        finally:
            for param in params:
                param.grad = None

    def warn_of_skip(self, explanation: str) -> None:
        self.skipped += 1
        self.outside.drop_invalid_gradients()
        # Python shows a text once, so the count appears only in powers of ten.
        tally = 10 ** (len(str(self.skipped)) - 1)
        lead = "SVI skipped an update." if tally == 1 else f"SVI has skipped {tally}+ updates."
        warnings.warn(f"{lead} {explanation}", RuntimeWarning, stacklevel=user_stacklevel())

    def explain_skip(self, evaluation: Evaluation, args: Args, kwargs: Kwargs) -> str:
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
        self, bad: list[Tensor], rng_state: dict[str, Any], args: Args, kwargs: Kwargs
    ) -> str:
        """Repeats the step's draws, because its backward pass has freed the graph."""
        with contextlib.suppress(Exception), self.fit().preserved(), torch.enable_grad():
            set_torch_rng_state(rng_state)
            with Capture() as capture:
                self.differentiable_loss(self.model, self.guide, *args, **kwargs)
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
