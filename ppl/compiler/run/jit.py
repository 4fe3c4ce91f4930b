"""Compiles a function of tensors."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from ppl.compiler.run.function import CompiledFunction, Report
from ppl.compiler.run.policy import ASKED, STRICT

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Compiled(CompiledFunction):
    def __init__(self, fn: Callable[..., Any], native_only: bool) -> None:
        super().__init__(native_only)
        self.fn = fn

    def function(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def context(self) -> list[object]:
        return [self.fn]


class JitFunction(Generic[_P, _R]):
    """What :func:`jit` returns: call it like the function that it wraps."""

    def __init__(self, fn: Callable[_P, _R], strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._strict = strict
        self._compiled = _Compiled(fn, native_only=strict)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = self._compiled(args, kwargs, STRICT if self._strict else ASKED)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., _R]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy compiles its own code. A decorated function is pickled by name, as others are."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return JitFunction, (self._compiled.fn, self._strict)

    @property
    def report(self) -> Report:
        """Whether the latest call was compiled and if not why, and what compiling has cost."""
        return self._compiled.report


def jit(fn: Callable[_P, _R], strict: bool = False) -> JitFunction[_P, _R]:
    """Compiles ``fn`` to native code when it is first called, and again for new shapes.

    ``fn`` may call ``torch.autograd.grad`` and ``torch.autograd.functional``; its results are
    new tensors with no autograd history. An operator with no native rule is left to torch, and a
    function that cannot be compiled runs eagerly. With ``strict``, either raises
    :class:`CompileError` instead. Under ``torch.func``, forward-mode AD or anomaly detection,
    which must see each operator, the call is always eager.

    >>> norm = ppl.compiler.jit(lambda x: x.square().sum().sqrt())
    >>> norm(torch.tensor([3.0, 4.0])), norm.report.compiled
    (tensor(5.), True)
    """
    return JitFunction(fn, strict)
