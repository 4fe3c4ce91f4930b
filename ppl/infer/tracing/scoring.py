"""The log density of a site, with errors that name it."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributions as td
from torch import Tensor

from ppl.distributions.masking import masked_log_prob, masked_score_parts
from ppl.distributions.score_parts import ScoreParts
from ppl.distributions.util import scale_and_mask
from ppl.infer.tracing.checks import check_log_prob_shape
from ppl.infer.tracing.sites import declares_shape
from ppl.poutine.enum_messenger import LAYOUT
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.settings import validation_enabled

_Score = TypeVar("_Score", Tensor, ScoreParts)


def log_density(site: Message, value: Tensor | None = None) -> Tensor:
    """The masked, unscaled log density of a site, at its own value or at ``value``."""
    return _score(masked_log_prob, site, site["value"] if value is None else value)


def score_parts(site: Message) -> ScoreParts:
    """The masked, unscaled terms that a draw adds to a gradient estimator."""
    return _score(masked_score_parts, site, site["value"])


def scaled(tensor: Tensor, site: Message) -> Tensor:
    """Applies a site's scale to its masked log density."""
    scale = site["scale"]
    if isinstance(scale, Tensor):
        return scale_and_mask(tensor, scale, site["mask"])
    return tensor if scale == 1 else tensor * scale


def _score(scorer: Callable[..., _Score], site: Message, value: Tensor) -> _Score:
    fn = site["fn"]
    try:
        if isinstance(fn, td.Distribution):  # Its arguments were a sample shape.
            score = scorer(fn, value, site["mask"])
        elif not hasattr(fn, "log_prob"):
            raise ValueError(f"{fn!r} has no log_prob, so it cannot take part in inference.")
        else:
            score = scorer(fn, value, site["mask"], *site["args"], **site["kwargs"])
    except (ValueError, RuntimeError):
        trace = Trace()
        trace.add_node(site["name"], **site)
        with trace.scoring(site["name"]):
            raise
    if (validation_enabled() or LAYOUT in site["infer"]) and not declares_shape(fn):
        check_log_prob_shape(site, score if isinstance(score, Tensor) else score.log_prob)
    return score
