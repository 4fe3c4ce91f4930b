"""What is wrong with a finished run, in plain words."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ppl.common.messages import count
from ppl.ops.precision import in_float64

MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100
_FAR_R_HAT, _CHANCE_SHARE = 1.03, 0.05
_MIN_FLOATS_PER_SD = 16
_MAX_DENSITY_ROUNDING = 0.1


class ConvergenceWarning(UserWarning):
    """The draws of an MCMC run may not represent the posterior."""


def entry_name(site: str, index: tuple[int, ...]) -> str:
    return f"{site}[{','.join(map(str, index))}]" if index else site


def _worst(values: Mapping[str, Tensor]) -> tuple[float, str]:
    """The largest entry that is not NaN, and its name."""
    worst = -math.inf, ""
    for site, tensor in values.items():
        if tensor.numel():
            flat = torch.where(tensor.isnan(), -math.inf, tensor).reshape(-1)
            index = np.unravel_index(int(flat.argmax()), tensor.shape)
            worst = max(worst, (float(flat.max()), entry_name(site, tuple(map(int, index)))))
    return worst


def _beyond(values: Mapping[str, Tensor], limit: float, far: float) -> tuple[float, str] | None:
    """The worst entry above the limit, with a count of the others.

    These statistics are noisy. So a few entries of a long site may pass the limit, if not by far.
    """
    over = {site: int((x > limit).sum()) for site, x in values.items()}
    faulty = {
        site: x
        for site, x in values.items()
        if over[site] > _CHANCE_SHARE * int((~x.isnan()).sum()) or (x > far).any()
    }
    if not faulty:
        return None
    (worst, name), others = _worst(faulty), sum(over.values()) - 1
    return worst, name + f" (and {count(others, 'other entry', 'other entries')})" * (others > 0)


def transition_problems(stats: Mapping[str, Tensor], remedy: str = "") -> Iterator[str]:
    """The faults that show in the statistics of the transitions, grouped by chain.

    ``remedy`` is a sentence on the model's coordinates, where better ones are known.
    """
    total = stats["diverging"].numel()
    if divergent := int(stats["diverging"].sum()):
        yield (
            f"{divergent} of {total} draws ended in a divergence, so the sampler may have missed "
            f"a part of the posterior. {remedy or 'Raise target_accept_prob.'}"
        )
    if cut := int(stats["reached_max_treedepth"].sum()):
        yield (
            f"{cut} of {total} draws reached the maximum tree depth before they turned back, "
            "which makes the chains slow. Raise max_tree_depth, or try full_mass=True."
        )
    if stuck := (~stats["accepted"].any(1)).nonzero()[:, 0].tolist():
        yield f"The chains {stuck} never moved. Warm up for longer, or lower the step size."


def rounding_problems(samples: Mapping[str, Tensor], log_density: Tensor) -> Iterator[str]:
    """A likely cause of a run's other faults, if its log density is too large for float32."""
    size = float(log_density.abs().max()) if log_density.numel() else 0.0
    is_single = any(x.dtype == torch.float32 for x in samples.values())
    if is_single and size * torch.finfo(torch.float32).eps > _MAX_DENSITY_ROUNDING:
        yield (
            f"The log density is as large as {size:.1e}, where float32 rounds coarsely enough to "
            "stall a chain. Use torch.set_default_dtype(torch.float64) and float64 data."
        )


def mixing_problems(
    samples: Mapping[str, Tensor],
    diagnostics: Mapping[str, Mapping[str, Tensor]],
    advises: bool = True,
) -> Iterator[str]:
    """The faults that show in the draws, grouped by chain."""
    if not samples:
        return
    chains, draws = next(iter(samples.values())).shape[:2]
    if found := _beyond(
        {site: x["r_hat"] for site, x in diagnostics.items()}, MAX_R_HAT, _FAR_R_HAT
    ):
        yield (
            f"R-hat is {np.ceil(found[0] * 1000) / 1000} for {found[1]}, above {MAX_R_HAT}: the "
            "chains, or their halves, disagree." + " Run them for longer." * advises
        )
    sizes = {site: -x["n_eff"].minimum(x["ess_tail"]) for site, x in diagnostics.items()}
    needed = MIN_ESS_PER_CHAIN * chains
    if draws < 4:
        yield f"A chain of {draws} draws is too short to have an effective sample size."
    elif found := _beyond(sizes, -needed, -needed / 3):
        yield (
            f"The effective sample size (ESS) is only {int(-found[0])} for {found[1]}, below the "
            f"{needed} wanted of {count(chains, 'chain')}, so summaries are noisy."
            + " Take more draws."
            * advises
        )
    for site, x in samples.items():
        if not x.isfinite().all():
            yield f"Site {site!r} has draws that are not finite. Is the posterior proper?"
        elif x.dtype == torch.float32 and chains * draws > 1 and x.numel():
            spread, centre = torch.std_mean(in_float64(x), (0, 1))
            floor = _MIN_FLOATS_PER_SD * torch.finfo(x.dtype).eps * centre.abs()
            if ((spread > 0) & (spread < floor) & ((centre.abs() - 1).abs() > floor)).any():
                yield (
                    f"The posterior of site {site!r} is too narrow for float32 to resolve. Centre "
                    "it, or use torch.set_default_dtype(torch.float64) and float64 data."
                )
