"""A function that runs compiled wherever that equals running it eagerly."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.errors import CompileError, Disturbed
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import record, record_twice
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.run.variant import Variant
from ppl.compiler.run.varying import VaryingFloats
from ppl.compiler.state.snapshot import Opaque, Snapshot
from ppl.compiler.torch_internals import is_transformed, watch_layouts

_MAX_SIGNATURES = 32
_MAX_BRANCHES = 8
# Compiling again is given up once it has happened this often without paying for itself, which
# takes this many compiled calls each time.
_PATIENCE = 8
_CALLS_TO_REPAY = 100
# Past this many shapes, a new one is compiled only once it has come this many times.
_FREE_LAYOUTS, _SIGHTINGS = 4, 10
_FORGIVENESS = 0.1  # What an eager call repays, so that a function that has settled is tried again.
_UNSETTLED = (
    "it would have to be compiled again at almost every call, since {} keeps changing; pass what "
    "changes as a tensor"
)
_OTHER_CHANGES = "a shape, an argument that is not a tensor, or a value that Python reads"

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

    def __init__(self, native_only: bool = False) -> None:
        self._native_only = native_only
        self._cache: OrderedDict[Hashable, list[Variant]] = OrderedDict()
        self._snapshot: Snapshot | None = None
        self._shortcut: _Shortcut | None = None
        self._refusals: dict[Hashable, str] = {}
        self._floats = VaryingFloats()
        self._layouts: set[Hashable] = set()
        self._sightings: Counter[Hashable] = Counter()  # Of layouts that have no program.
        self._debt = 0.0
        self._changed: str | None = None  # The Python state that last made a new snapshot differ.
        self._latest: Variant | None = None
        self._report = Report()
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

    def can_restart(self, before: Snapshot, after: Snapshot) -> bool:
        """Whether ``start`` did nothing lasting but set-up, given the state around it."""
        return before.first_difference(after) is None

    def feeds(self) -> Sequence[Tensor]:
        """The tensors that ``run`` can set anew for each step."""
        return ()

    @property
    def report(self) -> Report:
        if self._latest is None:
            return self._report
        operators = tuple(self._latest.program.torch_operators)
        return replace(self._report, compiled=True, reason=None, torch_operators=operators)

    def __call__(self, args: Args, kwargs: Kwargs, strict: bool) -> Any:
        """Calls the function. Where it cannot be compiled, ``strict`` raises ``CompileError``."""
        if is_transformed():
            return self.eager(args, kwargs)
        with self.lock:
            if self._debt <= _PATIENCE * _CALLS_TO_REPAY or strict:
                try:
                    call = self.prepare(args, kwargs)
                except CompileError as error:
                    self.refuse(str(error), strict)
                else:
                    return self._call(call, strict)
            else:
                self._debt -= _FORGIVENESS
            self._latest = None
        return self.eager(args, kwargs)

    def prepare(self, args: Args, kwargs: Kwargs) -> Call:
        """Looks up the programs that fit a call, and connects the first to its tensors."""
        shortcut, snapshot = self._shortcut, self._snapshot
        if (
            shortcut
            and snapshot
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
        return self._look_up(args, kwargs)

    def _look_up(self, args: Args, kwargs: Kwargs) -> Call:
        arguments, self._shortcut = Arguments(args, kwargs, self._floats.dtypes), None
        roots, snapshot = self.context() + arguments.objects, self._snapshot
        if snapshot is None or not snapshot.holds(roots):
            try:
                earlier, snapshot = snapshot, Snapshot(roots)
            except CompileError:
                self._debt += _PATIENCE * _CALLS_TO_REPAY  # Finding that out is slow.
                raise
            self._snapshot = snapshot
            if earlier is not None and earlier.key != snapshot.key:
                self._changed = earlier.first_difference(snapshot)
        key = _key(arguments, snapshot)
        variants = self._cache.get(key)
        if variants:
            if variants[0] is not self._latest:
                self._cache.move_to_end(key)
            variants[0].connect(arguments.tensors, snapshot)
            is_flat = not (kwargs or arguments.scalars or snapshot.compares_identity)
            if is_flat and variants[0] is self._latest:
                self._shortcut = _Shortcut(watch_layouts(args), len(args), _modes(), variants)
        elif key in self._refusals:
            raise CompileError(self._refusals[key])
        return Call(args, kwargs, arguments.tensors, snapshot, variants or [])

    def run(self, call: Call, steps: int, feeds: Sequence[Tensor] = ()) -> Tensor:
        """Makes up to ``steps`` calls natively, and gives their scalar results.

        It stops short of a call that needs Python; make that one in the ordinary way.
        """
        self._latest = call.variants[0]
        results = self._latest.run(steps, call.snapshot, feeds)
        self._debt = max(self._debt - len(results), 0)
        return results

    def refuse(self, reason: str, strict: bool = False) -> None:
        """Notes why a call is not compiled, and raises if it has to be."""
        self._latest, self._report = None, replace(self._report, reason=reason)
        if strict:
            raise CompileError(f"Cannot compile, because {reason}.") from None

    def _call(self, call: Call, strict: bool) -> Any:
        key = None  # A call takes one number from the generator, however many programs it tries.
        for position, variant in enumerate(call.variants):
            if position:
                variant.connect(call.tensors, call.snapshot)
            committed, result = variant.call(call.snapshot, key)
            if committed:
                self._latest, self._debt = variant, self._debt - 1 if self._debt > 1 else 0
                if position:
                    call.variants.insert(0, call.variants.pop(position))
                return result
            if variant.is_random and not variant.program.fails_for_any_draws:
                return self._replay(call, variant, strict)
            if variant.is_random and key is None:
                key = variant.key
        if not strict and self._is_rare(tuple(self._arguments(call).layouts)):
            self.refuse("its arguments have had many shapes, and this one has seldom come")
            return self.eager(call.args, call.kwargs)
        return self._compile_and_call(call, strict, key)

    def _arguments(self, call: Call) -> Arguments:
        return Arguments(call.args, call.kwargs, self._floats.dtypes)

    def _is_rare(self, layouts: Hashable) -> bool:
        if layouts in self._layouts or len(self._layouts) < _FREE_LAYOUTS:
            return False
        if len(self._sightings) > _MAX_SIGNATURES**2:
            self._sightings.clear()
        self._sightings[layouts] += 1
        return self._sightings[layouts] < _SIGHTINGS

    def _replay(self, call: Call, variant: Variant, strict: bool) -> Any:
        """Makes a rejected call eagerly with the same draws, since new ones would bias it."""
        recorders: list[Recorder] = []
        self.refuse("the call failed one of the checks in its native code, and was made eagerly")
        tape, draws = variant.tape, variant.program.draws()
        result = record(self.function, self._arguments(call), call.snapshot, recorders, tape, draws)
        if recorders[0].divergence is None:  # Rounding decided a check.
            return result
        position, line = recorders[0].divergence
        if position in variant.random_reads:
            reason = f"it branches on a random value (at {line}); use torch.where instead"
            self._remember_refusal(call, reason)
            if strict:
                recorders[0].undo()
            self.refuse(reason, strict)
        else:
            call.variants.remove(variant)
        return result

    def _remember_refusal(self, call: Call, reason: str) -> None:
        if len(self._refusals) >= _MAX_SIGNATURES:
            self._refusals.clear()
        key, self._shortcut = _key(self._arguments(call), call.snapshot), None
        self._refusals[key] = reason
        self._cache.pop(key, None)

    def _compile_and_call(self, call: Call, strict: bool, key: Tensor | None) -> Any:
        began, rng_state = time.perf_counter(), torch.get_rng_state()
        args, kwargs, before = call.args, call.kwargs, call.snapshot
        self._shortcut = None
        first = Recorder(before)
        started = first.run(lambda: self.start(args, kwargs))
        try:
            snapshot = self._snapshot = Snapshot(before.roots)
            call = replace(call, snapshot=snapshot)
            if first.refusal is not None and first.rules_out_trials:
                raise CompileError(first.refusal)
            arguments = self._floats.revise(self.function, self._arguments(call), snapshot)
            recorder, variant = self._compile(arguments, snapshot)
            variant.connect(arguments.tensors, snapshot)
        except CompileError as error:
            self._debt += _CALLS_TO_REPAY
            # A trial that raised may only have been unlucky, as may one that a thread disturbed.
            is_unlucky = isinstance(error, Disturbed) and str(error) != self._report.reason
            if error.__cause__ is None and not is_unlucky:
                self._remember_refusal(call, str(error))
            if strict:
                first.undo()
            self.refuse(str(error), strict)
            return self.finish(started, args, kwargs)
        variant.calibrate()
        if self.reuses_result:
            variant.reuse_output()
        self._store(call, variant, time.perf_counter() - began)
        if not self.can_restart(before, snapshot):
            return self.finish(started, args, kwargs)
        del started
        first.undo(like=recorder)
        torch.set_rng_state(rng_state)
        committed, result = variant.call(snapshot, key)
        return result if committed else self._replay(call, variant, strict)

    def _compile(self, arguments: Arguments, snapshot: Snapshot) -> tuple[Recorder, Variant]:
        recorder = record_twice(self.function, arguments, snapshot)
        try:
            variant = Variant(recorder, snapshot, self.feeds(), self.hoists)
        except CompileError:
            raise
        except Exception as error:  # A fault of ours must not end a fit that runs eagerly.
            raise CompileError(f"the compiler failed, which is a bug in ppl: {error!r}") from None
        if self._native_only and variant.program.torch_operators:
            names = ", ".join(variant.program.torch_operators)
            raise CompileError(f"these operators would run in torch: {names}")
        return recorder, variant

    def _store(self, call: Call, variant: Variant, seconds: float) -> None:
        arguments = self._arguments(call)
        variants = self._cache.setdefault(_key(arguments, call.snapshot), [])
        variants[:] = [variant, *variants[: _MAX_BRANCHES - 1]]
        call.variants, self._latest = variants, variant
        if len(self._cache) > _MAX_SIGNATURES:
            self._cache.popitem(last=False)
        layouts = tuple(arguments.layouts)
        if layouts in self._layouts or len(self._layouts) >= _MAX_SIGNATURES:
            self._debt += _CALLS_TO_REPAY
        else:
            self._layouts.add(layouts)
        changing = _OTHER_CHANGES
        if self._floats.objection is not None:
            changing = f"a float argument, which cannot be a tensor ({self._floats.objection}),"
        elif self._changed is not None:
            changing = f"{self._changed!r}{call.snapshot.place_of(self._changed)}"
        self._report = replace(
            self._report,
            reason=_UNSETTLED.format(changing),
            compilations=self._report.compilations + 1,
            compile_seconds=self._report.compile_seconds + seconds,
        )


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast


def _key(arguments: Arguments, snapshot: Snapshot) -> Hashable:
    aliases = arguments.aliases(snapshot)
    return snapshot.key, _modes(), aliases, *arguments.layouts, *arguments.scalars
