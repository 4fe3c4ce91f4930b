"""Measure how time and memory grow, and how near the heavy workloads come to their floors.

    python limits.py [MEASUREMENT ...]

Each measurement runs in a fresh process. Memory is read from /proc, so it needs Linux.
"""

import argparse
import gc
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import synthetic
import torch
import workloads
from compare import steady_step

import ppl
import ppl.distributions as dist
from ppl import infer
from ppl.compiler import jit
from ppl.infer.autoguide import AutoNormal
from ppl.optim import Adam


def megabytes(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def runner(job: workloads.Job, compile: bool = True) -> Callable[[int], infer.SVIResult]:
    ppl.clear_param_store()
    svi = infer.SVI(job.model, job.guide, Adam(lr=1e-3), getattr(infer, job.elbo)())
    return lambda steps: svi.run(steps, *job.args, compile=compile, progress_bar=False)


def step_seconds(job: workloads.Job, compile: bool = True) -> float:
    advance = runner(job, compile)
    advance(1)
    return steady_step(advance)


def call_seconds(function: Callable[[], object]) -> float:
    function()
    return steady_step(lambda calls: [function() is None for _ in range(calls)])


def floors() -> None:
    job = workloads.large_regression()
    x, total = job.args[0], jit(torch.sum, strict=True)
    one_pass = min(call_seconds(x.sum), call_seconds(lambda: total(x)))
    step = step_seconds(job)
    print(f"large_regression: {step * 1e6:.0f} µs, {step / one_pass:.2f} times one pass over X")

    def products() -> None:
        for x, weight, grad, needs_input_grad in layers:
            torch.mm(x, weight.T), torch.mm(grad.T, x)
            if needs_input_grad:
                torch.mm(grad, weight)

    sizes = [(784, 400), (400, 40), (20, 400), (400, 784)]
    layers = [
        (torch.randn(128, i), torch.randn(o, i), torch.randn(128, o), i != 784) for i, o in sizes
    ]
    step = step_seconds(workloads.vae())
    print(
        f"vae: {step * 1e6:.0f} µs, {step / call_seconds(products):.2f} times its matrix products"
    )


def logistic(name: str, rows: int) -> workloads.Job:
    job = workloads.WORKLOADS[name]()
    job.args = workloads.tensors(synthetic.logistic(rows, 54))
    return job


def rows() -> None:
    for name, base in (("large_regression", 100_000), ("minibatch", 500_000)):
        for count in (base, 10 * base):
            print(f"{name}, {count:,} rows: {step_seconds(logistic(name, count)) * 1e6:,.1f} µs")


def peak(name: str, count: str, mode: str) -> None:
    job = logistic(name, int(count)) if int(count) else workloads.WORKLOADS[name]()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of making the data.
    before = megabytes()
    runner(job, mode == "compiled")(20)
    top = megabytes("VmHWM")
    print(
        f"{name}, {len(job.args[0]):,} rows, {mode}: peak {top:.0f} MB, {top - before:.0f} MB added"
    )


def peaks() -> None:
    for name, count in (("large_regression", 10**5), ("large_regression", 10**6), ("vae", 0)):
        for mode in ("eager", "compiled"):
            subprocess.run([sys.executable, __file__, "--child", "peak", name, str(count), mode])


def leaks() -> None:
    advance = runner(workloads.hierarchical())
    advance(100_000)
    before = megabytes()
    for _ in range(10):
        advance(100_000)
    print(f"a million steps: {megabytes() - before:+.1f} MB")
    for index in range(1100):
        if index == 100:
            gc.collect()
            before = megabytes()
        args = workloads.tensors(synthetic.logistic(10 + index, 3))
        runner(workloads.Job(workloads.logistic_model, AutoNormal(workloads.logistic_model), args))(
            1
        )
    gc.collect()
    print(f"a thousand models compiled and dropped: {megabytes() - before:+.1f} MB")


def autoregression(y: torch.Tensor) -> None:
    decay = ppl.sample("decay", dist.Uniform(0.0, 1.0))
    level = torch.zeros(())
    for t in range(len(y)):
        ppl.sample(f"y_{t}", dist.Normal(level, 1.0), obs=y[t])
        level = decay * level + (1 - decay) * y[t]


def unrolled() -> None:
    runner(workloads.simple_regression())(1)
    for length in (200, 2000):
        job = workloads.Job(autoregression, AutoNormal(autoregression), (torch.randn(length),))
        print(f"loop of {length:,} sites: compiled in {runner(job)(1).compile_seconds:.1f} s")


def hidden_markov(y: torch.Tensor) -> None:
    transition = ppl.param("transition", torch.eye(3) + 1, constraint=dist.constraints.simplex)
    locs, state = ppl.param("locs", torch.arange(3.0)), torch.tensor(0)
    for t in ppl.markov(range(len(y))):
        state = ppl.sample(
            f"z_{t}", dist.Categorical(transition[state]), infer={"enumerate": "parallel"}
        )
        ppl.sample(f"y_{t}", dist.Normal(locs[state], 1.0), obs=y[t])


def chain() -> None:
    for length in (100, 1000):
        job = workloads.Job(hidden_markov, lambda y: None, (torch.randn(length),), "TraceEnum_ELBO")
        eager, advance, began = step_seconds(job, False), runner(job), perf_counter()
        advance(1)
        print(
            f"HMM of {length:,} steps: eager {eager * 1e3:.0f} ms, compiled in "
            f"{perf_counter() - began:.1f} s to {steady_step(advance) * 1e3:.3f} ms"
        )


MEASUREMENTS = {f.__name__: f for f in (floors, rows, peaks, leaks, unrolled, chain)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=", ".join(MEASUREMENTS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        {**MEASUREMENTS, "peak": peak}[options.names[0]](*options.names[1:])
        return
    for name in options.names or MEASUREMENTS:
        subprocess.run([sys.executable, __file__, "--child", name], check=True)


if __name__ == "__main__":
    main()
