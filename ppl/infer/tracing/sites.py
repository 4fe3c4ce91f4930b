"""What the objectives read from a sample site."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch.distributions as td

from ppl.distributions import ExpandedDistribution, MaskedDistribution
from ppl.distributions.score_parts import Mask
from ppl.distributions.util import broadcast_shape
from ppl.ops.factors import PlateDim
from ppl.poutine.indep_messenger import CondIndepStackFrame
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_subsample

PARTICLE_PLATE = "num_particles_vectorized"


def sample_sites(trace: Trace) -> dict[str, Message]:
    """The sample sites of a trace, but for plate indices and wholly masked observations."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not site_is_subsample(site)
        and not (site["is_observed"] and _is_switched_off(site))
    }


def _is_switched_off(site: Message) -> bool:
    return site["mask"] is False or getattr(site["fn"], "counted", None) is False


def plates_of(site: Message) -> frozenset[PlateDim]:
    """The vectorized plates around a site."""
    return frozenset(PlateDim(f.name, f.dim) for f in site["cond_indep_stack"] if f.dim is not None)


def plate_depth(sites: Iterable[Message]) -> int:
    """The number of batch dims that the plates around these sites take up."""
    frames = (frame for site in sites for frame in site.get("cond_indep_stack", ()))
    return max((-frame.dim for frame in frames if frame.dim is not None), default=0)


def is_subsampled(frame: CondIndepStackFrame) -> bool:
    """Whether a plate covers a minibatch only."""
    return frame.full_size is not None and frame.full_size != frame.size


def batch_shape_of(site: Message) -> tuple[int, ...]:
    """The shape that a site's scaled and masked log density will have."""
    fn = site["fn"]
    shape = getattr(fn, "batch_shape", ())
    value = getattr(site["value"], "shape", ())
    value = value[: max(len(value) - len(getattr(fn, "event_shape", ())), 0)]
    for other in (value, getattr(site["mask"], "shape", ()), getattr(site["scale"], "shape", ())):
        if other and other != shape:
            shape = broadcast_shape(shape, other)
    return tuple(shape)


def plate_shape(site: Message) -> tuple[int, ...]:
    """The batch shape of a site without its enumeration dims."""
    depth = plate_depth([site])
    return ((1,) * depth + batch_shape_of(site))[-depth:] if depth else ()


def unwrap(fn: Any) -> Any:
    """Strips the wrappers that change only the shape or the mask of a distribution."""
    while _is_wrapper(fn.__class__):
        fn = fn.base_dist
    return fn


@lru_cache(maxsize=256)  # Every site asks at every step, and the classes are abstract, so slow.
def _is_wrapper(kind: type) -> bool:
    return issubclass(kind, td.Independent | MaskedDistribution | ExpandedDistribution)


def split_mask(site: Message) -> tuple[td.Distribution, Mask]:
    """Returns the distribution without ``.mask()``, and all masks on the site as one."""
    fn, mask = site["fn"], True if site["mask"] is None else site["mask"]
    while isinstance(fn, MaskedDistribution):
        mask, fn = fn.counted & mask, fn.base_dist
    return fn, mask


def declares_shape(fn: object) -> bool:
    """Whether ``batch_shape`` is sure to describe ``log_prob``; in a user's class it may not."""
    return type(unwrap(fn)).__module__.startswith(("ppl.distributions.", "torch.distributions."))
