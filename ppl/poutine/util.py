"""Questions about sites, and ways to extend a partial trace."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ppl import settings
from ppl.distributions import Unit
from ppl.poutine.runtime import Message, evaluate
from ppl.poutine.subsample_messenger import _Subsample
from ppl.poutine.trace_struct import Trace

__all__ = [
    "all_escape",
    "discrete_escape",
    "enable_validation",
    "enum_extend",
    "is_validation_enabled",
    "mc_extend",
    "prune_subsample_sites",
    "site_is_factor",
    "site_is_subsample",
]

is_validation_enabled = settings.validation_enabled


def enable_validation(is_validate: bool = True) -> None:
    """Turns the checks of distributions, handlers and inference on or off, for the process."""
    settings.set(validate=bool(is_validate))


def site_is_subsample(site: Message) -> bool:
    """Whether a site is the index of a plate."""
    return site["type"] == "sample" and isinstance(site["fn"], _Subsample)


def site_is_factor(site: Message) -> bool:
    """Whether a site comes from ``ppl.factor``."""
    return site["type"] == "sample" and isinstance(site["fn"], Unit)


def prune_subsample_sites(trace: Trace) -> Trace:
    """Returns a shallow copy of ``trace`` without the indices of its plates."""
    pruned = trace.copy()
    for name, site in trace.nodes.items():
        if site_is_subsample(site):
            pruned.remove_node(name)
    return pruned


def all_escape(trace: Trace, msg: Message) -> bool:
    """Whether ``msg`` is a latent site that ``trace`` lacks."""
    return msg["type"] == "sample" and not msg["is_observed"] and msg["name"] not in trace


def discrete_escape(trace: Trace, msg: Message) -> bool:
    """Whether ``msg`` is a latent site that ``trace`` lacks and that can be enumerated."""
    return all_escape(trace, msg) and getattr(msg["fn"], "has_enumerate_support", False)


def enum_extend(trace: Trace, msg: Message, num_samples: int | None = None) -> Iterator[Trace]:
    """Copies of ``trace``, extended by each value in a site's support, up to ``num_samples``."""
    limit = None if num_samples is None or num_samples < 0 else num_samples
    support = msg["fn"].enumerate_support(*msg["args"], **msg["kwargs"])
    return _extend(trace, msg, itertools.islice(support, limit))


def mc_extend(trace: Trace, msg: Message, num_samples: int | None = None) -> Iterator[Trace]:
    """``num_samples`` copies of ``trace`` (one by default), each extended by a draw at a site."""
    count = 1 if num_samples is None or num_samples < 0 else num_samples
    return _extend(
        trace, msg, (evaluate(msg["fn"], msg["args"], msg["kwargs"]) for _ in range(count))
    )


def _extend(trace: Trace, msg: Message, values: Iterable[Any]) -> Iterator[Trace]:
    for value in values:
        extended = trace.copy()
        extended.add_node(msg["name"], **msg | {"value": value})
        yield extended
