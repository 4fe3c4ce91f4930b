"""What all autoguides share: finding the latent sites, and visiting them in their plates."""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine, primitives
from ppl.distributions import Delta
from ppl.distributions.transforms import Transform
from ppl.distributions.util import sum_rightmost
from ppl.infer.autoguide.dependence import HIDDEN
from ppl.infer.autoguide.initialization import InitFn, init_to_feasible
from ppl.infer.autoguide.prototype import Latent, Plate, Survey
from ppl.infer.autoguide.supports import bijection
from ppl.nn.module import PyroModule
from ppl.params import get_param_store
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample
from ppl.util import get_rng_state, set_rng_state

Values = dict[str, Tensor]


class Visit(NamedTuple):
    """A latent site as it stands in one call of a guide."""

    latent: Latent
    transform: Transform | None
    mask: Tensor | None
    rows: tuple[tuple[int, Tensor], ...]  # The dim and indices of each subsampled plate.

    def select(self, whole: Tensor, event_dim: int | None = None) -> Tensor:
        """The rows of this call, from a tensor that covers whole plates."""
        for dim, index in self.rows:
            offset = self.latent.free_event_dim if event_dim is None else event_dim
            whole = whole.index_select(dim - offset, index.to(whole.device))
        return whole

    def constrain(self, free: Tensor) -> Tensor:
        return free if self.transform is None else self.transform(free)

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor:
        """The batch-shaped log determinant of the map from ``free`` to ``value``."""
        batch_shape = value.shape[: value.dim() - self.latent.event_dim]
        if self.transform is None:
            return value.new_zeros(batch_shape)
        term = self.transform.log_abs_det_jacobian(free, value)
        term = sum_rightmost(term, self.latent.event_dim - self.transform.codomain.event_dim)
        return term if term.shape == batch_shape else term.expand(batch_shape)

    def emit(self, value: Tensor, log_density: Tensor | float = 0.0) -> Tensor:
        """Records ``value`` as the guide's draw of this site."""
        return primitives.sample(self.latent.name, Delta(value, log_density, self.latent.event_dim))


@dataclass
class _Run:
    """The state of one call, which the parts of a composite guide share."""

    root: "AutoGuide"
    whole: bool  # Whether to ignore subsampling.
    plates: dict[str, primitives.plate] = field(default_factory=dict)
    values: Values = field(default_factory=dict)

    def open(self, plate: Plate, **subsampling: Any) -> primitives.plate:
        """The run's one plate of this name, made on first use."""
        if plate.name not in self.plates:
            if self.whole:
                subsampling = {}
            elif not subsampling and plate.subsample_size is not None:
                subsampling = {"subsample_size": plate.subsample_size}
            size = None if plate.size < 0 else plate.size
            made = primitives.plate(plate.name, size, dim=plate.dim, **subsampling)
            self.plates[plate.name] = made
        opened = self.plates[plate.name]
        if opened.dim is None:  # One from create_plates must land where the model's does.
            opened.dim = plate.dim
        return opened

    def visit(
        self, draw: "Draw", latent: Latent, transform: Transform | None, mask: Tensor | None
    ) -> Tensor:
        plates = [self.open(plate) for plate in latent.plates]
        rows = tuple(_rows(plate, latent) for plate in plates if not plate._is_whole)
        value = _inside(plates, draw, Visit(latent, transform, mask, rows))
        self.values[latent.name] = value
        return value


Draw = Callable[[Visit], Tensor]
_RUN: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("autoguide_run", default=None)


def _rows(plate: primitives.plate, latent: Latent) -> tuple[int, Tensor]:
    index = plate.indices
    if not isinstance(index, Tensor) or index.dim() != 1 or index.is_floating_point():
        raise ValueError(
            f"The guide holds site {latent.name!r} for each row of plate {plate.name!r}, so that "
            "plate needs a vector of row numbers as subsample=."
        )
    assert plate.dim is not None
    return plate.dim, index


def _inside(plates: Sequence[primitives.plate], draw: Draw, visit: Visit) -> Tensor:
    if not plates:
        return draw(visit)
    with plates[0]:
        return _inside(plates[1:], draw, visit)


class _Finished(BaseException):
    """Ends a run of the model early. Not an ``Exception``, which the model might catch."""


