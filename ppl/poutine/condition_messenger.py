"""Observing sites from outside a model."""

from collections.abc import Mapping
from typing import Any

from ppl.poutine.messenger import Messenger
from ppl.poutine.observations import as_observation, as_tensor
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample
from ppl.poutine.trace_struct import Trace


class ConditionMessenger(Messenger):
    """Observes each site named in ``data``, a mapping or a trace, as ``obs=`` would."""

    def __init__(self, data: Mapping[str, Any] | Trace) -> None:
        self.data = data

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if name not in self.data:
            return
        value = self.data.nodes[name]["value"] if isinstance(self.data, Trace) else self.data[name]
        if not isinstance(fn, _Subsample):
            msg["value"] = None if value is None else as_observation(name, value, fn)
            msg["is_observed"] = value is not None
        elif value is not None and not fn.explicit:
            msg["value"] = as_tensor(name, value)
