"""Predictions from a guide, with the importance weights that correct them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.estimators.terms import sum_entries
from ppl.infer.importance import LogWeightsMixin, log_weight, trace_pair
from ppl.infer.predictive import Predictive
from ppl.infer.tracing.draws import Values, map_draws
from ppl.infer.tracing.runner import Model
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import sample_sites

__all__ = ["WeighedPredictive", "WeighedPredictiveResults"]

_WEIGHTS = "<log weight and log density of the guide>"


@dataclass
class WeighedPredictiveResults(LogWeightsMixin):
    """Draws by site, and for each draw ``log_weights = model_log_prob - guide_log_prob``."""

    samples: Any
    log_weights: Tensor
    guide_log_prob: Tensor
    model_log_prob: Tensor


class WeighedPredictive(Predictive):
    """A :class:`Predictive` from a guide, which also weighs each draw by ``p(x, z) / q(z)``.

    Pass the weights to ``ppl.ops.stats.weighed_quantile``.
    """

    def forward(self, *args: Any, model_guide: Model | None = None, **kwargs: Any) -> Any:
        """Takes the model's arguments, and returns a :class:`WeighedPredictiveResults`.

        :param model_guide: the model with its data, to which the guide was fitted, if this
            object's own model lacks them.
        """
        if self.guide is None:
            raise ValueError("WeighedPredictive weighs the draws of a guide. Pass guide=.")

        def run(_: Values) -> Values:
            fitted, proposal = trace_pair(model_guide or self.model, self.guide, *args, **kwargs)
            log_q = sum_entries(map(log_density, sample_sites(proposal).values()))
            weights = torch.stack([log_weight(fitted, proposal).to(log_q), log_q])
            # The weight also covers the latents that the guide leaves to the prior.
            draw = {n: x["value"] for t in (fitted, proposal) for n, x in t.iter_stochastic_nodes()}
            with poutine.mask(mask=False):
                return self._select(self._trace(draw, args, kwargs)) | {_WEIGHTS: weights}

        with torch.no_grad():
            samples = map_draws(run, {}, self.num_samples, parallel=self.parallel)
        log_weights, log_q = samples.pop(_WEIGHTS).unbind(1)
        return WeighedPredictiveResults(samples, log_weights, log_q, log_weights + log_q)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Like calling this object, with the draws as a tuple in the order of their names."""
        result = self(*args, **kwargs)
        return replace(result, samples=tuple(x for _, x in sorted(result.samples.items())))
