"""Strategies that choose a starting value for each latent site.

A strategy maps a site to a value in its support. Called without a site, it returns itself with
the given options bound, so ``init_to_median`` and ``init_to_median(num_samples=50)`` both serve.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.distributions.masking import without_padding, without_wrappers
from ppl.distributions.shapes import broadcast_shape, pad_rightmost, sum_rightmost
from ppl.infer.density.supports import bijection, core_of
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

InitFn = Callable[..., Any]


# A start further than this from the unconstrained origin takes many steps to leave.
_FAR = 10.0


def _prior(site: Message) -> Any:
    fn, mask = site["fn"], site.get("mask")
    if isinstance(mask, Tensor) and broadcast_shape(mask.shape, fn.batch_shape) == fn.batch_shape:
        return without_padding(fn, mask, mask)
    return fn


def _prior_draws(site: Message, shape: tuple[int, ...] = ()) -> Tensor | None:
    try:
        return _prior(site).sample(torch.Size(shape)).detach()
    except NotImplementedError:  # An improper prior.
        return None


def _is_interior(site: Message, value: Tensor) -> bool:
    return bool(bijection(site["fn"].support).inv(value).isfinite().all())


def _unconstrained_zeros(site: Message) -> Tensor:
    fn = site["fn"]
    shape = bijection(fn.support).inverse_shape(fn.batch_shape + fn.event_shape)
    like = _prior_draws(site)
    return torch.zeros(shape) if like is None else like.new_zeros(shape)


def _drawn_in(site: Message, median: Tensor, num_samples: int) -> Tensor:
    """Moves to near the origin the entries that only the vagueness of their prior put far out.

    Those are the ones at which the prior is no denser than at the origin, give or take the
    noise in a median of ``num_samples`` draws. They stay distinct, as a mixture needs.
    """
    transform = bijection(site["fn"].support)
    free = transform.inv(median)
    is_far = free.abs() > _FAR
    if not is_far.any():
        return median
    fn, origin = without_wrappers(_prior(site)), torch.zeros_like(free)
    event_dim = len(fn.event_shape)

    def log_density(x: Tensor) -> Tensor:
        value = transform(x)
        stretch = sum_rightmost(transform.log_abs_det_jacobian(x, value), event_dim)
        return pad_rightmost(fn.log_prob(value) + stretch, event_dim)

    try:
        gain = log_density(free) - log_density(origin)
    except ValueError:  # Padding, or a declared support that is wider than the true one.
        return median
    is_vague = is_far & ~(gain > 10 / num_samples)
    return (
        torch.where(is_vague, transform(origin.uniform_(-1, 1)), median)
        if is_vague.any()
        else median
    )


def _fall_back(site: Message, fallback: InitFn | None, reason: str) -> Tensor:
    if fallback is None:
        raise ValueError(
            f"Site {site['name']!r} has no starting value: {reason}. Pass a strategy as fallback=."
        )
    return fallback(site)


def init_to_feasible(site: Message | None = None) -> Any:
    """Starts at the origin of the unconstrained space, whatever the prior's parameters."""
    if site is None:
        return init_to_feasible
    if site["fn"].support.is_discrete:
        return _prior_draws(site)
    return bijection(site["fn"].support)(_unconstrained_zeros(site))


def init_to_sample(site: Message | None = None) -> Any:
    """Starts at a draw from the prior, or at a feasible point if the prior is improper."""
    if site is None:
        return init_to_sample
    value = _prior_draws(site)
    if value is None or not (site["fn"].support.is_discrete or _is_interior(site, value)):
        return init_to_feasible(site)
    return value


def init_to_median(
    site: Message | None = None,
    num_samples: int = 15,
    *,
    fallback: InitFn | None = init_to_feasible,
) -> Any:
    """Starts at the median of ``num_samples`` prior draws, or else follows ``fallback``.

    Under a vague prior, such as ``Gamma(0.001, 0.001)``, it starts near the unconstrained origin.
    """
    if site is None:
        return partial(init_to_median, num_samples=num_samples, fallback=fallback)
    support = site["fn"].support
    # Medians taken entry by entry would leave a support such as the simplex.
    draws = _prior_draws(site, (num_samples,)) if core_of(support).event_dim == 0 else None
    if draws is not None:
        value = draws.median(dim=0).values
        if support.is_discrete:
            return value
        if _is_interior(site, value):
            return _drawn_in(site, value, num_samples)
    return _fall_back(site, fallback, "its prior has no usable median")


def init_to_mean(site: Message | None = None, *, fallback: InitFn | None = init_to_median) -> Any:
    """Starts at the prior mean, or follows ``fallback`` if that is undefined or infinite."""
    if site is None:
        return partial(init_to_mean, fallback=fallback)
    try:
        value = site["fn"].mean.detach()
    except NotImplementedError:
        value = None
    if value is not None and not site["fn"].support.is_discrete and _is_interior(site, value):
        return value
    return _fall_back(site, fallback, "its prior has no usable mean")


def init_to_uniform(site: Message | None = None, radius: float = 2.0) -> Any:
    """Starts at a uniform draw from ``(-radius, radius)`` in the unconstrained space."""
    if site is None:
        return partial(init_to_uniform, radius=radius)
    if site["fn"].support.is_discrete:
        return _prior_draws(site)
    return bijection(site["fn"].support)(_unconstrained_zeros(site).uniform_(-radius, radius))


def init_to_value(
    site: Message | None = None,
    values: Mapping[str, Any] | None = None,
    *,
    fallback: InitFn | None = init_to_uniform,
) -> Any:
    """Starts the sites named in ``values`` there, and the others by ``fallback``."""
    if site is None:
        return partial(init_to_value, values=values, fallback=fallback)
    if values is None or site["name"] not in values:
        return _fall_back(site, fallback, "it is not among the given values")
    value, like = values[site["name"]], _prior_draws(site)
    if like is not None:
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)
    return (
        value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.get_default_dtype())
    )


class _GeneratedInit:
    """Asks ``generate`` for a new strategy whenever a site's name comes round again."""

    def __init__(self, generate: Callable[[], InitFn]) -> None:
        self._generate = generate
        self._strategy: InitFn | None = None
        self._seen: set[str | None] = set()

    def __call__(self, site: Message) -> Tensor:
        if self._strategy is None or site["name"] in self._seen:
            self._strategy, self._seen = self._generate(), set()
        self._seen.add(site["name"])
        return self._strategy(site)


def init_to_generated(
    site: Message | None = None, generate: Callable[[], InitFn] = init_to_uniform
) -> Any:
    """Follows the strategy that ``generate()`` returns, calling it once per run of the model."""
    strategy = _GeneratedInit(generate)
    return strategy if site is None else strategy(site)


class InitMessenger(Messenger):
    """Gives each latent site the value that ``init_fn(site)`` chooses."""

    def __init__(self, init_fn: InitFn) -> None:
        super().__init__()
        self.init_fn = init_fn

    def initial_value(self, msg: Message) -> Tensor | None:
        """The start for a site. ``poutine.reparam`` asks for it before replacing the site."""
        inherited = msg["infer"].get("_initial_value")
        if inherited is not None:
            return inherited
        with torch.no_grad():
            return self.init_fn(msg)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None and not msg["done"] and not site_is_subsample(msg):
            msg["value"] = self.initial_value(msg)
