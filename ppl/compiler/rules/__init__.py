"""Rules that state torch's operators, forward and backward, in primitives."""

from ppl.compiler.rules import (  # noqa: F401 (importing a module registers its rules)
    activations,
    convolution,
    creation,
    elementwise,
    indexing,
    linear_algebra,
    random,
    reductions,
    searching,
)
from ppl.compiler.rules.table import CONTEXT, find_rule

__all__ = ["CONTEXT", "find_rule"]
