"""Turning parameters into latent variables."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ppl.distributions import Delta
from ppl.poutine.broadcast_messenger import BroadcastMessenger
from ppl.poutine.runtime import Message, evaluate
from ppl.poutine.substitute_messenger import ByParamNameMessenger
from ppl.poutine.trace_messenger import TraceMessenger


class LiftMessenger(ByParamNameMessenger):
    """Turns parameters into sample sites, each drawn once in a run.

    :param prior: a distribution, a function of the arguments of ``ppl.param`` that follow the
        name, or a dict from parameter names to either.
    """

    def __init__(self, prior: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        if not (isinstance(prior, Mapping) or callable(prior)):
            raise TypeError(f"lift needs a distribution, function or dict, but got {prior!r}.")
        super().__init__(prior if isinstance(prior, Mapping) else ())
        self.prior = prior

    def __enter__(self) -> Any:
        self._reset()
        return super().__enter__()

    def _reset(self) -> None:
        self._lifted: dict[str, Message] = {}

    def _pyro_param(self, msg: Message) -> None:
        if not isinstance(self.prior, Mapping):
            prior = self.prior
        elif (name := self._match(msg)) is not None:
            prior = self.prior[name]
        else:
            return
        msg.update(type="sample", fn=prior)
        if hasattr(prior, "log_prob"):
            msg.update(args=(), kwargs={})
            BroadcastMessenger._pyro_sample(msg)
        else:  # A function has no density, but outer handlers see the sites inside it.
            msg.update(args=msg["args"][1:], stop=True)
        first = self._lifted.setdefault(msg["name"], msg)
        if first is not msg:
            msg.update(value=first["value"], is_observed=True, stop=True)
        elif msg["stop"] and isinstance(self.prior, Mapping):
            _record_result(msg)


def _record_result(msg: Message) -> None:
    """Makes a deterministic site of a function's result, unless a site inside it has its name."""
    with TraceMessenger() as inner:
        value = evaluate(msg["fn"], msg["args"], msg["kwargs"])
    msg.update(value=value, done=True)
    if isinstance(value, Tensor) and msg["name"] not in inner.trace:
        fn = Delta(value, event_dim=value.dim(), validate_args=False).mask(False)
        infer = {**msg["infer"], "_deterministic": True}
        msg.update(fn=fn, args=(), kwargs={}, infer=infer, is_observed=True, stop=False)
        BroadcastMessenger._pyro_sample(msg)
