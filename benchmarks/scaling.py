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
from time import perf_counter

import synthetic
import torch
import torch.distributed as distributed
import workloads
from compare import LEARNING_RATE

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal


def seconds_a_step(model: Callable, args: tuple, steps: int, is_distributed: bool) -> float:
    ppl.clear_param_store()
    optimizer, elbo = ppl.optim.Adam(lr=LEARNING_RATE), Trace_ELBO(max_plate_nesting=1)
    svi = SVI(model, AutoNormal(model), optimizer, elbo, distributed=is_distributed)
    svi.run(20, *args, compile=True, progress_bar=False)
    began = perf_counter()
    result = svi.run(steps, *args, compile=True, progress_bar=False)
    assert result.compilations == 1
    return (perf_counter() - began) / steps


def sharded(x: torch.Tensor, y: torch.Tensor, steps: int) -> float:
    rank, size, total = distributed.get_rank(), distributed.get_world_size(), len(y)

    def model(x: torch.Tensor, y: torch.Tensor) -> None:
        beta = ppl.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with ppl.plate("rows", total, subsample=y):
            ppl.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    shard = tuple(data.tensor_split(size)[rank] for data in (x, y))
    return seconds_a_step(model, shard, steps, True)


def measure(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, world_size=options.ranks, rank=rank)
    x, y = workloads.tensors(synthetic.logistic(options.rows, 54))
    steps, few, rounds = options.steps, 2 * options.ranks, []
    for _ in range(options.rounds):
        alone = 0.0 if rank else seconds_a_step(workloads.logistic_model, (x, y), steps, False)
        distributed.barrier()
        rounds.append((alone, sharded(x, y, steps), sharded(x[:few], y[:few], steps)))
    if rank == 0:
        best = [min(column) for column in zip(*rounds, strict=True)]
        for name, step in zip(("one process", f"{options.ranks} ranks", "tiny"), best, strict=True):
            print(f"{name:14}{step * 1e6:10,.0f} µs a step")
        print(f"{'speed-up':14}{best[0] / best[1]:10.2f}")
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
