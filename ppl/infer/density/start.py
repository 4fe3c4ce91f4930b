"""Starting points at which the log density and its gradient are finite."""

import math
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions.validation import OutOfBounds, is_out_of_bounds
from ppl.infer.density.initialization import InitFn, init_to_uniform
from ppl.infer.density.log_density import ModelDensity, Params, UnsupportedModel
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import sample_sites
from ppl.poutine.observations import diagnose_data
from ppl.poutine.runtime import Message

_ATTEMPTS = 100
T = TypeVar("T")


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


def working_starts(
    attempt: Callable[[InitFn], T], strategies: Iterable[InitFn], method: str, enough: int = 1
) -> list[T]:
    """What ``attempt`` gives for those of the first ``enough`` strategies that are in bounds.

    If none is, the search goes on to the first that is.
    """
    found: list[T] = []
    errors: list[Exception] = []
    for strategy in strategies:
        try:
            found.append(attempt(strategy))
        except (ValueError, RuntimeError) as error:
            if not is_out_of_bounds(error):
                raise
            errors.append(error)
        if found and len(found) + len(errors) >= enough:
            return found
    raise ValueError(
        f"{method} found no finite starting point in {len(errors)} attempts. At the first: "
        f"{_explain(errors[0])}\nCheck the data and the priors."
        + " Or pass init_strategy=init_to_value(values=...)."
        * (method == "MCMC")
    )


def finite_total(sites: Mapping[str, Message]) -> float:
    """The sum of the sites' log densities. If that is not finite, it names the site to blame."""
    total = 0.0
    for name, site in sites.items():
        total += float(log_density(site).detach().sum())
        if not math.isfinite(total):
            raise OutOfBounds(
                diagnose_data(site) or f"The log density of site {name!r} is {total}."
            )
    return total


def start_model(
    density: ModelDensity, strategy: InitFn, given: Params | None = None
) -> dict[str, Tensor]:
    """One start for a chain: ``given`` if there is one, or else the first that works."""
    is_first = not density.latents

    def attempt(strategy: InitFn) -> dict[str, Tensor]:
        params = density.draw_start(strategy)
        if not any(value.numel() for value in params.values()):
            raise UnsupportedModel(
                "The model has no continuous latent site, so there is nothing for MCMC to move. "
                "For discrete sites alone, infer_discrete draws from the exact posterior."
            )
        return params if given is not None else _checked(density, params, is_first)

    # With a given start, a strategy only has to show the sites, so any will do.
    later = strategy if given is None else init_to_uniform
    (params,) = working_starts(attempt, [strategy] + [later] * (_ATTEMPTS - 1), "MCMC")
    if given is not None:
        try:
            params = _checked(density, _like(given, params), is_first)
        except (ValueError, RuntimeError) as error:
            if not is_out_of_bounds(error):
                raise
            raise ValueError(f"MCMC cannot start from initial_params. {_explain(error)}") from None
    if is_first:
        density.find_unused(params)
        check_repeatable(density, params)
    return params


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


def is_repeatable(log_density: Callable[[Params], Tensor], params: Params) -> bool:
    """Whether the density draws no numbers of its own, as dropout does."""
    with torch.no_grad(), poutine.block():
        state = torch.get_rng_state()
        first, second = float(log_density(params)), float(log_density(params))
    # Parallel sums may round differently each time, but a draw from torch has no such excuse.
    slack = 1e-6 if torch.equal(state, torch.get_rng_state()) else 0.0
    return math.isclose(first, second, rel_tol=slack, abs_tol=100 * slack)


def check_repeatable(log_density: Callable[[Params], Tensor], params: Params) -> None:
    """Raises if the density is random, since a chain would then have the wrong distribution."""
    if not is_repeatable(log_density, params):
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


def _checked(density: ModelDensity, params: dict[str, Tensor], audit: bool) -> dict[str, Tensor]:
    value, steep = _evaluate(lambda leaves: density(leaves, audit), params)
    if not value.isfinite():
        finite_total(sample_sites(density.trace(params)))
        raise OutOfBounds(f"The log density is {value.item()}, at the sites {list(params)}.")
    if steep:
        raise OutOfBounds(f"The gradient for the sites {steep} is not finite.")
    return params
