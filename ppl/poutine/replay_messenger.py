"""Reusing the values of an earlier run."""

from collections.abc import Mapping

from torch import Tensor

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample, share_index
from ppl.poutine.trace_struct import Trace


class ReplayMessenger(Messenger):
    """Takes latent values and minibatches from ``trace``, and parameters from ``params``."""

    def __init__(
        self, trace: Trace | None = None, params: Mapping[str, Tensor] | None = None
    ) -> None:
        if trace is None and params is None:
            raise ValueError("replay needs trace= or params=.")
        if isinstance(trace, Mapping):
            raise TypeError(
                "replay takes a Trace, but got a dict. To fix sites at given values, use "
                "poutine.condition; for parameters, pass params=."
            )
        self.trace = trace
        self.params = params

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if self.trace is None or msg["is_observed"] or name not in self.trace.nodes:
            return
        source = self.trace.nodes[name]
        is_plate = isinstance(msg["fn"], _Subsample)
        if (
            source["type"] != "sample"
            or source["is_observed"]
            or is_plate != isinstance(source.get("fn"), _Subsample)
        ):
            raise RuntimeError(
                f"Cannot replay the {'plate' if is_plate else 'latent site'} {name!r}: in the "
                "guide or trace, that name is observed, or is another kind of statement."
            )
        if not is_plate:
            msg["value"], msg["infer"], msg["done"] = source["value"], source["infer"], True
        elif (conflict := share_index(source, msg)) and (latent := _latent_in(self.trace, name)):
            raise ValueError(
                f"Plate {name!r} differs between the guide (or replayed trace) and the model, "
                f"{conflict}, so site {latent!r} would be paired with the wrong rows. Give the "
                "plate the same size and the same subsample in both."
            )

    def _pyro_param(self, msg: Message) -> None:
        if self.params is not None and msg["name"] in self.params:
            msg["value"], msg["done"] = self.params[msg["name"]], True


def _latent_in(trace: Trace, plate: str) -> str | None:
    for name, site in trace.iter_stochastic_nodes():
        inside = any(frame.name == plate for frame in site["cond_indep_stack"])
        if inside and not isinstance(site["fn"], _Subsample):
            return name
    return None
