"""Marking a program's discrete sites for enumeration, and traces for objectives of one's own."""

import functools
from collections.abc import Iterator
from queue import LifoQueue
from typing import Any

from ppl import poutine
from ppl.infer.tracing.public_checks import check_model_guide_match, check_site_shape
from ppl.infer.tracing.runner import Model
from ppl.infer.tracing.sites import sample_sites
from ppl.poutine.runtime import InferDict, Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import all_escape, prune_subsample_sites, site_is_subsample
from ppl.settings import validation_enabled

__all__ = ["config_enumerate", "get_importance_trace", "iter_discrete_traces"]


def config_enumerate(
    guide: Model | None = None,
    default: str | None = "parallel",
    expand: bool = False,
    num_samples: int | None = None,
    tmc: str | None = "diagonal",
) -> Model:
    """Marks each latent site with a finite support for enumeration. A wrapper or a decorator.

    A site's own ``infer`` options win.

    :param guide: A guide or a model.
    :param default: ``"parallel"``, ``"sequential"`` or None.
    :param expand: Whether values are expanded to the shape of their plates.
    :param num_samples: Marks every latent site, to take this many draws in place of its support.
    :param tmc: Under ``TraceTMC_ELBO``, which value of a site's parents each of its draws comes
        from: that of the same number, or with ``"mixture"`` a random one.
    """
    if default not in ("parallel", "sequential", None):
        raise ValueError(f"default must be 'parallel', 'sequential' or None, not {default!r}.")
    if not isinstance(expand, bool):
        raise ValueError(f"expand must be True or False, not {expand!r}.")
    if tmc not in ("diagonal", "mixture", None):
        raise ValueError(f"tmc must be 'diagonal', 'mixture' or None, not {tmc!r}.")
    if num_samples is not None and (num_samples < 1 or default == "sequential"):
        raise ValueError(
            f"num_samples must be positive and needs default='parallel', but got {num_samples} "
            f"with {default!r}."
        )
    if guide is None:
        return functools.partial(
            config_enumerate, default=default, expand=expand, num_samples=num_samples, tmc=tmc
        )
    options: InferDict = {"enumerate": default, "expand": expand}
    if num_samples is not None:
        options |= {"num_samples": num_samples, "tmc": tmc}

    def configure(site: Message) -> InferDict:
        if site["type"] != "sample" or site["is_observed"] or site_is_subsample(site):
            return {}
        if num_samples is None and not getattr(site["fn"], "has_enumerate_support", False):
            return {}
        return options | site["infer"]

    return poutine.infer_config(guide, configure)


def get_importance_trace(
    graph_type: str,
    max_plate_nesting: float,
    model: Model,
    guide: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    detach: bool = False,
) -> tuple[Trace, Trace]:
    """Runs the guide, and the model at its draws, and returns their scored traces, model first.

    :param detach: whether to cut the gradients that flow through the guide's draws.
    """
    guide_trace = poutine.trace(guide, graph_type).get_trace(*args, **kwargs)
    if detach:
        guide_trace.detach_()
    replayed = poutine.trace(poutine.replay(model, guide_trace), graph_type)
    model_trace = prune_subsample_sites(replayed.get_trace(*args, **kwargs))
    guide_trace = prune_subsample_sites(guide_trace)
    if validation_enabled():
        check_model_guide_match(model_trace, guide_trace, max_plate_nesting)
        for site in (*sample_sites(guide_trace).values(), *sample_sites(model_trace).values()):
            check_site_shape(site, max_plate_nesting)
    model_trace.compute_log_prob()
    guide_trace.compute_score_parts()
    return model_trace, guide_trace


def iter_discrete_traces(graph_type: str, fn: Model, *args: Any, **kwargs: Any) -> Iterator[Trace]:
    """Yields a trace for each combination of the sites marked ``"enumerate": "sequential"``."""

    def is_open(partial: Trace, site: Message) -> bool:
        return all_escape(partial, site) and site["infer"].get("enumerate") == "sequential"

    pending: LifoQueue[Trace] = LifoQueue()
    pending.put(Trace())
    complete = poutine.trace(poutine.queue(fn, pending, escape_fn=is_open), graph_type)
    while not pending.empty():
        yield complete.get_trace(*args, **kwargs)
