"""Finds out which of a model's sites depend on which."""

from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.autoguide import init_to_sample
from ppl.infer.posterior.structure import kind_of
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import unwrap
from ppl.ops.provenance import ProvenanceTracker
from ppl.params import get_param_store
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

__all__ = ["get_dependencies"]

Edges = dict[str, dict[str, set[str]]]


class Node(NamedTuple):
    kind: str
    plates: tuple[str, ...]  # The outermost first.
    parents: frozenset[str]
    detail: str


class _Dependencies(Messenger):
    """Finds the sites whose values reach each site's density, without passing through another."""

    def __init__(self, shows_deterministic: bool) -> None:
        self.nodes: dict[str, Node] = {}
        self.tracker, self._shows_deterministic = ProvenanceTracker(), shows_deterministic

    def _pyro_sample(self, msg: Message) -> None:
        is_open = msg["value"] is None and not site_is_subsample(msg)
        if is_open and isinstance(msg["fn"], torch.distributions.Distribution):
            msg["value"] = init_to_sample(msg)  # It serves an improper prior too.

    def _pyro_post_sample(self, msg: Message) -> None:
        value, kind = msg["value"], kind_of(msg)
        is_hidden = kind == "deterministic" and not self._shows_deterministic
        if site_is_subsample(msg) or is_hidden or not isinstance(value, Tensor):
            return
        sources = self.tracker.sources(value) if msg["is_observed"] else 0
        msg["value"] = value = value.detach().clone()
        self.tracker.mark(value, 0)
        if kind != "deterministic" and hasattr(msg["fn"], "log_prob"):
            sources |= self.tracker.sources(log_density(msg))
        frames = msg["cond_indep_stack"]
        plates = tuple(frame.name for frame in frames if frame.vectorized)
        self._add(msg, Node(kind, plates, self._names(sources), type(unwrap(msg["fn"])).__name__))

    def _pyro_post_param(self, msg: Message) -> None:
        constraint = str(msg["kwargs"].get("constraint", ""))
        self._add(msg, Node("param", (), frozenset(), constraint))

    def _add(self, msg: Message, node: Node) -> None:
        self.nodes.setdefault(msg["name"], node)
        self.tracker.mark(msg["value"], 1 << list(self.nodes).index(msg["name"]))

    def _names(self, sources: int) -> frozenset[str]:
        return frozenset(name for bit, name in enumerate(self.nodes) if sources >> bit & 1)


def site_graph(
    model: Callable[..., Any], args: tuple, kwargs: dict[str, Any], shows_deterministic: bool
) -> dict[str, Node]:
    """The sites and parameters of one run, in order. The store and the generators are untouched."""
    found, store = _Dependencies(shows_deterministic), get_param_store()
    with (
        poutine.block(),
        poutine.seed(rng_seed=0),
        store.scope(store.get_state()),
        torch.no_grad(),
        found.tracker,
        found,
    ):
        model(*args, **kwargs)
    return found.nodes


def get_dependencies(
    model: Callable[..., Any],
    model_args: tuple | None = None,
    model_kwargs: dict[str, Any] | None = None,
    include_deterministic: bool = False,
) -> dict[str, Edges]:
    """Which sites depend on which, as ``"prior_dependencies"`` and ``"posterior_dependencies"``.

    The first maps each site to itself and the latents that it reads. The second maps each latent
    to itself and the later sites that it is tied to once the data are known. Each of those names
    leads to the set of plates in which every entry is tied to every other. A dependence that
    passes through a Python branch or number is not seen.

    >>> from ppl.infer.inspect import get_dependencies
    >>> def model():
    ...     with ppl.plate("parts", 3):
    ...         part = ppl.sample("part", dist.Normal(0.0, 1.0))
    ...     ppl.sample("total", dist.Normal(part.sum(), 1.0), obs=torch.tensor(2.0))
    >>> get_dependencies(model)["posterior_dependencies"]
    {'part': {'part': {'parts'}, 'total': set()}}

    :param include_deterministic: whether the prior's dependencies list deterministic sites and
        point masses, which are otherwise looked through.
    """
    nodes = site_graph(model, model_args or (), model_kwargs or {}, True)
    computed = {n for n, x in nodes.items() if x.kind == "deterministic" or x.detail == "Delta"}
    latents = {n for n, x in nodes.items() if x.kind in ("latent", "discrete")} - computed
    sites = {name: node for name, node in nodes.items() if node.kind != "param"}
    reads: dict[str, set[str]] = {}
    for name, node in sites.items():
        indirect = (reads[parent] for parent in node.parents & computed)
        reads[name] = set(node.parents & latents).union(*indirect)

    prior: Edges = {}
    posterior: Edges = {name: {} for name in sites if name in latents}
    for name, node in sites.items():
        if include_deterministic or name not in computed:
            shown = node.parents & (latents | computed) if include_deterministic else reads[name]
            prior[name] = {other: set() for other in sites if other in shown or other == name}
        family = [x for x in sites if x not in computed and (x in reads[name] or x == name)]
        for first, second in combinations_with_replacement(family, 2):
            if first in latents and name not in computed:
                shared = set(sites[first].plates) & set(sites[second].plates)
                posterior[first].setdefault(second, set()).update(shared - set(node.plates))
    return {"prior_dependencies": prior, "posterior_dependencies": posterior}
