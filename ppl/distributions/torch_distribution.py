"""The base of every tensor-valued distribution, and the wrappers that its methods return."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Size, Tensor, is_tensor

from ppl.distributions import constraints
from ppl.distributions.distribution import Distribution
from ppl.distributions.incomplete import TailPair
from ppl.distributions.masking import (
    feasible_point,
    masked_log_prob,
    masked_score_parts,
    parameter_of,
)
from ppl.distributions.numerics import safe_log, widen
from ppl.distributions.quantiles import ends_of, search_quantile
from ppl.distributions.score_parts import ScoreParts, split_log_prob
from ppl.distributions.shapes import broadcast_shape, sum_rightmost
from ppl.distributions.structure import widened
from ppl.distributions.validation import (
    POSTPONED,
    FollowSetting,
    check_parameter,
    check_value,
    holds,
)

Shape = Size | list[int] | tuple[int, ...]
SCALAR = Size()


class TorchDistributionMixin(Distribution):
    """Adds ppl's methods to a subclass of ``torch.distributions.Distribution``."""

    def __call__(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws a value, with reparameterised gradients where there are any."""
        fn = cast(td.Distribution, self)
        return fn.rsample(sample_shape) if fn.has_rsample else fn.sample(sample_shape)

    @property
    def event_dim(self) -> int:
        """The number of dims in one event."""
        return len(cast(td.Distribution, self).event_shape)

    def shape(self, sample_shape: Shape = SCALAR) -> Size:
        """Returns ``sample_shape + batch_shape + event_shape``."""
        fn = cast(td.Distribution, self)
        return Size(sample_shape) + fn.batch_shape + fn.event_shape

    def expand_by(self, sample_shape: Shape) -> "TorchDistribution":
        """Adds ``sample_shape`` to the left of the batch shape."""
        fn = cast(td.Distribution, self)
        batch_shape = Size(sample_shape) + fn.batch_shape
        try:
            return fn.expand(batch_shape)
        except NotImplementedError:
            return ExpandedDistribution(fn, batch_shape)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> "TorchDistribution":
        """Moves the rightmost batch dims, by default all of them, into the event.

        A negative count undoes earlier calls.
        """
        fn = cast(td.Distribution, self)
        count = (
            len(fn.batch_shape) if reinterpreted_batch_ndims is None else reinterpreted_batch_ndims
        )
        if count == 0:
            return cast(TorchDistribution, fn)
        while isinstance(fn, td.Independent):
            count += fn.reinterpreted_batch_ndims
            fn = fn.base_dist
        if not 0 <= count <= len(fn.batch_shape):
            raise ValueError(
                f"Cannot apply to_event({reinterpreted_batch_ndims}): that asks for {count} event "
                f"dims from a {type(fn).__name__} of batch shape {tuple(fn.batch_shape)}. "
                "Use .expand() to add batch dims first."
            )
        if count == 0 and isinstance(fn, TorchDistributionMixin):
            return cast(TorchDistribution, fn)
        return Independent(fn, count)

    def independent(self, reinterpreted_batch_ndims: int | None = None) -> "TorchDistribution":
        """The older name of :meth:`to_event`."""
        return self.to_event(reinterpreted_batch_ndims)

    def mask(self, mask: Tensor | bool) -> "MaskedDistribution":
        """Gives log density 0 to the batch entries where ``mask`` is false."""
        return MaskedDistribution(cast(td.Distribution, self), mask)


class TorchDistribution(td.Distribution, TorchDistributionMixin):
    """The base class for new distributions.

    Define ``arg_constraints``, ``support``, ``log_prob``, and ``sample`` or (with
    ``has_rsample = True``) ``rsample``. Validation follows ``ppl.enable_validation`` unless
    ``validate_args`` is given.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    _validate_args = cast(bool, FollowSetting())

    def __init__(
        self,
        batch_shape: Shape = SCALAR,
        event_shape: Shape = SCALAR,
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape = batch_shape if type(batch_shape) is Size else Size(batch_shape)
        self._event_shape = event_shape if type(event_shape) is Size else Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super(td.Distribution, self).__init__()  # A subclass may also be a torch.nn.Module.

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        """Returns this distribution with independent copies along new or size-1 batch dims."""
        return ExpandedDistribution(self, batch_shape)

    def log_cdf(self, value: Tensor) -> Tensor:
        """The log chance of at most ``value``. It holds far into the tail."""
        return self._narrowed(self._log_tails(value)[0], value)

    def log_sf(self, value: Tensor) -> Tensor:
        """The log chance of more than ``value``: the log of the survival function."""
        return self._narrowed(self._log_tails(value)[1], value)

    def cdf(self, value: Tensor) -> Tensor:
        """The chance of at most ``value``, which may lie outside the support."""
        return self._narrowed(self._log_tails(value)[0].exp(), value)

    def icdf(self, value: Tensor) -> Tensor:
        """The least number at which the cdf reaches ``value``."""
        level = widen(value if is_tensor(value) else widen(parameter_of(self)).new_tensor(value))
        if self._validate_args:
            check_parameter(self, "value of icdf", level, constraints.unit_interval)
        inner = torch.where((level == 0) | (level == 1), 0.5, level)
        low, high = ends_of(wide := self._widened(), level)
        x = wide._quantile(inner.log(), (-inner).log1p())
        return self._narrowed(torch.where(level == 0, low, high.where(level == 1, x)), value)

    def entropy(self) -> Tensor:
        raise self._lacks("entropy")

    @property
    def mean(self) -> Tensor:
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} has no {method}. Estimate it from draws, or define it in a "
            "subclass."
        )

    def _widened(self) -> Self:
        """A copy in float64, which checks nothing."""
        return widened(self)

    def _narrowed(self, result: Tensor, value: object = None) -> Tensor:
        """``result`` in the dtype of the parameters, or in that of ``value`` if it is wider."""
        dtype = parameter_of(self).dtype
        return result.to(torch.promote_types(dtype, value.dtype) if is_tensor(value) else dtype)

    def _log_tails(self, value: Tensor | float) -> TailPair:
        """The logs of the chances of at most ``value`` and of more, in float64."""
        if self._event_shape:
            raise self._lacks("cdf")
        like = widen(parameter_of(self))
        x, wide = torch.as_tensor(value, dtype=like.dtype, device=like.device), self._widened()
        low, high = ends_of(wide, x)
        if is_count := getattr(wide.support, "is_discrete", False):
            x = x.floor()
        is_below = (x < low if is_count else x <= low) | (x == -math.inf)
        is_above = x >= high
        # An infinite slope outside the support would turn the gradients of other rows into NaN.
        inside = feasible_point(wide, like)
        inside = inside.detach() if is_tensor(inside) else inside
        if not is_count:  # A folded distribution's point is its lower end.
            inside = torch.where(
                inside <= low, low + (high - low).clamp(max=2) / 2, inside
            ).detach()
        below, above = wide._tails(torch.where(is_below | is_above, inside, x))
        return (
            torch.where(is_below, -math.inf, torch.where(is_above, 0.0, below)),
            torch.where(is_below, 0.0, torch.where(is_above, -math.inf, above)),
        )

    def _tails(self, x: Tensor) -> TailPair:
        """The same inside the support, for a float64 copy. By default they come from ``cdf``."""
        if type(self).cdf is TorchDistribution.cdf:
            raise self._lacks("cdf")
        level = self.cdf(x)
        return safe_log(level), safe_log(1 - level)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """The inverse of :meth:`_tails`."""
        if self._event_shape:
            raise self._lacks("icdf")
        return search_quantile(self, log_p, log_q)

    def _validate_parameters(self) -> None:
        for name, rule in self.arg_constraints.items():
            if constraints.is_dependent(rule):
                continue
            if name in self.__dict__:
                check_parameter(self, name, self.__dict__[name], rule)
            elif not isinstance(getattr(type(self), name, None), td.utils.lazy_property):
                check_parameter(self, name, getattr(self, name), rule)

    def _validate_sample(self, value: Tensor) -> None:
        name = type(self).__name__
        if self._validate_args is POSTPONED:  # No mask has removed the invalid entries.
            self._validate_parameters()
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{name}.log_prob needs a Tensor as its value, not {type(value).__name__}."
            )
        event_shape, batch_shape, value_batch = self._event_shape, self._batch_shape, value.shape
        if event_shape:
            if value.shape[-len(event_shape) :] != event_shape:
                raise ValueError(
                    f"The right-most size of value must match the event_shape of {name}: "
                    f"{tuple(value.shape)} vs {tuple(event_shape)}."
                )
            value_batch = value_batch[: -len(event_shape)]
        if batch_shape and value_batch != batch_shape:
            try:
                broadcast_shape(value_batch, batch_shape)
            except ValueError:
                raise ValueError(
                    f"Value is not broadcastable with batch_shape+event_shape of {name}: "
                    f"{tuple(value.shape)} vs {tuple(batch_shape + event_shape)}."
                ) from None
        self._check_support(value)

    def _check_support(self, value: Tensor) -> None:
        try:
            support = self.support
        except NotImplementedError:
            return
        if support is not None:
            check_value(self, value, support)

    def _checked(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        """Validates ``value``; numbers, integers and bools are converted to ``dtype``."""
        if isinstance(value, Tensor):
            if not value.is_floating_point():
                value = value.to(dtype)
        elif isinstance(value, int | float):
            value = torch.scalar_tensor(value, dtype=dtype)
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _score_wide(
        self, density: Callable[..., Tensor], value: Tensor, *parameters: Tensor
    ) -> Tensor:
        """Evaluates ``density`` in float64; returns the dtype of value and first parameter."""
        wide = [widen(parameter) for parameter in parameters]
        dtype = parameters[0].dtype
        if isinstance(value, Tensor):
            dtype = torch.promote_types(dtype, value.dtype)
        return density(widen(self._checked(value, wide[0].dtype)), *wide).to(dtype)

    def _has_own_constructor(self) -> bool:
        """Whether ppl's code built this, so that it holds no state of a user's subclass."""
        return type(self).__init__.__module__.startswith("ppl.distributions.")

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        # Torch's expand refuses any other __init__ than its own; ppl's leave the same state.
        if _instance is None and self._has_own_constructor():
            new = self.__new__(type(self))
        else:
            new = super()._get_checked_instance(cls, _instance)
        if "has_rsample" in self.__dict__:
            new.has_rsample = self.has_rsample
        return new

    def _rebuilt(self, batch_shape: Shape, _instance: Any, **parts: Any) -> Self:
        """Returns a copy of another batch shape that holds ``parts``, without validation."""
        new = self._get_checked_instance(TorchDistribution, _instance)
        new.__dict__.update(parts)
        new._batch_shape, new._event_shape = Size(batch_shape), self._event_shape
        new._validate_args = self._validate_args
        return new


def log_tails(fn: Any, value: Tensor | float) -> TailPair:
    """Both tails of any distribution of scalars, which may have a ``log_cdf`` of its own."""
    if not hasattr(fn, "log_cdf"):
        raise TypeError(
            f"{type(fn).__name__} has no log_cdf and log_sf. Use the class of that name in "
            "ppl.distributions, or derive yours from TorchDistribution."
        )
    kind, base = type(fn), TorchDistribution
    if kind.log_cdf is base.log_cdf and kind.log_sf is base.log_sf:
        return cast(TailPair, fn._log_tails(value))
    return widen(fn.log_cdf(value)), widen(fn.log_sf(value))


def _with_rsample(fn: td.Distribution, value: bool) -> td.Distribution:
    """A copy of ``fn`` with reparameterised gradients on or off; others may share ``fn``."""
    fn = copy.copy(fn)
    if isinstance(fn, Distribution):
        return fn.has_rsample_(value)
    fn.has_rsample = value
    return fn


class _Wrapper(TorchDistribution):
    """A distribution that draws the values of ``base_dist``."""

    _keeps_base_values = True

    def __init__(self, base_dist: td.Distribution, batch_shape: Size) -> None:
        self.base_dist = base_dist
        self.has_rsample = base_dist.has_rsample
        self.has_enumerate_support = base_dist.has_enumerate_support
        self._batch_shape, self._event_shape = batch_shape, base_dist.event_shape

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base_dist.support

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean.expand(self.shape())

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance.expand(self.shape())

    def has_rsample_(self, value: bool) -> Self:
        self.base_dist = _with_rsample(self.base_dist, value)
        return super().has_rsample_(value)

    def _log_tails(self, value: Tensor | float) -> TailPair:
        below, above = log_tails(self.base_dist, value)
        shape = broadcast_shape(below.shape, self.batch_shape)
        return below.expand(shape), above.expand(shape)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self.base_dist.enumerate_support(expand=False)
        values = values.reshape((len(values),) + (1,) * len(self.batch_shape) + self.event_shape)
        return values.expand(self.shape([len(values)])) if expand else values

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r}, batch_shape={tuple(self.batch_shape)})"


