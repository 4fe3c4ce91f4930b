"""Expanding a site's distribution to the sizes of its plates."""

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


class BroadcastMessenger(Messenger):
    """Expands each distribution to the sizes of its plates. ``ppl.plate`` does so by itself."""

    @staticmethod
    def _pyro_sample(msg: Message) -> None:
        fn = msg["fn"]
        actual = getattr(fn, "batch_shape", None)
        if actual is None or msg["done"] or not hasattr(fn, "expand"):
            return
        shape = list(actual)
        for frame in msg["cond_indep_stack"]:
            if frame.dim is None or frame.size < 0:
                continue
            if len(shape) < -frame.dim:
                shape[:0] = [1] * (-frame.dim - len(shape))
            if shape[frame.dim] not in (1, frame.size):
                minibatch = " Index its parameters with the plate's minibatch."
                raise ValueError(
                    f"Shape mismatch inside plate {frame.name!r} at site {msg['name']!r}: its "
                    f"distribution has size {shape[frame.dim]} at dim {frame.dim}, but the plate "
                    f"needs {frame.size} or 1."
                    + (
                        minibatch
                        if shape[frame.dim] == frame.full_size
                        else " If that dim belongs to the event, declare it with .to_event()."
                    )
                )
            shape[frame.dim] = frame.size
        if tuple(shape) != actual:
            msg["fn"] = expanded = fn.expand(shape)
            if expanded.has_rsample != fn.has_rsample:  # As set by has_rsample_().
                expanded.has_rsample = fn.has_rsample
