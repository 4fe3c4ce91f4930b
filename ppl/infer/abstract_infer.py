"""Posteriors that are weighted sets of traces, and their marginals."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import Categorical, Empirical
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import sample_sites
from ppl.ops.stats import waic
from ppl.poutine.trace_struct import Trace

__all__ = ["EmpiricalMarginal", "Marginals", "TracePosterior"]

Sites = str | Sequence[str] | None


def stack_log_weights(log_weights: Tensor | Sequence[Tensor | float]) -> Tensor:
    """The weights as one vector, of which at least one entry is positive."""
    if not len(log_weights):
        raise RuntimeError("There are no weighted draws yet. Call run() first.")
    if isinstance(log_weights, Tensor):
        return log_weights
    return torch.stack([torch.as_tensor(weight) * 1.0 for weight in log_weights])


def require_mass(log_weights: Tensor) -> Tensor:
    """Returns ``log_weights`` if they can be normalised."""
    if not log_weights.max().isfinite():
        raise ValueError(
            f"The weights cannot be normalised, as the largest of their logs is "
            f"{log_weights.max().item()}. Take more draws, or use a guide nearer the posterior."
        )
    return log_weights


class TracePosterior(ABC):
    """A posterior held as ``exec_traces`` and ``log_weights``. Subclasses define ``_traces``."""

    def __init__(self, num_chains: int = 1) -> None:
        self.num_chains = num_chains
        self._reset()

    def _reset(self) -> None:
        self.exec_traces: list[Trace] = []
        self.log_weights: Any = []
        self.chain_ids: list[int] = []

    @abstractmethod
    def _traces(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Any, ...]]:
        """Yields each trace with its log weight, and optionally the number of its chain."""

    def run(self, /, *args: Any, **kwargs: Any) -> Self:
        """Collects the traces afresh; the arguments go to the model."""
        self._reset()
        with poutine.block():
            for trace, log_weight, *chain in self._traces(*args, **kwargs):
                self.exec_traces.append(trace)
                self.log_weights.append(log_weight)
                self.chain_ids.append(chain[0] if chain else 0)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Trace:
        """One of the traces, chosen by weight, without its observed sites."""
        logits = require_mass(stack_log_weights(self.log_weights))
        trace = self.exec_traces[int(Categorical(logits=logits).sample())].copy()
        for name in trace.observation_nodes:
            trace.remove_node(name)
        return trace

    def marginal(self, sites: Sites = None) -> "Marginals":
        """The marginal of each of ``sites``; by default, of the model's result."""
        return Marginals(self, sites)

    def information_criterion(self, pointwise: bool = False) -> dict[str, Tensor]:
        """``waic`` and ``p_waic`` of a model with one observed site."""
        log_weights, rows = require_mass(stack_log_weights(self.log_weights)), []
        for trace in self.exec_traces:
            data = {n: site for n, site in sample_sites(trace).items() if site["is_observed"]}
            if len(data) != 1:
                raise ValueError(f"WAIC needs one observed site, but the model has {list(data)}.")
            rows += [scaled(log_density(site), site) for site in data.values()]
        scores = waic(torch.stack(rows), log_weights, pointwise)
        return dict(zip(("waic", "p_waic"), scores, strict=True))


class EmpiricalMarginal(Empirical):
    """The weighted values of a site, or of a list of equally shaped sites, stacked.

    By default it is that of the model's result. Several chains make a batch dim.
    """

    def __init__(
        self,
        trace_posterior: TracePosterior,
        sites: Sites = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(trace_posterior, TracePosterior):
            raise TypeError(
                f"EmpiricalMarginal needs a posterior such as Importance(model).run(), but got a "
                f"{type(trace_posterior).__name__}. For MCMC, use get_samples()."
            )
        log_weights = require_mass(stack_log_weights(trace_posterior.log_weights))
        values = [_value_at(trace, sites or "_RETURN") for trace in trace_posterior.exec_traces]
        samples = _stack(values, sites or "_RETURN")
        if trace_posterior.num_chains > 1:
            order = torch.tensor(trace_posterior.chain_ids).argsort(stable=True)
            by_chain = order.view(trace_posterior.num_chains, -1)
            samples, log_weights = samples[by_chain], log_weights[by_chain]
        super().__init__(samples, log_weights, validate_args)


def _value_at(trace: Trace, sites: str | Sequence[str]) -> Tensor:
    if not isinstance(sites, str):
        return _stack([_value_at(trace, name) for name in sites], sites)
    if sites not in trace:
        raise ValueError(f"A run of the model has no site {sites!r}, but only {list(trace)[1:]}.")
    value = trace.nodes[sites]["value"]
    if not isinstance(value, Tensor | float | int):
        raise TypeError(
            f"The value of {sites!r} is a {type(value).__name__}, not a tensor. Name a sample site "
            "with sites=."
        )
    return torch.as_tensor(value)


def _stack(values: list[Tensor], sites: str | Sequence[str]) -> Tensor:
    if len(shapes := {tuple(value.shape) for value in values}) > 1:
        raise ValueError(f"The values of {sites!r} cannot be stacked: they have shapes {shapes}.")
    return torch.stack(values)


class Marginals:
    """An :class:`EmpiricalMarginal` for each of some sites, in ``empirical``."""

    def __init__(
        self,
        trace_posterior: TracePosterior,
        sites: Sites = None,
        validate_args: bool | None = None,
    ) -> None:
        self.sites = [sites] if isinstance(sites, str) else list(sites or ["_RETURN"])
        self.empirical = {
            site: EmpiricalMarginal(trace_posterior, site, validate_args) for site in self.sites
        }

    def support(self, flatten: bool = False) -> dict[str, Tensor]:
        """Each site's draws, without their weights. ``flatten`` merges the chains."""
        return {
            site: x.samples.flatten(0, len(x.batch_shape)) if flatten else x.samples
            for site, x in self.empirical.items()
        }
