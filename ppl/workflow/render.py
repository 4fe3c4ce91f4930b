"""Draws a model as a graph: sites, the plates around them, and what depends on what."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.optional import import_extra
from ppl.infer.autoguide import init_to_sample
from ppl.infer.posterior.structure import kind_of
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import unwrap
from ppl.ops.provenance import ProvenanceTracker
from ppl.params import get_param_store
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample


class _Node(NamedTuple):
    kind: str
    plates: tuple[str, ...]  # The outermost first.
    parents: frozenset[str]
    detail: str


class _Dependencies(Messenger):
    """Finds the sites whose values reach each site's density, without passing through another."""

    def __init__(self, shows_deterministic: bool) -> None:
        self.nodes: dict[str, _Node] = {}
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
        self._add(msg, _Node(kind, plates, self._names(sources), type(unwrap(msg["fn"])).__name__))

    def _pyro_post_param(self, msg: Message) -> None:
        constraint = str(msg["kwargs"].get("constraint", ""))
        self._add(msg, _Node("param", (), frozenset(), constraint))

    def _add(self, msg: Message, node: _Node) -> None:
        self.nodes.setdefault(msg["name"], node)
        self.tracker.mark(msg["value"], 1 << list(self.nodes).index(msg["name"]))

    def _names(self, sources: int) -> frozenset[str]:
        return frozenset(name for bit, name in enumerate(self.nodes) if sources >> bit & 1)


def render_model(
    model: Callable[..., Any],
    model_args: tuple | list[tuple] | None = None,
    model_kwargs: dict | list[dict] | None = None,
    filename: str | os.PathLike[str] | None = None,
    render_distributions: bool = False,
    render_params: bool = False,
    render_deterministic: bool = False,
) -> Any:
    """Returns the model as a ``graphviz.Digraph``, which a notebook displays.

    Observed sites are shaded, and those observed in only some runs are half shaded. A dependence
    that passes through a Python branch or number is not seen.

    :param model_args: the model's arguments, or a list with those of several runs to merge.
    :param model_kwargs: its keywords, or a list with those of each run.
    :param filename: where to write the picture; its suffix, such as ``.png``, sets the format.
    """
    graphviz = import_extra("graphviz", "plots")
    nodes: dict[str, _Node] = {}
    for args, kwargs in _runs(model_args, model_kwargs):
        found = _Dependencies(render_deterministic)
        state = get_param_store().get_state()
        with (
            poutine.block(),
            poutine.seed(rng_seed=0),
            get_param_store().scope(state),
            torch.no_grad(),
            found.tracker,
            found,
        ):
            model(*args, **kwargs)
        for name, node in found.nodes.items():
            earlier = nodes.get(name, node)
            kind = node.kind if earlier.kind == node.kind else "sometimes observed"
            nodes[name] = node._replace(kind=kind, parents=node.parents | earlier.parents)
    nodes = {name: node for name, node in nodes.items() if render_params or node.kind != "param"}

    # Graphviz reads ports into names and markup into labels, so names appear only as escaped text.
    ids = {name: f"site{number}" for number, name in enumerate(nodes)}
    graph = graphviz.Digraph()
    _add_nodes(graphviz, graph, nodes, ids, ())
    for name, node in nodes.items():
        graph.edges((ids[parent], ids[name]) for parent in nodes if parent in node.parents)
    if render_distributions:
        lines = [
            f"{name} {':' if node.kind == 'param' else '~'} {node.detail}"
            for name, node in nodes.items()
            if node.kind != "deterministic"
        ]
        label = "".join(rf"{_text(graphviz, line)}\l" for line in lines)
        graph.node("legend", graphviz.nohtml(label), shape="plaintext")
    if filename is not None:
        path = Path(filename)
        path.write_bytes(graph.pipe(format=path.suffix[1:] or "pdf"))
    return graph


def _runs(args: Any, kwargs: Any) -> list[tuple[tuple, dict]]:
    counts = {len(given) for given in (args, kwargs) if isinstance(given, list)}
    all_args, all_kwargs = (
        given
        if isinstance(given, list)
        else [empty if given is None else given] * max(counts or [1])
        for given, empty in ((args, ()), (kwargs, {}))
    )
    if len(counts) > 1 or not all(isinstance(each, tuple) for each in all_args):
        raise ValueError(
            "model_args must be a tuple of the model's arguments, as in (data,), or a list of such "
            "tuples that is as long as any list of model_kwargs."
        )
    return list(zip(all_args, all_kwargs, strict=True))


def _text(graphviz: Any, name: str) -> str:
    return graphviz.escape(name.replace("&", "&amp;"))


_STYLES = {
    "observed": {"style": "filled", "fillcolor": "gray80"},
    "sometimes observed": {"style": "filled", "fillcolor": "gray80;0.5:white"},
    "factor": {"shape": "box", "style": "filled", "fillcolor": "gray80"},
    "deterministic": {"style": "dashed"},
    "param": {"shape": "plain"},
}


def _add_nodes(
    graphviz: Any, graph: Any, nodes: dict[str, _Node], ids: dict[str, str], path: tuple[str, ...]
) -> None:
    """Boxes cannot overlap, so a plate that crosses another is drawn once in each place."""
    inside = {name: x for name, x in nodes.items() if x.plates[: len(path)] == path}
    for name, node in inside.items():
        if node.plates == path:
            graph.node(ids[name], _text(graphviz, name), **_STYLES.get(node.kind, {}))
    for plate in dict.fromkeys(x.plates[len(path)] for x in inside.values() if x.plates != path):
        first = next(name for name, x in inside.items() if x.plates[len(path) :][:1] == (plate,))
        with graph.subgraph(name=f"cluster_{ids[first]}_{len(path)}") as box:
            box.attr(label=_text(graphviz, plate), labeljust="r", labelloc="b")
            _add_nodes(graphviz, box, inside, ids, (*path, plate))
