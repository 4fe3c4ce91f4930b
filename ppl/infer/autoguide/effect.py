"""Autoguides that run the model, and so follow its control flow and reuse its computations."""

import warnings
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import Normal, TransformedDistribution, constraints
from ppl.distributions.transforms import AffineTransform, Transform
from ppl.infer.autoguide.mean_field import Path, attach, check_init_scale, fetch
from ppl.infer.autoguide.utils import helpful_support_errors
from ppl.infer.density.initialization import InitFn, init_to_feasible, init_to_mean
from ppl.infer.density.supports import bijection, core_of
from ppl.infer.tracing.sites import is_subsampled
from ppl.nn.module import PyroModule, PyroParam, pyro_method
from ppl.params import get_param_store
from ppl.poutine.guide import GuideMessenger
from ppl.poutine.runtime import get_plates
from ppl.util import user_stacklevel

__all__ = [
    "AutoHierarchicalNormalMessenger",
    "AutoMessenger",
    "AutoNormalMessenger",
    "AutoRegressiveMessenger",
]

_INIT_TO_MEAN = init_to_mean(fallback=init_to_feasible)


class _Call(NamedTuple):
    outer_dims: frozenset[int] = frozenset()  # Those of plates around the guide, as of particles.
    wants_median: bool = False


_CALL: ContextVar[_Call] = ContextVar("messenger_call", default=_Call())  # noqa: B039


class AutoMessenger(GuideMessenger, PyroModule):
    """The base of the guides that make each site's parameters when they first meet it.

    :param amortized_plates: the names of plates whose rows all share the same parameters.
    """

    def __init__(self, model: Callable[..., Any], *, amortized_plates: Collection[str] = ()):
        if isinstance(amortized_plates, str):
            raise TypeError(f"amortized_plates takes names, as in ({amortized_plates!r},).")
        PyroModule.__init__(self)
        GuideMessenger.__init__(self, model)
        self.amortized_plates = amortized_plates

    @pyro_method
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = frozenset(frame.dim for frame in get_plates() if frame.dim is not None)
        token = _CALL.set(_CALL.get()._replace(outer_dims=outer))
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _CALL.reset(token)

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Calls the guide, and returns the values in the order of their names."""
        return tuple(value for _, value in sorted(self(*args, **kwargs).items()))

    def _adjust_plates(self, value: Tensor, event_dim: int) -> Tensor:
        """Turns a value for the present rows and particles into one that can start a parameter."""
        value, outer = value.detach(), _CALL.get().outer_dims
        for frame in get_plates():
            if frame.dim is None or value.dim() < event_dim - frame.dim:
                continue
            dim = frame.dim - event_dim
            if frame.dim in outer or frame.name in self.amortized_plates:
                value = value.mean(dim, keepdim=True)
            elif is_subsampled(frame):
                rows = torch.arange(frame.full_size or 0, device=value.device)
                value = value.index_select(dim, rows % value.shape[dim])
        while value.dim() > event_dim and len(value) == 1:
            value = value[0]
        return value.clone()


class _AffineMessenger(AutoMessenger):
    """Holds ``locs.<site>`` and ``scales.<site>``, in unconstrained space."""

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_loc_fn: InitFn = _INIT_TO_MEAN,
        init_scale: float = 0.1,
        amortized_plates: Collection[str] = (),
    ) -> None:
        super().__init__(model, amortized_plates=amortized_plates)
        self.init_loc_fn, self._init_scale = init_loc_fn, check_init_scale(init_scale)
        self.locs, self.scales = PyroModule(), PyroModule()
        self._paths: dict[str, Path] = {}

    def _get_params(self, name: str, prior: Any) -> tuple[Tensor, ...]:
        """The site's location and scale for the present rows."""
        if name not in self._paths:
            with torch.no_grad():
                self._create_params(name, prior)
        return fetch(self.locs, self._paths[name]), fetch(self.scales, self._paths[name])

    def _create_params(self, name: str, prior: Any) -> None:
        site = {"type": "sample", "name": name, "fn": prior, "cond_indep_stack": get_plates()}
        transform = _transform(name, prior)
        with poutine.block():
            value = torch.as_tensor(self.init_loc_fn(site))
        start = transform.inv(value.expand(prior.batch_shape + prior.event_shape))
        if not start.isfinite().all():
            raise ValueError(
                f"The starting value of site {name!r} is not strictly inside its support "
                f"{prior.support}. Choose another with init_loc_fn=init_to_value(values=...)."
            )
        event_dim = start.dim() - len(prior.batch_shape)
        loc = self._adjust_plates(self._first_loc(name, prior, start), event_dim)
        scale = torch.full_like(loc, self._init_scale)
        attach(self.scales, name, PyroParam(scale, constraints.positive, event_dim))
        self._paths[name] = attach(self.locs, name, PyroParam(loc, event_dim=event_dim))
        self._warn_if_new(name)

    def _first_loc(self, name: str, prior: Any, start: Tensor) -> Tensor:
        """The location that centres the site's draws on the unconstrained ``start``."""
        return start

    def _warn_if_new(self, name: str) -> None:
        """Catches a loaded guide whose first call lacks the data, and so takes it for a latent."""
        store, prefix = get_param_store(), self._pyro_get_fullname("locs")
        stored = {site: ".".join((prefix, *path)) in store for site, path in self._paths.items()}
        if stored[name]:
            self._was_loaded = True
        elif getattr(self, "_was_loaded", False):
            warnings.warn(
                f"The store has fitted values for this guide, but none for site {name!r}, which "
                "starts untrained. If it is data, call the guide once with that data first.",
                stacklevel=user_stacklevel(),
            )


