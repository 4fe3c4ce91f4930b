"""What all autoguides share: finding the latent sites, and visiting them in their plates."""

import contextvars
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ppl import poutine, primitives
from ppl.distributions import Delta, ImproperUniform, has_point_mass
from ppl.infer.autoguide.call import Draw, Follower, GuideCall, Values, Visit
from ppl.infer.density.initialization import InitFn, InitMessenger, init_to_feasible
from ppl.infer.density.prototype import Latent, Survey
from ppl.infer.tracing.sites import unwrap
from ppl.nn.module import PyroModule, pyro_method
from ppl.ops.dependence import HIDDEN
from ppl.params import get_param_store
from ppl.poutine.labels import Labels
from ppl.util import get_rng_state, set_rng_state

_RUN: contextvars.ContextVar[GuideCall | None] = contextvars.ContextVar(
    "autoguide_run", default=None
)
_SETUP_LOCK = threading.RLock()


class AutoGuide(PyroModule):
    """The base of guides that are built from the model at their first call.

    ``create_plates`` takes the model's arguments and returns a plate or a list of plates, which
    the guide uses in place of the ones that it would make.
    """

    init_loc_fn: InitFn = staticmethod(init_to_feasible)
    _was_loaded = False
    _early_state: Values | None = None  # Loaded before the first call made the parameters.

    def __init__(
        self, model: Callable[..., Any], *, create_plates: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(name=type(self).__name__)
        # Tuples keep torch from adopting these as submodules, with their parameters.
        self._model = (model,)
        self._owner: tuple[AutoGuide, ...] = ()
        self.create_plates = create_plates
        self._latents: tuple[Latent, ...] = ()
        self._surveyed = False
        self._ready = False  # Whether the parameters exist too.
        self._followed: tuple[Callable[..., Any], tuple, dict[str, Any]] | None = None

    @property
    def model(self) -> Callable[..., Any]:
        """The model that this guide approximates."""
        return self._model[0]

    @property
    def latent_sites(self) -> Sequence[Latent]:
        """What is known of each site that the guide draws; nothing before the first call."""
        return self._sites()

    @property
    def fitted_labels(self) -> dict[str, Labels | None]:
        """The labels of its plates' rows, unless its values were loaded, for unknown rows."""
        plates = (plate for latent in self._sites() for plate in latent.plates)
        return {} if self._was_loaded else {plate.name: plate.labels for plate in plates}

    @property
    def plates(self) -> dict[str, primitives.plate]:
        """The plates that hold latent sites, by name: during a call, the ones of that call."""
        run = self._current_run()
        if run is not None:
            return self._open_plates(run)
        with poutine.block():
            return self._open_plates(GuideCall(self._root, whole=False))

    @property
    def prototype_trace(self) -> poutine.Trace | None:
        """The latent sites, with flat priors and starting values; None before the first call."""
        if not (self._surveyed or self._ready):
            return None
        with poutine.block(), poutine.trace() as tracer:
            run = GuideCall(self, whole=True)
            for latent in self._sites():
                run.visit(_declare_start, latent, None, None)
        return poutine.util.prune_subsample_sites(tracer.trace)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._running(args, kwargs):
            return super().__call__(*args, **kwargs)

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
        self._surveyed = True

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
            fn = unwrap(survey.sites[latent.name]["fn"])
            if has_point_mass(fn) and not isinstance(fn, Delta):
                raise ValueError(
                    f"{type(self).__name__} cannot draw site {latent.name!r}: its "
                    f"{type(fn).__name__} has a point mass, which a continuous guide never hits. "
                    "Write it as an enumerated Bernoulli site times a continuous one."
                )
        return chosen

    def _prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._ready:
            return
        with _SETUP_LOCK:
            if not self._surveyed:
                self._set_up(args, kwargs)
            if self._early_state is not None:
                self._load_early_state(self._early_state)
            self._ready = True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if not (self._surveyed or self._ready):
            self._keys_before_setup = set(super().state_dict())
            present = {prefix + key for key in self._keys_before_setup}
            parts = tuple(f"{prefix}{k}." for k, x in self.named_children() if _holds_guide(x))
            early = [
                key
                for key in state_dict
                if key.startswith(prefix) and not key.startswith(parts) and key not in present
            ]
            values = {key.removeprefix(prefix): state_dict.pop(key) for key in early}
            self._early_state = copy.deepcopy(values) or self._early_state
        super()._load_from_state_dict(state_dict, prefix, *args)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Torch's, with any values that were loaded and still await the first call."""
        state = super().state_dict(*args, **kwargs)
        for key, value in (self._early_state or {}).items():
            state[kwargs.get("prefix", "") + key] = value
        return state

    @pyro_method
    def _load_early_state(self, state: Values) -> None:
        with poutine.block():  # The store has its say first, so that the loaded values prevail.
            list(self.named_pyro_params())
        missing, unknown = self.load_state_dict(state, strict=False)
        missing = [key for key in missing if key not in self._keys_before_setup]
        if missing or unknown:
            raise ValueError(
                f"The state_dict that was loaded into {type(self).__name__} does not fit its "
                f"model: it lacks {missing} and has no use for {unknown}. Make the first call "
                "with the same kind of arguments, data included, as in the fit that was saved."
            )
        self._early_state, self._was_loaded = None, True

    def _is_resuming(self) -> bool:
        return any(name.startswith(f"{self._pyro_name}.") for name in get_param_store())

    def _set_up(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self._was_loaded = self._is_resuming()
        random_state = get_rng_state() if self._was_loaded else None
        tables: tuple[dict[str, Any], ...] = (self._parameters, self._modules, self._pyro_params)
        before = [set(table) for table in tables]
        try:
            self._setup_prototype(*args, **kwargs)
        except BaseException:
            self._surveyed = False
            for table, keys in zip(tables, before, strict=True):
                for key in table.keys() - keys:
                    del table[key]
            raise
        if random_state is not None:
            # The stored values replace the starting ones, and a resumed fit must meet the
            # random numbers that an unbroken one would.
            set_rng_state(random_state)

    @property
    def _root(self) -> "AutoGuide":
        return self._owner[0]._root if self._owner else self

    def _current_run(self) -> GuideCall | None:
        run = _RUN.get()
        return run if run is not None and run.root is self._root else None

    @contextmanager
    def _running(
        self, args: tuple, kwargs: dict[str, Any], whole: bool = False
    ) -> Iterator[GuideCall]:
        run = self._current_run()
        if run is not None and (run.whole or not whole):
            yield run
            return
        run = GuideCall(self._root, whole)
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

    def _open_plates(self, run: GuideCall) -> dict[str, primitives.plate]:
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
            follower = Follower(self._latents, run, draw)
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
    def _summarising(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[GuideCall]:
        """A call that covers whole plates, unseen by handlers and by autograd."""
        with poutine.block(), self._running(args, kwargs, whole=True) as run:
            self._prepare(args, kwargs)
            with torch.no_grad():
                yield run

    def _constrain(self, free: Values, args: tuple, kwargs: dict[str, Any]) -> Values:
        """Maps one unconstrained value of every site onto its support."""
        with self._summarising(args, kwargs):
            return self._visit(lambda v: v.constrain(free[v.latent.name]).clone(), args, kwargs)


def _holds_guide(module: torch.nn.Module) -> bool:
    return any(isinstance(part, AutoGuide) for part in module.modules())


def _declare_start(visit: Visit) -> Tensor:
    latent = visit.latent
    value = latent.start if latent.transform is None else latent.transform(latent.start)
    shapes = latent.shape[: latent.batch_dim], latent.shape[latent.batch_dim :]
    with InitMessenger(lambda site: value):
        return primitives.sample(latent.name, ImproperUniform(latent.support, *shapes))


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
