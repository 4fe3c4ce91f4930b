"""How data arise from the values of a Gaussian process.

A likelihood is called as ``likelihood(f_loc, f_var, y=None)``, with the mean and variance of the
function at each point. It observes ``y`` at the site ``"y"``, or without ``y`` draws it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ppl
import ppl.distributions as dist
from ppl.aliases import install_shadowed
from ppl.contrib.gp.parameterized import Parameterized, as_data, positive

__all__ = ["Binary", "Gaussian", "Likelihood", "MultiClass", "Poisson"]

Response = Callable[[Tensor], Tensor] | None


class Likelihood(Parameterized):
    """The base of likelihoods; a subclass defines ``forward``."""

    def forward(self, f_loc: Tensor, f_var: Tensor, y: Tensor | None = None) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(f_loc, f_var, y).")

    def _observe(self, fn: Any, y: Tensor | None) -> Tensor:
        if y is not None:
            y = as_data(y)
            if y.shape[y.dim() - len(fn.batch_shape) :] != fn.batch_shape:
                raise ValueError(
                    f"{type(self).__name__} needs y of a shape that ends in "
                    f"{tuple(fn.batch_shape)}, but got {tuple(y.shape)}. Check latent_shape."
                )
            fn = fn.expand(y.shape).to_event()
        return ppl.sample(self._pyro_get_fullname("y"), fn, obs=y)


def _draw(f_loc: Tensor, f_var: Tensor) -> Tensor:
    """One draw of the function, which estimates the expected log likelihood."""
    if not f_var.requires_grad and not f_var.any():  # MCMC needs a density without noise.
        return f_loc
    return dist.Normal(f_loc, f_var.clamp(min=torch.finfo(f_var.dtype).tiny).sqrt()).rsample()


class Gaussian(Likelihood):
    """Regression: ``y`` is normal, with mean ``f_loc`` and variance ``f_var + variance``."""

    def __init__(self, variance: Tensor | float | None = None) -> None:
        super().__init__()
        self.variance = positive(variance)

    def forward(self, f_loc: Tensor, f_var: Tensor, y: Tensor | None = None) -> Tensor:
        return self._observe(dist.Normal(f_loc, (f_var + self.variance).sqrt()), y)


class Binary(Likelihood):
    """Two classes: the chance of a 1 is ``response_function(f)``, by default the sigmoid."""

    def __init__(self, response_function: Response = None) -> None:
        super().__init__()
        self.response_function = response_function or torch.sigmoid

    def forward(self, f_loc: Tensor, f_var: Tensor, y: Tensor | None = None) -> Tensor:
        f = _draw(f_loc, f_var)
        if self.response_function is torch.sigmoid:
            return self._observe(dist.Bernoulli(logits=f), y)
        return self._observe(dist.Bernoulli(self.response_function(f)), y)


def _softmax(f: Tensor) -> Tensor:
    return f.softmax(-1)


class MultiClass(Likelihood):
    """Several classes, with one function for each along dim -2 of ``f_loc``.

    ``response_function``, by default the softmax, turns a last dim of classes into chances.
    """

    def __init__(self, num_classes: int, response_function: Response = None) -> None:
        super().__init__()
        self.num_classes, self.response_function = num_classes, response_function or _softmax

    def forward(self, f_loc: Tensor, f_var: Tensor, y: Tensor | None = None) -> Tensor:
        if f_loc.shape[-2:-1] != (self.num_classes,):
            raise ValueError(
                f"MultiClass needs f_loc of shape (..., {self.num_classes}, points), but got "
                f"{tuple(f_loc.shape)}. Give the model latent_shape=({self.num_classes},)."
            )
        f = _draw(f_loc, f_var).mT
        if self.response_function is _softmax:
            return self._observe(dist.Categorical(logits=f), y)
        return self._observe(dist.Categorical(self.response_function(f)), y)


class Poisson(Likelihood):
    """Counts, whose rate is ``response_function(f)``, by default ``exp(f)``."""

    def __init__(self, response_function: Response = None) -> None:
        super().__init__()
        self.response_function = response_function or torch.exp

    def forward(self, f_loc: Tensor, f_var: Tensor, y: Tensor | None = None) -> Tensor:
        return self._observe(dist.Poisson(self.response_function(_draw(f_loc, f_var))), y)


install_shadowed(globals())
