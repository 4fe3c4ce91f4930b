"""The checks of an ELBO in the form that ``ppl.util`` offers to objectives of one's own."""

import math

from ppl.infer.tracing import checks
from ppl.infer.tracing.sites import sample_sites
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_subsample

__all__ = ["check_model_guide_match", "check_site_shape"]


def _finite(nesting: float) -> int | None:
    return None if nesting == math.inf else int(nesting)


def check_site_shape(site: Message, max_plate_nesting: float) -> None:
    """Raises ``ValueError`` unless the shape of a sample site fits its plates."""
    if not site_is_subsample(site):
        checks.check_site_shape(site, _finite(max_plate_nesting))
        if "log_prob" in site:
            checks.check_log_prob_shape(site, site["log_prob"])


def check_model_guide_match(
    model_trace: Trace, guide_trace: Trace, max_plate_nesting: float = math.inf
) -> None:
    """Warns of latents that one trace lacks, and raises if the two disagree on a site's shape."""
    model, guide = sample_sites(model_trace), sample_sites(guide_trace)
    unguided = [
        name
        for name, site in model.items()
        if not (site["is_observed"] or name in guide or site["infer"].get("enumerate"))
    ]
    checks.check_model_guide_match(model, guide, unguided, _finite(max_plate_nesting))
