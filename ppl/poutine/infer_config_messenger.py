"""Setting inference options from outside a model."""

from collections.abc import Callable

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import InferDict, Message


class InferConfigMessenger(Messenger):
    """Updates the ``infer`` dict of each sample and param site with ``config_fn(site)``."""

    def __init__(self, config_fn: Callable[[Message], InferDict]) -> None:
        self.config_fn = config_fn

    def _pyro_sample(self, msg: Message) -> None:
        # A new dict, because a replayed site shares its own with the trace that it came from.
        options = self.config_fn(msg)
        msg["infer"] = {**msg["infer"], **options}

    _pyro_param = _pyro_sample
