"""Guides that run the model, and choose a posterior at each latent site as they meet it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ppl.compiler.state.walk import Opaque
from ppl.distributions import Delta
from ppl.distributions.util import broadcast_shape
from ppl.poutine.runtime import Message
from ppl.poutine.trace_messenger import TraceMessenger
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import prune_subsample_sites, site_is_subsample

__all__ = ["GuideMessenger"]

_OF_THE_GUIDE = "_guide_only"  # In the ``infer`` of a site that get_posterior made.


class _Latest(threading.local, Opaque):
    """A thread's present or latest call. A copy of the guide starts without one."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.args_kwargs: tuple[tuple, dict[str, Any]] = (), {}
        self.is_choosing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Latest, ()


class GuideMessenger(TraceMessenger, ABC):
    """A guide that follows the model's own control flow. Subclasses define :meth:`get_posterior`.

    Outer handlers see its latent sites and parameters but not the model's data, so it serves
    wherever a guide function does. Sites marked for enumeration are left to the model.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = (model,)  # A tuple keeps torch from adopting it as a submodule.
        self._latest = _Latest()
        self._observed: set[str] = set()
        super().__init__()

    @property
    def model(self) -> Callable[..., Any]:
        """The model that this guide approximates."""
        return self._model[0]

    @property
    def trace(self) -> Trace:
        """The sites of the present call so far, or else those of the latest one."""
        return self._latest.trace

    @trace.setter
    def trace(self, trace: Trace) -> None:
        self._latest.trace = trace

    @property
    def args_kwargs(self) -> tuple[tuple, dict[str, Any]]:
        """The arguments of the present call."""
        return self._latest.args_kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model at draws of the guide, and returns the value of each site by name."""
        try:
            self._latest.args_kwargs = args, kwargs
            with self:
                self.model(*args, **kwargs)
        finally:
            self._latest.args_kwargs = (), {}
        return {
            name: site["value"]
            for name, site in self.trace._sample_sites()
            if not (site_is_subsample(site) or site["infer"].get(_OF_THE_GUIDE))
        }

    @abstractmethod
    def get_posterior(self, name: str, prior: Any) -> Any:
        """Returns a distribution for the site ``name``, or its value.

        ``prior`` is the model's distribution, given the guide's earlier draws. This runs inside
        the site's plates. It may declare parameters, and sample sites that are marked
        ``infer={"is_auxiliary": True}``.
        """

    def upstream_value(self, name: str) -> Tensor:
        """The value of an earlier sample or deterministic site of the present call."""
        if name not in self.trace.nodes:
            raise KeyError(f"Site {name!r} has not run yet; these have: {list(self.trace.nodes)}.")
        return self.trace.nodes[name]["value"]

    def get_traces(self) -> tuple[Trace, Trace]:
        """The latest call as a trace of the model and a trace of the guide."""
        model, guide = Trace(), Trace()
        for name, site in prune_subsample_sites(self.trace).nodes.items():
            infer = site["infer"]
            if "prior" in infer or infer.get(_OF_THE_GUIDE):
                guide.add_node(name, **site)
            if not infer.get(_OF_THE_GUIDE):
                model.add_node(name, **site | {"fn": infer.get("prior", site["fn"])})
        return model, guide

    def _pyro_sample(self, msg: Message) -> None:
        name, prior, latest = msg["name"], msg["fn"], self._latest
        if site_is_subsample(msg):
            super()._pyro_sample(msg)
        elif latest.is_choosing:
            msg["infer"] = {**msg["infer"], _OF_THE_GUIDE: True}
        elif msg["is_observed"] or name in self._observed or msg["infer"].get("enumerate"):
            if msg["is_observed"] and name not in self._observed:
                self._observed.add(name)  # Without its data, it is to be predicted.
            msg["stop"] = True
        else:
            try:
                latest.is_choosing = True
                posterior = self.get_posterior(name, prior)
            finally:
                latest.is_choosing = False
            msg["infer"] = {**msg["infer"], "prior": prior}
            msg["fn"] = _as_distribution(name, posterior, prior)


def _as_distribution(name: str, posterior: Any, prior: Any) -> Any:
    if isinstance(posterior, Tensor):
        posterior = Delta(posterior, event_dim=len(prior.event_shape))
    if not hasattr(posterior, "log_prob"):
        raise TypeError(
            f"get_posterior must return a distribution or a tensor, but for site {name!r} it "
            f"returned {posterior!r}."
        )
    shape = broadcast_shape(posterior.batch_shape, prior.batch_shape)
    return posterior if posterior.batch_shape == shape else posterior.expand(shape)
