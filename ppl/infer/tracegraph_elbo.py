"""The ELBO with score-function terms that see only the costs downstream of their site."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ppl.infer.estimators.baselines import subtract_baseline
from ppl.infer.estimators.terms import Costs, Term, gradient_only, guide_term, model_term
from ppl.infer.trace_elbo import Trace_ELBO
from ppl.infer.tracing.plate_coupling import independent_plates
from ppl.infer.tracing.runner import Runner
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message

__all__ = ["JitTraceGraph_ELBO", "TraceGraph_ELBO"]


class _MarkDraws(Messenger):
    """Makes each site's value a source of provenance."""

    def __init__(self) -> None:
        super().__init__()
        self.tracker = ProvenanceTracker()
        self.bits: dict[str, int] = {}
        self.escaped: dict[str, list[int]] = {}  # At the guide's site, and then at the model's.

    def _pyro_post_sample(self, msg: Message) -> None:
        name, value = msg["name"], msg["value"]
        self.escaped.setdefault(name, []).append(self.tracker.escaped)
        if not msg["is_observed"] and isinstance(value, Tensor):
            bit = self.bits.setdefault(name, 1 << len(self.bits))
            self.tracker.mark(value, self.tracker.sources(value) | bit)

    def sources(self, score: Callable[..., Term], *args: object) -> tuple[Term, int]:
        """Scores a site, and returns the draws that its term may depend on too."""
        self.tracker.escaped = 0
        term = score(*args)
        name = term.site["name"]
        sources = self.tracker.sources(term.value) | self.tracker.sources(term.site["value"])
        return term, sources | self.tracker.escaped | self.escaped[name][-1 if term.sign > 0 else 0]


class TraceGraph_ELBO(Trace_ELBO):
    """:class:`Trace_ELBO`, with less variance in the gradients of non-reparameterised sites.

    Each such site answers only for the terms computed from its value. That is found by following
    the value through every torch call; once Python reads it, as in ``if z:``, all later terms
    count. A guide site may also have ``infer={"baseline": {...}}``, with the keys:

    - ``use_decaying_avg_baseline`` and ``baseline_beta`` (0.9): a running mean of the cost.
    - ``nn_baseline`` and ``nn_baseline_input``: a module, trained to predict the cost.
    - ``baseline_value``: a tensor, trained in the same way.
    """

    def _estimate(self, program: Runner) -> Tensor:
        if not torch.is_grad_enabled():
            return self._pathwise_total(self._terms(program.run()))
        weight, marker = self._latent_weight(), _MarkDraws()
        with marker.tracker:
            with marker:
                run = program.run()
            tracked = [marker.sources(guide_term, site, weight) for site in run.guide.values()]
            tracked += [marker.sources(model_term, x, run, weight) for x in run.model.values()]
        total = self._pathwise_total([term for term, _ in tracked])
        for site, score, cost in _downstream_costs(tracked, marker.bits):
            advantage = subtract_baseline(site, cost, score.shape)
            surrogate = (score * advantage.detach()).sum()
            if advantage.requires_grad:
                surrogate = surrogate - advantage.square().sum()
            total = total + gradient_only(surrogate)
        return total


class JitTraceGraph_ELBO(TraceGraph_ELBO):
    """:class:`TraceGraph_ELBO`, with each ``SVI.step`` compiled."""

    jit = True


def _downstream_costs(
    tracked: list[tuple[Term, int]], bits: dict[str, int]
) -> Iterator[tuple[Message, Tensor, Tensor]]:
    """Yields each site with a score, that score, and the sum of the terms that depend on it."""
    terms = [term for term, _ in tracked]
    counted: set[int] = set()
    cost, seen_from = None, None
    for term in reversed(terms):
        if term.score is None:
            continue
        bit = bits.get(term.site["name"])  # A factor in the guide has none: all terms count.
        dependent = [i for i, (_, sources) in enumerate(tracked) if bit is None or bit & sources]
        independent = independent_plates(term.site)
        # Along a chain, each site's cost is the next one's and a little more.
        if independent != seen_from or not counted.issubset(dependent):
            counted, cost, seen_from = set(), None, independent
        if new := [terms[i] for i in dependent if i not in counted]:
            more = Costs.of(new).seen_from(independent)
            counted, cost = set(dependent), more if cost is None else cost + more
        assert cost is not None
        yield term.site, term.score, cost
