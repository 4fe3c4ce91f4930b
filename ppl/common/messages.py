"""The pieces that errors and warnings are made of, and the check of an argument that counts."""

import difflib
import numbers
from collections.abc import Iterable


def count(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in ``1 site`` and ``1,200 sites``."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Iterable[str], limit: int = 5) -> str:
    """The first few distinct items, and how many more there are."""
    distinct = list(dict.fromkeys(items))
    rest = f" and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + rest


def nearest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The one of ``known`` that ``name`` may be a misspelling of. A ``cutoff`` of 1 is equality."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A question to add after a full stop, or nothing if no name is near."""
    near = nearest(name, known, cutoff)
    return "" if near is None else f" Did you mean {near!r}?"


class _NotAnInteger(TypeError, ValueError):
    """Callers of SVI catch the first, and callers of MCMC the second."""


def check_count(name: str, value: object, least: int) -> None:
    """Raises unless ``value`` is an integer from ``least`` up."""
    problem = f"{name} must be an integer of at least {least}, but got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _NotAnInteger(problem)
    if value < least:
        raise ValueError(problem)
