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


class State(ctypes.Structure):
    """A chain's settings, its progress, and the addresses of its vectors. Each is one word."""

    size: int  # The length of a position.
    padded: int  # The length of each vector in memory.
    key: int  # Of the random stream.
    counter: int  # How many numbers the stream has given.

    evaluate: int  # The address of the native gradient, or 0 if Python supplies it.
    handle: int  # Its first argument.
    waiting: int  # 1 while Python is asked for the gradient of the current point.
    budget: int  # How many gradients may be taken before returning to Python.

    sample: int  # The address of the chain's point, from which a transition starts.
    current: int  # Of the end of the trajectory that is being extended.
    other_end: int  # Of its other end.
    candidate: int  # Of the point chosen so far from the latest doubling.
    spans: int  # Of the spans that wait to be joined: see trajectory.py.
    scratch: int  # Of a vector of work space.

    scale: int  # The addresses of the metric's three arrays: see metric.py.
    directions: int
    stretches: int
    rank: int  # The number of directions.

    done: int  # How many of the transitions in hand are complete.
    count: int  # How many there are to be.
    positions: int  # The addresses of the tables in which each fills a row; 0 for none.
    gradients: int
    stats: int

    max_depth: int  # The most doublings of a NUTS trajectory; 0 for plain HMC.
    slices: int  # 1 to choose among its points by slice sampling.
    trajectory_length: float  # Of plain HMC.
    max_steps: int  # The most leapfrog steps that this length may take.
    jitters: int  # 1 to draw the length uniformly up to that.
    step_size: float
    cautious_share: float  # Of transitions that take a smaller step: see step_size.py.

    step: float  # The step size of the present transition.
    steps: int  # How many leapfrog steps it has taken.
    planned_steps: int  # How many plain HMC will take.
    depth: int  # How many doublings are complete.
    forward: int  # 1 if it is being extended forwards in time.
    moved: int  # 1 once it has accepted a point.
    start_energy: float
    slice_level: float  # The largest energy error that passes.
    log_weight: float  # Of the trajectory before the latest doubling.
    new_log_weight: float  # Of that doubling so far.
    acceptance_sum: float  # Over the steps so far.

    adapts: int  # 1 while dual averaging tunes the step size.
    target: float  # The mean acceptance that it aims at.
    centre: float  # The log step size towards which it shrinks.
    updates: float  # How many it has made.
    shortfall: float  # The running mean of the target less the acceptance.
    mean_log_step: float  # The running average that becomes the tuned step size.
    min_step: float
    max_step: float


State._fields_ = [
    (name, ctypes.c_double if kind is float else ctypes.c_int64)
    for name, kind in State.__annotations__.items()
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
