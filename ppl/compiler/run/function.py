"""A function that runs compiled wherever that equals running it eagerly."""

import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.errors import CompileError, Disturbed
from ppl.compiler.ir.tape import Tape
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import Rebinds, audit, record, record_twice
from ppl.compiler.record.recorder import Recorder, paused_collector
from ppl.compiler.run.graph_variant import GraphVariant
from ppl.compiler.run.native_variant import NativeVariant
from ppl.compiler.run.policy import COST, Policy, Request
from ppl.compiler.run.self_check import require_working_compiler
from ppl.compiler.run.variant import Variant
from ppl.compiler.run.varying import VaryingFloats
from ppl.compiler.state.kept import KeptTensors
from ppl.compiler.state.observer import Observation, is_debugged
from ppl.compiler.state.origins import Doubt, Trust
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.state.walk import Opaque
from ppl.compiler.torch_internals import is_transformed, watch_layouts
from ppl.settings import backend
from ppl.util import get_torch_rng_state, set_torch_rng_state, user_stacklevel

_MAX_SIGNATURES = 64
_MAX_BRANCHES = 8
_MAX_REVISIONS = 4  # Of the snapshot, for one program.
# Runs stop verifying a program about which there is no doubt once they have recorded so much.
_OPERATORS_TO_VERIFY = 2500
_DEBUGGED = "a debugger or another tracer is following its lines"
_TOO_FEW = f"compiling does not pay until a call has come {COST} times with the same shapes"
_UNSETTLED = (
    "it would have to be compiled again too often, since {} keeps changing; pass what changes as "
    "a tensor"
)
_OTHER_CHANGES = "a shape, an argument that is not a tensor, or a value that Python reads"
_OVERRULE = "; to compile it all the same, use a Jit ELBO"

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Report:
    """What the compiler did with a function."""

    compiled: bool = False
    """Whether the latest call ran as native code."""
    reason: str | None = "it has not been called yet"
    """If not, why not."""
    torch_operators: tuple[str, ...] = ()
    """The operators that the latest program leaves to torch."""
    compilations: int = 0
    """How many programs have been built."""
    compile_seconds: float = 0.0
    """The time that they took in all, recording included."""


@dataclass(slots=True)
class Call:
    """One call's arguments, the state that it can reach, and the programs that fit both."""

    args: Args
    kwargs: Kwargs
    tensors: Sequence[Tensor]
    snapshot: Snapshot
    variants: list[Variant]


class _Shortcut(NamedTuple):
    """The programs of the last call, if all its arguments were positional tensors."""

    has_layouts: Callable[..., bool]
    arity: int
    modes: Hashable
    variants: list[Variant]


class _Declined(Exception):
    """An attempt ends without a program."""

    def __init__(self, doubt: Doubt, is_lasting: bool = True) -> None:
        self.doubt, self.is_lasting = doubt, is_lasting


