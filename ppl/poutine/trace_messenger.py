"""Recording a run."""

import copy
from collections.abc import Callable
from typing import Any

from ppl.ambient import HANDLER_STACK
from ppl.poutine.devices import beside
from ppl.poutine.messenger import Handled, Messenger
from ppl.poutine.observations import ONE_DTYPE, is_dtype_error
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample, share_index
from ppl.poutine.trace_struct import Trace

__all__ = ["TraceHandler", "TraceMessenger", "identify_dense_edges"]


def identify_dense_edges(trace: Trace) -> None:
    """Links each sample site to all later ones, except across steps of a sequential plate."""
    earlier: list[tuple[str, dict[str, int]]] = []
    for name, site in trace._sample_sites():
        if isinstance(site["fn"], _Subsample):
            continue
        steps = {frame.name: frame.counter for frame in site["cond_indep_stack"]}
        for parent, parent_steps in earlier:
            if all(steps.get(plate, step) == step for plate, step in parent_steps.items()):
                trace.add_edge(parent, name)
        earlier.append((name, steps))


class TraceMessenger(Messenger):
    """Records the sample and param sites of a run in a :class:`Trace`.

    :param graph_type: ``"dense"`` adds an edge for every dependency that plates do not rule out.
    :param param_only: whether to record parameters alone.
    """

    def __init__(self, graph_type: str | None = None, param_only: bool | None = None) -> None:
        self.graph_type = graph_type or "flat"
        self.param_only = bool(param_only)
        self.trace = Trace(self.graph_type)

    def __call__(self, fn: Callable[..., Any]) -> "TraceHandler":
        return TraceHandler(self, fn)

    def __enter__(self) -> Any:
        super().__enter__()
        self.trace = Trace(self.graph_type)
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.graph_type == "dense":
            identify_dense_edges(self.trace)

    def get_trace(self) -> Trace:
        """A shallow copy of what has been recorded."""
        return self.trace.copy()

    def _reset(self) -> None:
        inputs = self.trace.nodes.get("_INPUT")
        self.trace = Trace(self.graph_type)
        if inputs is not None:
            self.trace.nodes["_INPUT"] = inputs

    def _repeats_plate(self, msg: Message) -> bool:
        earlier = self.trace.nodes[msg["name"]]
        return isinstance(msg["fn"], _Subsample) and isinstance(earlier.get("fn"), _Subsample)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.trace.nodes and self._repeats_plate(msg):
            conflict = share_index(self.trace.nodes[msg["name"]], msg)
            if conflict:
                raise ValueError(
                    f"Plate {msg['name']!r} is declared twice in one run, {conflict}. Declare it "
                    "once and reuse the object, or give the second plate its own name."
                )

    def _pyro_post_sample(self, msg: Message) -> None:
        if self.param_only or msg["infer"].get("_do_not_trace"):
            return
        if msg["name"] not in self.trace.nodes or not self._repeats_plate(msg):
            self.trace._add_site(msg["name"], msg.copy())

    def _pyro_post_param(self, msg: Message) -> None:
        self.trace._add_site(msg["name"], msg.copy())


class TraceHandler(Handled):
    """A function whose runs are recorded, with their arguments and return value."""

    msngr: TraceMessenger

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._record(args, kwargs)[1]

    @property
    def trace(self) -> Trace:
        """The trace of the latest run."""
        return self.msngr.trace

    def get_trace(self, /, *args: Any, **kwargs: Any) -> Trace:
        """Runs the function and returns its trace."""
        return self._record(args, kwargs)[0].copy()

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Any]:
        stack = HANDLER_STACK.get()
        # Threads may share this handler. A subclass is entered itself, as its owner reads it later.
        recorder = copy.copy(self.msngr) if type(self.msngr) is TraceMessenger else self.msngr
        try:
            with recorder, beside(args, kwargs):
                self.msngr.trace = recorder.trace
                if not recorder.param_only:
                    recorder.trace.add_node(
                        "_INPUT", name="_INPUT", type="args", args=args, kwargs=kwargs
                    )
                result = self.fn(*args, **kwargs)
                if not recorder.param_only:
                    recorder.trace.add_node("_RETURN", name="_RETURN", type="return", value=result)
        except BaseException as error:
            HANDLER_STACK.set(stack)
            explain_failure(error, recorder.trace)
            raise
        finally:
            self.msngr.trace = recorder.trace
        return recorder.trace, result


def explain_failure(error: BaseException, trace: Trace) -> None:
    """Adds the shapes of the sites that ran to an error from a program, once."""
    if not isinstance(error, ValueError | RuntimeError):
        return
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    if "Trace Shapes:" not in text and any(name != "_INPUT" for name in trace):
        error.add_note(trace.format_shapes())
    if is_dtype_error(error) and ONE_DTYPE not in text:
        error.add_note(ONE_DTYPE)
