"""Follows which marked tensors every other tensor may depend on."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# After these, values live on in Python numbers or in shapes, where they cannot be followed.
_ESCAPES = re.compile(
    "__(array|bool|complex|contains|dlpack|float|index|int)__|allclose|arange|argwhere|bincount|"
    "equal|is_nonzero|item|masked_select|nonzero|numpy|repeat_interleave|tolist|unique.*"
)
_WRITES = re.compile("__(i(add|and|floordiv|mod|mul|or|pow|sub|truediv|xor)|setitem)__|.*[^_]_")


def _leaves(nest: object) -> Iterator[object]:
    if isinstance(nest, list | tuple | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _leaves(item)
    else:
        yield nest


def tensors_in(nest: object) -> Iterator[Tensor]:
    """The tensors in a nest of lists, tuples and dicts."""
    return (leaf for leaf in _leaves(nest) if isinstance(leaf, Tensor))


def _is_library_check() -> bool:
    """Whether the tensor that is being read is read by a distribution or a handler.

    They read bools only to raise or warn, which steers no healthy run.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith(("ppl.", "torch.distributions."))


def _value_inputs(name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    """The arguments of a call, but for those that lend only their shape, dtype or device."""
    if name in ("to", "type_as", "expand_as", "view_as", "reshape_as"):
        return args[:1]
    lends_form = name == "new" or name.startswith("new_") or name.endswith("_like")
    return [args[lends_form:], list(kwargs.values())]


def _escapes(name: str, args: tuple[object, ...]) -> bool:
    if name == "__getitem__":
        return any(isinstance(key, Tensor) and key.dtype == torch.bool for key in _leaves(args[1]))
    return bool(_ESCAPES.fullmatch(name)) or (name == "where" and len(args) == 1)


class ProvenanceTracker(TorchFunctionMode):
    """While active, passes sources on from the inputs of each torch call to its outputs.

    A set of sources is a bit mask. The answer may have too many sources, but never too few,
    provided that ``escaped`` is counted for everything computed after it was read.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped = 0
        # Keyed by id; each entry holds its object, so that the id is not used again.
        self._computed: dict[int, tuple[int, Tensor]] = {}
        self._written: dict[int, tuple[int, object]] = {}

    def mark(self, tensor: Tensor, sources: int) -> None:
        """Sets the sources of ``tensor``."""
        self._computed[id(tensor)] = sources, tensor

    def sources(self, tensor: Tensor) -> int:
        """Returns the sources that reached ``tensor`` through torch calls."""
        found = self._computed.get(id(tensor), (0,))[0]
        if (plain := torch.func.debug_unwrap(tensor)) is not tensor:
            return found | self.sources(plain)
        if self._written and tensor.layout == torch.strided:
            found |= self._written.get(id(tensor.untyped_storage()), (0,))[0]
        return found

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "dim", "size") and not isinstance(result, Tensor):
            return result  # Most calls only read a shape or a dtype.
        if name == "broadcast_tensors":  # Each lends the others only its shape.
            for source, output in zip(tensors_in(args), result, strict=True):
                self.mark(output, self.sources(source))
            return result
        inputs, sources = [], 0
        for leaf in _leaves(_value_inputs(name, args, kwargs)):
            if isinstance(leaf, Tensor):
                inputs.append(leaf)
                sources |= self.sources(leaf)
            elif isinstance(leaf, slice):
                for bound in (leaf.start, leaf.stop, leaf.step):
                    self.escaped |= self.sources(bound) if isinstance(bound, Tensor) else 0
        if not sources:
            return result

        if _escapes(name, args) and not (name == "__bool__" and _is_library_check()):
            self.escaped |= sources
        in_place = _WRITES.fullmatch(name)
        for target in _leaves(args[:1] if in_place else kwargs.get("out")):
            if isinstance(target, Tensor) and target.layout == torch.strided:
                self._mark_storage(target, sources)  # Views of the target change with it.
        for output in _leaves(result):
            if isinstance(output, Tensor) and (in_place or all(output is not x for x in inputs)):
                self._computed[id(output)] = sources, output
                if torch.func.debug_unwrap(output) is not output:  # It leaves vmap as a new view.
                    self._mark_storage(output, sources)
        return result

    def _mark_storage(self, tensor: Tensor, sources: int) -> None:
        storage = torch.func.debug_unwrap(tensor).untyped_storage()
        self._written[id(storage)] = sources, storage
