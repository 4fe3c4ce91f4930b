"""Drawing observed sites afresh."""

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


class UnconditionMessenger(Messenger):
    """Samples observed sites, and keeps their data in ``site["infer"]["obs"]``.

    Factors and deterministic sites are not data, and stay as they are.
    """

    def _pyro_sample(self, msg: Message) -> None:
        infer = msg["infer"]
        if msg["is_observed"] and not (infer.get("_deterministic") or infer.get("is_auxiliary")):
            infer.update(was_observed=True, obs=msg["value"])
            msg.update(is_observed=False, value=None, done=False)
