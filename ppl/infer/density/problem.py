"""What a kernel samples: a log density, the chains' starts, and the way back to site values."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.transforms import Transform
from ppl.infer.density.hierarchy import find_pulls
from ppl.infer.density.initialization import InitFn
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.search import find_modes
from ppl.infer.density.start import split_by_chain, start_model, start_potential
from ppl.infer.density.surface import Surface

Transforms = Mapping[str, Transform]


class Posed(NamedTuple):
    log_density: Callable[[Params], Tensor]
    starts: list[dict[str, Tensor]]
    #: From each site's values to unconstrained space, as in Pyro.
    transforms: dict[str, Transform]


class _MovingTransform(Transform):
    """Holds the place of a transform that only a run of the model can give."""

    domain = codomain = constraints.real
    bijective = True

    def __init__(self, name: str, density: ModelDensity) -> None:
        super().__init__()
        self.name, self.density = name, density

    def _call(self, x: Tensor) -> Tensor:
        raise ValueError(
            f"The support of site {self.name!r} depends on other sites, so it has no transform of "
            "its own. Pass all the transforms to MCMC, which maps each draw through the model."
        )

    _inverse = _call


class ModelPotential:
    """Minus a model's log density, in the dtype of its latents."""

    def __init__(self, density: ModelDensity) -> None:
        self.density = density

    def __call__(self, params: Params) -> Tensor:
        return -self.density(params).to(next(iter(params.values())).dtype)


def without_placeholders(transforms: Transforms | None) -> Transforms | None:
    """None for transforms that were found for moving supports: the model will find them again."""
    moves = any(isinstance(x, _MovingTransform) for x in (transforms or {}).values())
    return None if moves else transforms


def model_problem(
    density: ModelDensity, strategy: InitFn, initial_params: Params | None, num_chains: int
) -> Posed:
    given = None if initial_params is None else split_by_chain(initial_params, num_chains)
    starts = [
        start_model(density, strategy, given[i] if given else None) for i in range(num_chains)
    ]
    return _posed(density, starts)


def recentred(problem: Posed, compile: bool) -> Posed:
    """A model's problem with its hierarchical sites standardised: see centring.py."""
    density = problem.log_density
    assert isinstance(density, ModelDensity)
    surface = Surface(density, problem.starts[0], compile)
    with torch.no_grad():
        modes = find_modes(surface)
        density = density.with_pulls(find_pulls(surface, modes[0]) if modes else {})
    return _posed(density, [density.standardise(start) for start in problem.starts])


def _posed(density: ModelDensity, starts: list[dict[str, Tensor]]) -> Posed:
    transforms = {
        name: _MovingTransform(name, density)
        if density.moves(name)
        else density.transform_of(name, latent.support).inv
        for name, latent in density.latents.items()
    }
    return Posed(density, starts, transforms)


def potential_problem(
    potential_fn: Callable[[Params], Tensor],
    initial_params: Params | None,
    num_chains: int,
    transforms: Transforms | None,
) -> Posed:
    if not initial_params:
        raise ValueError(
            "A potential_fn does not say what its arguments are. Pass MCMC(initial_params=...), "
            "a dict with a starting tensor for each."
        )
    log_density: Callable[[Params], Tensor] = partial(_negated, potential_fn)
    if isinstance(potential_fn, ModelPotential):
        log_density = potential_fn.density  # It keeps the total in float64.
    starts = [start_potential(log_density, x) for x in split_by_chain(initial_params, num_chains)]
    return Posed(log_density, starts, dict(transforms or {}))


def _negated(potential_fn: Callable[[Params], Any], params: Params) -> Tensor:
    energy = potential_fn(params)
    if not isinstance(energy, Tensor) or energy.numel() != 1:
        found = f"shape {tuple(energy.shape)}" if isinstance(energy, Tensor) else repr(energy)
        raise TypeError(f"potential_fn must return a tensor of one number, but gave {found}.")
    return -energy.reshape(())


def constrain(draws: Params, transforms: Transforms) -> dict[str, Tensor]:
    """The sites' values for unconstrained draws, which have one leading dim."""
    for transform in transforms.values():
        if isinstance(transform, _MovingTransform):
            return transform.density.constrain(draws)
    return {
        name: transforms[name].inv(free).detach() if name in transforms else free
        for name, free in draws.items()
    }
