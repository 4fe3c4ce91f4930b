"""Runs one step of a scan, and keeps its sites from the handlers outside."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.ambient import HANDLER_STACK
from ppl.distributions.steps import some_value
from ppl.poutine.broadcast_messenger import BroadcastMessenger
from ppl.poutine.messenger import Messenger, Muted
from ppl.poutine.reparam_messenger import ReparamMessenger
from ppl.poutine.runtime import Message, get_plates
from ppl.poutine.util import site_is_subsample

#: What outer handlers have said of a site in one step. Each key is optional: ``"value"``,
#: ``"known"`` for the entries of it that stand, and ``"intervention"``.
Row = Mapping[str, Tensor]


class Stepped(NamedTuple):
    carry: Any
    y: Any
    sites: dict[str, Message]


class Body:
    """A scan's function, in the handlers that were active when the scan began."""

    def __init__(self, f: Callable[[Any, Any], Any]) -> None:
        self._f, stack = f, HANDLER_STACK.get()
        # A reparameteriser needs each step's own distribution, so it works inside the body.
        self._inner = tuple(x for x in stack if isinstance(x, ReparamMessenger))
        self.outer = tuple(Muted(x) if x in self._inner else x for x in stack)
        self.plates = get_plates()
        #: Parameters and the indices of plates, which outer handlers see once.
        self.shared: dict[str, Message] = {}
        #: For each site, whether it is observed, as the outer handlers have decided.
        self.is_observed: dict[str, bool] = {}
        #: The observed sites that keep the data that the body gives them.
        self.keeps_data: set[str] = set()

    def __call__(self, carry: Any, x: Any, rows: Mapping[str, Row] | None) -> Stepped:
        """Without ``rows`` it only explores, and gives each latent some value."""
        collector, stack = _Collector(self, rows), HANDLER_STACK.get()
        try:
            HANDLER_STACK.set((*self._inner, collector, *self.outer))
            result = self._f(carry, x)
        finally:
            HANDLER_STACK.set(stack)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"The body of ppl.scan must return (carry, y), but returned a "
                f"{type(result).__name__}. Either may be None."
            )
        if rows is not None and (odd := collector.sites.keys() ^ self.is_observed.keys()):
            raise ValueError(
                f"Site {min(odd)!r} occurs in only some steps of a scan. Each step needs the same "
                "sites: choose with torch.where or poutine.mask, and read a module's PyroSample "
                "before the scan."
            )
        return Stepped(result[0], result[1], collector.sites)


class _Collector(Messenger):
    def __init__(self, body: Body, rows: Mapping[str, Row] | None) -> None:
        self._body, self._rows = body, rows
        self.sites: dict[str, Message] = {}

    def initial_value(self, msg: Message) -> None:
        """Keeps a reparameteriser from asking for a start, which would be that of all steps."""

    def _pyro_param(self, msg: Message) -> None:
        if (earlier := self._body.shared.get(msg["name"])) is not None:
            msg.update(fn=earlier["fn"], value=earlier["value"], done=True, stop=True)

    def _pyro_post_param(self, msg: Message) -> None:
        self._body.shared.setdefault(msg["name"], msg.copy())

    def _pyro_sample(self, msg: Message) -> None:
        name, body = msg["name"], self._body
        if site_is_subsample(msg):
            return self._pyro_param(msg)
        if name in self.sites or not isinstance(msg["fn"], torch.distributions.Distribution):
            raise ValueError(
                f"Site {name!r} is in a scan, and so needs a distribution of tensors and a name "
                "that no other site in the step has."
            )
        frames, msg["stop"] = msg["cond_indep_stack"], True
        msg["cond_indep_stack"] = (*body.plates, *frames)
        BroadcastMessenger._pyro_sample(msg)
        msg["cond_indep_stack"] = frames
        if self._rows is None:
            msg["value"] = some_value(msg["fn"]) if msg["value"] is None else msg["value"]
        elif name in body.is_observed and name not in body.keeps_data:
            row, fn = self._rows.get(name, {}), msg["fn"]
            msg["value"], msg["is_observed"] = row.get("value"), body.is_observed[name]
            if "known" in row:
                drawn = fn.rsample() if fn.has_rsample else fn.sample()
                msg["value"] = torch.where(row["known"], row["value"].to(drawn.dtype), drawn)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return self._pyro_post_param(msg)
        self.sites[msg["name"]] = msg.copy()
        msg["value"] = (self._rows or {}).get(msg["name"], {}).get("intervention", msg["value"])
