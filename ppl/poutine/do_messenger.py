"""Interventions."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ppl.poutine.given_values import BySiteNameMessenger
from ppl.poutine.observations import as_observation
from ppl.poutine.runtime import Message


class DoMessenger(BySiteNameMessenger):
    """Makes each site named in ``data`` return that value to the program.

    Outer handlers still see the site with a draw of its own, which affects nothing downstream.
    So ``condition`` can observe what happened while ``do`` asks what would have.
    """

    data: Mapping[str, Any]

    def _pyro_sample(self, msg: Message) -> None:
        if self._is_given(msg) and (value := self.data[msg["name"]]) is not None:
            msg.setdefault("intervention", value)  # A scan needs it before it runs.

    def _pyro_post_sample(self, msg: Message) -> None:
        value = self.data.get(msg["name"])
        if value is not None:
            if not isinstance(value, Tensor | int | float):
                value = as_observation(msg["name"], value, msg["fn"])
            msg["value"], msg["is_observed"] = value, True
