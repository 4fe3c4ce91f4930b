"""The memory of one chain, as Python and the native sampler both see it.

Vectors are float64, padded with zeros to a whole number of machine vectors. A *point* is the
vectors of :class:`Part` in a row, so that one copy moves it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from ppl.compiler.llvm import samplers  # noqa: F401 (it registers the random routines)
from ppl.compiler.llvm.builder import F64, I64, Function, Reg, Var
from ppl.infer.density.space import LANES


class Part(IntEnum):
    """The vectors of a point."""

    POSITION = 0
    GRADIENT = 1  # Of the log density, which is the first number of the next vector.
    SCALARS = 2  # The log density and the energy.
    MOMENTUM = 3  # Whitened, as the force is: see metric.py.
    FORCE = 4


class Stat(IntEnum):
    """What is recorded of each transition, under ArviZ's names."""

    lp = 0
    energy = 1
    acceptance_rate = 2
    step_size = 3
    n_steps = 4
    tree_depth = 5
    diverging = 6
    reached_max_treedepth = 7
    accepted = 8


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in " ".join(names).split()]


class State(ctypes.Structure):
    """A chain's settings, its progress, and the addresses of its vectors."""

    _fields_ = [
        *_fields(
            ctypes.c_int64,
            "size padded key counter",  # The length of a position, and the random stream.
            "evaluate handle waiting budget",  # The density, and how often it may still be called.
            "current other_end candidate sample spans scratch",  # Points and work space.
            "scale directions stretches rank",  # The metric.
            "done count positions gradients stats",  # Transitions, and the rows that they fill.
            "max_depth slices max_steps jitters adapts",  # Settings.
            "steps planned_steps depth forward moved",  # The trajectory so far.
        ),
        *_fields(
            ctypes.c_double,
            "step_size trajectory_length cautious_share",
            "step",  # Of this transition.
            "start_energy slice_level log_weight new_log_weight acceptance_sum",
            "target centre updates shortfall mean_log_step min_step max_step",  # Dual averaging.
        ),
    ]


_WORDS = {
    name: (word, F64 if kind is ctypes.c_double else I64)
    for word, (name, kind, *_) in enumerate(State._fields_)
}


class NativeState:
    """Writes the code that reads and assigns the fields of a :class:`State`."""

    function: Function
    counter: Reg

    def __init__(self, address: Reg) -> None:
        vars(self).update(function=address.function, _address=address)

    def __getattr__(self, name: str) -> Any:
        return self.function.load(self._address, *_WORDS[name])

    def __setattr__(self, name: str, value: Reg | float) -> None:
        word, dtype = _WORDS[name]
        value = value if isinstance(value, Reg) else self.number(value, dtype)
        self.function.store(value.cast(dtype), self._address, word)

    def number(self, value: float, dtype: Any = F64) -> Reg:
        return self.function.constant(value, dtype)

    def vector(self, first: Reg, index: Reg | int) -> Reg:
        """The address of the vector that lies ``index`` vectors after ``first``."""
        return first + self.padded * 8 * index

    def part(self, part: Part) -> Reg:
        """The address of one vector of the current point."""
        return self.vector(self.current, int(part))

    def read(self, vector: Reg, index: Reg) -> Reg:
        return self.function.load(vector, index, F64, LANES)

    def zeros(self) -> Var:
        return Var(self.function.constant(0, F64, LANES))

    @contextmanager
    def each(self, *variables: Var) -> Iterator[Reg]:
        """A loop over a vector, ``LANES`` entries at a time."""
        with self.function.count(0, self.padded, *variables, step=LANES) as index:
            yield index

    def copy(self, target: Reg, source: Reg, vectors: int = len(Part)) -> None:
        self.function.call("memmove", [target, source, self.padded * (8 * vectors)], I64, 1)

    def random(self, law: str, width: int = 1) -> Reg:
        """The next ``"uniform"`` or ``"normal"`` numbers of the chain's stream."""
        counters = self.function.vector(range(width)) + self.counter
        self.counter = self.counter + width
        return self.function.run(law, [counters.apply("random_bits", self.key, counters)])
