"""Finds out which sources the tensors of one model run were computed from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: The source of whatever was drawn at a site that the tracker's owner never saw.
HIDDEN = "<hidden>"

# These match the names of torch functions.
_RANDOM = re.compile(
    "_sample_dirichlet|_standard_gamma|binomial|multinomial|poisson|rand(n|int)?(_like)?"
    "|(bernoulli|normal)_?|(cauchy|exponential|geometric|log_normal|random|uniform)_"
).fullmatch
# They read only a shape or a dtype from other inputs, or are part of validation.
_UNRELATED = re.compile(
    "_is_all_true|all|any|broadcast_tensors|(expand|view)_as|new"
    "|new_(empty|full|ones|zeros)|(empty|ones|zeros)_like"
).fullmatch
_TO_PYTHON = re.compile("__(array|bool|float|index|int)__|item|numpy|tolist").fullmatch


def tensors_in(value: object) -> Iterator[Tensor]:
    """The dense tensors in a nest of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class DependenceTracker(TorchFunctionMode):
    """Follows named sources through every torch call made while it is active.

    Unlike autograd it follows them through comparisons, indexing and ``detach`` too. Sets of
    sources are bit masks, kept per storage so that a write through a view is seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bits = {HIDDEN: 1}
        # The storage is held so that its address is not used again.
        self._storages: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._read_by_python = 0

    def mark(self, tensor: Tensor, source: str) -> None:
        """Makes ``source`` the only source of ``tensor``."""
        self._set(tensor, self._bits.setdefault(source, 1 << len(self._bits)))

    def sources(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        """The sources that any of ``tensors`` was computed from."""
        return self._names(self._union(tensors))

    def sources_read_by_python(self) -> frozenset[str]:
        """The sources that have reached Python numbers, and so may affect any later tensor."""
        return self._names(self._read_by_python)

    def _names(self, bits: int) -> frozenset[str]:
        return (
            frozenset(name for name, bit in self._bits.items() if bit & bits)
            if bits
            else frozenset()
        )

    def _set(self, tensor: Tensor, bits: int) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes():
            self._storages[storage.data_ptr()] = bits, storage

    def _union(self, tensors: Iterable[Tensor]) -> int:
        bits = 0
        for tensor in tensors:
            # A parameter may have started from random numbers, but is no random variable.
            if not (tensor.requires_grad and tensor.is_leaf):
                bits |= self._storages.get(tensor.untyped_storage().data_ptr(), (0,))[0]
        return bits

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if _TO_PYTHON(name):
            self._read_by_python |= self._union(tensors_in(args))
        elif not _UNRELATED(name):
            outputs = list(tensors_in(args[0] if name == "__setitem__" else result))
            inputs = args[:1] if name in ("to", "type_as") else (args, kwargs)
            if outputs and (bits := self._union(tensors_in(inputs)) | bool(_RANDOM(name))):
                for output in outputs:
                    self._set(output, bits)
        return result
