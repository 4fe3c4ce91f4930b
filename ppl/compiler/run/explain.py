"""Prints what the compiler makes of a function, stage by stage."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from ppl.compiler.cpu.pipeline import make_schedule
from ppl.compiler.cpu.tiling import Stage
from ppl.compiler.ir.graph import Algorithm, Delegation, Fold, Joint, Node, Value
from ppl.compiler.ir.layout import Shape
from ppl.compiler.ir.tape import Ref, Tape, collect, substitute
from ppl.compiler.lower import Lowered, lower
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import record_twice
from ppl.compiler.run.self_check import require_working_compiler
from ppl.compiler.state.snapshot import Snapshot


class Explanation(NamedTuple):
    """The lines of each stage. Their form is for reading, and may change between releases."""

    tape: list[str]
    graph: list[str]
    schedule: list[str]  # A line for each kernel.

    def __str__(self) -> str:
        stages = zip(self._fields, self, strict=True)
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in stages)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Shows the tape, the graph and the schedule that :func:`jit` makes of this call.

    >>> from ppl.compiler import explain
    >>> explain(lambda x: x.exp().sum(), torch.ones(100)).schedule
    ['loop [100]: n1 exp, n2 reduce', 'loop []: n3 copy']
    """
    require_working_compiler()
    arguments = Arguments(args, kwargs, {})
    tape = record_twice(fn, arguments, Snapshot([fn, *arguments.objects])).tape
    lowered, names = lower(tape), _Names()
    graph = list(_graph_lines(lowered, names))
    stages = make_schedule(lowered, hoist=False).body
    kernels = [line for stage in stages for line in _stage_lines(stage, names)]
    return Explanation(list(_tape_lines(tape)), graph, kernels)


class _Names(dict[Node, str]):
    def __missing__(self, node: Node) -> str:
        return self.setdefault(node, f"n{len(self)}")


def _typed(dtype: torch.dtype, shape: Shape) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _tape_lines(tape: Tape) -> Iterator[str]:
    for entry in tape.entries:
        shown = substitute([entry.args, entry.kwargs], Ref, lambda ref: f"t{ref.storage}")
        args = [*map(str, shown[0]), *(f"{name}={arg}" for name, arg in shown[1].items())]
        made = collect(entry.result, Ref)
        results = ", ".join(f"t{x.storage}: {_typed(x.dtype, x.layout.shape)}" for x in made)
        call = f"{entry.op or 'read by Python'}({', '.join(args)})"
        yield f"{results} = {call}" if results else call


def _graph_lines(lowered: Lowered, names: _Names) -> Iterator[str]:
    nodes = lowered.live()
    read = {arg.node for node in nodes for arg in node.args}
    sources: dict[Node, Hashable] = {node: source for source, node in lowered.inputs.items()}
    for node in (*sources, *lowered.constants):
        if node in read:
            source = sources.get(node, "constant")
            yield f"{names[node]}: {_typed(node.dtype, node.shape)} = input {source}"
    for node in nodes:
        args = ", ".join(_operand(arg, names) for arg in node.args)
        yield f"{names[node]}: {_typed(node.dtype, node.shape)} = {node.op}({args}){_detail(node)}"


def _operand(view: Value, names: _Names) -> str:
    if view.constant is not None:
        return repr(view.constant)
    name = "iota" if view.node.op == "iota" else names[view.node]
    return name if view.is_whole else f"{name}[strides {view.strides} from {view.offset}]"


def _detail(node: Node) -> str:
    match node.detail:
        case None | Joint():
            return ""
        case Fold(combiner, axes):
            return f" by {combiner} over {axes}"
        case Algorithm(name):
            return f" by {name}"
        case Delegation(operation):
            return f" by {operation.op}"
    return f" with {node.detail}"


def _stage_lines(stage: Stage, names: _Names) -> Iterator[str]:
    tiles = f" in {stage.tiles} tiles" if stage.tiles > 1 else ""
    for kernel in stage.kernels:
        members = ", ".join(f"{names[node]} {node.op}" for node in kernel.nodes)
        yield f"loop {list(kernel.domain)}{tiles}: {members}"
