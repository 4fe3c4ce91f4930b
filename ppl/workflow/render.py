"""Draws a model as a graph: sites, the plates around them, and what depends on what."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppl.common.optional import import_extra
from ppl.workflow.dependencies import Node, site_graph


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
    nodes: dict[str, Node] = {}
    for args, kwargs in _runs(model_args, model_kwargs):
        for name, node in site_graph(model, args, kwargs, render_deterministic).items():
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
    graphviz: Any, graph: Any, nodes: dict[str, Node], ids: dict[str, str], path: tuple[str, ...]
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
