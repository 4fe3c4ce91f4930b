"""Continuous relaxations of discrete distributions, with reparameterised gradients."""

import math

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical
from torch.nn.functional import logsigmoid
from torch.utils.weak import WeakIdKeyDictionary

from ppl.distributions import constraints
from ppl.distributions.categorical import Categorical
from ppl.distributions.counts import Bernoulli
from ppl.distributions.family import Real, as_parameter, log_chances
from ppl.distributions.location_scale import Logistic
from ppl.distributions.numerics import widen
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.transformed import TransformedDistribution
from ppl.distributions.validation import check_parameter

# The logit that stands for a certain outcome, which has no relaxed density.
_CERTAIN = 87.0


class _Relaxed(TransformedDistribution):
    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def _relax(
        self,
        base: LogitRelaxedBernoulli | ExpRelaxedCategorical,
        squash: td.Transform,
        validate_args: bool | None,
    ) -> None:
        TransformedDistribution.__init__(self, base, squash, validate_args)
        if self._validate_args:
            check_parameter(self, "temperature", base.temperature, constraints.positive)

    def _validate_parameters(self) -> None:
        """The discrete distribution has checked the chances."""


class RelaxedBernoulli(td.RelaxedBernoulli, _Relaxed):
    """A Bernoulli draw blurred over the unit interval; it sharpens as ``temperature`` falls."""

    def __init__(
        self,
        temperature: Real,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        coin = Bernoulli(probs, logits, validate_args)
        temperature = as_parameter(self, "temperature", temperature, like=coin._param)
        odds = coin._param
        if not coin._is_logits:
            odds = torch.sub(*log_chances(odds, is_logits=False))
        odds = odds.nan_to_num(torch.nan, posinf=_CERTAIN, neginf=-_CERTAIN)
        odds = odds.expand(broadcast_shape(odds.shape, temperature.shape))
        base = LogitRelaxedBernoulli(temperature, logits=odds, validate_args=False)
        self._relax(base, td.SigmoidTransform(), validate_args)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # Torch goes through clamped probabilities, which bounds the logits at 16.
        noise = Logistic(self.logits, 1.0, validate_args=False).rsample(sample_shape)
        return self.transforms[0](noise / self.temperature)

    def log_prob(self, value: Tensor) -> Tensor:
        logit = self.transforms[0].inv(self._checked(value, self.logits.dtype))
        noise = self.temperature * logit - self.logits
        log_slope = logsigmoid(logit) + logsigmoid(-logit)
        return self.temperature.log() + logsigmoid(noise) + logsigmoid(-noise) - log_slope


class RelaxedOneHotCategorical(td.RelaxedOneHotCategorical, _Relaxed):
    """A one-hot draw blurred over the simplex; it sharpens as ``temperature`` falls."""

    def __init__(
        self,
        temperature: Real,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        logits = Categorical(probs, logits, validate_args).logits.nan_to_num(
            torch.nan, neginf=-_CERTAIN
        )
        temperature = as_parameter(self, "temperature", temperature, like=logits)
        if temperature.dim():  # Torch's form for one in each row ends in a dim of size 1.
            rows = temperature.shape[:-1] if temperature.shape[-1] == 1 else temperature.shape
            try:
                shape = broadcast_shape(rows, logits.shape[:-1])
            except ValueError:
                shape = None
            if shape is None or (
                temperature.shape[-1] == logits.shape[-1] > 1 and logits.dim() == 1
            ):
                raise ValueError(
                    f"A temperature of shape {tuple(temperature.shape)} does not fit chances of "
                    f"shape {tuple(logits.shape)}. Give one for each row, shaped (rows, 1)."
                )
            temperature, logits = temperature.reshape(*rows, 1), logits.expand(*shape, -1)
        base = ExpRelaxedCategorical(temperature, logits=logits, validate_args=False)
        self._relax(base, td.ExpTransform(), validate_args)

    def _feasible_point(self, like: Tensor) -> float:
        return 1 / self._event_shape[0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.logits.dtype)
        log_value = value.clamp(min=torch.finfo(value.dtype).tiny).log()  # Cold draws underflow.
        size, temperature = self._event_shape[0], self.temperature
        shares = (self.logits - temperature * log_value).log_softmax(-1)
        terms = shares - log_value + temperature.log() * (1 - 1 / size)
        return terms.sum(-1) + math.lgamma(size)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # Torch normalises before the exponential, and at a low temperature then misses the simplex.
        logits, limits = self.logits, torch.finfo(self.logits.dtype)
        level = torch.rand(self.shape(sample_shape), dtype=logits.dtype, device=logits.device)
        noise = -(-level.clamp(limits.eps, 1 - limits.eps).log()).log()
        return widen((logits + noise) / self.temperature).softmax(-1).to(logits.dtype)


# Model and guide both score the relaxed draw behind a rounded one, for as long as that lives.
_RELAXED_DRAWS = WeakIdKeyDictionary()


def _straight_through(rounded: Tensor, relaxed: Tensor) -> Tensor:
    draw = rounded.to(relaxed.dtype) + (relaxed - relaxed.detach())
    _RELAXED_DRAWS[draw] = relaxed
    return draw


class _StraightThrough(_Relaxed):
    def _remembers(self, value: Tensor) -> bool:
        return value in _RELAXED_DRAWS


class RelaxedBernoulliStraightThrough(RelaxedBernoulli, _StraightThrough):
    """Draws 0 or 1, with the gradient and the density of the relaxed draw that was rounded."""

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        relaxed = super().rsample(sample_shape)
        return _straight_through(relaxed > 0.5, relaxed)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_RELAXED_DRAWS.get(value, value))


class RelaxedOneHotCategoricalStraightThrough(RelaxedOneHotCategorical, _StraightThrough):
    """Draws one-hot, with the gradient and the density of the relaxed draw that was rounded."""

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        relaxed = super().rsample(sample_shape)
        categories = torch.arange(relaxed.shape[-1], device=relaxed.device)
        return _straight_through(relaxed.argmax(-1, keepdim=True) == categories, relaxed)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_RELAXED_DRAWS.get(value, value))
