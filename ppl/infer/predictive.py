"""Predictions and pointwise densities, from a guide or from posterior draws."""

import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine, primitives
from ppl.absent import explain_absent_names
from ppl.common.messages import did_you_mean, listing, nearest
from ppl.infer.posterior.likelihood import pointwise, row_wise
from ppl.infer.posterior.matching import FittedLabels, UseDraw, is_computed, is_reparameterized
from ppl.infer.posterior.structure import LabelledDraws
from ppl.infer.tracing.draws import Given, Unscored, Values, map_draws
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import plate_depth
from ppl.poutine.messenger import unwrap
from ppl.poutine.observations import as_tensor
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel

__all__ = ["Predictive", "log_likelihood"]

_DRAWS_PLATE = "_num_predictive_samples"


def _random_plates(trace: Trace) -> dict[str, Message]:
    return {
        name: site
        for name, site in trace.nodes.items()
        if site_is_subsample(site)
        and not site["fn"].explicit
        and len(site["value"]) < site["fn"].size
    }


def _sites(trace: Trace) -> dict[str, Message]:
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }


def _batch_shape(site: Message) -> torch.Size:
    return getattr(site["fn"], "batch_shape", torch.Size())


def _trace_draw(
    model: Callable[..., Any],
    draw: Values,
    labels: FittedLabels,
    args: tuple,
    kwargs: dict[str, Any],
    agreed: Collection[str] = (),
    keep_data: bool = False,
) -> Trace:
    doubts: set[str] = set()
    use_draw = UseDraw(draw, labels, doubts, agreed, keep_data)
    trace = poutine.trace(use_draw(model)).get_trace(*args, **kwargs)
    for doubt in sorted(doubts)[:1]:
        warnings.warn(doubt, stacklevel=user_stacklevel())
    return trace


def _labels_in(trace: Trace) -> FittedLabels:
    return {name: x["fn"].labels for name, x in trace.nodes.items() if site_is_subsample(x)}


def _labels_of(samples: object) -> FittedLabels:
    return samples.labels if isinstance(samples, LabelledDraws) else {}


