"""Reuses the runs of a slow simulator while its prior is being tuned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import check_count
from ppl.infer.abstract_infer import require_mass
from ppl.infer.importance import log_weight
from ppl.infer.tracing.runner import infer_plate_nesting
from ppl.infer.tracing.sites import PARTICLE_PLATE, sample_sites
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_factor, site_is_subsample
from ppl.primitives import plate

__all__ = ["Resampler"]

_ELEMENTS_AT_ONCE = 2**22


class Resampler:
    """Draws once from a wide ``guide``, and then picks among those draws to follow any prior.

    The programs take no arguments, and must broadcast over a plate of draws.

    :param simulator: a larger model with the guide's latents, which is run once, at their draws.
    :param num_guide_samples: should be far more than :meth:`sample` is asked for.
    """

    def __init__(
        self,
        guide: Callable[[], Any],
        simulator: Callable[[], Any] | None = None,
        *,
        num_guide_samples: int,
        max_plate_nesting: int | None = None,
    ) -> None:
        check_count("num_guide_samples", num_guide_samples, 1)
        if max_plate_nesting is None:
            max_plate_nesting = infer_plate_nesting(simulator or guide, None, (), {})
        self._count, self._nesting = num_guide_samples, max_plate_nesting
        self._proposal = trace = self._trace(guide, Trace())
        if simulator is not None:
            trace = self._trace(simulator, self._proposal)
        self._draws = {
            name: self._by_draw(site)
            for name, site in trace.nodes.items()
            if site["type"] == "sample" and not (site_is_subsample(site) or site_is_factor(site))
        }
        self._seed = int(torch.randint(2**62, (), device="cpu"))

    def sample(
        self, model: Callable[[], Any], num_samples: int, stable: bool = True
    ) -> dict[str, Tensor]:
        """Picks draws as if they came from ``model``, which has the guide's latents.

        :param stable: picks with the same random numbers at each call, so that a small change
            of the model changes few draws. Pass False for independent picks.
        """
        check_count("num_samples", num_samples, 1)
        trace = self._trace(model, self._proposal)
        latents = [
            {name for name, site in sample_sites(x).items() if not site["is_observed"]}
            for x in (trace, self._proposal)
        ]
        if unshared := sorted(latents[0] ^ latents[1]):
            raise ValueError(
                f"Model and guide must have the same latents, but one lacks {unshared}."
            )
        with torch.no_grad():
            log_weights = log_weight(trace, self._proposal, self._nesting).expand(self._count)
        log_weights, generator = require_mass(log_weights), None
        if stable:
            generator = torch.Generator(log_weights.device).manual_seed(self._seed)
        picks = []
        for rows in torch.arange(num_samples).split(max(_ELEMENTS_AT_ONCE // self._count, 1)):
            # Gumbel noise turns the maximum into a draw.
            noise = log_weights.new_empty(len(rows), self._count).exponential_(generator=generator)
            picks.append((log_weights - noise.log()).argmax(1))
        return {name: values[torch.cat(picks)] for name, values in self._draws.items()}

    def _trace(self, fn: Callable[[], Any], given: Trace) -> Trace:
        with torch.no_grad(), poutine.block():
            draws = plate(PARTICLE_PLATE, self._count, dim=-1 - self._nesting)
            return poutine.trace(poutine.replay(draws(fn), given)).get_trace()

    def _by_draw(self, site: dict[str, Any]) -> Tensor:
        """A site's value with the draws along its first dim, even if they are all alike."""
        value = site["value"]
        rank = self._nesting + 1 + len(site["fn"].event_shape)
        if site["infer"].get("_deterministic") and value.shape[:1] == (self._count,):
            return value  # Its event takes in the plates.
        value = value.reshape((1,) * (rank - value.dim()) + value.shape)
        return value.expand(self._count, *value.shape[1:])
