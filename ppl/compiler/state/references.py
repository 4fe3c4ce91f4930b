"""Compares what Python objects refer to with what they referred to before.

This comes before every compiled call, and in Python it would cost more than most calls do. It
uses only CPython's stable C interface, and runs with the GIL held. A Python without a GIL gets the
same comparison in Python, since another thread could free what native code is reading.
"""

import ctypes
import gc
import operator
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import torch

from ppl.compiler.llvm.builder import I64, Function, Module, Reg
from ppl.compiler.llvm.engine import MachineCode
from ppl.compiler.llvm.words import records, words

_HAS_GC, _TRAVERSE_SLOT = 1 << 14, 71  # Py_TPFLAGS_HAVE_GC and Py_tp_traverse.
_ABSENT = object()


class _State(IntEnum):
    """The words of a comparison. Each range of records ends where the next starts."""

    NEXT = 0  # The expected word that is to come.
    DIFFERS = 1
    POSITION = 2  # For PyDict_Next.
    KEY = 3
    VALUE = 4
    FIRST = 5  # The expected words.
    LAST = 6
    HOLDERS = 7  # (traverse, object)
    KEYED = 8  # (dict, whether its values count)
    LOOKUPS = 9  # (function, dict, key)
    END = 10


def _api(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _expect(word: Reg, state: Reg) -> None:
    function = word.function
    at, last = function.load(state, _State.NEXT), function.load(state, _State.LAST)
    differs = function.load(state, _State.DIFFERS) | function.load(at).ne(word).cast(I64)
    function.store(differs, state, _State.DIFFERS)
    function.store((at + 8).min(last), state, _State.NEXT)


@cache
def _comparer() -> tuple[Callable[..., int], MachineCode]:
    module = Module()
    visitor = Function(module, [(I64, 1)] * 2)
    _expect(*visitor.parameters)
    visit = module.define(visitor, visitor.constant(0, torch.int32))

    function = Function(module, [(I64, 1)] * 2)
    (state, others), zero = function.parameters, function.constant(0)
    holders, keyed, lookups, end = (
        function.load(state, w) for w in range(_State.HOLDERS, len(_State))
    )
    function.store(function.load(state, _State.FIRST), state, _State.NEXT)
    function.store(zero, state, _State.DIFFERS)
    with records(holders, keyed, 2) as (traverse, holder):
        arguments = [holder.eq(0).where(others, holder), function.address_of(visit), state]
        function.call_address(traverse, arguments, torch.int32)
        _expect(zero, state)
    with records(keyed, lookups, 2) as (table, with_values):
        function.store(zero, state, _State.POSITION)
        with function.repeat() as again:
            arguments = [
                table,
                *(state + 8 * w for w in (_State.POSITION, _State.KEY, _State.VALUE)),
            ]
            found = function.call_address(
                function.constant(_api("PyDict_Next")), arguments, torch.int32
            )
            again.value = found.ne(0)
            _expect(again.value.where(function.load(state, _State.KEY), 0), state)
            with function.when(again.value & with_values.ne(0)):
                _expect(function.load(state, _State.VALUE), state)
    with records(lookups, end, 3) as (look_up, table, key):
        _expect(function.call_address(look_up, [table, key]), state)
    name = module.define(function, function.load(state, _State.DIFFERS))
    code = MachineCode(str(module))
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object)(
        code.address(name)
    ), code


@cache
def _slot_reader() -> Callable[[type, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int)(_api("PyType_GetSlot"))


class NativeReferences:
    """The referents of ``holders``, keys of ``keyed``, lengths of ``sized``, and ``entries``.

    ``others`` are more objects, which each comparison is given anew.
    """

    def __init__(
        self,
        holders: Sequence[object],
        keyed: Iterable[dict[Any, Any]],
        sized: Iterable[dict[str, Any]],
        entries: Iterable[tuple[dict[str, Any], str]],
        others: tuple[object, ...],
    ) -> None:
        # Keeping every object keeps its address from being used again.
        self._kept: list[object] = []
        expected: list[int] = []
        sections: list[list[int]] = [[], [], []]

        def address(item: object) -> int:
            self._kept.append(item)
            return id(item)

        for holder in (*holders, others):
            if type(holder).__flags__ & _HAS_GC:
                traverse = _slot_reader()(type(holder), _TRAVERSE_SLOT)
                sections[0] += traverse, 0 if holder is others else address(holder)
                expected += *map(address, gc.get_referents(holder)), 0
        held = set(map(id, holders))
        for table in keyed:
            # Some releases of Python leave the values of an instance's dict out of its referents.
            width = 2 if id(table) in held else 1
            sections[1] += address(table), width - 1
            expected += *(address(x) for item in dict.items(table) for x in item[:width]), 0
        size, get = _api("PyDict_Size"), _api("PyDict_GetItem")
        for table in sized:
            sections[2] += size, address(table), 0
            expected.append(len(table))
        for table, key in entries:
            sections[2] += get, address(table), address(key)
            expected.append(address(table[key]) if key in table else 0)
        self._expected = words([*expected, -1])
        self._records = words([word for section in sections for word in section])
        first, bounds = ctypes.addressof(self._expected), [ctypes.addressof(self._records)]
        for section in sections:
            bounds.append(bounds[-1] + 8 * len(section))
        self._state = words([0] * _State.FIRST + [first, first + 8 * len(expected), *bounds])
        self._address, self._compare = ctypes.addressof(self._state), _comparer()[0]

    def differ(self, others: tuple[object, ...]) -> int:
        """Nonzero if anything has changed."""
        return self._compare(self._address, others)


class PythonReferences:
    """The twin of :class:`NativeReferences`."""

    def __init__(
        self,
        holders: Sequence[object],
        keyed: Iterable[dict[Any, Any]],
        sized: Iterable[dict[str, Any]],
        entries: Iterable[tuple[dict[str, Any], str]],
        others: tuple[object, ...],
    ) -> None:
        self._holders, self._sized, self._entries = list(holders), list(sized), list(entries)
        held = set(map(id, holders))
        self._keyed = [(table, id(table) in held) for table in keyed]
        self._lengths, self._objects = self._read(others)

    def _read(self, others: tuple[object, ...]) -> tuple[list[int], list[object]]:
        groups = [*map(gc.get_referents, self._holders), list(others)]
        for table, with_values in self._keyed:
            groups += list(dict.keys(table)), list(dict.values(table)) if with_values else []
        groups.append([dict.get(table, key, _ABSENT) for table, key in self._entries])
        return [*map(len, groups), *map(len, self._sized)], [x for group in groups for x in group]

    def differ(self, others: tuple[object, ...]) -> int:
        """Nonzero if anything has changed."""
        lengths, objects = self._read(others)
        return lengths != self._lengths or any(map(operator.is_not, objects, self._objects))


References = PythonReferences if sysconfig.get_config_var("Py_GIL_DISABLED") else NativeReferences
