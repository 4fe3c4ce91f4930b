"""Helpers for writing autoguides."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ppl import poutine
from ppl.infer.estimators.terms import sum_entries
from ppl.infer.tracing.sites import sample_sites
from ppl.nn.module import PyroModule

__all__ = ["deep_setattr", "helpful_support_errors", "mean_field_entropy"]


def deep_setattr(obj: object, key: str, val: object) -> None:
    """Assigns to a dotted attribute, and makes a ``PyroModule`` of each part that is missing."""
    *parents, leaf = key.split(".")
    for part in parents:
        if getattr(obj, part, None) is None:
            setattr(obj, part, PyroModule())
        obj = getattr(obj, part)
    setattr(obj, leaf, val)


@contextmanager
def helpful_support_errors(site: Mapping[str, Any]) -> Iterator[None]:
    """Explains a ``NotImplementedError`` from ``biject_to`` of the support of ``site``."""
    try:
        yield
    except NotImplementedError as error:
        name, support = site["name"], site["fn"].support
        if support.is_discrete:
            raise ValueError(
                f"A continuous guide cannot draw the discrete site {name!r}. If it is data, pass "
                "it as obs=. If it is latent, sum it out with TraceEnum_ELBO and "
                "infer={'enumerate': 'parallel'}, or hide it with poutine.block."
            ) from error
        error.add_note(f"Site {name!r} has the support {support}.")
        raise


def mean_field_entropy(
    model: Callable[..., Any], args: Sequence[Any], whitelist: Collection[str] | None = None
) -> Tensor:
    """The sum of the sites' entropies in one run, or of those in ``whitelist``.

    Batch dims are kept. It is the program's entropy if no site depends on another.
    """
    sites = sample_sites(poutine.trace(model).get_trace(*args))
    chosen = [x["fn"].entropy() for n, x in sites.items() if whitelist is None or n in whitelist]
    return sum(chosen[1:], chosen[0]) if chosen else sum_entries([])
