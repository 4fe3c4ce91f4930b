"""The ways to a :class:`Posterior`: from a guide, from chains, from the prior and from a file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.posterior.arguments import fingerprints
from ppl.infer.posterior.result import Posterior
from ppl.infer.posterior.source import Source
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import (
    Model,
    Structure,
    WholePlates,
    trace_at,
    value_sites,
)
from ppl.infer.posterior.workspace import Workspace
from ppl.infer.tracing.draws import Values, map_draws
from ppl.poutine.messenger import unwrap


def from_guide(model: Model, guide: Model, args: tuple, kwargs: dict[str, Any]) -> Posterior:
    """Takes all the draws at once, so that the guide is free to be trained further."""
    with poutine.block(), torch.no_grad():
        sites = value_sites(trace_at(WholePlates()(guide), {}, args, kwargs))
        first = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        source = _source(model, first, args, kwargs, "a guide that SVI fitted")
        structure = source.record.structure
        for plate, labels in getattr(unwrap(guide), "fitted_labels", {}).items():
            if plate in structure.plates and labels not in (None, structure.labels(plate)):
                raise ValueError(
                    f"The guide was fitted for other labels of plate {plate!r}. Pass the training "
                    "data to svi.posterior(), and other data to its result's predict()."
                )
        names = [name for name in structure.names("latent", "discrete") if name in first]
        count = source.affordable_draws()
        draws = _draws_of(guide, names, count, args, kwargs)
    source.adopt_draws(draws, count)
    return Posterior(source)


def from_chains(
    model: Model,
    samples: Mapping[str, Tensor],
    stats: Mapping[str, Tensor],
    args: tuple,
    kwargs: dict[str, Any],
) -> Posterior:
    """``samples`` and ``stats`` are shaped ``(chains, draws, ...)``."""
    if not samples or not all(x.shape[1] for x in samples.values()):
        raise ValueError("There are no draws: a chain ended in its warm-up, or nothing is latent.")
    first = {name: values[0, 0] for name, values in samples.items()}
    source = _source(model, first, args, kwargs, "MCMC")
    source.adopt_chains(samples, stats)
    return Posterior(source)


def prior(model: Model, /, *args: Any, **kwargs: Any) -> Posterior:
    """Draws from the prior of ``model(*args, **kwargs)``, with the methods of a fitted result.

    Pass the data too, and ``plot_predictive()`` shows them among data sets that the prior expects.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 3.0))
    ...     ppl.sample("y", dist.Normal(level, 4.0), obs=y)
    >>> round(ppl.prior(model, torch.tensor(40.0)).predict()["y"].std().item())
    5
    """
    with Workspace(None).active():  # Its parameters stay out of the store.
        source = _source(model, {}, args, kwargs, "the prior")
        source.record.is_prior, names = True, source.record.structure.names("latent", "discrete")
        count = source.affordable_draws()
        draws = _draws_of(model, names, count, args, kwargs)
    source.adopt_draws(draws, count)
    return Posterior(source)


def from_file(model: Model, fields: dict[str, Any], workspace: Workspace) -> Posterior:
    """Takes what ``storage.read`` gives."""
    workspace.borrows = True
    source = Source(model, workspace)
    source.record = PosteriorRecord(**fields)
    return Posterior(source)


def _draws_of(program: Model, names: list[str], count: int, args: tuple, kwargs: Values) -> Values:
    def draw(_: Values) -> Values:
        sites = trace_at(WholePlates()(program), {}, args, kwargs).nodes
        return {name: sites[name]["value"] for name in names}

    return map_draws(draw, {}, count, label="drawing")


def _source(
    model: Model, draw: Values, args: tuple, kwargs: dict[str, Any], description: str
) -> Source:
    """A source without draws yet, which has a copy of the model's present parameters."""
    with poutine.block(), torch.no_grad():
        trace = trace_at(WholePlates()(model), draw, args, kwargs)
    params = {
        name: site["value"].detach().clone()
        for name, site in trace.nodes.items()
        if site["type"] == "param"
    }
    source = Source(model, Workspace(None, borrows=True))
    source.workspace.keep()
    source.data, seed = (args, kwargs), source.workspace.next_seed()
    structure = Structure.of(trace)
    source.record = PosteriorRecord(
        structure, params, description, fingerprints(args, kwargs), seed
    )
    return source
