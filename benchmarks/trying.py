"""What trying to compile costs a loop that cannot be compiled, against the eager loop."""

from functools import partial
from time import perf_counter

import torch

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, JitTrace_ELBO, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

STEPS, ROUNDS = 1000, 15  # A shared machine needs many rounds to resolve a tenth.
BATCHES = [torch.randn(size) for size in range(20, 60)]
CALLS = []


def level(y):
    mean = ppl.sample("mean", dist.Normal(0.0, 10.0))
    with ppl.plate("rows", len(y)):
        ppl.sample("y", dist.Normal(mean, 1.0), obs=y)
    return mean


LOOPS = {
    "40 lengths of batch": (level, lambda step: BATCHES[step % 40]),
    "a new partial each step": (lambda y: level(y()), lambda step: partial(torch.ones, step + 1)),
    "appends to a list": (lambda y: CALLS.append(len(level(y).shape)), lambda _: BATCHES[0]),
    "reads a draw": (lambda y: level(y).item(), lambda _: BATCHES[0]),
}


def seconds(model, argument, elbo, compile):
    ppl.clear_param_store()
    CALLS.clear()
    svi = SVI(model, AutoNormal(model), ppl.optim.Adam(), elbo(), compile=compile)
    began = perf_counter()
    for step in range(STEPS):
        svi.step(argument(step))
    return perf_counter() - began


if __name__ == "__main__":
    ways = [(Trace_ELBO, False), (Trace_ELBO, "auto"), (JitTrace_ELBO, "auto")]
    print(f"{'times the eager loop':28} plain   Jit")
    for name, loop in LOOPS.items():
        rounds = [[seconds(*loop, *way) for way in ways] for _ in range(ROUNDS)]
        eager, plain, jit = map(min, zip(*rounds, strict=True))
        print(f"{name:28} {plain / eager:5.2f} {jit / eager:5.2f}")
