"""Hidden Markov models, as distributions of whole series with the states summed out.

A hidden state is drawn first; each step then makes a transition and an observation. Time is the
first event dim. Where no parameter varies in time its size is 1, and any length can be scored.
"""

from typing import Any, Self

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.categorical import Categorical
from ppl.distributions.gaussian_chain import Span, move, observe, observe_some
from ppl.distributions.mixtures import component_log_probs, components_support
from ppl.distributions.multivariate import MultivariateNormal
from ppl.distributions.numerics import safe_logsumexp, widen
from ppl.distributions.shapes import broadcast_shape, pad_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.validation import check_value

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)

# Merging steps in pairs saves Python calls, but multiplies the arithmetic by the number of states.
_MAX_ENTRIES_TO_MERGE = 4096


class _HiddenMarkovModel(TorchDistribution):
    def __init__(
        self,
        shape: torch.Size,
        observation_shape: Shape,
        duration: int | None,
        validate_args: bool | None,
    ) -> None:
        """``shape`` is the batch shape followed by the number of steps that the parameters have."""
        steps = shape[-1]
        if duration is not None and steps not in (1, duration):
            raise ValueError(
                f"{type(self).__name__} got duration={duration}, "
                f"but its parameters have {steps} steps."
            )
        self.duration = duration if steps == 1 else steps
        steps = 1 if self.duration is None else self.duration
        super().__init__(shape[:-1], (steps, *observation_shape), validate_args)

    def _steps_of(self, value: Tensor) -> int:
        """The length of the series in ``value``, which must fit the event shape."""
        event_shape = value.shape[-self.event_dim :]
        if (
            len(event_shape) != self.event_dim
            or event_shape[1:] != self._event_shape[1:]
            or self.duration not in (None, event_shape[0])
        ):
            raise ValueError(
                f"{type(self).__name__} has event shape {tuple(self._event_shape)} (time first), "
                f"but got a value of shape {tuple(value.shape)}."
            )
        return event_shape[0]

    def _steps_to_draw(self) -> int:
        if self.duration is None:
            raise ValueError(
                f"No parameter of this {type(self).__name__} varies in time, so it does not know "
                "how many steps to draw. Pass duration=."
            )
        return self.duration


