"""The state that any statement of a program may read without being handed it."""

from collections.abc import Callable

#: A getter for each piece. Compiled code that uses ppl holds only while none of them changes.
AMBIENT_STATE: list[Callable[[], object]] = []
