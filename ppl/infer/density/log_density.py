"""A model's log density as a function of its continuous latents, in unconstrained space."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import Delta, DiscreteHMM, Independent, has_point_mass
from ppl.distributions.transforms import Transform, identity_transform
from ppl.distributions.util import broadcast_shape
from ppl.distributions.validation import is_out_of_bounds
from ppl.infer.density.centring import Pull, from_standard, outline, to_standard
from ppl.infer.density.initialization import InitFn
from ppl.infer.density.prototype import Latent, Survey
from ppl.infer.density.supports import bijection
from ppl.infer.enum import config_enumerate
from ppl.infer.enumeration.marginalize import log_joint_terms
from ppl.infer.tracing.checks import check_site_shape
from ppl.infer.tracing.draws import Given, map_draws
from ppl.infer.tracing.runner import Model
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import (
    batch_shape_of,
    is_subsampled,
    plate_depth,
    sample_sites,
    split_mask,
    unwrap,
)
from ppl.ops.dependence import DependenceTracker
from ppl.ops.precision import has_float64
from ppl.poutine.labels import Labels
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_factor, site_is_subsample

Params = Mapping[str, Tensor]

# Off the start, where a product with a zero would hide a dependence, and then past any hinge.
_PROBE_OFFSETS = (0.03, 3.0, -3.0, 12.0, -12.0)
_ENTRIES_AT_ONCE = 5_000_000
_MIXTURES = torch.distributions.MixtureSameFamily, DiscreteHMM


class UnsupportedModel(ValueError):
    """The model has something that MCMC cannot sample, wherever it starts."""


def _is_continuous(site: Message) -> bool:
    return not (site["infer"].get("enumerate") or site["fn"].support.is_discrete)


def _is_open(site: Message) -> bool:
    return site["value"] is None and not site["is_observed"] and not site_is_subsample(site)


class _Inspect(Messenger):
    """Refuses what MCMC cannot sample, and notes what enumeration needs to know."""

    def __init__(self, method: str) -> None:
        self.nesting, self.enumerates, self._method = 0, False, method
        self.is_mixture = self.has_factor = False

    def _pyro_sample(self, msg: Message) -> None:
        name, self.nesting = msg["name"], max(self.nesting, plate_depth([msg]))
        for frame in msg["cond_indep_stack"]:
            if is_subsampled(frame):
                raise UnsupportedModel(
                    f"Site {name!r} is in the subsampled plate {frame.name!r}, which takes "
                    f"{frame.size} of its {frame.full_size} rows. {self._method} needs all the "
                    "data at once: run the model without a subsample_size or subsample."
                )
        if not _is_open(msg):
            self.is_mixture |= isinstance(unwrap(msg["fn"]), _MIXTURES)
            self.has_factor |= site_is_factor(msg)
            return
        if not hasattr(msg["fn"], "log_prob"):
            raise UnsupportedModel(f"Site {name!r} has no log_prob, so MCMC cannot sample it.")
        if has_point_mass(msg["fn"]) and not isinstance(unwrap(msg["fn"]), Delta):
            raise UnsupportedModel(
                f"The prior of site {name!r}, a {type(unwrap(msg['fn'])).__name__}, gives a single "
                f"value a chance of its own, which {self._method} cannot find by gradients. Write "
                "it as a Bernoulli site that chooses between that value and a continuous site."
            )
        self.enumerates |= bool(msg["infer"].get("enumerate"))
        is_sampled = msg["infer"].get("num_samples") or not msg["infer"].get("enumerate")
        if is_sampled and not _is_continuous(msg):
            raise UnsupportedModel(
                f"Site {name!r} is discrete, and its {type(msg['fn']).__name__} cannot be summed "
                "over all of its values. Observe it, give it a finite support with a Categorical "
                "in a plate, or replace it by a continuous site."
            )


class _Complete(Exception):
    """Leaves a model once every latent has its value."""


class _Constrain(Messenger):
    """Gives each continuous latent its value, by the support that it has in this very run.

    The sites in ``muted`` add nothing to the density. With ``is_plain``, ``params`` are in the
    model's own coordinates, and ``standard`` gets them in the density's.
    """

    def __init__(
        self,
        density: "ModelDensity",
        params: Params,
        values_only: bool = False,
        muted: Collection[str] = (),
        is_plain: bool = False,
    ) -> None:
        self._density, self._params, self._values_only = density, params, values_only
        self._muted, self._is_plain = muted, is_plain
        self.values: dict[str, Tensor] = {}
        self.terms: list[Tensor] = []
        self.standard = dict(params)

    def _pyro_sample(self, msg: Message) -> None:
        if not (_is_open(msg) and _is_continuous(msg)):
            return
        name, density = msg["name"], self._density
        if name not in self._params:
            _refuse_changing_site(name)
        free, transform = self._params[name], density.transform_of(name, msg["fn"].support)
        terms = []
        if name in density.pulls and (prior := outline(msg["fn"])) is not None:
            if self._is_plain:
                self.standard[name] = to_standard(prior, density.pulls[name], free)
            else:
                free, log_sd = from_standard(prior, density.pulls[name], free)
                terms.append(log_sd.expand(free.shape))
        msg["value"] = value = transform(free)
        if value.shape != density.latents[name].shape or (
            name in self.values and not torch.equal(value, self.values[name])
        ):
            raise UnsupportedModel(
                f"The support or shape of site {name!r} depends on a discrete site, so no one "
                "value suits all of its values. Sample on a fixed support, and rescale the draw."
            )
        is_new, self.values[name] = name not in self.values, value
        if name in self._muted:
            msg["mask"] = False
        elif not self._values_only:
            if is_new:  # Sequential enumeration comes here once for each branch.
                self.terms += [*terms, self._log_jacobian(msg, transform, free)]
        elif len(self.values) == len(self._params):
            raise _Complete

    def _pyro_accuracy(self, msg: Message) -> None:
        msg["done"] = True  # Searches and warm-up visit wild points. The draws are checked later.

    def _log_jacobian(self, msg: Message, transform: Transform, free: Tensor) -> Tensor:
        term = transform.log_abs_det_jacobian(free, msg["value"])
        unused = self._density.unused.get(msg["name"])
        if unused is None:
            return term
        # Nothing else holds these entries, and under a flat prior they would wander for ever.
        is_idle = unused & ~torch.as_tensor(split_mask(msg)[1], device=unused.device)
        term, anchor = (x.reshape(*unused.shape, -1).sum(-1) for x in (term, free * free / -2))
        return torch.where(is_idle, anchor, term)


def _refuse_changing_site(name: str) -> NoReturn:
    raise UnsupportedModel(
        f"Site {name!r} occurs in some runs of the model only, but MCMC needs the same continuous "
        "latents in each. Sample it in every run, and choose with torch.where."
    )


class ModelDensity:
    """The log joint of a model with its arguments, discrete sites summed out.

    MCMC, ``ppl.fit`` and the Laplace approximation all work on it.
    :meth:`draw_start` comes first: it finds the sites. ``transforms`` map them to unconstrained
    space, and leave the others as they are; without any, each support has its own bijection.
    """

    def __init__(
        self,
        model: Model,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        transforms: Mapping[str, Transform] | None = None,
        max_plate_nesting: int | None = None,
        method: str = "MCMC",
    ) -> None:
        self.method = method  # Its user, for messages.
        self._plain_model, self._args, self._kwargs = model, args, kwargs
        self._given, self._nesting, self._enumerates = transforms, max_plate_nesting, False
        self.latents: dict[str, Latent] = {}
        #: For a masked site, the entries that the rest of the model does not read either.
        self.unused: dict[str, Tensor] = {}
        self._has_masks = self.is_numerical = False
        #: The hierarchical sites whose coordinates are standardised: see centring.py.
        self.pulls: dict[str, Pull] = {}
        #: Whether the model has components that could swap labels, and whether it has a factor.
        self.is_mixture = self.has_factor = False

    def with_pulls(self, pulls: Mapping[str, Pull]) -> "ModelDensity":
        """The same posterior in other coordinates."""
        other = copy.copy(self)
        other.pulls = dict(pulls)
        return other

    @property
    def _model(self) -> Model:
        return config_enumerate(self._plain_model)  # Which could not be pickled.

    @property
    def labels(self) -> dict[str, Labels | None]:
        """Those of each plate that holds latents."""
        return {plate.name: plate.labels for x in self.latents.values() for plate in x.plates}

    def transform_of(self, name: str, support: Any) -> Transform:
        """The map from unconstrained space to a site's values."""
        if self._given is None:
            return bijection(support)
        return self._given[name].inv if name in self._given else identity_transform

    def moves(self, name: str) -> bool:
        """Whether a site's transform depends on other latents."""
        return name in self.pulls or (self._given is None and self.latents[name].moving)

    def draw_start(self, init_strategy: InitFn) -> dict[str, Tensor]:
        """Runs the model with the values that the strategy chooses; gives them unconstrained."""
        inspect, survey = _Inspect(self.method), Survey(init_strategy)
        try:
            survey.run(inspect(self._model), self._args, self._kwargs)
        except (ValueError, RuntimeError) as error:
            error.add_note(f"This happened after the sites {list(survey.sites)} were started.")
            raise
        if survey.problems:
            raise UnsupportedModel(survey.problems[0].replace("init_loc_fn", "init_strategy"))
        sites = {name: site for name, site in survey.sites.items() if _is_continuous(site)}
        if not self.latents:
            self.latents = {name: survey.latents[name] for name in sites}
            self._enumerates, self.has_factor = inspect.enumerates, inspect.has_factor
            self.is_mixture = inspect.is_mixture or inspect.enumerates
            self._nesting = inspect.nesting if self._nesting is None else self._nesting
            self._has_masks, self.is_numerical = any(_tensor_masks(sites)), survey.is_numerical
        for name in sites.keys() ^ self.latents.keys():
            _refuse_changing_site(name)
        free = {
            name: self.transform_of(name, site["fn"].support).inv(site["value"]).detach()
            for name, site in sites.items()
        }
        return self.standardise(free)

    def standardise(self, plain: Params) -> dict[str, Tensor]:
        """A point of the model's own unconstrained coordinates, in those of this density."""
        handler = _Constrain(self, plain, values_only=True, is_plain=True)
        if self.pulls:
            with torch.no_grad(), poutine.block(), suppress(_Complete):
                handler(self._model)(*self._args, **self._kwargs)
        return handler.standard

    def children_slopes(self, params: Params, names: Collection[str]) -> dict[str, Tensor]:
        """The gradient for the named sites, without that of their own priors."""
        probe = {name: x.detach().requires_grad_(name in names) for name, x in params.items()}
        with torch.enable_grad(), poutine.block():
            handler = _Constrain(self, probe, muted=names)
            total = _add_up([*self._terms(handler), *handler.terms])
            if not total.requires_grad:
                return {name: torch.zeros_like(probe[name]) for name in names}
            slopes = torch.autograd.grad(total, [probe[x] for x in names], materialize_grads=True)
        return dict(zip(names, slopes, strict=True))

    def find_unused(self, params: Params) -> None:
        """Notes the entries that are always masked, and on which the density does not depend."""
        masks = self._fixed_masks(params) if self._has_masks else {}
        unused = {name: ~mask for name, mask in masks.items()}
        for offset in _PROBE_OFFSETS if masks else ():
            probe = {
                name: (x + (offset if name in masks else _PROBE_OFFSETS[0])).requires_grad_()
                for name, x in params.items()
            }
            for name, slope in self._slopes(probe, masks).items():
                is_read = slope.nan_to_num() != 0
                unused[name] &= ~is_read.reshape(*masks[name].shape, -1).any(-1)
        self.unused = unused

    def _fixed_masks(self, params: Params) -> dict[str, Tensor]:
        """A mask that depends on latents is part of the posterior, and marks no padding."""
        with DependenceTracker() as tracker:
            for name, value in params.items():
                tracker.name(value, name)
            nodes = self.trace(params).nodes
            masks = dict(_tensor_masks({name: nodes[name] for name in params}))
        return {name: mask for name, mask in masks.items() if not tracker.sources(mask)}

    def _slopes(self, probe: Params, names: Collection[str]) -> dict[str, Tensor]:
        """The gradient for the named sites without Jacobians, or none where there is no density."""
        with torch.enable_grad(), poutine.block():
            try:
                total = _add_up(self._terms(_Constrain(self, probe)))
            except (ValueError, RuntimeError) as error:
                if not is_out_of_bounds(error):
                    raise
                return {}
            if not total.requires_grad:
                return {}
            slopes = torch.autograd.grad(total, [probe[x] for x in names], materialize_grads=True)
        return dict(zip(names, slopes, strict=True))

    def __call__(self, params: Params, audit: bool = False) -> Tensor:
        """The log density of unconstrained ``params``, Jacobians included, in float64."""
        handler = _Constrain(self, params)
        terms = self._terms(handler, audit)
        for name in params.keys() - handler.values.keys():
            _refuse_changing_site(name)
        return _add_up([*terms, *handler.terms])

    def _terms(self, handler: _Constrain, audit: bool = False) -> list[Tensor]:
        model = handler(self._model)
        if self._enumerates:
            assert self._nesting is not None
            return log_joint_terms(model, self._nesting, self._args, self._kwargs, audit)
        sites = sample_sites(poutine.trace(model).get_trace(*self._args, **self._kwargs))
        for site in sites.values() if audit else ():
            _check_not_crossed(site)
        return [_entries(site) for site in sites.values()]

    def trace(self, params: Params) -> Trace:
        """A run at ``params``, with discrete sites drawn from their priors."""
        with poutine.block():
            model = _Constrain(self, params)(self._model)
            return poutine.trace(model).get_trace(*self._args, **self._kwargs)

    def constrain(self, draws: Params) -> dict[str, Tensor]:
        """The sites' values for unconstrained draws, which have one leading dim."""
        count = len(next(iter(draws.values())))
        with torch.no_grad(), poutine.block():
            if count and any(map(self.moves, draws)):
                tensors = [x[0] for x in draws.values()] + [x[0] for x in self.pulls.values()]
                rows = max(_ENTRIES_AT_ONCE // max(sum(map(Tensor.numel, tensors)), 1), 1)
                parts = [
                    map_draws(
                        self._values,
                        {name: x[start : start + rows] for name, x in draws.items()},
                        min(rows, count - start),
                        parallel=True,
                    )
                    for start in range(0, count, rows)
                ]
                return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            return {
                name: self.transform_of(name, self.latents[name].support)(free)
                for name, free in draws.items()
            }

    def check_accuracy(self, draws: Params) -> None:
        """Has any ODE solver in the model check itself at some constrained draws."""
        count = min(map(len, draws.values()), default=0) if self.is_numerical else 0
        for row in range(0, count, 1 + count // 10):
            with torch.no_grad(), poutine.block(), Given({n: x[row] for n, x in draws.items()}):
                self._plain_model(*self._args, **self._kwargs)

    def unconstrain(self, values: Params) -> dict[str, Tensor] | None:
        """The inverse of :meth:`constrain`; None if a site is missing or its support moves."""
        if any(self.moves(name) or name not in values for name in self.latents):
            return None
        return {n: self.transform_of(n, x.support).inv(values[n]) for n, x in self.latents.items()}

    def _values(self, params: Params) -> dict[str, Tensor]:
        handler = _Constrain(self, params, values_only=True)
        try:
            handler(self._model)(*self._args, **self._kwargs)
        except _Complete:
            return handler.values
        _refuse_changing_site(min(params.keys() - handler.values.keys()))


def _entries(site: Message) -> Tensor:
    """A site's terms, with the sum of a ``to_event`` left to be taken in float64 like the rest."""
    if not (isinstance(site["mask"], Tensor) or isinstance(site["scale"], Tensor)):
        while type(site["fn"]) in (Independent, torch.distributions.Independent):
            site = site | {"fn": site["fn"].base_dist}
    return scaled(log_density(site), site)


def _total(term: Tensor) -> Tensor:
    return (term if term.is_cpu or has_float64(term.device) else term.cpu()).sum(
        dtype=torch.float64
    )


def _add_up(terms: list[Tensor]) -> Tensor:
    """Sums in float64, as differences of a large float32 total would be too coarse."""
    first, *rest = map(_total, terms or [torch.zeros(())])
    return sum(rest, first)


def _tensor_masks(sites: Mapping[str, Message]) -> Iterator[tuple[str, Tensor]]:
    for name, site in sites.items():
        mask, shape = split_mask(site)[1], site["fn"].batch_shape
        if isinstance(mask, Tensor) and broadcast_shape(mask.shape, shape) == shape:
            yield name, mask.expand(shape)


def _check_not_crossed(site: Message) -> None:
    """MCMC needs no plates, but a column against a row scores each datum once for every row."""
    if site["is_observed"] and isinstance(site["value"], Tensor):
        try:
            shape = batch_shape_of(site)
        except ValueError:
            return  # Scoring reports this.
        events = math.prod(getattr(site["fn"], "event_shape", ()))
        if len(shape) > 1 and 1 < shape[-1] == shape[-2] == site["value"].numel() // max(events, 1):
            check_site_shape(site, None)
