"""Modules that hold a guide for each of their random attributes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import ppl
import ppl.distributions as dist
from ppl.distributions import constraints
from ppl.distributions.util import eye_like, sum_rightmost
from ppl.nn import PyroModule, PyroParam, PyroSample

__all__ = ["Parameterized"]

# For each kind of guide, the attributes that hold its arguments are named with these suffixes.
_GUIDE_ARGUMENTS: dict[type, tuple[str, ...]] = {
    dist.Delta: ("map",),
    dist.Normal: ("loc", "scale"),
    dist.MultivariateNormal: ("loc", "scale_tril"),
}


@dataclass(frozen=True)
class _PriorOrGuide:
    """A random attribute's distribution. Unlike a closure, it can be copied and pickled."""

    name: str

    def __call__(self, module: "Parameterized") -> Any:
        return module._priors[self.name] if module.mode == "model" else module._guide(self.name)


class Parameterized(PyroModule):
    """A ``PyroModule`` that is its own guide.

    Giving an attribute a prior also gives it a point estimate, which :meth:`autoguide` can replace.
    Reading the attribute draws from the prior if ``mode`` is ``"model"``, and else from the guide.

    >>> kernel = ppl.contrib.gp.kernels.RBF(1)
    >>> kernel.variance = ppl.nn.PyroSample(dist.LogNormal(0.0, 1.0))
    >>> kernel.autoguide("variance", dist.Normal)
    >>> kernel.variance_scale.item()
    1.0
    """

    def __init__(self) -> None:
        super().__init__()
        self._priors: dict[str, Any] = {}
        self._guides: dict[str, type] = {}
        self._mode = "model"

    def __setattr__(self, name: str, value: Any) -> None:
        self._forget_prior(name)
        if isinstance(value, PyroSample) and isinstance(value.prior, dist.Distribution):
            prior: Any = value.prior
            super().__setattr__(name, PyroSample(_PriorOrGuide(name)))
            self._priors[name] = prior.to_event()
            if not prior.support.is_discrete:
                self.autoguide(name, dist.Delta)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._forget_prior(name)
        super().__delattr__(name)

    def _forget_prior(self, name: str) -> None:
        if name in vars(self).get("_priors", ()):
            self._forget_guide(name)
            del self._priors[name]

    def _forget_guide(self, name: str) -> None:
        if name in self._guides:
            for suffix in _GUIDE_ARGUMENTS[self._guides.pop(name)]:
                delattr(self, f"{name}_{suffix}")

    def set_prior(self, name: str, prior: dist.Distribution) -> None:
        """The older way to write ``self.name = PyroSample(prior)``."""
        setattr(self, name, PyroSample(prior))

    def autoguide(self, name: str, dist_constructor: type) -> None:
        """Chooses ``Delta``, ``Normal`` or ``MultivariateNormal`` as the guide of an attribute.

        Its parameters are the attributes ``<name>_map``, or ``<name>_loc`` with ``<name>_scale`` or
        ``<name>_scale_tril``. The normal guides lie in unconstrained space.
        """
        if name not in self._priors:
            raise ValueError(
                f"Attribute {name!r} has no prior. Assign it PyroSample(distribution) first."
            )
        if dist_constructor not in _GUIDE_ARGUMENTS:
            raise NotImplementedError(
                f"The guide of {name!r} must be Delta, Normal or MultivariateNormal from "
                f"ppl.distributions, but got {dist_constructor!r}."
            )
        prior = self._priors[name]
        start = prior.sample()
        loc = dist.biject_to(prior.support).inv(start)
        arguments: list[Any]
        if dist_constructor is dist.Delta:
            arguments = [
                nn.Parameter(start) if _is_real(prior) else PyroParam(start, prior.support)
            ]
        elif dist_constructor is dist.Normal:
            arguments = [nn.Parameter(loc), PyroParam(torch.ones_like(loc), constraints.positive)]
        elif loc.dim():
            identity = eye_like(loc, loc.shape[-1]).expand(*loc.shape, -1)
            arguments = [nn.Parameter(loc), PyroParam(identity, constraints.lower_cholesky)]
        else:
            raise ValueError(f"Attribute {name!r} is a scalar, so use Normal as its guide.")
        self._forget_guide(name)
        for suffix, argument in zip(_GUIDE_ARGUMENTS[dist_constructor], arguments, strict=True):
            setattr(self, f"{name}_{suffix}", argument)
        self._guides[name] = dist_constructor

    def _guide(self, name: str) -> Any:
        site, prior = self._pyro_get_fullname(name), self._priors[name]
        if name not in self._guides:
            raise ValueError(f"Site {site!r} is discrete, so it needs a guide of your own.")
        family = self._guides[name]
        arguments = {key: getattr(self, f"{name}_{key}") for key in _GUIDE_ARGUMENTS[family]}
        if family is dist.Delta:
            return dist.Delta(arguments["map"], event_dim=prior.event_dim)
        normal = family(**arguments).to_event()
        if _is_real(prior):
            return normal
        free = ppl.sample(f"{site}_latent", normal, infer={"is_auxiliary": True})
        transform = dist.biject_to(prior.support)
        value = transform(free)
        stretch = transform.log_abs_det_jacobian(free, value)
        stretch = sum_rightmost(stretch, prior.event_dim - transform.codomain.event_dim)
        return dist.Delta(value, -stretch, event_dim=prior.event_dim)

    def _load_pyro_samples(self) -> None:
        """Draws every attribute that has a prior, here and in submodules."""
        for module in self.modules():
            if isinstance(module, Parameterized):
                for name, prior in module._priors.items():
                    shape = getattr(module, name).shape
                    if shape != prior.event_shape:  # A kernel would take a batch for its features.
                        raise ValueError(
                            f"Site {module._pyro_get_fullname(name)!r} needs one value of shape "
                            f"{tuple(prior.event_shape)}, but got shape {tuple(shape)}. Gaussian "
                            "processes take one draw at a time: leave vectorize_particles and "
                            "parallel off, and call the model outside plates."
                        )

    def set_mode(self, mode: str) -> None:
        """Sets ``mode`` to ``"model"`` or ``"guide"``, here and in submodules."""
        if mode not in ("model", "guide"):
            raise ValueError(f"The mode is 'model' or 'guide', but got {mode!r}.")
        for module in self.modules():
            if isinstance(module, Parameterized):
                vars(module)["_mode"] = mode

    @property
    def mode(self) -> str:
        """Whether random attributes come from the ``"model"`` or from the ``"guide"``."""
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        self.set_mode(mode)


def _is_real(prior: Any) -> bool:
    support = prior.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def as_floats(value: Any) -> Tensor:
    """Converts numbers, arrays and data frames. A tensor of floats is returned as it is."""
    tensor = as_data(value)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def as_data(value: Any) -> Tensor:
    """Like :func:`as_floats`, but integers stay integers."""
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value.__array__().copy() if hasattr(value, "__array__") else value)


def positive(value: Any) -> Any:
    """Declares a positive parameter that starts at ``value``, or at 1 if that is None."""
    return PyroParam(as_floats(1.0 if value is None else value), constraints.positive)