def _transform(name: str, prior: Any) -> Transform:
    with helpful_support_errors({"name": name, "fn": prior}):
        return bijection(prior.support)


def _free_event_dim(prior: Any, transform: Transform) -> int:
    return len(prior.event_shape) + transform.domain.event_dim - transform.codomain.event_dim


class AutoNormalMessenger(_AffineMessenger):
    """An independent normal distribution for each latent, in unconstrained space.

    A subclass overrides :meth:`get_posterior` for some sites, and leaves the rest to this class.
    """

    def get_posterior(self, name: str, prior: Any) -> Any:
        transform = _transform(name, prior)
        loc, scale = self._get_params(name, prior)[:2]
        loc = self._centre(name, prior, loc)
        event_dim = _free_event_dim(prior, transform)
        if _CALL.get().wants_median:
            return transform(loc)
        # The constraints on the parameters leave nothing to validate.
        normal = Normal(loc, scale, validate_args=False).to_event(event_dim)
        if core_of(prior.support) is constraints.real:
            return normal
        return TransformedDistribution(normal, _cached(transform), validate_args=False)

    def _centre(self, name: str, prior: Any, loc: Tensor) -> Tensor:
        return loc

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Runs the model with each latent at the image of its location. Takes its arguments."""
        token = _CALL.set(_Call(wants_median=True))
        try:
            with poutine.block(), torch.no_grad():
                return {name: x.clone() for name, x in self(*args, **kwargs).items()}
        finally:
            _CALL.reset(token)


class AutoHierarchicalNormalMessenger(AutoNormalMessenger):
    """Centres each latent at ``loc + weight * m``, where ``m`` is its unconstrained prior mean.

    As that mean is computed from earlier draws, a site moves with its parents.

    :param hierarchical_sites: the sites to treat so; by default, all. They need a finite mean.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_loc_fn: InitFn = _INIT_TO_MEAN,
        init_scale: float = 0.1,
        amortized_plates: Collection[str] = (),
        init_weight: float = 1.0,
        hierarchical_sites: Collection[str] | None = None,
    ) -> None:
        if not 0 < init_weight < float("inf"):
            raise ValueError(f"init_weight must be a positive number, but got {init_weight!r}.")
        super().__init__(
            model, init_loc_fn=init_loc_fn, init_scale=init_scale, amortized_plates=amortized_plates
        )
        self._init_weight, self._hierarchical_sites = init_weight, hierarchical_sites
        self.weights = PyroModule()
        self._weight_paths: dict[str, Path] = {}

    def _is_hierarchical(self, name: str) -> bool:
        return self._hierarchical_sites is None or name in self._hierarchical_sites

    def _first_loc(self, name: str, prior: Any, start: Tensor) -> Tensor:
        if not self._is_hierarchical(name):
            return start
        try:
            mean = _transform(name, prior).inv(prior.mean)
        except NotImplementedError:
            mean = None
        if mean is None or not mean.isfinite().all():
            raise ValueError(
                f"The prior of site {name!r} has no finite mean to centre it on. List the other "
                "sites in hierarchical_sites."
            )
        event_dim = start.dim() - len(prior.batch_shape)
        weight = self._adjust_plates(torch.full_like(start, self._init_weight), event_dim)
        parameter = PyroParam(weight, constraints.positive, event_dim)
        self._weight_paths[name] = attach(self.weights, name, parameter)
        return start - self._init_weight * mean

    def _centre(self, name: str, prior: Any, loc: Tensor) -> Tensor:
        if not self._is_hierarchical(name):
            return loc
        weight = fetch(self.weights, self._weight_paths[name])
        return loc + weight * _transform(name, prior).inv(prior.mean)


class AutoRegressiveMessenger(_AffineMessenger):
    """Draws each latent from its prior, given earlier draws, then shifts and scales the draw.

    The affine map is learnt, and acts in unconstrained space.
    """

    def get_posterior(self, name: str, prior: Any) -> Any:
        transform = _transform(name, prior)
        loc, scale = self._get_params(name, prior)
        event_dim = _free_event_dim(prior, transform)
        steps = [AffineTransform(loc, scale, event_dim, cache_size=1)]
        if core_of(prior.support) is not constraints.real:
            steps = [_cached(transform).inv, *steps, _cached(transform)]
        return TransformedDistribution(prior, steps, validate_args=False)

    def _first_loc(self, name: str, prior: Any, start: Tensor) -> Tensor:
        return start * (1 - self._init_scale)


def _cached(transform: Transform) -> Any:
    """A copy that remembers its latest pair, so that scoring a draw needs no inverse."""
    try:
        return transform.with_cache(1)
    except NotImplementedError:
        return transform