class MaskedDistribution(_Wrapper):
    """``base_dist``, with log density 0 wherever ``mask`` is false.

    Masked values may be NaN or lie outside the support. Draws and moments are the base's.
    """

    _keeps_base_rows = True

    def __init__(self, base_dist: td.Distribution, mask: Tensor | bool) -> None:
        if not isinstance(mask, bool):
            mask = mask if isinstance(mask, Tensor) else torch.as_tensor(mask)
            if mask.dtype != torch.bool:
                if not holds(constraints.boolean.check(mask)):
                    raise ValueError(
                        "A mask holds bools only; to weight entries, use poutine.scale."
                    )
                mask = mask.bool()
            batch_shape = broadcast_shape(mask.shape, base_dist.batch_shape)
            if batch_shape != base_dist.batch_shape:
                base_dist = base_dist.expand(batch_shape)
        self._mask = mask
        super().__init__(base_dist, base_dist.batch_shape)

    @property
    def counted(self) -> Tensor | bool:
        """The mask: which entries count. The name ``mask`` belongs to the method that adds one."""
        return self._mask

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "MaskedDistribution":
        new = self._get_checked_instance(MaskedDistribution, _instance)
        MaskedDistribution.__init__(new, self.base_dist.expand(batch_shape), self._mask)
        return new

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return masked_log_prob(self.base_dist, value, self._mask)

    def score_parts(self, value: Tensor) -> ScoreParts:
        return masked_score_parts(self.base_dist, value, self._mask)


