"""The names that a function's code uses."""

import dis
import operator
import types
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

_GLOBAL_ACCESS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})


class Mentions(NamedTuple):
    """Of the code itself, and of the functions and comprehensions nested in it."""

    names: frozenset[str]  # Every name, and every string that could serve as one.
    globals: frozenset[str]
    imports: bool
    compares_identity: bool  # With anything but a constant such as None.


@lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    instructions = list(dis.get_instructions(code))
    strings = [*code.co_names, *(item for item in code.co_consts if isinstance(item, str))]
    names = {part for string in strings for part in string.split(".")}
    used = {step.argval for step in instructions if step.opname in _GLOBAL_ACCESS}
    imports = any(step.opname == "IMPORT_NAME" for step in instructions)
    compares = "id" in used or any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for before, step in pairwise(instructions)
    )
    found = Mentions(frozenset(names), frozenset(used), imports, compares)
    for inner in (item for item in code.co_consts if isinstance(item, types.CodeType)):
        found = Mentions(*map(operator.or_, found, mentions(inner)))
    return found
