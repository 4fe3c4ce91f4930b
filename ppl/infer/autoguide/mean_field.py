"""Autoguides with separate parameters for each latent site."""

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ppl import poutine, primitives
from ppl.distributions import Normal, constraints
from ppl.distributions.circular import WrapAngle
from ppl.infer.autoguide.base import AutoGuide
from ppl.infer.autoguide.call import Values, Visit
from ppl.infer.autoguide.quantiles import site_quantiles
from ppl.infer.density.initialization import InitFn, init_to_feasible, init_to_median
from ppl.infer.density.supports import core_of
from ppl.nn.module import PyroModule, PyroParam
from ppl.params import get_param_store

Path = tuple[str, ...]


def attach(module: PyroModule, name: str, parameter: PyroParam) -> Path:
    """Stores a parameter under a dotted site name, and returns the attributes that lead to it.

    A part of the name that is taken, as ``type`` is in every module, gains an underscore.
    """
    *parents, leaf = name.split(".")
    path = []
    for part in parents:
        while not part or (hasattr(module, part) and part not in module._modules):
            part += "_"
        if part not in module._modules:
            setattr(module, part, PyroModule())
        module = getattr(module, part)
        path.append(part)
    while not leaf or {leaf, f"{leaf}_unconstrained"} & _taken(module, leaf):
        leaf += "_"
    setattr(module, leaf, parameter)
    return (*path, leaf)


def _taken(module: PyroModule, leaf: str) -> set[str]:
    with poutine.block():
        return {name for name in (leaf, f"{leaf}_unconstrained") if hasattr(module, name)}


def fetch(module: PyroModule, path: Path) -> Tensor:
    """The parameter that :func:`attach` stored."""
    return reduce(getattr, path, module)  # type: ignore[return-value]


def _warn_of_new_sites(guide: AutoGuide, prefix: str, paths: dict[str, Path]) -> None:
    """Catches a loaded guide whose first call lacks the data, and so takes it for a latent."""
    store = get_param_store()
    new = [name for name, path in paths.items() if ".".join((prefix, *path)) not in store]
    if new and guide._is_resuming():
        warnings.warn(
            f"The store has fitted values for {guide._pyro_name}, but none for the sites {new}, "
            "which start untrained. If they are data, call the guide once with that data first.",
            stacklevel=2,
        )


def check_init_scale(init_scale: float) -> float:
    if not isinstance(init_scale, int | float) or not 0 < init_scale < float("inf"):
        raise ValueError(f"init_scale must be a positive number, but got {init_scale!r}.")
    return float(init_scale)


class AutoNormal(AutoGuide):
    """An independent normal distribution for each latent, in unconstrained space.

    Its parameters are ``AutoNormal.locs.<site>`` and ``AutoNormal.scales.<site>``.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ...     ppl.sample("y", dist.Normal(level, 1.0), obs=y)
    >>> guide = ppl.infer.autoguide.AutoNormal(model)
    >>> list(guide(torch.tensor(4.0)))
    ['level']
    """

    scale_constraint = constraints.softplus_positive

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_loc_fn: InitFn = init_to_feasible,
        init_scale: float = 0.1,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn
        self._init_scale = check_init_scale(init_scale)
        self._paths: dict[str, Path] = {}

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.locs, self.scales = PyroModule(), PyroModule()
        for latent in self._latents:
            scale = torch.full_like(latent.start, self._init_scale)
            attach(self.locs, latent.name, PyroParam(latent.start.clone()))
            path = attach(self.scales, latent.name, PyroParam(scale, self.scale_constraint))
            self._paths[latent.name] = path
        _warn_of_new_sites(self, f"{self._pyro_name}.locs", self._paths)

    def _get_loc_and_scale(self, name: str) -> tuple[Tensor, Tensor]:
        path = self._paths[name]
        return fetch(self.locs, path), fetch(self.scales, path)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draws every latent site, and returns the values by name."""
        self._prepare(args, kwargs)
        return self._visit(self._draw, args, kwargs)

    def _draw(self, visit: Visit) -> Tensor:
        if visit.mask is not None:  # Else the entropy of padding would grow without bound.
            with poutine.mask(mask=visit.mask):
                return self._draw(visit._replace(mask=None))
        latent = visit.latent
        loc, scale = self._get_loc_and_scale(latent.name)
        # The constraints on the parameters leave nothing to validate.
        normal = Normal(visit.select(loc), visit.select(scale), validate_args=False)
        fn = normal.to_event(latent.free_event_dim)
        if visit.transform is None:
            return primitives.sample(latent.name, fn)
        free = primitives.sample(f"{latent.name}_unconstrained", fn, infer={"is_auxiliary": True})
        value = visit.transform(free)
        return visit.emit(value, -visit.log_jacobian(free, value, (normal.loc, normal.scale)))

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The image of each site's location: its median, if its support is a fixed interval."""
        with self._summarising(args, kwargs):
            locs = {name: fetch(self.locs, path) for name, path in self._paths.items()}
            return self._constrain(locs, args, kwargs)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """The marginal quantiles of each site, stacked along a new first dim."""
        with self._summarising(args, kwargs):
            normals = {name: self._get_loc_and_scale(name) for name in self._paths}

            def draw_free(count: int) -> Values:
                return {name: Normal(*pair).sample((count,)) for name, pair in normals.items()}

            return site_quantiles(self, quantiles, normals, draw_free, args, kwargs)


class AutoDelta(AutoGuide):
    """A point estimate of each latent, for MAP inference in constrained space.

    Its parameters are ``AutoDelta.<site>``. A site whose support moves is instead held
    unconstrained, as ``AutoDelta.<site>_relative``; :meth:`median` gives its value.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: InitFn = init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn
        self._paths: dict[str, Path] = {}

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        for latent in self._latents:
            name, parameter = latent.name, PyroParam(latent.start.clone())
            if latent.moving:
                name += "_relative"
            elif latent.transform is not None and not isinstance(latent.transform, WrapAngle):
                parameter = PyroParam(latent.transform(latent.start), core_of(latent.support))
            self._paths[latent.name] = attach(self, name, parameter)
        _warn_of_new_sites(self, self._pyro_name, self._paths)

    def _estimate(self, visit: Visit) -> Tensor:
        stored = fetch(self, self._paths[visit.latent.name])
        if visit.latent.moving or visit.is_angle:
            return visit.constrain(visit.select(stored))
        return visit.select(stored, visit.latent.event_dim)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Returns the estimate of every latent site, by name."""
        self._prepare(args, kwargs)
        return self._visit(lambda visit: visit.emit(self._estimate(visit)), args, kwargs)

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The estimate of each site, for all rows of its plates."""
        with self._summarising(args, kwargs):
            return self._visit(lambda visit: self._estimate(visit).clone(), args, kwargs)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """The estimate of each site, once for each quantile."""
        medians = self.median(*args, **kwargs)
        return {name: torch.stack([value] * len(quantiles)) for name, value in medians.items()}
