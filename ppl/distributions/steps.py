"""The distribution of a site in ``ppl.scan``: that of each step, with time along one batch dim."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.masking import feasible_point, parameter_of, without_wrappers
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.structure import map_tensors
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.ops.batching import all_at_once, is_batched


class TimeAxis(NamedTuple):
    """Where time lies among the batch dims. One step has size 1 there, or fewer dims."""

    dim: int
    length: int

    def split(self, tensor: Tensor, event_dim: int = 0) -> Tensor:
        """A site's tensor, as a row for each step."""
        axis = self.dim - event_dim
        if tensor.dim() != -axis:
            tensor = tensor[None].transpose(0, axis) if tensor.dim() > -axis else tensor[None]
        return tensor.expand(self.length, *tensor.shape[1:])

    def join(self, rows: Tensor, event_dim: int = 0) -> Tensor:
        """The inverse of :meth:`split`."""
        axis = self.dim - event_dim
        if rows.dim() > -axis:
            return rows.transpose(0, axis).squeeze(0)
        return rows.reshape(len(rows), *[1] * (-axis - rows.dim()), *rows.shape[1:])

    def batch_shape(self, step_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(broadcast_shape(step_shape, (self.length, *[1] * (-self.dim - 1))))


def varying_tensors(fn: Any) -> list[Tensor]:
    """Under ``vmap``, the tensors in a distribution that differ between the steps."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.extend([tensor] * is_batched(tensor))
        return tensor

    map_tensors(fn, note)
    return found


def some_value(fn: Any) -> Tensor:
    """A value that ``fn`` could have drawn, at no cost in random numbers."""
    like = parameter_of(fn)
    dtype = (
        torch.long
        if isinstance(without_wrappers(fn), torch.distributions.Categorical)
        else like.dtype
    )
    zeros = torch.zeros(fn.batch_shape + fn.event_shape, dtype=dtype, device=like.device)
    return (zeros + feasible_point(fn, zeros)).detach().to(dtype)


class Steps(TorchDistribution):
    """Each step's distribution, given what came before it in this run.

    Handlers meet it before the scan has run, when it knows only ``first_step``. It then has the
    right shapes, and draws from that first step, as a starting value may.
    """

    def __init__(self, first_step: Any, time: TimeAxis) -> None:
        self.first_step, self.time = first_step, time
        self.has_rsample, self.has_enumerate_support = (
            first_step.has_rsample,
            first_step.has_enumerate_support,
        )
        self.early_draws: list[Tensor] = []
        self._fns: list[Any] = []
        self._rows: list[Tensor] | None = None
        super().__init__(time.batch_shape(first_step.batch_shape), first_step.event_shape, False)

    def resolve(self, fns: list[Any], rows: list[Tensor] | None = None) -> None:
        """Takes a distribution for each step, or one from ``vmap`` with its varying tensors."""
        self._fns, self._rows = fns, rows
        self._batch_shape = torch.Size(self.time.batch_shape(fns[0].batch_shape))

    def _with(self, row: Sequence[Tensor]) -> Any:
        supply = iter(row)
        return map_tensors(self._fns[0], lambda x: next(supply) if is_batched(x) else x)

    def _each(self, method: Callable[..., Tensor], *values: Tensor, draws: bool = False) -> Tensor:
        """``method(fn, *value)`` for each step, as rows."""
        rows, length = self._rows, self.time.length
        if not self._fns:
            return (result := method(self.first_step)).expand(length, *result.shape)
        if rows is None:
            return torch.stack(
                [method(fn, *(x[t] for x in values)) for t, fn in enumerate(self._fns)]
            )
        with suppress(RuntimeError):  # One step at a time, an error can say what is wrong.
            return all_at_once(
                lambda x: method(self._with(x[0]), *x[1]), (rows, values), length, draws
            )
        steps = (
            method(self._with([x[t] for x in rows]), *(x[t] for x in values)) for t in range(length)
        )
        return torch.stack(list(steps))

    def _event_like(self, method: Callable[[Any], Tensor]) -> Tensor:
        return self.time.join(self._each(method), self.event_dim)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.first_step.support

    def has_one_support(self) -> bool:
        """Whether every step has the bounds of the first."""

        def bounds(fn: Any) -> Tensor:
            support, zeros = without_wrappers(fn).support, some_value(fn) * 0
            return torch.stack(
                [zeros + getattr(support, x, 0) for x in ("lower_bound", "upper_bound")]
            )

        ends = self._each(bounds)
        return bool((ends == ends[0]).all())

    @property
    def mean(self) -> Tensor:
        return self._event_like(lambda fn: fn.mean)

    @property
    def variance(self) -> Tensor:
        return self._event_like(lambda fn: fn.variance)

    def _feasible_point(self, like: Tensor) -> Tensor:
        return self._event_like(some_value)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values: Tensor = self.first_step.enumerate_support(expand=False)
        values = values.reshape(len(values), *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(self.shape([len(values)])) if expand else values

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._draw("sample", sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._draw("rsample", sample_shape)

    def _draw(self, method: str, sample_shape: Shape) -> Tensor:
        if not self._fns:
            self.early_draws.append(
                getattr(self.first_step.expand(self.batch_shape), method)(sample_shape)
            )
            return self.early_draws[-1]
        shape = list(self.batch_shape)
        shape[self.time.dim] = 1
        rows = self._each(lambda fn: getattr(fn, method)(sample_shape), draws=True)
        return self.time.join(
            rows.reshape(-1, *sample_shape, *shape, *self.event_shape), self.event_dim
        )

    def log_prob(self, value: Tensor) -> Tensor:
        if not self._fns:
            raise NotImplementedError(
                "The density of a site in a scan is not known before the scan has run. Score it "
                "in a handler's _pyro_post_sample, or from a trace."
            )
        return self.time.join(
            self._each(lambda fn, x: fn.log_prob(x), self.time.split(value, self.event_dim))
        )


class Scored(TorchDistribution):
    """Stands at a site whose log density has been worked out already, whatever its value."""

    def __init__(self, log_density: Tensor, event_shape: Shape) -> None:
        self.log_density = log_density
        super().__init__(log_density.shape, event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density
