"""Guides made of parts, and the parts that are not continuous autoguides."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine, primitives
from ppl.distributions import Bernoulli, Categorical, OneHotCategorical, constraints
from ppl.infer.autoguide.base import AutoGuide
from ppl.infer.autoguide.call import Values, Visit
from ppl.infer.autoguide.mean_field import attach, fetch
from ppl.infer.density.prototype import Latent, Survey
from ppl.nn.module import PyroParam
from ppl.poutine.runtime import Message


class AutoCallable(AutoGuide):
    """Makes a hand-written ``guide``, and optionally its ``median``, a part of a list."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        median: Callable[..., Values] | None = None,
    ) -> None:
        super().__init__(model)
        self._guide, self._median = guide, median

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Runs the guide, and returns the dict that it returns, if any."""
        with self._running(args, kwargs) as run, _Recorder(run.values):
            result = self._guide(*args, **kwargs)
        return result if isinstance(result, dict) else {}

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """What the ``median`` function returns; without one, no sites."""
        return {} if self._median is None else self._median(*args, **kwargs)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """No sites: the quantiles of a hand-written guide are unknown."""
        return {}


class _Recorder(poutine.Messenger):
    """Notes the values drawn, on which the supports of later parts may depend."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def _pyro_post_sample(self, msg: Message) -> None:
        self._values[msg["name"]] = msg["value"]


class AutoGuideList(AutoGuide, nn.ModuleList):
    """Runs several guides in order, each for some of the sites, with one set of plates.

    Give each part its sites with ``poutine.block(model, expose=[...])``.
    """

    def append(self, part: Callable[..., Any]) -> "AutoGuideList":
        """Adds an autoguide, or any callable with the model's arguments."""
        if not isinstance(part, AutoGuide):
            part = AutoCallable(self.model, part)
        if part._owner or part is self:
            raise ValueError(f"This {type(part).__name__} is already a part of an AutoGuideList.")
        if part.create_plates is not None:
            raise ValueError("Parts share their plates: give create_plates to the AutoGuideList.")
        part._owner = (self,)
        setattr(self, str(len(self)), part)
        return self

    def add(self, part: Callable[..., Any]) -> None:
        """The older name of :meth:`append`."""
        self.append(part)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        """Each part finds its own sites."""

    def _sites(self) -> list[Latent]:
        parts = (part for part in self if isinstance(part, AutoGuide))
        return [latent for part in parts for latent in part._sites()]

    def _gather(self, ask: Callable[[Any], Values], known: Values) -> Values:
        result: Values = {}
        for part in self:
            values = ask(part)
            if twice := sorted(values.keys() & result.keys()):
                raise ValueError(
                    f"Two parts of the guide draw {twice}. Hide each site from all parts but one, "
                    "with poutine.block."
                )
            result.update(values)
            known.update(result)
        return result

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Runs every part, and returns their values by name."""
        self._prepare(args, kwargs)
        with self._running(args, kwargs) as run:
            return self._gather(lambda part: part(*args, **kwargs), run.values)

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The medians of all parts."""
        with self._summarising(args, kwargs) as run:
            return self._gather(lambda part: part.median(*args, **kwargs), run.values)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """The quantiles of all parts."""
        return self._gather(lambda part: part.quantiles(quantiles, *args, **kwargs), {})


class AutoDiscreteParallel(AutoGuide):
    """Independent distributions for the sites that the model marks for parallel enumeration.

    They may be Bernoulli, categorical or one-hot categorical. Each starts at its prior, and has
    the parameter ``AutoDiscreteParallel.<site>_probs``.
    """

    def _choose(self, survey: Survey) -> list[Latent]:
        chosen, self._families, self._new = [], {}, {}
        for name, site in survey.sites.items():
            if site["infer"].get("enumerate") != "parallel":
                continue
            fn = site["fn"]
            families = (Bernoulli, Categorical, OneHotCategorical)
            family = next((family for family in families if isinstance(fn, family)), None)
            if family is None:
                raise NotImplementedError(
                    f"AutoDiscreteParallel cannot draw site {name!r}, a {type(fn).__name__}. "
                    "Hide it with poutine.block, and the model will sum it out."
                )
            latent = survey.latents[name]
            self._families[name] = family, site["infer"].copy()
            constraint = constraints.unit_interval if family is Bernoulli else constraints.simplex
            self._new[name] = PyroParam(
                latent.tile(_interior(fn.probs.detach(), family)), constraint
            )
            chosen.append(latent)
        if not chosen:
            raise ValueError(
                "AutoDiscreteParallel found no site with infer={'enumerate': 'parallel'}. Mark "
                "the discrete sites so, or wrap the model in config_enumerate."
            )
        return chosen

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self._paths = {name: attach(self, f"{name}_probs", new) for name, new in self._new.items()}
        del self._new

    def _distribution(self, visit: Visit) -> Any:
        name = visit.latent.name
        return self._families[name][0](visit.select(fetch(self, self._paths[name])))

    def _draw(self, visit: Visit) -> Tensor:
        name = visit.latent.name
        with poutine.mask(mask=True if visit.mask is None else visit.mask):
            infer = self._families[name][1].copy()
            return primitives.sample(name, self._distribution(visit), infer=infer)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draws or enumerates every discrete site, and returns the values by name."""
        self._prepare(args, kwargs)
        return self._visit(self._draw, args, kwargs)

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The most probable value of each site, as categories have no order."""

        def mode(visit: Visit) -> Tensor:
            fn = self._distribution(visit)
            return (fn.probs > 0.5).to(fn.probs) if isinstance(fn, Bernoulli) else fn.mode

        with self._summarising(args, kwargs):
            return self._visit(mode, args, kwargs)

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """No sites, as categories have no order."""
        return {}


def _interior(probs: Tensor, family: type) -> Tensor:
    """Keeps probabilities off 0 and 1, where no gradient could move them."""
    tiny = torch.finfo(probs.dtype).eps
    probs = probs.clamp(tiny, 1 - tiny)
    return probs if family is Bernoulli else probs / probs.sum(-1, keepdim=True)
