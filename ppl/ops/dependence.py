"""Finds out which sources the tensors of one model run were computed from."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor

from ppl.ops.provenance import ProvenanceTracker

#: The source of whatever was drawn at a site that the tracker's owner never saw.
HIDDEN = "<hidden>"

# This matches the names of torch functions.
_RANDOM = re.compile(
    "_sample_dirichlet|_standard_gamma|binomial|multinomial|poisson|rand(n|int)?(_like)?"
    "|(bernoulli|normal)_?|(cauchy|exponential|geometric|log_normal|random|uniform)_"
).fullmatch


class DependenceTracker(ProvenanceTracker):
    """Follows named sources, and treats any other random number as coming from ``HIDDEN``."""

    def __init__(self) -> None:
        super().__init__()
        self._bits = {HIDDEN: 1}

    def name(self, tensor: Tensor, source: str) -> None:
        """Makes ``source`` the only source of ``tensor``."""
        self._computed[id(tensor)] = self._bits.setdefault(source, 1 << len(self._bits)), tensor

    def names(self, tensors: Iterable[Tensor], escaped: bool = False) -> frozenset[str]:
        """The sources of ``tensors``; with ``escaped``, also those that Python has read."""
        bits = reduce(or_, map(self.sources, tensors), self.escaped if escaped else 0)
        return (
            frozenset(name for name, bit in self._bits.items() if bit & bits)
            if bits
            else frozenset()
        )

    def sources(self, tensor: Tensor) -> int:
        # A parameter may have started from random numbers, but is no random variable.
        return 0 if tensor.requires_grad and tensor.is_leaf else super().sources(tensor)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if _RANDOM(getattr(func, "__name__", "")):
            self.mark(result, self._bits[HIDDEN])
        return result


def graph_leaves(*roots: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from ``roots`` would give gradients to."""
    pending = [root.grad_fn for root in roots]
    seen, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves.append(leaf)
        pending.extend(child for child, _ in node.next_functions)
    return leaves
