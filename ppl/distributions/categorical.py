"""Distributions of one category, or of counts over categories."""

from itertools import pairwise
from numbers import Integral
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions.utils import lazy_property
from torch.nn.functional import logsigmoid, pad

from ppl.distributions import constraints, densities, tails
from ppl.distributions.family import Precise, Real, as_parameter, exact_count, require_one
from ppl.distributions.incomplete import log_between
from ppl.distributions.numerics import log1mexp, log_probability, weigh, widen
from ppl.distributions.shapes import broadcast_shape, drop_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.validation import check_parameter, holds
from ppl.ops.sampling import BETA_SLOPE

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)

# Below this total concentration all of torch's gamma draws may underflow, and then it gives 1 / n.
_LEAST_SAFE_TOTAL = 0.05


def _as_vector(owner: object, name: str, value: Any) -> Tensor:
    vector = as_parameter(owner, name, value)
    if vector.dim() == 0:
        raise ValueError(
            f"Parameter {name} of {type(owner).__name__} must be at least one-dimensional."
        )
    return vector


class Categorical(td.Categorical, TorchDistribution):
    """An index into the last dim of ``probs`` or ``logits``, which need not be normalised."""

    _tails = tails.by_summation

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name = require_one(self, probs=probs, logits=logits)
        given = _as_vector(self, name, logits if probs is None else probs)
        table = given.log_softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        # The table stays unexpanded, so that a plate of n rows does not take n times the logs.
        self._table, self._table_name = table, name
        self._param = self.__dict__[name] = table
        self._num_events = table.shape[-1]
        TorchDistribution.__init__(self, table.shape[:-1], SCALAR, validate_args)

    def entropy(self) -> Tensor:
        return -weigh(self.probs, self._log_table).sum(-1)

    def _validate_parameters(self) -> None:
        # The sum is 1 by construction, though over many categories not to the simplex's tolerance.
        rule = constraints.nonnegative if self._table_name == "probs" else constraints.real
        check_parameter(self, f"{self._table_name} (normalised)", self._table, rule)

    @lazy_property
    def _log_table(self) -> Tensor:
        return log_probability(self._table) if self._table_name == "probs" else self._table

    @lazy_property
    def logits(self) -> Tensor:
        return self._log_table.expand(self._param.shape)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = self._rebuilt(
            batch_shape,
            _instance,
            _table=self._table,
            _table_name=self._table_name,
            _num_events=self._num_events,
        )
        new._param = new.__dict__[self._table_name] = self._param.expand((*batch_shape, -1))
        return new

    def log_prob(self, value: Tensor) -> Tensor:
        index = self._checked(value, torch.int64).long()
        table = self._log_table
        rows = table.shape[:-1]
        outer = drop_rightmost(index.shape, len(rows))
        if outer.numel() == index.numel() > 0:
            # Every row takes the same columns, as under enumeration: no table per value is needed.
            columns = table.index_select(-1, index.reshape(-1))
            log_prob = (columns.movedim(-1, 0) if rows else columns).reshape(outer + rows)
        else:
            shape = broadcast_shape(index.shape, rows)
            log_prob = (
                table.expand((*shape, -1)).gather(-1, index.expand(shape).unsqueeze(-1)).squeeze(-1)
            )
        if log_prob.shape == self._batch_shape:
            return log_prob
        return log_prob.expand(broadcast_shape(log_prob.shape, self._batch_shape))


class _Ordinal(Categorical):
    """The number of ``cutpoints`` that lie below ``predictor`` plus some noise."""

    arg_constraints = {"predictor": constraints.real, "cutpoints": constraints.ordered_vector}

    def __init__(
        self, predictor: Real, cutpoints: Tensor, validate_args: bool | None = None
    ) -> None:
        self.cutpoints = cutpoints = _as_vector(self, "cutpoints", cutpoints)
        self.predictor = as_parameter(self, "predictor", predictor, like=cutpoints)
        logits = self._log_chances(cutpoints - self.predictor.unsqueeze(-1))
        super().__init__(logits=logits, validate_args=validate_args)

    def _log_chances(self, margin: Tensor) -> Tensor:
        raise NotImplementedError

    def _validate_parameters(self) -> None:
        TorchDistribution._validate_parameters(self)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new.predictor, new.cutpoints = self.predictor.expand(batch_shape), self.cutpoints
        return new