class _Follower(Messenger):
    """Runs the model to learn each site's present support, mask and rows, and draws it there.

    The model's own sites are blocked; the guide's go to the handlers that were active outside.
    """

    def __init__(self, latents: Iterable[Latent], run: _Run, draw: Draw) -> None:
        super().__init__()
        self.pending = {latent.name: latent for latent in latents}
        self._plates = {p.name: p for latent in self.pending.values() for p in latent.plates}
        self._run, self._draw = run, draw
        self._outside = contextvars.copy_context()

    def follow(self, model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        with suppress(_Finished), poutine.block(), self:
            model(*args, **kwargs)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if name in self._plates:
                self._share_rows(self._plates[name], msg)
        elif name in self.pending:
            latent = self.pending.pop(name)
            if missing := sorted(latent.parents - self._run.values.keys()):
                raise ValueError(
                    f"The support of site {name!r} depends on {missing}, which the guide has not "
                    "drawn yet. In an AutoGuideList, append the part that draws them first."
                )
            transform = bijection(msg["fn"].support) if latent.moving else latent.transform
            mask = msg["mask"] if latent.masked and isinstance(msg["mask"], Tensor) else None
            msg["value"] = self._outside.run(self._run.visit, self._draw, latent, transform, mask)
            if not self.pending:
                raise _Finished
        elif msg["value"] is None:
            msg["value"] = self._run.values.get(name)

    def _share_rows(self, plate: Plate, msg: Message) -> None:
        if msg["fn"].size != plate.size:
            raise ValueError(
                f"Plate {plate.name!r} now has size {msg['fn'].size}, but the guide holds latent "
                f"values for {plate.size} rows. Build a new guide for other rows."
            )
        explicit = msg["value"] is not None and not self._run.whole
        how = (
            {"subsample": msg["value"]}
            if explicit
            else {"subsample_size": msg["fn"].subsample_size}
        )
        opened = self._outside.run(self._run.open, plate, **how)
        if not explicit:
            msg["value"] = opened.indices


class AutoGuide(PyroModule):
    """The base of guides that are built from the model at their first call.

    ``create_plates`` takes the model's arguments and returns a plate or a list of plates, which
    the guide uses in place of the ones that it would make.
    """

    init_loc_fn: InitFn = staticmethod(init_to_feasible)

    def __init__(
        self, model: Callable[..., Any], *, create_plates: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(name=type(self).__name__)
        # Tuples keep torch from adopting these as submodules, with their parameters.
        self._model = (model,)
        self._owner: tuple[AutoGuide, ...] = ()
        self.create_plates = create_plates
        self._latents: tuple[Latent, ...] = ()
        self._ready = False
        self._followed: tuple[Callable[..., Any], tuple, dict[str, Any]] | None = None

    @property
    def model(self) -> Callable[..., Any]:
        """The model that this guide approximates."""
        return self._model[0]

    @property
    def plates(self) -> dict[str, primitives.plate]:
        """The plates that hold latent sites, by name: during a call, the ones of that call."""
        run = self._current_run()
        if run is not None:
            return self._open_plates(run)
        with poutine.block():
            return self._open_plates(_Run(self._root, whole=False))

    @property
    def prototype_trace(self) -> poutine.Trace | None:
        """The latent sites at their starting values, or None before the first call."""
        if not self._ready:
            return None
        with poutine.block(), poutine.trace() as tracer:
            run = _Run(self, whole=True)
            for latent in self._sites():
                run.visit(_emit_start, latent, None, None)
        return poutine.util.prune_subsample_sites(tracer.trace)

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Calls the guide, and returns the values in the order of their names."""
        return tuple(value for _, value in sorted(self(*args, **kwargs).items()))

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """Draws the joint auxiliary latent, for guides that have one."""
        return None

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The median of each latent site, for all rows of its plates."""
        raise NotImplementedError(f"{type(self).__name__} has no median().")

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        """Finds the latent sites. Subclasses extend this to create their parameters."""
        model = self.model
        survey = Survey(self.init_loc_fn).run(model, args, kwargs)
        latents = self._choose(survey)
        run = self._current_run()
        if self._owner and not survey.sees_all():
            # A part sees the model through poutine.block; the whole guide's model hides nothing.
            model, names = self._root.model, [latent.name for latent in latents]
            survey = Survey(self.init_loc_fn, names, run.values if run else None)
            survey.run(model, args, kwargs)
            latents = [survey.latents[name] for name in names]
        for latent in latents:
            _check_parents(latent, survey)
        if survey.problems:
            raise ValueError(survey.problems[0])
        with poutine.block():
            given = self._given_plates(args, kwargs)
        for latent in latents:
            for plate in latent.plates:
                if plate.name in given and given[plate.name].size != plate.size:
                    raise ValueError(
                        f"create_plates gives plate {plate.name!r} size {given[plate.name].size}, "
                        f"but the model gives it size {plate.size}."
                    )
        self._latents = tuple(latent.subsampled_in(given) for latent in latents)
        follow = any(
            latent.moving
            or (latent.masked and latent.mask is None)
            or any(
                p.subsample_size and p.name in survey.indices.keys() - given for p in latent.plates
            )
            for latent in self._latents
        )
        self._followed = (model, args, kwargs) if follow else None

    def _choose(self, survey: Survey) -> list[Latent]:
        """The sites that this guide draws. Enumerated ones are left to the model."""
        chosen = [
            latent
            for name, latent in survey.latents.items()
            if not survey.sites[name]["infer"].get("enumerate")
        ]
        for latent in chosen:
            if latent.support.is_discrete:
                raise ValueError(
                    f"{type(self).__name__} cannot draw the discrete site {latent.name!r}. If it "
                    "is data, pass it as obs=. If it is latent, sum it out with TraceEnum_ELBO and "
                    "infer={'enumerate': 'parallel'}, or hide it with poutine.block."
                )
        return chosen

    def _prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._ready:
            return
        prefix = f"{self._pyro_name}."
        resuming = any(name.startswith(prefix) for name in get_param_store())
        random_state = get_rng_state() if resuming else None
        self._setup_prototype(*args, **kwargs)
        self._ready = True
        if random_state is not None:
            # The stored values replace the starting ones, and a resumed fit must meet the
            # random numbers that an unbroken one would.
            set_rng_state(random_state)

    @property
    def _root(self) -> "AutoGuide":
        return self._owner[0]._root if self._owner else self

    def _current_run(self) -> _Run | None:
        run = _RUN.get()
        return run if run is not None and run.root is self._root else None

    @contextmanager
    def _running(self, args: tuple, kwargs: dict[str, Any], whole: bool = False) -> Iterator[_Run]:
        run = self._current_run()
        if run is not None:
            yield run
            return
        run = _Run(self._root, whole)
        if not whole and self._root.create_plates is not None:
            run.plates.update(self._given_plates(args, kwargs))
        token = _RUN.set(run)
        try:
            yield run
        finally:
            _RUN.reset(token)

    def _given_plates(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, primitives.plate]:
        create = self._root.create_plates
        made = [] if create is None else create(*args, **kwargs)
        plates = list(made) if isinstance(made, list | tuple) else [made]
        if not all(isinstance(plate, primitives.plate) for plate in plates):
            raise TypeError(f"create_plates must return a plate or a list of plates, not {made!r}.")
        return {plate.name: plate for plate in plates}

    def _sites(self) -> Sequence[Latent]:
        return self._latents

    def _open_plates(self, run: _Run) -> dict[str, primitives.plate]:
        for latent in self._sites():
            for plate in latent.plates:
                run.open(plate)
        return run.plates

    def _create_plates(self, *args: Any, **kwargs: Any) -> dict[str, primitives.plate]:
        """The plates of one call, for subclasses that place their own sample statements."""
        with self._running(args, kwargs) as run:
            return self._open_plates(run)

    def _visit(self, draw: Draw, args: tuple, kwargs: dict[str, Any]) -> Values:
        """Calls ``draw`` for each latent site, in the model's order and inside its plates."""
        with self._running(args, kwargs) as run:
            if self._followed is None or (run.whole and not self._has_moving_support()):
                return {
                    latent.name: run.visit(draw, latent, latent.transform, latent.mask)
                    for latent in self._latents
                }
            model, first_args, first_kwargs = self._followed
            follower = _Follower(self._latents, run, draw)
            # Programs call guide() and guide.median() without the model's arguments. In a fit,
            # though, no arguments may stand for the model's defaults.
            if args or kwargs or not (first_args or first_kwargs):
                follower.follow(model, args, kwargs)
            elif run.whole:
                follower.follow(model, first_args, first_kwargs)
            else:
                try:
                    follower.follow(model, args, kwargs)
                except (TypeError, AttributeError):
                    follower.follow(model, first_args, first_kwargs)
            for latent in follower.pending.values():  # Such as the imputed part of absent data.
                if latent.moving:
                    raise ValueError(
                        f"The model did not reach site {latent.name!r} this time, so its support "
                        "is unknown. An autoguide needs the same latent sites at every call."
                    )
                run.visit(draw, latent, latent.transform, latent.mask)
            return {latent.name: run.values[latent.name] for latent in self._latents}

    def _has_moving_support(self) -> bool:
        return any(latent.moving for latent in self._latents)

    @contextmanager
    def _summarising(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[_Run]:
        """A call that covers whole plates, unseen by handlers and by autograd."""
        with poutine.block(), self._running(args, kwargs, whole=True) as run:
            self._prepare(args, kwargs)
            with torch.no_grad():
                yield run

    def _constrain(self, free: Values, args: tuple, kwargs: dict[str, Any]) -> Values:
        """Maps one unconstrained value of every site onto its support."""
        with self._summarising(args, kwargs):
            return self._visit(lambda v: v.constrain(free[v.latent.name]).clone(), args, kwargs)


def _emit_start(visit: Visit) -> Tensor:
    latent = visit.latent
    return visit.emit(latent.start if latent.transform is None else latent.transform(latent.start))


def _check_parents(latent: Latent, survey: Survey) -> None:
    if HIDDEN in latent.parents:
        raise ValueError(
            f"The support of site {latent.name!r} depends on a random value that is hidden from "
            "this guide. Put the guides of both sites in one AutoGuideList of the whole model."
        )
    for name in sorted(latent.parents):
        if survey.sites[name]["infer"].get("enumerate"):
            raise ValueError(
                f"The support of site {latent.name!r} depends on the enumerated site {name!r}, so "
                "no one value suits all its cases. Draw the site on a fixed support and rescale it."
            )
