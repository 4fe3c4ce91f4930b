"""Effect handlers: the ways to record a program and to change what its statements do."""

from ppl.poutine.enum_messenger import enum
from ppl.poutine.handlers import (
    block,
    broadcast,
    condition,
    do,
    equalize,
    escape,
    infer_config,
    lift,
    mask,
    queue,
    reparam,
    replay,
    scale,
    seed,
    substitute,
    trace,
    uncondition,
)
from ppl.poutine.markov_messenger import markov
from ppl.poutine.messenger import Messenger, unwrap
from ppl.poutine.runtime import NonlocalExit, effectful, get_mask
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import enable_validation, is_validation_enabled

__all__ = [
    "Messenger",
    "NonlocalExit",
    "Trace",
    "block",
    "broadcast",
    "condition",
    "do",
    "effectful",
    "enable_validation",
    "enum",
    "equalize",
    "escape",
    "get_mask",
    "infer_config",
    "is_validation_enabled",
    "lift",
    "markov",
    "mask",
    "queue",
    "reparam",
    "replay",
    "scale",
    "seed",
    "substitute",
    "trace",
    "uncondition",
    "unwrap",
]
