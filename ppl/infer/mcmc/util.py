"""A model as a potential function, and summaries of draws."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppl.common.messages import check_count
from ppl.distributions.transforms import Transform
from ppl.infer.density.initialization import InitFn, init_to_uniform
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.problem import (
    ModelPotential,
    Transforms,
    model_problem,
    without_placeholders,
)
from ppl.infer.posterior.summary import PlainTable
from ppl.infer.tracing.runner import Model
from ppl.ops import stats
from ppl.poutine.trace_struct import Trace

__all__ = ["diagnostics", "initialize_model", "print_summary", "select_samples", "summary"]

Statistics = dict[str, dict[str, Tensor]]


def initialize_model(
    model: Model,
    model_args: tuple[Any, ...] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    transforms: Transforms | None = None,
    max_plate_nesting: int | None = None,
    jit_compile: bool = False,
    jit_options: dict[str, Any] | None = None,
    skip_jit_warnings: bool = False,
    num_chains: int = 1,
    init_strategy: InitFn = init_to_uniform,
    initial_params: Params | None = None,
) -> tuple[dict[str, Tensor], Callable[[Params], Tensor], dict[str, Transform], Trace]:
    """Returns ``initial_params``, ``potential_fn`` and ``transforms`` for MCMC, and a trace.

    The potential is minus the log joint of the unconstrained latents, with the discrete
    sites summed out. It is an eager function, which a kernel compiles along with its gradient;
    so the three arguments about compiling have no effect.
    """
    check_count("num_chains", num_chains, 1)
    args, kwargs = tuple(model_args), dict(model_kwargs or {})
    density = ModelDensity(model, args, kwargs, without_placeholders(transforms), max_plate_nesting)
    _, starts, found = model_problem(density, init_strategy, initial_params, num_chains)
    params = starts[0]
    if num_chains > 1:
        params = {name: torch.stack([start[name] for start in starts]) for name in params}
    return params, ModelPotential(density), found, density.trace(starts[0])


def _by_chain(samples: Params, group_by_chain: bool) -> Params:
    return samples if group_by_chain else {name: value[None] for name, value in samples.items()}


def diagnostics(samples: Params, group_by_chain: bool = True) -> Statistics:
    """For each site: bulk ESS as ``n_eff``, rank-normalised split ``r_hat``, and ``ess_tail``.

    With ``group_by_chain`` the samples have a first dim for chains and a second for draws.
    """
    return {
        name: {
            "n_eff": stats.bulk_ess(draws),
            "r_hat": stats.rank_normalized_r_hat(draws),
            "ess_tail": stats.tail_ess(draws),
        }
        for name, draws in _by_chain(samples, group_by_chain).items()
    }


def summary(samples: Params, prob: float = 0.9, group_by_chain: bool = True) -> Statistics:
    """For each site: moments, the narrowest interval of mass ``prob``, ``n_eff`` and ``r_hat``."""
    table = {}
    for name, draws in _by_chain(samples, group_by_chain).items():
        pooled = draws.flatten(0, 1)
        pooled = pooled if pooled.is_floating_point() else pooled.to(torch.get_default_dtype())
        low, high = stats.hpdi(pooled, prob)
        mean = pooled.mean(0)
        table[name] = {
            "mean": mean,
            "std": (((pooled - mean) ** 2).sum(0) / (len(pooled) - 1)).sqrt(),
            "median": pooled.median(0).values,
            f"{50 * (1 - prob):.1f}%": low,
            f"{50 * (1 + prob):.1f}%": high,
            "n_eff": stats.bulk_ess(draws),
            "r_hat": stats.rank_normalized_r_hat(draws),
        }
    return table


def print_summary(samples: Params, prob: float = 0.9, group_by_chain: bool = True) -> None:
    """Prints :func:`summary`, with a row for each entry of each site."""
    print(f"\n{PlainTable(summary(samples, prob, group_by_chain))}\n")


def select_samples(
    samples: Params, num_samples: int | None = None, group_by_chain: bool = False
) -> dict[str, Tensor]:
    """Pools samples that are grouped by chain, or not; ``num_samples`` picks with replacement."""
    chosen = {name: x if group_by_chain else x.flatten(0, 1) for name, x in samples.items()}
    if num_samples is None or not chosen:
        return chosen
    check_count("num_samples", num_samples, 0)
    dim = int(group_by_chain)
    rows = torch.randint(next(iter(chosen.values())).shape[dim], (num_samples,))
    return {name: x.index_select(dim, rows.to(x.device)) for name, x in chosen.items()}
