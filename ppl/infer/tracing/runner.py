"""Running a guide, and then the model at the guide's draws."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from ppl.ambient import HANDLER_STACK
from ppl.infer.tracing.branching import Brancher, SharedMinibatches
from ppl.infer.tracing.checks import check_model_guide_match, check_site_shape
from ppl.infer.tracing.dim_audit import DimAudit
from ppl.infer.tracing.plate_coupling import SpilloverWatch, spill_through_prior_draws
from ppl.infer.tracing.sites import PARTICLE_PLATE, plate_depth, sample_sites
from ppl.ops.factors import PlateDim
from ppl.poutine.block_messenger import BlockMessenger
from ppl.poutine.devices import beside
from ppl.poutine.enum_messenger import EnumMessenger, enumeration_strategy
from ppl.poutine.escape_messenger import EscapeMessenger
from ppl.poutine.messenger import Messenger
from ppl.poutine.replay_messenger import ReplayMessenger
from ppl.poutine.runtime import Message
from ppl.poutine.trace_messenger import TraceMessenger, explain_failure
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_subsample
from ppl.primitives import plate
from ppl.settings import validation_enabled
from ppl.util import preserve_rng_state, user_stacklevel

Model = Callable[..., Any]

_NO_AUDIT = nullcontext()


class Run(NamedTuple):
    """The sample sites of one run of a guide and a model."""

    guide: dict[str, Message]
    model: dict[str, Message]
    unguided: Collection[str]  # The model's latents that nothing gave a value, and so were drawn.
    sequential: Collection[str]  # The sites at which the run branched.


class _FollowGuide(ReplayMessenger):
    """Replays the guide, and notes the latents that it leaves open."""

    def __init__(self, trace: Trace, enumerating: bool) -> None:
        super().__init__(trace)
        self.enumerating = enumerating
        self.unguided: list[str] = []

    def _pyro_sample(self, msg: Message) -> None:
        super()._pyro_sample(msg)
        is_open = msg["value"] is None and not site_is_subsample(msg)
        if is_open and not (self.enumerating and enumeration_strategy(msg)):
            self.unguided.append(msg["name"])


class Runner:
    """A model and a guide with their arguments, for the runs that make up one estimate.

    :param nesting: The number of dims for the program's own plates, if that is known.
    :param particles: How many particles each run draws, in a plate to the left of those dims.
    :param strict: Whether to warn of guide sites that are marked for enumeration but sampled.
    :param audit: Whether to check, with validation on, that the dims of particles and of
        enumeration are used as such. That is slow.
    """

    def __init__(
        self,
        model: Model,
        guide: Model | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        nesting: int | None,
        particles: int = 1,
        strict: bool = True,
        audit: bool = False,
    ) -> None:
        self.model, self.guide, self._args, self._kwargs = model, guide, args, kwargs
        self.particles, self._strict, self.audit = particles, strict, audit
        self.minibatches = SharedMinibatches()
        self.particle_plate: PlateDim | None = None
        #: The number of dims for plates, that of the particles included.
        self.nesting = nesting
        if particles > 1:
            assert nesting is not None
            self.nesting = nesting + 1
            self.particle_plate = PlateDim(PARTICLE_PLATE, -self.nesting)

    def run(self, share_minibatch: bool = False) -> Run:
        """Runs once, with every site sampled. Runs that share their minibatch see the same rows."""
        handlers = [self.minibatches] if share_minibatch else []
        with self._auditor(self.audit and self.particles > 1):
            run = self._run(handlers, handlers, None)
        marked = [name for name, site in run.guide.items() if site["infer"].get("enumerate")]
        if marked and self._strict:
            warnings.warn(
                f"Guide sites {marked} are marked for enumeration, but this ELBO samples them. Use "
                "TraceEnum_ELBO, or pass strict_enumeration_warning=False.",
                stacklevel=user_stacklevel(),
            )
        return run

    def run_prior(self) -> dict[str, Message]:
        """Runs the model without the guide, on the minibatch that runs share."""
        return sample_sites(self._trace(self.model, [self.minibatches]))

    def branches(
        self,
        share_minibatch: bool = False,
        enumerate_guide: bool = True,
        audit: bool = False,
        enumerator: type[EnumMessenger] = EnumMessenger,
    ) -> Iterator[Run]:
        """Enumerates parallel sites, in one run for each combination of the sequential ones."""
        assert self.nesting is not None
        brancher = Brancher(self.nesting)
        minibatches = self.minibatches if share_minibatch else SharedMinibatches()
        handlers = [minibatches, brancher, enumerator(-1 - self.nesting)]
        for_guide = handlers if enumerate_guide else [_Unmark(), *handlers]
        for _ in brancher.runs():
            with self._auditor(audit or self.audit):
                run = self._run(for_guide, handlers, brancher)
            yield run

    def _auditor(self, wanted: bool) -> AbstractContextManager[object]:
        if wanted and validation_enabled():
            return DimAudit(self.particle_plate, self.particles)
        return _NO_AUDIT

    def _run(
        self,
        for_guide: Sequence[Messenger],
        for_model: Sequence[Messenger],
        brancher: Brancher | None,
    ) -> Run:
        # Enumeration reads meaning from shapes, so for it the check is never optional.
        check_shapes = brancher is not None or validation_enabled()
        if torch.is_grad_enabled():
            for_guide = [*for_guide, SpilloverWatch(self.particle_plate)]
        guide_trace = self._trace(self.guide, for_guide) if self.guide is not None else Trace()
        guide = sample_sites(guide_trace)
        for site in guide.values() if check_shapes else ():
            check_site_shape(site, self.nesting)
        follow = _FollowGuide(guide_trace, enumerating=brancher is not None)
        model = sample_sites(self._trace(self.model, [follow, *for_model]))
        unguided = {x for x in follow.unguided if x in model and not model[x]["is_observed"]}
        if unguided:
            spill_through_prior_draws(guide, model, unguided)
        if self.guide is not None and validation_enabled():
            check_model_guide_match(model, guide, unguided, self.nesting)
        for site in model.values() if check_shapes else ():
            check_site_shape(site, self.nesting)
        return Run(guide, model, unguided, brancher.choices if brancher else ())

    def _trace(self, fn: Model, handlers: Sequence[Messenger]) -> Trace:
        """Records ``fn`` under ``handlers``, which are listed innermost first."""
        recorder, outer = TraceMessenger(), HANDLER_STACK.get()
        try:
            with recorder, beside(self._args, self._kwargs):
                self._call(fn, handlers)
        except BaseException as error:
            HANDLER_STACK.set(outer)  # Ctrl-C can also land inside __enter__ or __exit__.
            explain_failure(error, recorder.trace)
            raise
        return recorder.trace

    def _call(self, fn: Model, handlers: Sequence[Messenger]) -> None:
        if handlers:
            with handlers[-1]:
                self._call(fn, handlers[:-1])
        elif self.particle_plate is None:
            fn(*self._args, **self._kwargs)
        else:
            try:
                with plate(PARTICLE_PLATE, self.particles, dim=self.particle_plate.dim):
                    fn(*self._args, **self._kwargs)
            except (IndexError, RuntimeError, ValueError) as error:
                error.add_note(
                    f"With vectorize_particles, each draw has a dim of size {self.particles} at "
                    f"batch dim {self.particle_plate.dim}. Count dims from the right, and give "
                    "max_plate_nesting if the plates differ between calls."
                )
                raise


class _Unmark(Messenger):
    def _pyro_sample(self, msg: Message) -> None:
        msg["infer"] = {**msg["infer"], "enumerate": None}


@contextmanager
def rehearsal() -> Iterator[Callable[[Model], Model]]:
    """Sets the active handlers aside, for an extra run that none of them may record.

    Yields a wrapper that puts a function back under those that shape its meaning, such as
    ``condition`` or a plate, inside whatever handlers the caller adds.
    """
    stack = HANDLER_STACK.get()
    observers = (TraceMessenger, EscapeMessenger, EnumMessenger, DimAudit, Brancher, _FollowGuide)
    unblocked = takewhile(lambda handler: not isinstance(handler, BlockMessenger), stack)
    kept = tuple(handler for handler in unblocked if not isinstance(handler, observers))

    def staged(fn: Model) -> Model:
        def run(*args: Any, **kwargs: Any) -> Any:
            outer = HANDLER_STACK.get()
            HANDLER_STACK.set(kept + outer)
            try:
                return fn(*args, **kwargs)
            finally:
                HANDLER_STACK.set(outer)

        return run

    try:
        HANDLER_STACK.set(())
        yield staged
    finally:
        HANDLER_STACK.set(stack)


def infer_plate_nesting(
    model: Model,
    guide: Model | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    check: bool = False,
) -> int:
    """Runs once to find how many dims the plates use. The random state is left as it was.

    With ``check``, a stray dim is refused now, before it can pass for one of particles.
    """
    with preserve_rng_state(), rehearsal() as staged:
        traces = [Trace()]
        for fn in (model,) if guide is None else (guide, model):
            replayed = ReplayMessenger(traces[-1])(staged(fn))
            traces.append(TraceMessenger()(replayed).get_trace(*args, **kwargs))
    for trace in traces if check else ():
        for site in sample_sites(trace).values():
            check_site_shape(site, None)
    return plate_depth(site for trace in traces for site in trace.nodes.values())
