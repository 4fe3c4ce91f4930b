"""The base of all ELBOs: particles, the KL weight, and the forms derived from one estimator."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ppl.compiler import Report
from ppl.compiler.run.policy import ASKED, STRICT
from ppl.infer.compiled_loss import CompiledLoss
from ppl.infer.estimators.terms import Weight
from ppl.infer.tracing.capture import Capture
from ppl.infer.tracing.runner import Model, Runner, infer_plate_nesting
from ppl.poutine.messenger import unwrap
from ppl.settings import compile_choice, validation_enabled

__all__ = ["ELBO", "ELBOModule"]

Schedule = Callable[[int], float]


class ELBO:
    """An estimator of the negative evidence lower bound, and of its gradient.

    :param num_particles: How many draws from the guide the estimate averages.
    :param max_plate_nesting: How many batch dims the plates use. If it is needed and not given,
        it is found by running model and guide once, which suits any fixed plate structure.
    :param max_iarange_nesting: The older name of ``max_plate_nesting``.
    :param vectorize_particles: Draws all particles at once, in an outermost plate.
    :param strict_enumeration_warning: Warns if sites are marked for enumeration and this
        estimator does not enumerate, or the other way round.
    :param ignore_jit_warnings: Accepted, like ``jit_options``, for scripts written for
        ``torch.jit``. ppl's compiler has no such warnings or options.
    :param retain_graph: Passed to ``backward``.
    :param kl_weight: Multiplies log p(z) - log q(z) and leaves observed sites alone. A number, a
        0-dim tensor that may be changed in place, or a function of the step number.
    :param path_derivative: Leaves the score of reparameterised guide sites out of the gradient.
        It stays unbiased, and its variance vanishes as the guide nears the posterior.
    """

    #: Whether steps are compiled from the first, even if that leaves out their side effects.
    jit: ClassVar[bool] = False
    _enumerates: ClassVar[bool] = False

    def __init__(
        self,
        num_particles: int = 1,
        max_plate_nesting: float | None = math.inf,
        max_iarange_nesting: int | None = None,
        vectorize_particles: bool = False,
        strict_enumeration_warning: bool = True,
        ignore_jit_warnings: bool = False,
        jit_options: dict[str, Any] | None = None,
        retain_graph: bool | None = None,
        *,
        kl_weight: float | Tensor | Schedule = 1.0,
        path_derivative: bool = False,
    ) -> None:
        if max_iarange_nesting is not None:
            max_plate_nesting = max_iarange_nesting
        nesting = math.inf if max_plate_nesting is None else max_plate_nesting
        if num_particles < 1 or num_particles % 1:
            raise ValueError(f"num_particles must be a positive integer, not {num_particles!r}.")
        if nesting != math.inf and (nesting < 0 or nesting % 1):
            raise ValueError(f"max_plate_nesting must be an integer from 0 up, not {nesting!r}.")
        self.num_particles = int(num_particles)
        self.max_plate_nesting = nesting
        self.vectorize_particles = vectorize_particles
        self.strict_enumeration_warning = strict_enumeration_warning
        self.ignore_jit_warnings = ignore_jit_warnings
        self.jit_options = jit_options
        self.retain_graph = retain_graph
        self.path_derivative = path_derivative
        #: The schedule's weight at the step last given to :meth:`set_step`.
        self.current_kl_weight = torch.ones((), dtype=torch.float64, device="cpu")
        self._step = torch.zeros((), dtype=torch.int64, device="cpu")
        self._inferred_nesting: tuple[Model, Model, int] | None = None
        self._audited: tuple[int, int] | None = None
        self.kl_weight = kl_weight

    @property
    def kl_weight(self) -> float | Tensor | Schedule:
        """The weight of the KL term, as it was given. It may be assigned."""
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, weight: float | Tensor | Schedule) -> None:
        _check_weight(weight(int(self._step)) if callable(weight) else weight)
        self._kl_weight = weight
        self.set_step(int(self._step))

    @property
    def kl_schedule(self) -> Schedule | None:
        """``kl_weight`` if that is a schedule, else None."""
        return self._kl_weight if callable(self._kl_weight) else None

    def set_step(self, step: int) -> None:
        """Moves the schedule of the KL weight, if there is one, to ``step``, counted from 0."""
        if (schedule := self.kl_schedule) is not None:
            weight = schedule(step)
            _check_weight(weight)
            self.current_kl_weight.fill_(weight)
            self._step.fill_(step)

    def differentiable_loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Tensor:
        """Returns a scalar: its value estimates the loss, and its gradient the loss's gradient."""
        vectorized = self.vectorize_particles and self.num_particles > 1
        nesting = None
        if vectorized or self._enumerates or self.max_plate_nesting != math.inf:
            nesting = self._plate_nesting(model, guide, args, kwargs)
        particles = self.num_particles if vectorized else 1
        pair = (_identity(model), _identity(guide)) if vectorized or self._enumerates else None
        strict, audit = self.strict_enumeration_warning, pair != self._audited
        program = Runner(model, guide, args, kwargs, nesting, particles, strict, audit)
        estimates = [self._estimate(program)]
        program.audit = False
        estimates += [self._estimate(program) for _ in range(1, self.num_particles // particles)]
        if audit and validation_enabled():
            self._audited = pair
        return -self._combine(estimates)

    def loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        """Returns an estimate of the loss."""
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        """Returns an estimate of the loss, and adds its gradient to each parameter's ``grad``.

        This counts as one step of a ``kl_weight`` schedule.
        """
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        self._finish_step()
        return loss.item()

    def __call__(self, model: Model, guide: Model) -> "ELBOModule":
        """Returns the loss of this model and guide as a ``torch.nn.Module``."""
        return ELBOModule(model, guide, self)

    def _estimate(self, program: Runner) -> Any:
        """Runs ``program`` once. By default, the result is the ELBO summed over its particles."""
        raise NotImplementedError(
            "ELBO is only a base: use Trace_ELBO, or override differentiable_loss in a subclass."
        )

    def _combine(self, estimates: list[Any]) -> Tensor:
        """Turns the results of :meth:`_estimate` into the objective."""
        total = sum(estimates[1:], estimates[0])
        return total / self.num_particles if self.num_particles > 1 else total

    def _latent_weight(self) -> Weight:
        if callable(self._kl_weight):
            return self.current_kl_weight
        if isinstance(self._kl_weight, Tensor):
            return self._kl_weight
        return None if self._kl_weight == 1 else self._kl_weight

    def _finish_step(self) -> None:
        if self.kl_schedule is not None:
            self.set_step(int(self._step) + 1)

    def _plate_nesting(
        self, model: Model, guide: Model, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> int:
        if self.max_plate_nesting != math.inf:
            return int(self.max_plate_nesting)
        known = self._inferred_nesting
        if known is None or known[:2] != (model, guide):
            nesting = infer_plate_nesting(model, guide, args, kwargs, check=validation_enabled())
            known = self._inferred_nesting = model, guide, nesting
        return known[2]


def _identity(fn: Model) -> int:
    """The same for a function that is wrapped, or defined, anew for each call."""
    fn = unwrap(fn)
    return id(getattr(fn, "__code__", fn))


def _check_weight(weight: float | Tensor) -> None:
    if (isinstance(weight, Tensor) and weight.dim()) or not 0 <= weight < math.inf:
        raise ValueError(f"kl_weight must be one finite number from 0 up, not {weight!r}.")


class ELBOModule(torch.nn.Module):
    """The loss of one model and guide, for torch's own optimizers and training loops.

    Call it once before making the optimizer. Then ``parameters()`` has those of ``model`` and
    ``guide``, lazy ones too, and those that they declare with ``ppl.param`` or ``ppl.module``. In
    training mode with gradients on, each call is one step of a ``kl_weight`` schedule.
    """

    def __init__(self, model: Model, guide: Model, elbo: ELBO) -> None:
        super().__init__()
        self.model = model
        self.guide = guide
        self.elbo = elbo
        self.declared = torch.nn.Module()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        choice = compile_choice()
        if self.elbo.jit and choice is not False:
            loss = self._compiled.evaluate(args, kwargs, STRICT if choice is True else ASKED)
        else:
            loss = self._loss(*args, **kwargs)
        if self.training and torch.is_grad_enabled():
            self.elbo._finish_step()
        return loss

    @property
    def compile_report(self) -> Report:
        """Whether the latest call was compiled, as it can be with a ``Jit`` ELBO."""
        return self._compiled.report

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> CompiledLoss:
        return CompiledLoss(self._loss)

    def _loss(self, /, *args: Any, **kwargs: Any) -> Tensor:
        with Capture() as used:
            loss = self.elbo.differentiable_loss(self.model, self.guide, *args, **kwargs)
        owned = set(self.parameters())
        declared: dict[str, Any] = self.declared._parameters  # A leaf need not be a Parameter.
        for leaf, name in used.names.items():
            if leaf not in owned:
                declared[name.replace(".", "/")] = leaf
        return loss
