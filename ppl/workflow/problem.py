"""A model with its data, and what one run of it shows."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import constraints
from ppl.infer import Trace_ELBO, TraceEnum_ELBO
from ppl.infer.autoguide import (
    AutoGuide,
    init_to_median,
    init_to_sample,
    init_to_uniform,
    init_to_value,
)
from ppl.infer.density.initialization import InitFn, InitMessenger
from ppl.infer.density.start import finite_total, working_starts
from ppl.infer.density.supports import core_of
from ppl.infer.elbo import ELBO
from ppl.infer.enumeration.marginalize import log_joint
from ppl.infer.posterior.structure import Model, Structure, WholePlates, kind_of, value_sites
from ppl.infer.tracing.capture import Capture
from ppl.infer.tracing.sites import is_subsampled, plate_depth
from ppl.poutine.frames import naming_unconverted
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace

_MAX_BRANCHES = 64
_MAX_STARTS = 25
_MAX_COMPONENTS = 30


class Problem:
    """``guide`` is the user's own, if there is one: the sites that it draws are not summed out."""

    def __init__(
        self, model: Model, args: tuple, kwargs: dict[str, Any], guide: Model | None = None
    ) -> None:
        self.original, self.args, self.kwargs = model, args, kwargs
        with Capture() as capture, naming_unconverted(model, args, kwargs):
            trace = self._first_trace(must_be_finite=guide is None)
        #: The model's own parameters: the name of each unconstrained leaf.
        self.params: dict[Tensor, str] = capture.names
        sites = value_sites(trace)
        frames = [frame for site in sites.values() for frame in site["cond_indep_stack"]]
        self.nesting = plate_depth(sites.values())
        #: How many minibatches would cover the data.
        self.batches = max((f.full_size / f.size for f in frames if is_subsampled(f)), default=1)
        whole = self._whole_trace() if self.batches > 1 else trace
        #: Whether the model can run on all the rows of its plates.
        self.covers_rows = whole is not None
        self.structure = Structure.of(trace if whole is None else whole)
        starts = {
            name: site["value"].detach()
            for name, site in value_sites(trace if whole is None else whole).items()
            if kind_of(site) == "latent"
        }
        #: A strategy that starts autoguides at values for which the model is defined.
        self.start = init_to_value(values=starts)
        observed = [x["value"].detach() for x in sites.values() if kind_of(x) == "observed"]
        self._data = max(observed, key=Tensor.numel, default=torch.zeros(0))
        #: The sites that no draw can cover, as they are in a plate that is always a minibatch.
        self.partial = {
            name
            for name, site in sites.items()
            if whole is None and any(map(is_subsampled, site["cond_indep_stack"]))
        }

        guide_sites = {}
        if guide is not None and not isinstance(guide, AutoGuide):
            guide_sites = value_sites(poutine.trace(guide).get_trace(*args, **kwargs))
        discrete = {name: site for name, site in sites.items() if kind_of(site) == "discrete"}
        #: The discrete sites that the model sums out.
        self.summed = [name for name in discrete if name not in guide_sites]
        self._enumerates = bool(self.summed) or any(
            site["infer"].get("enumerate") for site in guide_sites.values()
        )
        self.model = self._summing_out({n: discrete[n] for n in self.summed}, sites)

    def elbo(self) -> ELBO:
        return TraceEnum_ELBO() if self._enumerates else Trace_ELBO()

    def on_all_rows(self, program: Model) -> Model:
        """A model or guide without its minibatches, where it can do without them."""
        return WholePlates()(program) if self.batches > 1 and self.covers_rows else program

    def start_among_data(self, site: Message) -> Tensor:
        """A strategy that spreads short vectors over the data, as suits a mixture's locations."""
        value, data, support = self.start(site), self._data, site["fn"].support
        is_row = value.dim() > 1 and data.dim() > 1 and value.shape[-1] == data.shape[-1]
        rows = data.reshape(-1, value.shape[-1] if is_row else 1).to(value)
        rows, count = rows[rows.isfinite().all(-1)], value.numel() // rows.shape[-1]
        is_location = core_of(support) in (constraints.real, constraints.ordered_vector)
        if not (is_location and 2 <= count <= min(_MAX_COMPONENTS, len(rows))):
            return value
        shares = (torch.arange(count) + torch.rand(count)) / count
        chosen = rows[rows[:, 0].argsort()[(shares * (len(rows) - 1)).long()]].reshape(value.shape)
        return chosen if support.check(chosen).all() else value

    def trace(self, model: Model, strategy: InitFn = init_to_median) -> Trace:
        # Draws from a vague prior could overflow, and an improper one has none.
        started = InitMessenger(partial(_start_of, strategy))(model)
        return poutine.trace(started).get_trace(*self.args, **self.kwargs)

    def _first_trace(self, must_be_finite: bool) -> Trace:
        """The better of runs at the prior's medians and near zero; failing both, one elsewhere."""

        def attempt(strategy: InitFn) -> tuple[float, Trace]:
            trace = self.trace(self.original, strategy)
            sites = value_sites(trace)
            is_scored = must_be_finite and "discrete" not in map(kind_of, sites.values())
            return finite_total(sites) if is_scored else 0.0, trace

        typical = [init_to_median, init_to_uniform(radius=0.001)]
        strategies = typical + [init_to_uniform, init_to_sample] * _MAX_STARTS
        found = working_starts(
            attempt, strategies, "ppl.fit", len(typical) if must_be_finite else 1
        )
        return max(found, key=lambda pair: pair[0])[1]

    def _whole_trace(self) -> Trace | None:
        try:
            with torch.no_grad():
                trace = self.trace(WholePlates()(self.original))
                trace.compute_log_prob()
        except (ValueError, RuntimeError, IndexError):  # It is handed its batch.
            return None
        frames = (f for site in value_sites(trace).values() for f in site["cond_indep_stack"])
        return None if any(map(is_subsampled, frames)) else trace

    def _summing_out(self, discrete: dict[str, Message], sites: dict[str, Message]) -> Model:
        unmarked = {n: site for n, site in discrete.items() if not site["infer"].get("enumerate")}
        for name, site in unmarked.items():
            if not getattr(site["fn"], "has_enumerate_support", False):
                raise ValueError(
                    f"ppl.fit cannot sum out the discrete site {name!r}: it cannot list the values "
                    f"of its {type(site['fn']).__name__}. If it is data, pass it as obs=. If it is "
                    "latent, give it a finite support with a plate and no .to_event(), or pass a "
                    "guide= that draws it."
                )
        if not unmarked:
            return self.original
        model = _marked(self.original, unmarked, "parallel")
        others = {n: site["value"] for n, site in sites.items() if kind_of(site) == "latent"}
        try:
            with torch.no_grad():
                log_joint(poutine.condition(model, others), self.nesting, *self.args, **self.kwargs)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            counts = [len(site["fn"].enumerate_support(False)) for site in unmarked.values()]
            is_scalar = all(site["fn"].batch_shape.numel() == 1 for site in unmarked.values())
            if is_scalar and math.prod(counts) <= _MAX_BRANCHES:  # As a Python branch needs.
                return _marked(self.original, unmarked, "sequential")
            error.add_note(
                f"ppl.fit sums out the discrete sites {list(unmarked)[:5]} by giving them all "
                "their values at once, on a new leftmost dim. The model must broadcast over that "
                "dim, and a chain of such sites needs ppl.markov."
            )
            raise
        return model


def _start_of(strategy: InitFn, site: Message) -> Tensor | None:
    if not isinstance(site["fn"], torch.distributions.Distribution):
        return None
    try:
        return None if kind_of(site) == "discrete" else strategy(site)
    except NotImplementedError:  # It has no bijection, which only an automatic guide needs.
        return None


def _marked(model: Model, names: Any, strategy: str) -> Model:
    chosen = frozenset(names)
    return poutine.infer_config(
        model, lambda site: {"enumerate": strategy} if site["name"] in chosen else {}
    )