class DiscreteHMM(_HiddenMarkovModel):
    """A hidden Markov model with finitely many states.

    The shapes broadcast to ``batch + (states,)`` for ``initial_logits``, to
    ``batch + (steps, old, new)`` for ``transition_logits``, and to ``batch + (steps, states)``
    for the batch of ``observation_dist``.
    """

    arg_constraints = {"initial_logits": constraints.real, "transition_logits": constraints.real}

    def __init__(
        self,
        initial_logits: Tensor,
        transition_logits: Tensor,
        observation_dist: td.Distribution,
        validate_args: bool | None = None,
        duration: int | None = None,
    ) -> None:
        states = initial_logits.shape[-1:]
        if (
            not states
            or transition_logits.shape[-2:] != states * 2
            or observation_dist.batch_shape[-1:] not in (states, (1,))
        ):
            raise ValueError(
                "DiscreteHMM needs initial_logits of shape (..., n), transition_logits of shape "
                "(..., n, n) and an observation_dist of batch shape (..., n), but got "
                f"{tuple(initial_logits.shape)}, {tuple(transition_logits.shape)} and "
                f"{tuple(observation_dist.batch_shape)}."
            )
        self.initial_logits = initial_logits.log_softmax(-1)
        self.transition_logits = transition_logits.log_softmax(-1)
        self.observation_dist = observation_dist
        shape = broadcast_shape(
            (*initial_logits.shape[:-1], 1),
            transition_logits.shape[:-2],
            observation_dist.batch_shape[:-1],
        )
        super().__init__(shape, observation_dist.event_shape, duration, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._rebuilt(
            batch_shape,
            _instance,
            initial_logits=self.initial_logits.expand((*batch_shape, -1)),
            transition_logits=self.transition_logits,
            observation_dist=self.observation_dist,
            duration=self.duration,
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(components_support(self.observation_dist), 1)

    def _log_joint(self, value: Tensor) -> Tensor:
        """The log density of the series together with each final state."""
        self._steps_of(value)
        observed = component_log_probs(self.observation_dist, value.unsqueeze(-self.event_dim))
        steps = self.transition_logits + observed.unsqueeze(-2)
        if steps.shape[:-3].numel() * steps.shape[-1] ** 3 <= _MAX_ENTRIES_TO_MERGE:
            while (count := steps.shape[-3]) > 1:
                paths = steps[..., : count - 1 : 2, :, :, None] + steps[..., 1::2, None, :, :]
                steps = torch.cat(
                    [safe_logsumexp(paths, -2), steps[..., count - count % 2 :, :, :]], -3
                )
        log_joint = self.initial_logits
        for step in steps.unbind(-3):
            log_joint = safe_logsumexp(log_joint.unsqueeze(-1) + step, -2)
        return log_joint

    def log_prob(self, value: Tensor) -> Tensor:
        return safe_logsumexp(self._log_joint(value), -1)

    def filter(self, value: Tensor) -> Categorical:
        """Returns the posterior of the last state, given the series ``value``."""
        return Categorical(logits=self._log_joint(value))

    @torch.no_grad()
    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape, steps = (*sample_shape, *self._batch_shape), self._steps_to_draw()
        size = self.initial_logits.shape[-1]
        state = Categorical(logits=self.initial_logits).expand(shape).sample()
        # Each step's successor of every state is drawn at once; the walk then looks them up.
        successors = (
            Categorical(logits=self.transition_logits).expand((*shape, steps, size)).sample()
        )
        path = [state.unsqueeze(-1)]
        for successor in successors.unbind(-2):
            path.append(successor.gather(-1, path[-1]))
        draws = self.observation_dist.expand((*shape, steps, size)).sample()
        index = pad_rightmost(torch.cat(path[1:], -1), self.event_dim)
        return draws.take_along_dim(index, -self.event_dim).squeeze(-self.event_dim)


def _as_multivariate_normal(name: str, fn: td.Distribution) -> td.MultivariateNormal:
    if isinstance(fn, td.MultivariateNormal):
        return fn
    if (
        isinstance(fn, td.Independent)
        and isinstance(fn.base_dist, td.Normal)
        and len(fn.event_shape) == 1
    ):
        return MultivariateNormal(
            fn.mean, scale_tril=torch.diag_embed(fn.base_dist.scale), validate_args=False
        )
    raise TypeError(
        f"GaussianHMM needs a MultivariateNormal or a Normal(...).to_event(1) "
        f"as {name}, but got {fn}."
    )


class GaussianHMM(_HiddenMarkovModel):
    """A linear Gaussian state space model, scored by a Kalman filter of logarithmic depth.

    Each step sets ``z = z @ transition_matrix + noise``, with noise from ``transition_dist``, and
    observes ``z @ observation_matrix + noise``, with noise from ``observation_dist``. All but
    ``initial_dist`` may vary along a last batch dim, which is time.
    """

    support = constraints.independent(constraints.real, 2)
    has_rsample = True
    _skips_gaps = False

    def __init__(
        self,
        initial_dist: td.Distribution,
        transition_matrix: Tensor,
        transition_dist: td.Distribution,
        observation_matrix: Tensor,
        observation_dist: td.Distribution,
        validate_args: bool | None = None,
        duration: int | None = None,
    ) -> None:
        self._initial = _as_multivariate_normal("initial_dist", initial_dist)
        self._transition = _as_multivariate_normal("transition_dist", transition_dist)
        self._observation = _as_multivariate_normal("observation_dist", observation_dist)
        self._transition_matrix, self._observation_matrix = transition_matrix, observation_matrix
        self.hidden_dim, self.obs_dim = hidden, seen = (
            initial_dist.event_shape[0],
            observation_dist.event_shape[0],
        )
        for name, found, needed in (
            ("transition_matrix", transition_matrix.shape[-2:], (hidden, hidden)),
            ("transition_dist", transition_dist.event_shape, (hidden,)),
            ("observation_matrix", observation_matrix.shape[-2:], (hidden, seen)),
        ):
            if found != needed:
                raise ValueError(
                    f"The shape of {name} of GaussianHMM must end in {needed}, "
                    f"but ends in {tuple(found)}."
                )
        shape = broadcast_shape(
            (*initial_dist.batch_shape, 1),
            transition_matrix.shape[:-2],
            transition_dist.batch_shape,
            observation_matrix.shape[:-2],
            observation_dist.batch_shape,
        )
        super().__init__(shape, (seen,), duration, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = self._rebuilt(batch_shape, _instance, **self.__dict__)
        new._initial = self._initial.expand(batch_shape)
        return new

    def _spans(self, value: Tensor, has_gaps: bool = True) -> tuple[Span, Span]:
        """The start and all steps, in float64 because the quadratic terms nearly cancel."""
        count = self._steps_of(value)
        moves = move(
            widen(self._transition_matrix),
            widen(self._transition.mean),
            widen(self._transition.scale_tril),
        )
        matrix, tril = widen(self._observation_matrix), widen(self._observation.scale_tril)
        if has_gaps:
            is_seen = ~value.isnan()
            residual = (widen(value.where(is_seen, 0)) - widen(self._observation.mean)) * is_seen
            steps = moves.then(observe_some(matrix, residual, tril, is_seen))
        else:
            steps = moves.then(observe(matrix, widen(value) - widen(self._observation.mean), tril))
        steps = Span(
            *(field.expand(broadcast_shape(field.shape, (count, 1, 1))) for field in steps)
        )
        mean, tril = widen(self._initial.mean), widen(self._initial.scale_tril)
        return move(mean.new_zeros(tril.shape[-2:]), mean.unsqueeze(-2), tril.unsqueeze(-3)), steps

    def _whole_span(self, value: Tensor, has_gaps: bool = True) -> Span:
        whole, steps = self._spans(value, has_gaps)
        count = value.shape[-2]
        while count:
            if count % 2:
                whole, steps = whole.then(steps.at(slice(1))), steps.at(slice(1, None))
            if count := count // 2:
                steps = steps.at(slice(0, None, 2)).then(steps.at(slice(1, None, 2)))
        return whole

    def log_prob(self, value: Tensor) -> Tensor:
        dtype = torch.promote_types(value.dtype, self._transition_matrix.dtype)
        if self._validate_args and not self._skips_gaps:
            check_value(self, value, constraints.real)
        return self._whole_span(value, self._skips_gaps).constant[..., 0, 0, 0].to(dtype)

    def skipping_gaps(self) -> Self:
        """A copy whose ``log_prob`` takes NaN for a missing reading, as ``missing="skip"`` asks."""
        return self._rebuilt(self._batch_shape, None, **vars(self) | {"_skips_gaps": True})

    def filter(self, value: Tensor) -> MultivariateNormal:
        """Returns the posterior of the last state, given the series ``value``."""
        whole, dtype = self._whole_span(value), self._transition_matrix.dtype
        tril = torch.linalg.cholesky(whole.covariance.squeeze(-3))
        return MultivariateNormal(whole.mean[..., 0, :, 0].to(dtype), scale_tril=tril.to(dtype))

    def prefix_condition(self, data: Tensor) -> "GaussianHMM":
        """Returns the distribution of the rest of the series, given its first steps ``data``."""
        seen, total = data.shape[-2] if data.dim() > 1 else 0, self._steps_to_draw()
        if not 0 < seen < total:
            raise ValueError(
                f"prefix_condition needs data of shape (..., steps, {self.obs_dim}) with fewer "
                f"steps than the duration {total}, but got shape {tuple(data.shape)}."
            )
        last_state = self._part(self._initial, slice(seen), seen).filter(data)
        return self._part(last_state, slice(seen, None), total - seen)

    def _part(self, initial: td.Distribution, steps: slice, duration: int) -> "GaussianHMM":
        def cut(tensor: Tensor, event_dim: int) -> Tensor:
            varies = tensor.dim() > event_dim and tensor.shape[-event_dim - 1] > 1
            dim = -event_dim - 1
            return tensor.movedim(dim, 0)[steps].movedim(0, dim) if varies else tensor

        transition, observation = (
            MultivariateNormal(cut(fn.loc, 1), scale_tril=cut(fn.scale_tril, 2))
            for fn in (self._transition, self._observation)
        )
        moves, views = cut(self._transition_matrix, 2), cut(self._observation_matrix, 2)
        return GaussianHMM(initial, moves, transition, views, observation, duration=duration)

    def rsample_posterior(self, value: Tensor, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws the hidden state of every step, given the series ``value``."""
        start, steps = self._spans(value)
        spans = [start, *(steps.at(slice(t, t + 1)) for t in range(value.shape[-2]))]
        batch_shape = broadcast_shape(self._batch_shape, value.shape[:-2])
        shape = (*sample_shape, *batch_shape, 1, self.hidden_dim, 1)
        # Backwards, each step learns what the later observations say of the state that it ends in.
        ahead = spans[-1]
        for t in reversed(range(len(spans) - 1)):
            spans[t] = ahead = spans[t].then(ahead.evidence())
        path = [start.mean.new_zeros(shape)]
        for span in spans:
            tril = torch.linalg.cholesky(span.covariance)
            path.append(span.matrix @ path[-1] + span.mean + tril @ torch.randn_like(path[0]))
        return torch.cat(path[2:], -3).squeeze(-1).to(self._transition_matrix.dtype)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape = (*sample_shape, *self._batch_shape, self._steps_to_draw())
        noise = self._transition.expand(shape).rsample().unsqueeze(-2)
        matrices = self._transition_matrix.expand((*shape, -1, -1))
        path = [self._initial.expand(shape[:-1]).rsample().unsqueeze(-2)]
        for matrix, shock in zip(matrices.unbind(-3), noise.unbind(-3), strict=True):
            path.append(path[-1] @ matrix + shock)
        signal = (torch.stack(path[1:], -3) @ self._observation_matrix).squeeze(-2)
        return signal + self._observation.expand(shape).rsample()
