"""Predictions and pointwise densities, from a guide or from posterior draws."""

import difflib
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine, primitives
from ppl.distributions.masking import masked_log_prob
from ppl.infer.tracing.draws import Values, map_draws
from ppl.poutine.messenger import Messenger
from ppl.poutine.observations import as_tensor
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_factor, site_is_subsample

__all__ = ["Predictive", "log_likelihood"]

_DRAWS_PLATE = "_num_predictive_samples"


def _is_computed(site: Message) -> bool:
    return bool(site["infer"].get("_deterministic")) or site_is_factor(site)


def _is_reparameterized(site: Message) -> bool:
    return bool(site["infer"].get("_reparameterized"))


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


def _plate_depth(sites: Mapping[str, Message]) -> int:
    frames = (frame for site in sites.values() for frame in site["cond_indep_stack"])
    return max((-frame.dim for frame in frames if frame.vectorized), default=0)


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape and shape[0] == 1 else tuple(shape)


class _UseDraw(Messenger):
    """Gives sites their values in one posterior ``draw``, on the rows that the model asks for.

    ``agreed_plates`` already have the rows that the draw was made for. With ``keep_data``,
    observed sites ignore the draw.
    """

    def __init__(
        self, draw: Values, agreed_plates: Collection[str] = (), keep_data: bool = False
    ) -> None:
        self._draw, self._keep_data = draw, keep_data
        self._agreed = set(agreed_plates)  # Plates whose present rows are those of the draw.
        self._indices: dict[str, Tensor] = {}
        self._explicit: set[str] = set()
        self._latest_was_given = False

    def _pyro_sample(self, msg: Message) -> None:
        name, given = msg["name"], msg["name"] in self._draw
        if site_is_subsample(msg):
            if given and msg["value"] is None:
                msg["value"] = self._draw[name]
                self._agreed.add(name)
            return
        if not msg["is_observed"]:
            self._latest_was_given = given
        elif _is_reparameterized(msg):  # It follows the auxiliary site that it is computed from.
            given = given and not self._latest_was_given
        else:
            given = given and not (self._keep_data or _is_computed(msg))
        if given:
            msg["value"] = self._fit(self._draw[name], msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and msg["value"] is not msg["fn"].whole_range:
            self._indices[msg["name"]] = msg["value"]
            if msg["fn"].explicit:
                self._explicit.add(msg["name"])

    def _fit(self, value: Tensor, msg: Message) -> Tensor:
        if not hasattr(msg["fn"], "batch_shape"):
            return value
        name, event_shape = msg["name"], msg["fn"].event_shape
        shape = msg["fn"].batch_shape + event_shape
        for frame in msg["cond_indep_stack"]:
            if not frame.vectorized or frame.name not in self._indices:
                continue
            dim = frame.dim - len(event_shape)
            size = value.shape[dim] if value.dim() >= -dim else 1
            if size == frame.full_size and not (frame.name in self._agreed and size == frame.size):
                value = value.index_select(dim, self._indices[frame.name].to(value.device))
            elif frame.name not in self._agreed | self._explicit:
                raise ValueError(
                    f"The draws of site {name!r} cover {size} of the {frame.full_size} rows of "
                    f"plate {frame.name!r}, which picks its rows at random. Give draws for all "
                    f"rows, or add the rows that were used under the key {frame.name!r}."
                )
        if _without_leading_ones(value.shape) == _without_leading_ones(shape):
            return value.reshape(shape)
        if msg["is_observed"] and value.shape == msg["value"].shape:
            return value
        raise ValueError(
            f"Site {name!r} has shape {tuple(shape)}, but each of its posterior draws has shape "
            f"{tuple(value.shape)}. Draws must be stacked along one leading dim, and a latent for "
            "each row holds only for the rows that it was fitted to: to draw it afresh, leave it "
            "out of the posterior samples, or hide it in the guide with poutine.block."
        )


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

    :param num_samples: the number of draws; ``posterior_samples`` sets it if given.
    :param return_sites: the names to return, ``"_RETURN"`` being the model's result. By default,
        every site that ``posterior_samples`` does not fix; None gives all sites.
    :param parallel: whether to run all draws at once. The model needs no change for that, and
        the results have the same shapes and distribution.
    """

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
        self.return_sites = [return_sites] if isinstance(return_sites, str) else return_sites

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Takes the model's arguments, and returns the draws by site name.

        As in Pyro, each site's batch shape is padded with ones to the model's depth of plates.
        """

        def run(draw: Values) -> Values:
            with poutine.mask(mask=False):  # Tells models that densities are not needed.
                return self._select(self._trace(draw, args, kwargs))

        with torch.no_grad():
            return map_draws(run, self.posterior_samples, self.num_samples, self.parallel)

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Returns the draws in the order of their names."""
        return tuple(value for _, value in sorted(self(*args, **kwargs).items()))

    def get_samples(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The older name for calling this object."""
        return self(*args, **kwargs)

    def _trace(self, draw: Values, args: tuple, kwargs: dict[str, Any]) -> Trace:
        """One run of the model. With a guide, ``draw`` may fix the indices of plates."""
        model, plates = self.model, []
        if self.guide is not None:
            guide_trace = poutine.trace(_UseDraw(draw)(self.guide)).get_trace(*args, **kwargs)
            plates = [name for name, site in guide_trace.nodes.items() if site_is_subsample(site)]
            model = poutine.replay(model, trace=guide_trace)
            drawn = _sites(guide_trace).items()
            draw = draw | {name: site["value"] for name, site in drawn if not site["is_observed"]}
        use_draw = _UseDraw(draw, plates, keep_data=self.guide is not None)
        return poutine.trace(use_draw(model)).get_trace(*args, **kwargs)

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
                if everything or n not in given or _is_computed(site) or _is_reparameterized(site)
            ]
        depth, result = _plate_depth(sites), {}
        for name in names:
            if name not in trace.nodes or name == "_INPUT":
                raise ValueError(
                    f"The return site {name!r} is not in the model. Its sites are "
                    f"{difflib.get_close_matches(name, sites, n=20, cutoff=0.0)}, nearest first."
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
            [_plate_depth(_sites(probe)), *(len(_batch_shape(s)) for s in _sites(probe).values())]
        )

        def latents(draw: Values) -> Values:
            sites = _sites(self._trace({**draw, **rows}, args, kwargs))
            return {
                name: _padded(site["value"], site, depth)
                for name, site in sites.items()
                if not site["is_observed"]
            }

        with poutine.block():
            draws = map_draws(latents, self.posterior_samples, self.num_samples, self.parallel)
        in_plate = primitives.plate(_DRAWS_PLATE, self.num_samples, dim=-depth - 1)(self.model)
        try:
            trace = poutine.trace(_SetValues({**draws, **rows})(in_plate)).get_trace(
                *args, **kwargs
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(_not_vectorised(f"it failed with: {error}")) from error
        for index in {0, self.num_samples - 1}:
            draw = {name: values[index] for name, values in draws.items()}
            single = _UseDraw({**draw, **rows})(self.model)
            with poutine.block():
                _check_draw(
                    trace, poutine.trace(single).get_trace(*args, **kwargs), index, self.num_samples
                )
        return trace


class _SetValues(Messenger):
    def __init__(self, values: Values) -> None:
        self._values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None:
            msg["value"] = self._values.get(msg["name"])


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
        for near in difflib.get_close_matches(name, drawn, n=1, cutoff=0.8):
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


def _log_prob(site: Message) -> Tensor:
    return masked_log_prob(site["fn"], site["value"], site["mask"], *site["args"], **site["kwargs"])


def _check_draw(batched: Trace, single: Trace, index: int, count: int) -> None:
    """Checks that draw ``index`` of ``batched`` is what a run of that draw alone gives."""
    for name, site in _sites(single).items():
        measure = (lambda s: s["value"]) if site["infer"].get("_deterministic") else _log_prob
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
    applied. A plate with a ``subsample_size`` covers all its rows. The other arguments go to the
    model.
    """
    draws, count = _as_draws(posterior_samples)

    def trace(draw: Values) -> Trace:
        return poutine.trace(_UseDraw(draw, keep_data=True)(model)).get_trace(*args, **kwargs)

    def run(draw: Values) -> Values:
        result = {}
        for name, site in _sites(trace(draw | rows)).items():
            if not site["is_observed"] and name not in draw:
                raise ValueError(
                    f"Site {name!r} has neither data nor posterior draws. Pass its data to the "
                    "model, or add its draws; infer_discrete gives those of an enumerated site."
                )
            derived = site["infer"].get("_deterministic") or _is_reparameterized(site)
            if site["is_observed"] and not derived:
                result[name] = _log_prob(site)
        return result

    with torch.no_grad():
        rows = _common_rows(trace, {name: values[0].clone() for name, values in draws.items()})
        return map_draws(run, draws, count or 1, parallel)


def _common_rows(trace: Callable[[Values], Trace], draw: Values) -> Values:
    """Rows for the plates that pick theirs at random, so that a column is one observation."""
    plates = {name: site for name, site in _random_plates(trace(draw)).items() if name not in draw}
    whole = {n: torch.arange(s["fn"].size, device=s["value"].device) for n, s in plates.items()}
    # A model that is handed its batch uses the plate only to scale. All rows then fail to
    # broadcast against that batch, unless it has one row.
    if plates and all(len(site["value"]) > 1 for site in plates.values()):
        with suppress(ValueError, RuntimeError):
            trace(draw | whole).compute_log_prob()
            return whole
    return {name: site["value"] for name, site in plates.items()}
