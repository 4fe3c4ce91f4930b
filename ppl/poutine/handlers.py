"""The handler functions. Each is a wrapper, a decorator and a context manager."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ppl.poutine import util
from ppl.poutine.block_messenger import BlockMessenger
from ppl.poutine.broadcast_messenger import BroadcastMessenger
from ppl.poutine.condition_messenger import ConditionMessenger
from ppl.poutine.do_messenger import DoMessenger
from ppl.poutine.equalize_messenger import EqualizeMessenger
from ppl.poutine.escape_messenger import EscapeMessenger
from ppl.poutine.infer_config_messenger import InferConfigMessenger
from ppl.poutine.lift_messenger import LiftMessenger
from ppl.poutine.mask_messenger import MaskMessenger
from ppl.poutine.messenger import make_handler
from ppl.poutine.reparam_messenger import ReparamMessenger
from ppl.poutine.replay_messenger import ReplayMessenger
from ppl.poutine.runtime import Message, NonlocalExit
from ppl.poutine.scale_messenger import ScaleMessenger
from ppl.poutine.seed_messenger import SeedMessenger
from ppl.poutine.substitute_messenger import SubstituteMessenger
from ppl.poutine.trace_messenger import TraceMessenger
from ppl.poutine.trace_struct import Trace
from ppl.poutine.uncondition_messenger import UnconditionMessenger

block = make_handler(BlockMessenger)
broadcast = make_handler(BroadcastMessenger)
condition = make_handler(ConditionMessenger)
do = make_handler(DoMessenger)
equalize = make_handler(EqualizeMessenger)
escape = make_handler(EscapeMessenger)
infer_config = make_handler(InferConfigMessenger)
lift = make_handler(LiftMessenger)
mask = make_handler(MaskMessenger)
reparam = make_handler(ReparamMessenger)
replay = make_handler(ReplayMessenger)
scale = make_handler(ScaleMessenger)
seed = make_handler(SeedMessenger)
substitute = make_handler(SubstituteMessenger)
trace = make_handler(TraceMessenger)
uncondition = make_handler(UnconditionMessenger)


def queue(
    fn: Callable[..., Any] | None = None,
    queue: Any = None,
    max_tries: int | None = None,
    extend_fn: Callable[..., Iterable[Trace]] | None = None,
    escape_fn: Callable[[Trace, Message], bool] | None = None,
    num_samples: int | None = None,
) -> Callable[..., Any]:
    """Makes each call of ``fn`` complete one of the partial traces in ``queue``.

    A run stops at the first site where ``escape_fn(partial_trace, site)`` holds. The traces from
    ``extend_fn(partial_trace, site, num_samples=...)`` join the queue, and the next one is tried.
    By default this enumerates the discrete sites.
    """
    if queue is None:
        raise ValueError("poutine.queue needs queue=, a queue.Queue that holds an empty Trace.")
    extend, should_escape = extend_fn or util.enum_extend, escape_fn or util.discrete_escape
    tries = 10**6 if max_tries is None else max_tries

    def decorate(program: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(program, updated=())
        def complete(*args: Any, **kwargs: Any) -> Any:
            for _ in range(tries):
                if queue.empty():  # get() would wait for ever.
                    raise ValueError(
                        "poutine.queue has no trace left. Call it until queue.empty()."
                    )
                partial = queue.get()
                is_new = functools.partial(should_escape, partial)
                run = trace(escape(replay(program, partial), is_new))
                try:
                    return run(*args, **kwargs)
                except NonlocalExit as stop:
                    stop.reset_stack()
                    for extended in extend(run.trace.copy(), stop.site, num_samples=num_samples):
                        queue.put(extended)
            raise ValueError(f"poutine.queue completed no trace in max_tries={tries} attempts.")

        return complete

    return decorate if fn is None else decorate(fn)
