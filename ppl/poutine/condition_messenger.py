"""Observing sites from outside a model."""

import warnings

from torch import Tensor

from ppl import settings
from ppl.poutine.given_values import BySiteNameMessenger
from ppl.poutine.observations import as_observation, as_tensor
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample
from ppl.poutine.trace_struct import Trace
from ppl.util import user_stacklevel


class ConditionMessenger(BySiteNameMessenger):
    """Observes each site named in ``data``, a mapping or a trace, as ``obs=`` would."""

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if not self._is_given(msg):
            return
        value = self.data.nodes[name]["value"] if isinstance(self.data, Trace) else self.data[name]
        if not isinstance(fn, _Subsample):
            value = None if value is None else as_observation(name, value, fn)
            if msg["infer"].get("_deterministic") and settings.validation_enabled():
                _check_deterministic(name, msg["value"], value)
            msg["value"], msg["is_observed"] = value, value is not None
        elif value is not None and not fn.explicit:
            msg["value"] = as_tensor(name, value)


def _check_deterministic(name: str, computed: object, given: object) -> None:
    if not (isinstance(computed, Tensor) and isinstance(given, Tensor)):
        return
    try:
        agree = bool(given.to(computed).isclose(computed, 1e-3, 1e-5, equal_nan=True).all())
    except RuntimeError:
        agree = False
    if not agree:
        warnings.warn(
            f"poutine.condition replaces deterministic site {name!r} by a value unlike the one "
            "computed. That says nothing about the sites before it, and hides new inputs from "
            "those after it. Leave it out of the data, observe a ppl.sample site instead, or "
            "intervene with poutine.do.",
            stacklevel=user_stacklevel(),
        )