class OrderedLogistic(_Ordinal):
    """An ordinal outcome with ``P(x <= k) = sigmoid(cutpoints[k] - predictor)``."""

    def _log_chances(self, margin: Tensor) -> Tensor:
        # A difference of two sigmoids, written as a product so that the tails do not cancel.
        log_width = log1mexp(self.cutpoints[..., :-1] - self.cutpoints[..., 1:])
        return (
            pad(logsigmoid(margin), (0, 1))
            + pad(logsigmoid(-margin), (1, 0))
            + pad(log_width, (1, 1))
        )


class OrderedProbit(_Ordinal):
    """An ordinal outcome with ``P(x <= k) = Normal(predictor, 1).cdf(cutpoints[k])``."""

    def _log_chances(self, margin: Tensor) -> Tensor:
        z = widen(self.cutpoints) - widen(self.predictor).unsqueeze(-1)
        below, above = torch.special.log_ndtr(z), torch.special.log_ndtr(-z)
        inner = log_between((below[..., :-1], above[..., :-1]), (below[..., 1:], above[..., 1:]))
        return torch.cat([below[..., :1], inner, above[..., -1:]], -1).to(margin.dtype)


class _OverCategories(TorchDistribution):
    """A distribution of vectors with one entry for each outcome of a categorical."""

    _categorical: td.Categorical

    def _hold_categorical(
        self, probs: Tensor | None, logits: Tensor | None, validate_args: bool | None
    ) -> None:
        self._categorical = Categorical(probs, logits, validate_args)
        self._categorical._validate_args = False
        shape = self._categorical.param_shape
        TorchDistribution.__init__(self, shape[:-1], shape[-1:], validate_args)

    def _validate_parameters(self) -> None:
        """The categorical has checked them."""


class OneHotCategorical(td.OneHotCategorical, _OverCategories):
    """A categorical draw, as a vector with a single 1."""

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._hold_categorical(probs, logits, validate_args)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # Torch's one_hot reads the least and greatest index, which a compiled step cannot do.
        index = self._categorical.sample(sample_shape).unsqueeze(-1)
        categories = torch.arange(self._event_shape[0], device=index.device)
        return (index == categories).to(self._categorical._param.dtype)


class OneHotCategoricalStraightThrough(td.OneHotCategoricalStraightThrough, OneHotCategorical):
    """A one-hot draw that passes its gradient on to ``probs``."""


