"""Time distributed SVI on large_regression against one process, each with a single thread.

    python scaling.py [--ranks 2] [--rows 100000] [--rounds 5]

The ranks split the rows and run on this machine. Rounds alternate between the two set-ups, so
that both meet the same load, and each figure is the best round. "tiny" is the distributed step on
two rows a rank: what a step costs besides its arithmetic.
"""

import argparse
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import synthetic
import torch
import torch.distributed as distributed
import workloads
from compare import LEARNING_RATE, Advance, seconds

import ppl
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal


def fit(model: Callable, args: tuple, is_distributed: bool) -> Advance:
    """A compiled fit with a parameter store of its own."""
    optimizer, elbo = ppl.optim.Adam(lr=LEARNING_RATE), Trace_ELBO(max_plate_nesting=1)
    svi = SVI(model, AutoNormal(model), optimizer, elbo, distributed=is_distributed)
    with ppl.get_param_store().scope() as state:
        pass

    def advance(steps: int) -> None:
        with ppl.get_param_store().scope(state):
            svi.run(steps, *args, compile=True, progress_bar=False)

    advance(10)
    return advance


def sharded(x: torch.Tensor, y: torch.Tensor) -> Advance:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    shard = tuple(data.tensor_split(size)[rank].clone() for data in (x, y))
    total = len(y)

    def model(x: torch.Tensor, y: torch.Tensor) -> None:
        beta = ppl.sample("beta", workloads.dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with ppl.plate("rows", total, subsample=y):
            ppl.sample("y", workloads.dist.Bernoulli(logits=x @ beta), obs=y)

    return fit(model, shard, True)


def measure(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, world_size=options.ranks, rank=rank)
    x, y = workloads.tensors(synthetic.logistic(options.rows, 54))
    fits = {
        "one process": fit(workloads.logistic_model, (x, y), False) if rank == 0 else int,
        f"{options.ranks} ranks": sharded(x, y),
        "tiny": sharded(x[: 2 * options.ranks], y[: 2 * options.ranks]),
    }
    best = dict.fromkeys(fits, float("inf"))
    for _ in range(options.rounds):
        for name, advance in fits.items():
            distributed.barrier()
            best[name] = min(best[name], seconds(advance, options.steps) / options.steps)
    if rank == 0:
        for name, step in best.items():
            print(f"{name:14}{step * 1e6:10,.0f} µs a step")
        alone, together, _ = best.values()
        print(f"{'speed-up':14}{alone / together:10.2f}")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=1000, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(measure, (options, store), options.ranks)


if __name__ == "__main__":
    main()
