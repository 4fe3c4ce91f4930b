"""Marking all of a program's discrete sites for enumeration."""

import functools
import warnings

from ppl.infer.tracing.runner import Model
from ppl.poutine import infer_config
from ppl.poutine.runtime import InferDict, Message
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel

__all__ = ["config_enumerate"]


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
    :param tmc: Recorded with ``num_samples``, for custom tensor Monte Carlo objectives. ppl
        always draws afresh for each value of a site's parents, so ``"mixture"`` warns.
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
    if num_samples is not None and tmc == "mixture":
        warnings.warn(
            "config_enumerate(tmc='mixture') has no effect on ppl's objectives, which draw "
            "num_samples values for each value of a site's parents. Leave tmc= out.",
            stacklevel=user_stacklevel(),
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

    return infer_config(guide, configure)