class Multinomial(td.Multinomial, _OverCategories):
    """The counts of each category in ``total_count`` draws.

    ``log_prob`` takes the number of draws from the value, so rows may differ in their totals.
    """

    _weights: Tensor
    _is_logits: bool

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, Integral):
            raise NotImplementedError(
                f"Multinomial needs one int as total_count, but got {type(total_count).__name__}. "
                "To score rows with different totals, pass the largest."
            )
        self.total_count = int(total_count)
        self._hold_categorical(probs, logits, validate_args)
        # The total count would multiply the error of normalising in float32.
        self._weights = as_parameter(self, "probs", logits if probs is None else probs)
        self._is_logits = probs is None

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new._weights, new._is_logits = self._weights.expand(new.shape()), self._is_logits
        return new

    @lazy_property
    def _binomial(self) -> td.Binomial:
        return td.Binomial(self.total_count, self.probs, validate_args=False)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        probs = self.probs.expand(self.shape(sample_shape))
        total = torch.as_tensor(exact_count(self.total_count), device=probs.device)
        return _draw_counts(total, probs.to(torch.promote_types(total.dtype, probs.dtype)))

    def entropy(self) -> Tensor:
        weights = widen(self._weights)
        total = weights.new_full((), self.total_count)
        log_p = (weights if self._is_logits else log_probability(weights)).log_softmax(-1)
        counts, log_probs = densities.binomial_window(total, log_p, log1mexp(log_p))
        terms = (log_probs.softmax(0) * (counts + 1).lgamma()).sum(0)
        terms = terms - total * weigh(log_p.exp(), log_p)
        return (terms.sum(-1) - (total + 1).lgamma()).to(self._weights.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        density = (
            densities.multinomial_from_logits
            if self._is_logits
            else densities.multinomial_from_probs
        )
        return self._score_wide(density, value, self._weights)


@torch.no_grad()
def _draw_counts(total_count: Tensor, probs: Tensor) -> Tensor:
    """Splits each total between halves of the categories, at a cost that ignores the totals."""
    size = probs.shape[-1]
    levels = [pad(widen(probs), (0, 2 ** (size - 1).bit_length() - size))]
    while levels[-1].shape[-1] > 1:
        levels.append(levels[-1].unflatten(-1, (-1, 2)).sum(-1))
    counts = widen(total_count).unsqueeze(-1).expand(levels[-1].shape)
    for whole, halves in pairwise(reversed(levels)):
        left = torch.binomial(counts, torch.where(whole > 0, halves[..., ::2] / whole, 0.0))
        counts = torch.stack([left, counts - left], -1).flatten(-2)
    return counts[..., :size].to(probs.dtype)


def _draw_shares(concentration: Tensor) -> Tensor:
    if holds(concentration.sum(-1) > _LEAST_SAFE_TOTAL):
        return torch._sample_dirichlet(concentration)
    # In logs, Gamma(a) is Gamma(a + 1) less an exponential variable over a.
    wide, limits = widen(concentration), torch.finfo(concentration.dtype)
    log_parts = td.Gamma(wide + 1, 1, False).sample().log() + torch.rand_like(wide).log() / wide
    return log_parts.softmax(-1).to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


class _DirichletDraw(torch.autograd.Function):
    """Each share moves with its own quantile, and the others make room in proportion."""

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        draw = _draw_shares(concentration)
        ctx.save_for_backward(draw, concentration)
        return draw

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        draw, concentration = ctx.saved_tensors
        wide = widen(concentration)
        slope = BETA_SLOPE(draw, wide, wide.sum(-1, keepdim=True) - wide)
        return cast(Tensor, slope * (grad - (draw * grad).sum(-1, keepdim=True)))


class Dirichlet(Precise, td.Dirichlet, TorchDistribution):
    """The distribution on the simplex whose mean is proportional to ``concentration``."""

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        super().__init__(_as_vector(self, "concentration", concentration), validate_args)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        concentration = self.concentration.expand(self.shape(sample_shape))
        if torch.is_grad_enabled() and concentration.requires_grad:
            return cast(Tensor, _DirichletDraw.apply(concentration))
        return _draw_shares(concentration)  # An autograd function cannot run under vmap.

    def log_prob(self, value: Tensor) -> Tensor:
        is_exact = getattr(value, "dtype", None) == torch.float64
        density = densities.dirichlet if is_exact else densities.rounded_dirichlet
        return self._score_wide(density, value, self.concentration)


class DirichletMultinomial(TorchDistribution):
    """Multinomial counts whose chances are drawn from ``Dirichlet(concentration)``.

    ``total_count`` may differ across the batch. As for a multinomial, ``log_prob`` takes the
    number of draws from the value. ``is_sparse`` is a speed hint in Pyro, and changes nothing.
    """

    arg_constraints = {
        "concentration": constraints.independent(constraints.positive, 1),
        "total_count": constraints.nonnegative_integer,
    }
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        concentration: Tensor,
        total_count: Real = 1,
        is_sparse: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        concentration = _as_vector(self, "concentration", concentration)
        total_count = torch.as_tensor(
            total_count, dtype=concentration.dtype, device=concentration.device
        )
        batch_shape = broadcast_shape(concentration.shape[:-1], total_count.shape)
        self.concentration = concentration.expand((*batch_shape, -1))
        self.total_count = total_count.expand(batch_shape)
        super().__init__(batch_shape, concentration.shape[-1:], validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        concentration = self.concentration.expand((*batch_shape, -1))
        return self._rebuilt(
            batch_shape,
            _instance,
            concentration=concentration,
            total_count=self.total_count.expand(batch_shape),
        )

    @property
    def mean(self) -> Tensor:
        return (
            self.total_count.unsqueeze(-1)
            * self.concentration
            / self.concentration.sum(-1, keepdim=True)
        )

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, keepdim=True)
        spread = (self.total_count.unsqueeze(-1) + total) / (1 + total)
        return self.mean * (1 - self.concentration / total) * spread

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return _draw_counts(
            self.total_count, Dirichlet(self.concentration, False).sample(sample_shape)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.dirichlet_multinomial, value, self.concentration)