class CompiledFunction(Opaque, ABC):
    """Keeps the programs for one function, and chooses among them and the eager path.

    The call that compiles first runs for real, up to the end of ``start``, so that whatever is
    built lazily exists. If the function does not compile, ``finish`` completes that call and
    nothing differs from an eager run. If it does, native code makes the call afresh.
    """

    #: Whether to compute once a run what depends on data alone.
    hoists = False
    #: Whether a result that is one tensor may be overwritten by the next call.
    reuses_result = False
    #: Whether the tensors that a call leaves in attributes can do without their autograd history.
    keeps_tensors = False

    def __init__(self, native_only: bool = False, grace: int = 7) -> None:
        self._native_only = native_only
        self._policy = Policy(grace, lead=grace - 1)
        self._hits = 0  # Native calls of which the policy has yet to hear.
        self._owed: Counter[str] = Counter()  # Programs that a checkpoint's fit had built.
        self._is_resuming = False
        self._cache: OrderedDict[Hashable, list[Variant]] = OrderedDict()
        self._snapshot: Snapshot | None = None
        self._seen, self._kept = Observation(), KeptTensors()
        self._shortcut: _Shortcut | None = None
        self._refusals: dict[Hashable, Doubt] = {}
        self._distrust: Doubt | None = None  # Set once a snapshot has missed a change.
        self._floats = VaryingFloats()
        self._changed: str | None = None  # The Python state that last made a new snapshot differ.
        self._failure: str | None = None  # Why the last attempt to compile failed.
        self._latest: Variant | None = None
        self._report, self._reason = Report(), Report.reason
        self.lock = threading.RLock()  # A program has one arena.

    @abstractmethod
    def function(self, /, *args: Any, **kwargs: Any) -> Any:
        """The code to compile."""

    @abstractmethod
    def context(self) -> list[object]:
        """Whatever ``function`` reads besides its arguments, the user's code first."""

    def eager(self, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call without the compiler."""
        return self.function(*args, **kwargs)

    def start(self, args: Args, kwargs: Kwargs) -> Any:
        """The part of a first call that may set things up."""
        return self.function(*args, **kwargs)

    def finish(self, started: Any, args: Args, kwargs: Kwargs) -> Any:
        """Completes a first call, given the result of ``start``."""
        return started

    def can_restart(self, has_set_up: bool, has_written: bool) -> bool:
        """Whether native code may make the call afresh after ``start``.

        That may have changed Python state, and may have written to tensors that each call does.
        """
        return not has_set_up

    def begins(self) -> bool:
        """Whether the next call stays eager even if it compiles, which spares taping it."""
        return False

    def check(self, tensors: list[Tensor]) -> None:
        """Raises ``CompileError`` if no trial may be made with these tensors in reach."""

    def feeds(self) -> Sequence[Tensor]:
        """The tensors that ``run`` can set anew for each step."""
        return ()

    @property
    def report(self) -> Report:
        if self._latest is None:
            return replace(self._report, reason=self._reason)
        operators = tuple(self._latest.torch_operators)
        return replace(self._report, compiled=True, reason=None, torch_operators=operators)

    @property
    def policy(self) -> Policy:
        hits, self._hits = self._hits, 0
        if hits:
            self._policy.note_native(hits)
        return self._policy

    def get_counts(self) -> dict[str, Any]:
        """What decides which of the next calls are compiled, as plain data."""
        floats = (
            [*map(float.hex, self._floats.latest)],
            *map(sorted, (self._floats.changed, self._floats.fixed)),
        )
        return {"policy": asdict(self.policy), "floats": floats}

    def set_counts(self, counts: dict[str, Any]) -> None:
        """Goes on as the function did that gave ``counts``, building its programs again."""
        self._policy, self._hits = Policy(**counts["policy"]), 0
        self._owed = Counter({key: min(n, _MAX_BRANCHES) for key, n in self._policy.built.items()})
        self._floats = VaryingFloats()
        latest, changed, fixed = counts["floats"]
        self._floats.latest = [*map(float.fromhex, latest)]
        self._floats.changed, self._floats.fixed = set(changed), set(fixed)
        self._snapshot = self._shortcut = self._latest = None
        self._cache.clear()
        self._refusals.clear()
        self._is_resuming = True

    def verify_next(self) -> None:
        """Has each program compared with a new recording before it is next used."""
        for variant in (variant for variants in self._cache.values() for variant in variants):
            audits = variant.audits
            is_dear = audits.operators + variant.effort > _OPERATORS_TO_VERIFY
            if variant.doubt or self._distrust or not is_dear:
                audits.due, audits.is_for_entry = 0, True

    def __call__(self, args: Args, kwargs: Kwargs, request: Request) -> Any:
        """Calls the function, natively if the request and the policy allow."""
        if (
            not self._hits and request.is_casual and self._policy.passes_over()
        ) or is_transformed():
            return self.eager(args, kwargs)
        if request.trust < Trust.ASKED and is_debugged():
            self.refuse(_DEBUGGED)
            return self.eager(args, kwargs)
        with self.lock:
            earlier, key = self._snapshot, None
            try:
                call = self.prepare(args, kwargs) or self._look_again(args, kwargs, request)
            except CompileError as error:
                self.refuse(str(error), request.strict)
                call = None
            if call is not None:
                for position, variant in enumerate(call.variants.copy()):
                    if not self._may_run(call, variant, request):
                        continue
                    if position:
                        variant.connect(call.tensors, call.snapshot)
                    committed, result = variant.call(call.snapshot, key)
                    if committed:
                        self._latest = variant
                        self._hits += 1
                        variant.audits.due -= 1
                        if position:
                            call.variants.remove(variant)
                            call.variants.insert(0, variant)
                        return result
                    if variant.is_random and not variant.fails_for_any_draws:
                        return self._replay(call, variant, request)
                    if variant.is_random and key is None:
                        key = variant.key  # One number serves all the programs that it tries.
                if self._should_compile(call, request):
                    with paused_collector():
                        return self._compile_and_call(call, request, key)
        result = self.eager(args, kwargs)
        is_new = call is not None and call.snapshot is not earlier and self.keeps_tensors
        if call and is_new and self._kept.add(call.snapshot.watch.rebound()):
            self._snapshot = None
        return result

    def prepare(self, args: Args, kwargs: Kwargs) -> Call | None:
        """The programs for a call, the first connected to it; None if the state has changed."""
        shortcut, snapshot = self._shortcut, self._snapshot
        if snapshot is None:
            return None
        if (
            shortcut
            and shortcut.variants
            and len(args) == shortcut.arity
            and not kwargs
            and shortcut.has_layouts(*args)
            and not any(map(vars, args))
            and _modes() == shortcut.modes
            and snapshot.holds(self.context())
        ):
            shortcut.variants[0].connect(args, snapshot)
            return Call(args, kwargs, args, snapshot, shortcut.variants)
        arguments = Arguments(args, kwargs, self._floats.dtypes)
        holds = snapshot.holds(self.context() + arguments.objects)
        return self._look_up(arguments, snapshot) if holds else None

    def _look_up(self, arguments: Arguments, snapshot: Snapshot) -> Call:
        args, kwargs, key = arguments.args, arguments.kwargs, _key(arguments, snapshot)
        variants, self._shortcut = self._cache.get(key), None
        if variants:
            if variants[0] is not self._latest:
                self._cache.move_to_end(key)
            variants[0].connect(arguments.tensors, snapshot)
            is_flat = not (kwargs or arguments.scalars or snapshot.compares_identity)
            if is_flat and variants[0] is self._latest:
                self._shortcut = _Shortcut(watch_layouts(args), len(args), _modes(), variants)
        return Call(args, kwargs, arguments.tensors, snapshot, variants or [])

    def _look_again(self, args: Args, kwargs: Kwargs, request: Request) -> Call | None:
        """Takes a new snapshot if that is worth its cost, and else counts an eager call."""
        arguments = Arguments(args, kwargs, self._floats.dtypes)
        signature, policy = arguments.signature(self._floats.fixed), self.policy
        earlier, self._shortcut = self._snapshot, None
        # The first call after loading sets up what the saved fit had, which is no change.
        is_watched = policy.is_worth_watching(signature) and not self._is_resuming
        self._is_resuming = False
        if (
            self._owed[signature]
            or policy.is_ripe(signature, request)
            or (is_watched and (earlier is None or policy.afford_snapshot()))
        ):
            try:
                require_working_compiler()
                snapshot = Snapshot(self.context() + arguments.objects, self._seen, self._kept)
            except CompileError as error:
                policy.note_attempt(signature)  # Finding that out is slow.
                self._failure = str(error)
                raise
            self._snapshot = snapshot
            if earlier is not None and earlier.key != snapshot.key:
                self._changed = earlier.first_difference(snapshot)
                policy.note_change(signature)
            return self._look_up(arguments, snapshot)
        if is_watched:
            policy.note_change(signature)
        self._floats.note(arguments.floats)
        self._stay_eager(signature, request)
        return None

    def _may_run(self, call: Call, variant: Variant, request: Request) -> bool:
        """Whether the request trusts a program, and it passes any audit that is due."""
        doubt, audits = (
            (self._distrust and self._distrust_of(request)) or variant.doubt,
            variant.audits,
        )
        if doubt is not None and request.trust < doubt.needs:
            return False
        if audits.due > 0:
            return True
        finding = audit(self.function, self._arguments(call), call.snapshot, variant.tape)
        audits.operators += variant.effort * audits.is_for_entry
        if finding.is_current:
            audits.passed()
        if finding.is_current is not False:
            return True
        self._cache.clear()
        call.variants.clear()
        self._shortcut = None
        reason = f"it depends on Python state whose changes ppl cannot see (at {finding.line})"
        self._distrust = Doubt(Trust.VERIFIED, reason)
        if not audits.is_for_entry:
            self._distrust = Doubt(Trust.IMPOSSIBLE, reason)
            warnings.warn(
                f"Compiled code has been out of date for up to {audits.interval - audits.due} "
                f"calls, because {reason}. It runs eagerly from now on. Pass what changes as an "
                "argument, and repeat those calls if they matter.",
                RuntimeWarning,
                stacklevel=user_stacklevel(),
            )
        return False

    def _distrust_of(self, request: Request) -> Doubt | None:
        """Nothing can change during a run on the same arguments, and it verifies at its start."""
        return None if request.foreseen and request.is_certain else self._distrust

    def _should_compile(self, call: Call, request: Request) -> bool:
        """Decides on a call that no program has served, and counts it if it stays eager."""
        arguments = self._arguments(call)
        signature, floats = arguments.signature(self._floats.fixed), self._floats
        floats.note(arguments.floats)
        doubts = [self._distrust_of(request), self._refusals.get(_key(arguments, call.snapshot))]
        for doubt in filter(None, [*doubts, *(variant.doubt for variant in call.variants)]):
            if request.trust < doubt.needs:
                self.policy.note_eager(signature, request.is_casual)
                self._decline(doubt, request)
                return False
        frees_a_float = floats.untried and signature in self.policy.built
        if self._owed[signature] or frees_a_float or self.policy.is_ripe(signature, request):
            return True
        self._stay_eager(signature, request)
        return False

    def _stay_eager(self, signature: str, request: Request) -> None:
        self.policy.note_eager(signature, request.is_casual)
        changing = _OTHER_CHANGES if self._report.compilations else None
        if self._floats.objection is not None:
            changing = f"a float argument, which cannot be a tensor ({self._floats.objection}),"
        elif self._changed is not None and self._snapshot is not None:
            changing = f"{self._changed!r}{self._snapshot.place_of(self._changed)}"
        self.refuse(self._failure or (_UNSETTLED.format(changing) if changing else _TOO_FEW))

    def run(
        self, call: Call, request: Request, steps: int, feeds: Sequence[Tensor]
    ) -> Tensor | None:
        """Makes up to ``steps`` calls natively, and gives their scalar results.

        It stops short of a call that needs Python; make that one in the ordinary way.
        """
        if request.trust < Trust.ASKED and is_debugged():
            return None
        if not (call.variants and self._may_run(call, call.variants[0], request)):
            return None
        self._latest = call.variants[0]
        results = self._latest.run(steps, call.snapshot, feeds)
        self._hits += len(results)
        return results

    def refuse(self, reason: str, strict: bool = False) -> None:
        """Notes why a call is not compiled, and raises if it has to be."""
        self._latest, self._reason = None, reason
        if strict:
            raise CompileError(f"Cannot compile, because {reason}.") from None

    def _decline(self, doubt: Doubt, request: Request) -> None:
        self.refuse(doubt.reason + _OVERRULE * (doubt.needs < Trust.IMPOSSIBLE), request.strict)

    def _arguments(self, call: Call) -> Arguments:
        return Arguments(call.args, call.kwargs, self._floats.dtypes)

    def _replay(self, call: Call, variant: Variant, request: Request) -> Any:
        """Makes a rejected call eagerly with the same draws, since new ones would bias it."""
        recorders: list[Recorder] = []
        self.refuse("the call failed one of the checks in its native code, and was made eagerly")
        tape, draws = variant.tape, variant.draws()
        result = record(self.function, self._arguments(call), call.snapshot, recorders, tape, draws)
        if recorders[0].divergence is None:  # Rounding decided a check.
            return result
        position, line = recorders[0].divergence
        if position in variant.random_reads and _differ_in_reads_alone(tape, recorders[0].tape):
            return result  # The answer changed nothing that is compiled, as if it led to a warning.
        if position in variant.random_reads:
            reason = f"it branches on a random value (at {line}); use torch.where instead"
            self._remember_refusal(call, Doubt(Trust.IMPOSSIBLE, reason))
            self.policy.built.pop(self._arguments(call).signature(self._floats.fixed), None)
            if request.strict:
                recorders[0].undo()
            self.refuse(reason, request.strict)
        else:
            call.variants.remove(variant)
        return result

    def _remember_refusal(self, call: Call, doubt: Doubt) -> None:
        if len(self._refusals) >= _MAX_SIGNATURES:
            self._refusals.clear()
        key, self._shortcut = _key(self._arguments(call), call.snapshot), None
        self._refusals[key] = doubt
        self._cache.pop(key, None)

    def _compile_and_call(self, call: Call, request: Request, key: Tensor | None) -> Any:
        began, rng_state = time.perf_counter(), get_torch_rng_state()
        args, kwargs, before = call.args, call.kwargs, call.snapshot
        self._shortcut, policy = None, self.policy
        first, observation = Recorder(before), Observation()
        is_final = self.begins() and not before.has_odd_tensors  # It is not to be made afresh.
        if is_final:
            with observation.watching():
                started = self.start(args, kwargs)
        else:
            started = first.run(lambda: self.start(args, kwargs), observation)
        signature = self._arguments(call).signature(self._floats.fixed)
        is_owed, varying = self._owed[signature] > 0, len(self._floats.dtypes)
        try:
            has_set_up = not before.holds(before.roots) and (is_final or bool(before.change()))
            self._seen.absorb(observation)
            call = replace(call, snapshot=before.again())
            if first.refusal is not None and first.rules_out_trials:
                raise CompileError(first.refusal)
            recorder, variant = self._compile(call, request, observation, has_set_up)
        except (CompileError, _Declined) as error:
            self._owed[signature] -= is_owed
            self._fail(call, signature, error)
            if request.strict:
                first.undo()
                self.refuse(str(self._reason), strict=True)
            return self.finish(started, args, kwargs)
        finally:
            self._snapshot = call.snapshot
        if self.reuses_result:
            variant.reuse_output()
        self._store(call, variant, time.perf_counter() - began)
        if is_owed:
            self._owed[signature] -= 1
            self._hits += 1
        else:
            if len(self._floats.dtypes) == varying or signature not in policy.built:
                policy.note_program(self._arguments(call).signature(self._floats.fixed))
        if is_final or not (is_owed or self.can_restart(has_set_up, first.shares_writes(recorder))):
            return self.finish(started, args, kwargs)
        del started
        first.undo(like=recorder)
        set_torch_rng_state(rng_state)
        committed, result = variant.call(call.snapshot, key)
        return result if committed else self._replay(call, variant, request)

    def _fail(self, call: Call, signature: str, error: CompileError | _Declined) -> None:
        if isinstance(error, _Declined):
            doubt, is_lasting = error.doubt, error.is_lasting
        else:
            # A trial that raised may only have been unlucky, as may one that a thread disturbed.
            is_unlucky = isinstance(error, Disturbed) and str(error) != self._failure
            doubt = Doubt(Trust.IMPOSSIBLE, str(error))
            is_lasting = error.__cause__ is None and not is_unlucky
        if is_lasting:
            self._remember_refusal(call, doubt)
        if is_lasting or isinstance(error, CompileError) or self._failure is not None:
            self.policy.note_attempt(signature)
        self._decline(doubt, Request(Trust.NONE))
        self._failure = self._reason

    def _compile(
        self, call: Call, request: Request, observation: Observation, has_set_up: bool
    ) -> tuple[Recorder, Variant]:
        """Builds a program, and gives ``call`` the snapshot that goes with it."""

        def check(doubt: Doubt | None, is_lasting: bool = True) -> Doubt | None:
            if doubt is not None and request.trust < doubt.needs:
                raise _Declined(doubt, is_lasting)
            return doubt

        self.check(call.snapshot.tensors)
        # Before any trial, which would print once too often. A set-up may print just this once.
        doubt = None
        if request.trust < Trust.ASKED or not has_set_up:
            doubt = check(call.snapshot.doubt_about(observation), is_lasting=not has_set_up)
        for remaining in reversed(range(_MAX_REVISIONS)):
            steady, fixed = Observation() if has_set_up else None, len(self._floats.fixed)
            try:
                arguments = self._floats.revise(self.function, self._arguments(call), call.snapshot)
                if len(self._floats.fixed) > fixed and request.trust < Trust.ASKED:
                    raise _Declined(Doubt(Trust.ASKED, _UNSETTLED.format("a float argument")))
                find_doubt = cache(partial(call.snapshot.doubt_about, steady or observation))
                recorder = record_twice(
                    self.function,
                    arguments,
                    call.snapshot,
                    steady,
                    lambda: not find_doubt(),  # noqa: B023
                )
            except Rebinds as error:
                if not (self.keeps_tensors and remaining and self._kept.add(error.places)):
                    raise
                call.snapshot = call.snapshot.again()
                continue
            if steady is None:
                break
            doubt = check(find_doubt())
            if not (remaining and self._seen.absorb(steady)):
                break
            wider = call.snapshot.again()
            if wider.key == call.snapshot.key:
                break
            call.snapshot = wider
        try:
            parts, choice = (recorder, call.snapshot, self.feeds()), backend()
            variant: Variant = (
                NativeVariant(*parts, self.hoists)
                if choice == "native"
                else GraphVariant(*parts, optimises=choice == "inductor")
            )
        except CompileError:
            raise
        except Exception as error:  # A fault of ours must not end a fit that runs eagerly.
            raise CompileError(f"the compiler failed, which is a bug in ppl: {error!r}") from None
        if self._native_only and variant.torch_operators:
            names = ", ".join(variant.torch_operators)
            raise CompileError(f"these operators would run in torch: {names}")
        variant.connect(arguments.tensors, call.snapshot)
        variant.calibrate()
        variant.doubt = doubt
        return recorder, variant

    def _store(self, call: Call, variant: Variant, seconds: float) -> None:
        key = _key(self._arguments(call), call.snapshot)
        variants = self._cache.setdefault(key, [])
        variants[:] = [variant, *variants[: _MAX_BRANCHES - 1]]
        call.variants, self._latest, self._failure = variants, variant, None
        self._refusals.pop(key, None)
        if len(self._cache) > _MAX_SIGNATURES:
            self._cache.popitem(last=False)
        self._report = replace(
            self._report,
            compilations=self._report.compilations + 1,
            compile_seconds=self._report.compile_seconds + seconds,
        )


def _differ_in_reads_alone(one: Tape, other: Tape) -> bool:
    first, second = ([x if x.op else x.args for x in each.entries] for each in (one, other))
    return (first, one.storages, one.outputs) == (second, other.storages, other.outputs)


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, backend()


def _key(arguments: Arguments, snapshot: Snapshot) -> Hashable:
    aliases = arguments.aliases(snapshot)
    return snapshot.key, _modes(), aliases, *arguments.layouts, *arguments.scalars
