"""Continuous relaxations of discrete distributions, with reparameterised gradients."""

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
        base = ExpRelaxedCategorical(
            as_parameter(self, "temperature", temperature, like=logits),
            logits=logits,
            validate_args=False,
        )
        self._relax(base, td.ExpTransform(), validate_args)

    def _feasible_point(self, like: Tensor) -> float:
        return 1 / self._event_shape[0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.logits.dtype)
        log_value = value.clamp(min=torch.finfo(value.dtype).tiny).log()  # Cold draws underflow.
        return self.base_dist.log_prob(log_value) - log_value.sum(-1)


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