def _as_draws(posterior_samples: Mapping[str, Any]) -> tuple[dict[str, Tensor], int | None]:
    """The samples as tensors, and their common number."""
    if not isinstance(posterior_samples, Mapping):
        raise TypeError(
            f"posterior_samples must be a dict of draws, but got a "
            f"{type(posterior_samples).__name__}. Pass a guide by keyword, as guide=."
        )
    draws = {}
    for name, values in posterior_samples.items():
        if not isinstance(values, Tensor):
            values = as_tensor(name, values)
            values = values.to(torch.get_default_dtype()) if values.is_floating_point() else values
        draws[name] = values
    counts = {name: len(values) if values.dim() else 0 for name, values in draws.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ValueError(
            "Every site in posterior_samples needs the same number of draws, at least one, along "
            f"its first dim. Found {counts}."
        )
    return draws, next(iter(counts.values()), None)


class Predictive(nn.Module):
    """Runs ``model`` once for each posterior draw, and stacks its sites along a new first dim.

    The draws come from ``posterior_samples`` or from ``guide``; with neither, this samples the
    prior. Deterministic sites are always computed anew. Observed sites keep their data, so pass
    None for the data that is to be predicted.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ...     ppl.sample("y", dist.Normal(level, 1.0), obs=y)
    >>> ppl.infer.Predictive(model, {"level": torch.zeros(50)})()["y"].shape
    torch.Size([50])

    :param num_samples: the number of draws; ``posterior_samples`` sets it if given.
    :param return_sites: the names to return, ``"_RETURN"`` being the model's result. By default,
        every site that ``posterior_samples`` does not fix; None gives all sites.
    :param parallel: runs many draws at once even if the model has side effects. Without any, it
        does so anyway. The model needs no change for that.
    """

    _labels: FittedLabels = MappingProxyType({})

    def __init__(
        self,
        model: Callable[..., Any],
        posterior_samples: Mapping[str, Any] | None = None,
        guide: Callable[..., Any] | None = None,
        num_samples: int | None = None,
        return_sites: Collection[str] | None = (),
        parallel: bool = False,
    ) -> None:
        super().__init__()
        draws, count = _as_draws({} if posterior_samples is None else posterior_samples)
        if draws and guide is not None:
            raise ValueError("Predictive takes posterior_samples or a guide, but got both.")
        if count is not None and num_samples not in (None, count):
            warnings.warn(
                f"posterior_samples has {count} draws, so num_samples={num_samples} is not used.",
                stacklevel=2,
            )
        count = count or num_samples
        if count is None or count < 1:
            raise ValueError(
                f"Without posterior_samples, Predictive needs a positive num_samples, not {count}."
            )
        self.model, self.guide, self.posterior_samples = model, guide, draws
        self.num_samples, self.parallel = count, parallel
        self._labels = _labels_of(posterior_samples)
        self.return_sites = [return_sites] if isinstance(return_sites, str) else return_sites

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Takes the model's arguments, and returns the draws by site name.

        As in Pyro, each site's batch shape is padded with ones to the model's depth of plates.
        """

        def run(draw: Values) -> Values:
            with Unscored():
                return self._select(self._trace(draw, args, kwargs))

        draws, count = self.posterior_samples, self.num_samples
        return map_draws(run, draws, count, parallel=self.parallel, label="predicting")

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Returns the draws in the order of their names."""
        return tuple(value for _, value in sorted(self(*args, **kwargs).items()))

    def get_samples(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The older name for calling this object."""
        return self(*args, **kwargs)

    def _trace(self, draw: Values, args: tuple, kwargs: dict[str, Any]) -> Trace:
        """One run of the model. With a guide, ``draw`` may fix the indices of plates."""
        model, plates, labels = self.model, [], self._labels
        if self.guide is not None:
            guide_trace = poutine.trace(Given(draw)(self.guide)).get_trace(*args, **kwargs)
            labels = getattr(unwrap(self.guide), "fitted_labels", {})
            for name, site in list(guide_trace.nodes.items()):
                if not site_is_subsample(site):
                    continue
                if labels.get(name) and site["value"] is site["fn"].whole_range:
                    guide_trace.remove_node(name)  # The model may now ask for other labels.
                else:
                    plates.append(name)
            model = poutine.replay(model, trace=guide_trace)
            drawn = _sites(guide_trace).items()
            draw = draw | {name: site["value"] for name, site in drawn if not site["is_observed"]}
        return _trace_draw(model, draw, labels, args, kwargs, plates, self.guide is not None)

    def _select(self, trace: Trace) -> Values:
        sites, given = _sites(trace), self.posterior_samples
        _warn_of_misspelt(given, trace)
        if self.return_sites:
            names = list(self.return_sites)
        else:
            everything = self.return_sites is None
            names = [
                n
                for n, site in sites.items()
                if everything or n not in given or is_computed(site) or is_reparameterized(site)
            ]
        depth, result = plate_depth(sites.values()), {}
        for name in names:
            if name not in trace.nodes or name == "_INPUT":
                raise ValueError(
                    f"The return site {name!r} is not in the model.{did_you_mean(name, sites)} "
                    f"Its sites are {listing(map(repr, sites), 20)}."
                )
            value = trace.nodes[name]["value"]
            if name in sites and isinstance(value, Tensor):
                value = _padded(value, sites[name], depth)
            result[name] = value
        return result

    def get_vectorized_trace(self, *args: Any, **kwargs: Any) -> Trace:
        """One trace of the model inside a plate of all draws, which share one minibatch.

        Unlike calling this object, it needs a model that broadcasts over a leading batch dim, and
        raises if the model turns out to mix up draws.
        """
        first = {name: values[0].clone() for name, values in self.posterior_samples.items()}
        with poutine.block():
            probe = self._trace(first, args, kwargs)
        rows = {name: site["value"] for name, site in _random_plates(probe).items()}
        depth = max(
            [
                plate_depth(_sites(probe).values()),
                *(len(_batch_shape(s)) for s in _sites(probe).values()),
            ]
        )

        def latents(draw: Values) -> Values:
            sites = _sites(self._trace({**draw, **rows}, args, kwargs))
            return {
                name: _padded(site["value"], site, depth)
                for name, site in sites.items()
                if not site["is_observed"]
            }

        with poutine.block():
            draws = map_draws(
                latents,
                self.posterior_samples,
                self.num_samples,
                parallel=self.parallel,
                differentiable=True,
            )
        in_plate = primitives.plate(_DRAWS_PLATE, self.num_samples, dim=-depth - 1)(self.model)
        try:
            trace = poutine.trace(Given({**draws, **rows})(in_plate)).get_trace(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(_not_vectorised(f"it failed with: {error}")) from error
        for index in {0, self.num_samples - 1}:
            draw = {name: values[index] for name, values in draws.items()}
            with poutine.block():
                single = _trace_draw(self.model, {**draw, **rows}, _labels_in(probe), args, kwargs)
            _check_draw(trace, single, index, self.num_samples)
        return trace


def _padded(value: Tensor, site: Message, depth: int) -> Tensor:
    """``value`` with at least ``depth`` batch dims."""
    missing = depth + len(getattr(site["fn"], "event_shape", ())) - value.dim()
    if site["infer"].get("_deterministic"):  # Its event may include the dims of its plates.
        missing = depth - len(_batch_shape(site))
    return value.reshape((1,) * missing + value.shape)


def _warn_of_misspelt(given: Collection[str], trace: Trace) -> None:
    unknown = [name for name in given if name not in trace.nodes]
    drawn = [n for n, site in _sites(trace).items() if n not in given and not site["is_observed"]]
    for name in unknown:
        if near := nearest(name, drawn):
            warnings.warn(
                f"posterior_samples has {name!r}, which is not in the model, while site {near!r} "
                "is drawn from its prior. Correct the name, or remove the entry.",
                stacklevel=2,
            )


def _not_vectorised(finding: str) -> str:
    return (
        f"get_vectorized_trace needs a model that broadcasts over a leading dim of draws, but "
        f"{finding}. Index from the right, as in level[..., county], or use Predictive(...)() and "
        "log_likelihood, which serve any model."
    )


def _check_draw(batched: Trace, single: Trace, index: int, count: int) -> None:
    """Checks that draw ``index`` of ``batched`` is what a run of that draw alone gives."""
    for name, site in _sites(single).items():
        measure = (lambda s: s["value"]) if site["infer"].get("_deterministic") else log_density
        expected, actual = measure(site), measure(batched.nodes[name])
        if actual.numel() == count * expected.numel() and actual.dim() > expected.dim():
            actual = actual.reshape(count, *expected.shape)[index]
        if actual.shape != expected.shape or not torch.allclose(
            actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True
        ):
            raise ValueError(
                _not_vectorised(f"site {name!r} mixes draws with one another or with rows")
            )


def log_likelihood(
    model: Callable[..., Any],
    posterior_samples: Mapping[str, Any],
    *args: Any,
    parallel: bool = True,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """The log density of each observation under each posterior draw, by site name.

    Each result has shape ``(draws, *batch shape)``. Masked entries are 0, and no scale is
    applied. A plate with a ``subsample_size`` covers all its rows. An enumerated site in a plate is
    summed out, unless it has draws. The other arguments go to the model.
    """
    (draws, count), labels = _as_draws(posterior_samples), _labels_of(posterior_samples)
    first = {name: values[0].clone() for name, values in draws.items()}

    def trace(draw: Values) -> Trace:
        return _trace_draw(model, draw, labels, args, kwargs, keep_data=True)

    def run(draw: Values) -> Values:
        use_draw = UseDraw(draw | rows, labels, set(), keep_data=True)
        use_draw.nesting = nesting if summed else None
        return pointwise(use_draw(model), args, kwargs, summed, nesting)

    with torch.no_grad():
        rows, probe = _common_rows(trace, first)
    sites = _sites(probe)
    summed = [name for name, site in sites.items() if not (site["is_observed"] or name in draws)]
    for name in summed:
        if not (row_wise(sites[name]) and sites[name]["infer"].get("enumerate")):
            raise ValueError(
                f"Site {name!r} has neither data nor posterior draws. Pass its data to the "
                "model, or add its draws; infer_discrete gives those of an enumerated site."
            )
    nesting = plate_depth(sites.values())
    return map_draws(run, draws, count or 1, parallel=parallel, label="scoring")


def _common_rows(trace: Callable[[Values], Trace], draw: Values) -> tuple[Values, Trace]:
    """Rows for the plates that pick theirs at random, so that a column is one observation."""
    probe = trace(draw)
    plates = {name: site for name, site in _random_plates(probe).items() if name not in draw}
    whole = {n: torch.arange(s["fn"].size, device=s["value"].device) for n, s in plates.items()}
    # A model that is handed its batch uses the plate only to scale. All rows then fail to
    # broadcast against that batch, unless it has one row.
    if plates and all(len(site["value"]) > 1 for site in plates.values()):
        with suppress(ValueError, RuntimeError):
            trace(draw | whole).compute_log_prob()
            return whole, probe
    return {name: site["value"] for name, site in plates.items()}, probe


explain_absent_names(globals())
