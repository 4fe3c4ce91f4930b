"""Runs a function for real and writes down every operator that it runs."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ppl.compiler.errors import CompileError, user_line
from ppl.compiler.ir.layout import Layout
from ppl.compiler.ir.tape import (
    Operation,
    Reachable,
    Ref,
    Storage,
    Tape,
    collect,
    substitute,
    to_bytes,
)
from ppl.compiler.record.escapes import EscapeWatch
from ppl.compiler.state.observer import Observation
from ppl.compiler.state.regions import Region
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.state.walk import SCALARS
from ppl.compiler.torch_internals import (
    DispatchMode,
    OpOverload,
    dispatch_modes,
    is_plain,
    keeping_mode_stacks,
    traits,
    tree_flatten,
    without_dispatch_modes,
    without_function_modes,
    written_arguments,
)

aten = torch.ops.aten

MAX_OPERATORS = 500_000
RESEEDING = "it, or another thread, changes the state of torch's random generator"

_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_UNSEEN: Any = (lambda: None, 0, 0)
_new = tuple.__new__  # A third of the time of calling a named tuple.


def is_recording() -> bool:
    """Whether the compiler is recording this thread, so that Python must not read tensors."""
    return any(isinstance(mode, Recorder) for mode in dispatch_modes())


@contextmanager
def paused_collector() -> Iterator[None]:
    """Holds off the garbage collector, which would search a growing tape again and again.

    It would also run other code's finalizers in the middle of an observed call.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recorder(DispatchMode):
    """Records one call.

    It never interrupts a real call: what cannot be compiled is noted in ``refusal``. Given an
    ``expected`` tape it notes the first ``divergence``, and up to there it replaces the result
    of each random operator by the one in ``draws``.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        arguments: Sequence[Region] = (),
        expected: Tape | None = None,
        draws: Mapping[int, list[Tensor]] | None = None,
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self.refusal: str | None = None
        self.rules_out_trials = False  # They would take too long, or could not be undone.
        self.is_trial = False  # Whether the call will be undone, so that it may be cut short.
        self.caught: Exception | None = None  # What an operator raised, if that is the refusal.
        self.divergence: tuple[int, str] | None = None
        # Memory that the call used though neither ``snapshot`` nor ``arguments`` lists it.
        self.unlisted: list[Region] = []
        self._regions = {id(region.storage): region for region in (*snapshot.regions, *arguments)}
        self._reachable = {key: Reachable(i) for key, i in snapshot.positions.items()}
        self._expected, self._draws = expected, draws or {}
        self._seen: dict[int, tuple[weakref.ref[UntypedStorage], int, int]] = {}
        self._backups: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._exposed: list[tuple[Tensor, bytes, str]] = []
        self._rng_state = torch.get_rng_state()
        self._kept = snapshot.kept

    def run(self, function: Callable[[], Any], observation: Observation | None = None) -> Any:
        """Calls ``function`` and returns its result."""
        torch.clear_autocast_cache()  # A cached copy of a weight would look like a constant.
        before = self._kept.present()
        with paused_collector(), keeping_mode_stacks(), EscapeWatch(self), self:
            with observation.watching() if observation else nullcontext():
                result = function()
            self.kept = self._kept.copy_new(before)
        self._check_generator()
        for tensor, contents, line in self._exposed:
            if to_bytes(tensor) != contents:
                self.refuse("a tensor changes while NumPy shares its memory", line)
        leaves, self.structure = tree_flatten(result)
        self._note_outputs(leaves)
        if self._expected is not None and self._expected != self.tape:
            self.divergence = self.divergence or (len(self.tape.entries), user_line())
        return result

    def refuse(self, reason: str, line: str | None = None) -> None:
        self.refusal = self.refusal or f"{reason} (at {line or user_line()})"

    def undo(self, like: "Recorder | None" = None) -> None:
        """Takes back the writes to existing memory, or those that ``like`` made too."""
        for key, (storage, backup) in self._backups.items():
            if (like is None or key in like._backups) and storage.nbytes() == backup.nbytes():
                storage.copy_(backup)

    def shares_writes(self, other: "Recorder") -> bool:
        return not self._backups.keys().isdisjoint(other._backups)

    def has_written_to(self, array: np.ndarray) -> bool:
        start = array.__array_interface__["data"][0]
        return any(0 <= start - at < old.nbytes() for at, (_, old) in self._backups.items())

    def note_read(self, tensor: Tensor, shares_memory: bool = False) -> None:
        """Notes that Python now knows what ``tensor`` holds."""
        if self.refusal is None and is_plain(tensor):
            with without_function_modes(), without_dispatch_modes():
                contents, line = to_bytes(tensor), user_line()
                self._append(Operation(None, [self._ref(tensor)], {}, contents, [], line))
                if shares_memory:
                    self._exposed.append((tensor, contents, line))

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with without_function_modes(), without_dispatch_modes():
            try:
                result = None if kwargs else self._pointwise(op, args)
                return self._dispatch(op, args, kwargs or {}) if result is None else result
            except Exception as error:
                # No guard could tell whether it would raise again. A view fails by shapes alone.
                if self.refusal is None and not traits(op).is_view:
                    self.caught = Exception(str(error))
                    self.refuse(f"it catches an error of {op}")
                raise

    def _pointwise(self, op: OpOverload, args: Sequence[Any]) -> Tensor | None:
        """A short cut for arithmetic on tensors that the call has made, as most operators are."""
        if self.refusal is not None or not traits(op).is_pointwise:
            return None
        seen, storages, refs = self._seen, self.tape.storages, list(args)
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind is Tensor and arg.layout is torch.strided and not arg.is_neg():
                memory, dtype = arg.untyped_storage(), arg.dtype
                alive, index, _ = seen.get(id(memory), _UNSEEN)
                if alive() is not memory or dtype.is_complex or storages[index].dtype is not dtype:
                    return None
                if storages[index].source is not None or not arg.numel():
                    refs[position] = self._ref(arg)
                else:
                    layout = _new(Layout, (tuple(arg.shape), arg.stride(), arg.storage_offset()))
                    refs[position] = _new(Ref, (index, dtype, layout))
            elif not (kind is int or (kind is float and arg == arg)):
                return None
        result: Tensor = op(*args)
        memory, dtype = result.untyped_storage(), result.dtype
        if seen.get(id(memory), _UNSEEN)[0]() is not memory:  # Or else it gave its argument back.
            seen[id(memory)] = weakref.ref(memory), len(storages), 0
            ref = _new(
                Ref, (len(storages), dtype, _new(Layout, (tuple(result.shape), result.stride(), 0)))
            )
            storages.append(Storage(dtype, memory.nbytes() // dtype.itemsize, result.device))
            self._append(Operation(op, refs, {}, ref, []))
        return result

    def _dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors, known = collect([*args, kwargs], Tensor), traits(op)
        if not all(map(is_plain, tensors)):
            self._refuse_tensors(op, tensors)
            return op(*args, **kwargs)
        if known.is_inert:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self._add_constant(args[0])
        if known.is_view:
            return self._view(op, args, kwargs, tensors)
        if op is aten._local_scalar_dense.default:
            self.note_read(args[0])
            return op(*args)
        written = collect(written_arguments(op, args, kwargs), Tensor)
        for tensor in written:
            self._back_up(tensor)
        if self.refusal is not None:
            return op(*args, **kwargs)
        if op in _INDEXING and (len(args) == 2 or args[2].numel() != 1 or len(args[1]) != 1):
            args = (args[0], self._masks_to_indices(args[1]), *args[2:])
        return self._compute(op, args, kwargs, written)

    def _compute(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]
    ) -> Any:
        is_random = traits(op).is_random
        if is_random:
            self._check_generator()
            if collect([args, kwargs], torch.Generator):
                self.refuse("it draws from a torch.Generator of its own")
        entry = Operation(op, self._describe(args), kwargs and self._describe(kwargs), None, [])
        result = op(*args, **kwargs)
        results = collect(result, Tensor)
        if not all(map(is_plain, results)):
            self._refuse_tensors(op, results)
            return result
        if results and not written and all(map(self._is_known, results)):
            return result  # A view that its schema does not declare.
        entry.result = substitute(result, Tensor, lambda tensor: self._ref(tensor, made=True))
        entry.written = [self._ref(tensor) for tensor in written]
        if not results or entry.has_dynamic_shape:
            entry.line = user_line()
        self._append(entry)
        if is_random:
            self._rng_state = torch.get_rng_state()
            if self.divergence is None and self._draws:
                draws = self._draws[len(self.tape.entries) - 1]
                for tensor, draw in zip(results, draws, strict=True):
                    tensor.copy_(draw)
        return result

    def _view(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Views are not taped: each tensor's strides say what it shows of its storage."""
        if traits(op).reshapes_in_place:
            if not self._is_known(tensors[0]) or self._storage_of(tensors[0]).source is not None:
                self.refuse(f"{op} changes the shape of a tensor that outlives the call")
            elif op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
                self.refuse(f"{op} changes a tensor's memory")
        if op is aten.as_strided.default and len(args) > 3 and args[3] is not None:
            self._ref(tensors[0])
            if self._storage_of(tensors[0]).source is not None:
                self.refuse("as_strided depends on where a tensor lies in its storage")
        for tensor in tensors:
            if tensor.requires_grad and self.refusal is None:
                self._ref(tensor)
        return op(*args, **kwargs)

    def _note_outputs(self, leaves: list[Any]) -> None:
        leaves = [self._reachable.get(id(leaf), leaf) for leaf in leaves]
        tensors = collect(leaves, Tensor)
        if not all(is_plain(tensor) and type(tensor) is Tensor for tensor in tensors):
            self.refuse("it returns a tensor that is not a plain, dense CPU tensor")
        elif odd := {type(x) for x in leaves if not isinstance(x, Tensor | Reachable)} - SCALARS:
            self.refuse(f"it returns a {odd.pop().__name__}, not tensors in tuples, lists or dicts")
        else:
            self.tape.outputs = self._describe(leaves)
        if any(t.requires_grad for t in tensors) and any(s.trainable for s in self.tape.storages):
            self.refuse(
                "its result would need a gradient with respect to a tensor from outside; call "
                "torch.autograd.grad inside it, and detach what it returns"
            )

    def _masks_to_indices(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Leaves ``nonzero`` as the one place where a mask decides a shape."""
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim:
                expanded += self._compute(aten.nonzero.default, [index], {}, []).unbind(1)
            else:
                expanded.append(index)
        return expanded

    def _append(self, entry: Operation) -> None:
        entries = self.tape.entries
        if self._expected is not None and self.divergence is None:
            expected = self._expected.entries
            if len(entries) >= len(expected) or expected[len(entries)] != entry:
                self.divergence = len(entries), user_line()
        entries.append(entry)
        if len(entries) > MAX_OPERATORS:
            self.refuse(f"one call runs more than {MAX_OPERATORS:,} operators")
            self.rules_out_trials = True
            if self.is_trial:
                raise CompileError(self.refusal)

    def _describe(self, tree: Any) -> Any:
        return substitute(tree, (Tensor, float), self._describe_leaf)

    def _describe_leaf(self, leaf: Tensor | float) -> Ref | float:
        if isinstance(leaf, Tensor):
            return self._ref(leaf)
        # Containers compare by identity first, so one NaN object makes equal tapes equal.
        return math.nan if math.isnan(leaf) else leaf

    def _is_known(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        seen = self._seen.get(id(storage))
        return seen is not None and seen[0]() is storage

    def _storage_of(self, tensor: Tensor) -> Storage:
        return self.tape.storages[self._seen[id(tensor.untyped_storage())][1]]

    def _ref(self, tensor: Tensor, made: bool = False) -> Ref:
        memory, dtype, shape = tensor.untyped_storage(), tensor.dtype, tuple(tensor.shape)
        seen = self._seen.get(id(memory))
        if seen is None or seen[0]() is not memory:
            self._add_storage(tensor, made)
        _, index, start = self._seen[id(memory)]
        storage = self.tape.storages[index]
        offset = 0 if 0 in shape else int(tensor.storage_offset()) - start
        layout = Layout(shape, tensor.stride(), offset)
        if storage.dtype != dtype:
            self.refuse(f"{storage.dtype} memory is viewed as {dtype}")
        if storage.source is not None:
            storage.trainable |= tensor.requires_grad
            if layout.offset < 0 or layout.offset + layout.extent > storage.size:
                self.refuse("a view reaches outside the tensor it was made from")
        return Ref(index, dtype, layout)

    def _add_storage(self, tensor: Tensor, made: bool) -> None:
        memory = tensor.untyped_storage()
        region = Region(None, memory, 0, memory.nbytes())
        if not made:
            region = self._regions.get(id(memory), region._replace(source=id(memory)))
            if id(memory) not in self._regions:
                self.unlisted.append(region)
        width = tensor.element_size()
        storages = self.tape.storages
        self._seen[id(memory)] = weakref.ref(memory), len(storages), region.start // width
        size = (region.stop - region.start) // width
        storages.append(Storage(tensor.dtype, size, tensor.device, region.source))

    def _add_constant(self, tensor: Tensor) -> None:
        if self._is_known(tensor) or self.refusal is not None:
            return
        self._add_storage(tensor, made=True)
        storage = self._storage_of(tensor)
        storage.data = to_bytes(tensor.as_strided((storage.size,), (1,), 0))
        index = len(self.tape.storages) - 1
        if self._expected is not None and self._expected.storages[index : index + 1] != [storage]:
            self.divergence = self.divergence or (len(self.tape.entries), user_line())

    def _back_up(self, tensor: Tensor) -> None:
        self._ref(tensor)
        storage, memory = self._storage_of(tensor), tensor.untyped_storage()
        if storage.source is not None and not storage.written:
            storage.written = True
            self._backups[memory.data_ptr()] = memory, memory.clone()

    def _check_generator(self) -> None:
        if not torch.equal(self._rng_state, torch.get_rng_state()):
            self.refuse(RESEEDING)

    def _refuse_tensors(self, op: OpOverload, tensors: list[Tensor]) -> None:
        odd = next(tensor for tensor in tensors if not is_plain(tensor))
        if odd.is_meta:  # Autograd works out shapes with these; they hold no numbers.
            return
        self.rules_out_trials = True
        kind = "a tensor that is not plain and dense" if odd.is_cpu else f"a {odd.device} tensor"
        self.refuse(f"{op} uses {kind}, and native code runs on dense CPU tensors only")
