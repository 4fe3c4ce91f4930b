"""Starting points at which the log density and its gradient are finite."""

import math
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.density.initialization import InitFn, init_to_uniform
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.target import is_out_of_bounds
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import sample_sites
from ppl.poutine.observations import diagnose_data

_ATTEMPTS = 100
_ADVICE = "Check the data and the priors, or pass init_strategy=init_to_value(values=...)."


def split_by_chain(initial_params: Mapping[str, Any], num_chains: int) -> list[dict[str, Tensor]]:
    """The start of each chain. With several chains, each tensor's first dim runs over them."""
    params = {name: torch.as_tensor(value).detach() for name, value in initial_params.items()}
    if num_chains == 1:
        return [params]
    for name, value in params.items():
        if value.shape[:1] != (num_chains,):
            raise ValueError(
                f"initial_params[{name!r}] has shape {tuple(value.shape)}, but with {num_chains} "
                "chains its first dim must have one entry for each."
            )
    return [{name: value[chain] for name, value in params.items()} for chain in range(num_chains)]


def start_model(
    density: ModelDensity, strategy: InitFn, given: Params | None = None
) -> dict[str, Tensor]:
    """One start for a model: ``given`` if there is one, or else the first that works."""
    is_first = not density.latents
    for _ in range(_ATTEMPTS):
        params = None
        try:
            params = density.draw_start(strategy)
            params = params if given is None else _like(given, params)
            problem = _find_problem(density, params, audit=is_first)
        except (ValueError, RuntimeError) as error:
            if not is_out_of_bounds(error):
                raise
            problem = _explain(error)
        if params is not None and problem is None:
            if is_first:
                density.find_unused(params)
                check_repeatable(density, params)
            return params
        if given is not None and params is not None:
            raise ValueError(f"MCMC cannot start from initial_params. {problem}")
        # The strategy only has to show the sites here, so any point that the model runs at will do.
        strategy = strategy if given is None else init_to_uniform
    raise ValueError(
        f"MCMC found no finite starting point in {_ATTEMPTS} attempts. At the last: {problem}\n"
        f"{_ADVICE}"
    )


def start_potential(log_density: Callable[[Params], Tensor], params: Params) -> dict[str, Tensor]:
    """Checks a start that was given for a potential function."""
    floats = {
        name: value if value.is_floating_point() else value.to(torch.get_default_dtype())
        for name, value in params.items()
    }
    value, steep = _evaluate(log_density, floats)
    if steep or not value.isfinite():
        raise ValueError(
            f"MCMC cannot start from initial_params, where the potential is {-value.item()}"
            + (f" and its gradient for {steep} is not finite." if steep else ".")
        )
    check_repeatable(log_density, floats)
    return floats


def check_repeatable(log_density: Callable[[Params], Tensor], params: Params) -> None:
    """Raises if the density is random, since a chain would then have the wrong distribution."""
    with torch.no_grad(), poutine.block():
        state = torch.get_rng_state()
        first, second = float(log_density(params)), float(log_density(params))
    # Parallel sums may round differently each time, but a draw from torch has no such excuse.
    slack = 1e-6 if torch.equal(state, torch.get_rng_state()) else 0.0
    if not math.isclose(first, second, rel_tol=slack, abs_tol=100 * slack):
        raise ValueError(
            "The log density differs between two calls at the same point, so MCMC cannot sample "
            "it. Make each random number a ppl.sample site that is not blocked, give the model the "
            "same data at each call, and put modules with dropout in eval mode."
        )


def _explain(error: Exception) -> str:
    """Quotes the model's line, since a distribution can fail before its site has a name."""
    users = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("ppl.", "torch."))
    ]
    places = traceback.StackSummary.extract(iter(users[-1:]))
    lines = [f"The model was at {x.filename}:{x.lineno}: {x.line}" for x in places]
    return "\n".join([str(error), *lines, *getattr(error, "__notes__", ())[-1:]])


def _like(given: Params, sites: Params) -> dict[str, Tensor]:
    if given.keys() != sites.keys():
        raise ValueError(
            f"initial_params has the sites {sorted(given)}, but the model's continuous latents "
            f"are {sorted(sites)}. To start only some, use init_strategy=init_to_value(...)."
        )
    for name, site in sites.items():
        if given[name].shape != site.shape:
            raise ValueError(
                f"initial_params[{name!r}] has shape {tuple(given[name].shape)}, but in "
                f"unconstrained space the site has shape {tuple(site.shape)}."
            )
    return {name: given[name].to(site) for name, site in sites.items()}


def _evaluate(
    log_density: Callable[[Params], Tensor], params: Params
) -> tuple[Tensor, Collection[str]]:
    """The log density, and the sites at which its gradient is not finite."""
    with torch.enable_grad(), poutine.block():
        leaves = {name: value.detach().requires_grad_() for name, value in params.items()}
        value = log_density(leaves)
        if not value.requires_grad:
            return value, []
        slopes = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
    return value.detach(), [
        n for n, x in zip(leaves, slopes, strict=True) if not x.isfinite().all()
    ]


def _find_problem(density: ModelDensity, params: Params, audit: bool) -> str | None:
    value, steep = _evaluate(lambda leaves: density(leaves, audit), params)
    if value.isfinite():
        return f"The gradient for the sites {steep} is not finite." if steep else None
    for name, site in sample_sites(density.trace(params)).items():
        total = log_density(site).detach().sum()
        if not total.isfinite():
            return diagnose_data(site) or f"The log density of site {name!r} is {total.item()}."
    return f"The log density is {value.item()}, at the sites {list(params)}."
