"""The names that a function's code uses."""

import dis
import operator
import re
import types
from collections.abc import Container
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

_GLOBAL_ACCESS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})


class Mentions(NamedTuple):
    names: frozenset[str]  # Every name, and every string that could serve as one.
    attributes: frozenset[str]  # Those that follow a dot or an ``import``.
    globals: frozenset[str]
    variables: frozenset[str]  # Local ones, and those of enclosing functions.
    words: frozenset[str]  # Within strings.
    imports: bool
    compares_identity: bool  # With anything but a constant such as None.
    matches_classes: bool  # A pattern reads attributes that the code need not spell out.


@lru_cache(maxsize=4096)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    """Those of the code itself, and of the functions and comprehensions nested in it."""
    found = _summarise(_instructions(code))
    for inner in (item for item in code.co_consts if isinstance(item, types.CodeType)):
        found = Mentions(*map(operator.or_, found, mentions(inner)))
    return found


def mentions_on(code: types.CodeType, lines: Container[int | None]) -> Mentions:
    """Those of some lines of the code itself."""
    return _summarise(
        [x for x in _instructions(code) if x.positions and x.positions.lineno in lines]
    )


def _summarise(steps: list[dis.Instruction]) -> Mentions:
    def operands(opcodes: Container[int]) -> list[str]:
        values = [step.argval for step in steps if step.opcode in opcodes]
        flat = (x for value in values for x in (value if type(value) is tuple else [value]))
        return [item for item in flat if isinstance(item, str)]

    used = {step.argval for step in steps if step.opname in _GLOBAL_ACCESS}
    attributes = {
        x.argval for x in steps if x.opcode in dis.hasname and x.opname not in _GLOBAL_ACCESS
    }
    strings = operands(dis.hasconst)
    words = {word for string in strings for word in re.findall(r"\w+", string)}
    fields = {word for string in strings for word in re.findall(r"\.(\w+)(?=[^{}]*})", string)}
    compares = "id" in used or any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in pairwise(steps)
    )
    return Mentions(
        frozenset(part for x in (*used, *attributes, *strings, *fields) for part in x.split(".")),
        frozenset(part for name in attributes for part in name.split(".")),
        frozenset(used),
        frozenset(operands({*dis.haslocal, *dis.hasfree})),
        frozenset(words),
        any(step.opname == "IMPORT_NAME" for step in steps),
        compares,
        any(step.opname == "MATCH_CLASS" for step in steps),
    )