class ExpandedDistribution(_Wrapper):
    """Independent copies of ``base_dist``, for classes that have no ``expand`` of their own."""

    def __init__(self, base_dist: td.Distribution, batch_shape: Shape = SCALAR) -> None:
        super().__init__(
            base_dist, _grown(base_dist.batch_shape, batch_shape or base_dist.batch_shape)
        )

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "ExpandedDistribution":
        new = self._get_checked_instance(ExpandedDistribution, _instance)
        ExpandedDistribution.__init__(new, self.base_dist, _grown(self.batch_shape, batch_shape))
        return new

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._arrange(
            self.base_dist.sample(Size(sample_shape) + self._copies()), sample_shape
        )

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._arrange(
            self.base_dist.rsample(Size(sample_shape) + self._copies()), sample_shape
        )

    def _padded_base_shape(self) -> tuple[int, ...]:
        base_shape = self.base_dist.batch_shape
        return (1,) * (len(self.batch_shape) - len(base_shape)) + tuple(base_shape)

    def _copies(self) -> Size:
        """The sizes of the dims that the base lacks or has with size 1."""
        sizes = zip(self.batch_shape, self._padded_base_shape(), strict=True)
        return Size(size for size, base_size in sizes if size != base_size)

    def _arrange(self, draws: Tensor, sample_shape: Shape) -> Tensor:
        """Moves the dims of the copies, drawn as sample dims, to their places in the batch."""
        padded, start = self._padded_base_shape(), len(sample_shape)
        grown = [dim for dim, size in enumerate(padded) if size != self.batch_shape[dim]]
        kept = [size for dim, size in enumerate(padded) if dim not in grown]
        draws = draws.reshape([*sample_shape, *self._copies(), *kept, *self.event_shape])
        return draws.movedim(list(range(start, start + len(grown))), [start + dim for dim in grown])

    def _spread(self, term: Tensor) -> Tensor:
        return term.expand(broadcast_shape(term.shape, self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._spread(self.base_dist.log_prob(value))

    def score_parts(self, value: Tensor) -> ScoreParts:
        log_prob, *terms = masked_score_parts(self.base_dist, value, None)
        spread = (self._spread(term) if isinstance(term, Tensor) else term for term in terms)
        return ScoreParts(self._spread(cast(Tensor, log_prob)), *spread)

    def entropy(self) -> Tensor:
        return self._spread(self.base_dist.entropy())


def _grown(old: Size, new: Sequence[int]) -> Size:
    if broadcast_shape(old, new) != tuple(new):
        raise ValueError(
            f"Cannot broadcast distribution of shape {tuple(old)} to shape {tuple(new)}."
        )
    return Size(new)


class Independent(td.Independent, TorchDistribution):  # type: ignore[override]
    """``base_distribution``, with its rightmost batch dims counted as part of the event."""

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def score_parts(self, value: Tensor) -> ScoreParts:
        if not isinstance(self.base_dist, _Wrapper):
            return split_log_prob(self.log_prob(value), self.has_rsample)
        parts = self.base_dist.score_parts(value)
        count = self.reinterpreted_batch_ndims
        return ScoreParts(*(sum_rightmost(cast(Tensor, term), count) for term in parts))

    def has_rsample_(self, value: bool) -> Self:
        self.base_dist = _with_rsample(self.base_dist, value)
        return self
